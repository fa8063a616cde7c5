"""Statements and commits that go past Django's cursor, or that no COMMIT announces."""

from contextlib import ExitStack, suppress

import pytest
from django.core.cache import cache
from django.db import connection, transaction

from tests.support.databases import sql, vendor_of
from tests.support.tracking import name, rename, title
from tests.tracking.library.models import Author, Book

RENAME = "UPDATE library_author SET name = 'Bo'"
NAME = "SELECT name FROM library_author"
# What a process has left open between two calls.
blocks = ExitStack()
CASES = []


def on(*vendors):
    """Makes a case of a generator that renames Ann, and yields while that is not yet committed."""

    def register(case):
        CASES.append(pytest.param(case, vendors, id=case.__name__))
        return case

    return register


def fill():
    for model in (Book, Author):
        model.objects.all().delete()
    Book.objects.create(title="Rain", author=Author.objects.create(name="Ann"))


def cached(query=name):
    return cache.remember(query.__name__, 600, query)


@pytest.fixture
def pair(workers):
    workers[0](fill)
    yield workers
    for worker in workers:
        worker(disconnect)


def disconnect():
    blocks.close()
    connection.close()


def advance(case):
    """Runs a case up to its next `yield`, and gives what that says the others now see."""
    global running
    if case:
        running = case()
    return next(running, None)


@on("sqlite", "postgresql")
def chained_execute():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1").execute(RENAME)
    yield "Bo"


@on("sqlite", "postgresql")
def returning_on_a_cursor_that_stays_open():
    cursor = connection.cursor().execute("SELECT 1").execute(f"{RENAME} RETURNING name")
    yield "Bo"
    assert tuple(next(cursor)) == ("Bo",)
    assert tuple(next(cursor.execute(NAME))) == ("Bo",)


@on("sqlite")
def script():
    with connection.cursor() as cursor:
        cursor.executescript(f"{RENAME}; BEGIN; DELETE FROM library_book; ROLLBACK")
    yield "Bo"


@on("sqlite")
def atomic_with_autocommit_off():
    transaction.set_autocommit(False)
    with transaction.atomic():  # a savepoint, whose release commits
        rename()
        yield "Ann"
    yield "Bo"


@on("sqlite")
def savepoint_with_no_begin():
    sql("SAVEPOINT s")
    rename()
    yield "Ann"
    sql("RELEASE s")
    yield "Bo"


@on("postgresql", "mysql")
def commit_and_chain():
    sql("BEGIN")
    rename("Cy")
    sql("COMMIT AND CHAIN")
    rename()
    yield "Cy"
    sql("COMMIT")
    yield "Bo"


@on("mysql")
def lock_tables():
    sql("BEGIN")
    rename("Cy")
    yield "Ann"
    sql("LOCK TABLES library_book WRITE")
    yield "Cy"
    sql("UNLOCK TABLES")
    rename()
    yield "Bo"


@on("mysql")
def unlock_tables():
    transaction.set_autocommit(False)
    sql("LOCK TABLES library_author READ LOCAL, library_author AS a WRITE")
    sql("UPDATE library_author AS a SET name = 'Bo'")
    sql("UNLOCK TABLES")
    yield "Bo"


@on("mysql")
def autocommit_set_by_hand():
    sql("SET autocommit = 0")
    rename()
    yield "Ann"
    sql("SET autocommit = 1")
    yield "Bo"


@on("postgresql")
def stream():
    with connection.cursor() as cursor:
        assert list(cursor.stream(f"{RENAME} RETURNING name")) == [("Bo",)]
    yield "Bo"


@on("postgresql")
def copy_from():
    text = "COPY library_author (id, name, visits, note) FROM STDIN"
    with connection.cursor() as cursor, cursor.copy(text) as copy:
        copy.write_row((0, "Bo", 0, ""))
        yield "Ann"
    yield "Bo"


@on("postgresql")
def drivers_transaction():
    connection.ensure_connection()
    with connection.connection.transaction():
        with connection.connection.transaction():
            connection.connection.execute(RENAME)
        yield "Ann"
    yield "Bo"


@on("postgresql")
def pipeline():
    connection.ensure_connection()
    with connection.connection.pipeline() as batch:
        sql("UPDATE library_author SET name = 'Cy' RETURNING 1")
        yield "Ann"
        batch.sync()
        yield "Cy"
        connection.cursor().execute(RENAME)
        yield "Cy"
    yield "Bo"


@pytest.mark.parametrize(("case", "vendors"), CASES)
def test_a_write_is_reported_when_it_is_committed(pair, case, vendors):
    writer, reader = pair
    if writer(vendor_of) not in vendors:
        pytest.skip("this database does not have that")
    assert reader(cached) == "Ann"
    seen = []
    expected = writer(advance, case)
    while expected:
        seen.append(reader(cached))
        assert seen[-1] == reader(name) == expected
        expected = writer(advance, None)
    assert seen[-1] == "Bo"


def chained():
    return connection.cursor().execute("SELECT 1").execute(NAME).fetchone()[0]


def streamed():
    ((found,),) = connection.cursor().stream(NAME)
    return found


def copied():
    with connection.cursor().copy("COPY library_author (name) TO STDOUT") as copy:
        ((found,),) = copy.rows()
    return found


def copied_from_a_query():
    with connection.cursor().copy(f"COPY ({NAME}) TO STDOUT") as copy:
        ((found,),) = copy.rows()
    return found


@pytest.mark.parametrize("query", [chained, streamed, copied, copied_from_a_query])
def test_a_read_is_seen(pair, query):
    writer, reader = pair
    if writer(vendor_of) not in (("sqlite", "postgresql") if query is chained else ("postgresql",)):
        pytest.skip("this database does not have that")
    assert reader(cached, query) == "Ann"
    writer(rename)
    assert reader(cached, query) == "Bo"


def build_in_the_drivers_transaction():
    connection.ensure_connection()
    with suppress(ZeroDivisionError), connection.connection.transaction():
        rename()
        assert cached() == "Bo"
        assert cache.get("name") is None
        raise ZeroDivisionError


def test_what_is_built_in_psycopgs_transaction_is_not_stored(pair):
    writer, reader = pair
    if writer(vendor_of) != "postgresql":
        pytest.skip("this database does not have that")
    writer(build_in_the_drivers_transaction)
    assert reader(cached) == "Ann"


def open_an_iterator():
    Book.objects.bulk_create(Book(title="Fog") for _ in range(3))
    rows = Book.objects.iterator(chunk_size=1)
    blocks.callback(rows.close)
    next(rows)


def close_it():
    blocks.close()


def keep_a_finished_cursor():
    blocks.enter_context(connection.cursor()).execute(NAME).fetchall()


def is_stored():
    return cache.get("name") == cached()


def test_what_is_read_inside_an_open_iterator_is_as_old_as_that(pair):
    writer, reader = pair
    if writer(vendor_of) != "sqlite":
        pytest.skip("only SQLite keeps the whole connection on one snapshot")
    reader(open_an_iterator)
    writer(rename)
    assert (reader(cached), writer(cached)) == ("Ann", "Bo")

    reader(close_it)
    reader(keep_a_finished_cursor)
    writer(rename, "Cy")
    assert (reader(cached, title), reader(cached), writer(is_stored)) == ("Rain", "Cy", True)
