"""Each kind of write, made in one process, reaches the very next read in another."""

import asyncio
import logging
from contextlib import suppress
from unittest import mock

import pytest
from django.core.cache import cache
from django.db import connection, migrations, models, transaction
from django.db.migrations.state import ProjectState

from django_stampede import tables_changed
from tests.support.callers import eventually
from tests.support.databases import sql
from tests.tracking.library.models import Author, Book, Chapter, Novel, Series, Shelf, Title, Volume

QUERIES = {
    "authors": lambda: sorted(Author.objects.values_list("name", flat=True)),
    "books": lambda: sorted(Book.objects.values_list("title", flat=True)),
    "novels": lambda: sorted(Novel.objects.values_list("title", "genre")),
    "shelved": lambda: sorted(Shelf.objects.values_list("label", "book__title"), key=str),
    "view": lambda: sorted(Title.objects.values_list("title", flat=True)),
    "raw": lambda: sorted(sql("select NAME from library_author")),
    "chapters": lambda: Chapter.objects.count(),
}
WRITES, NOT_WRITES = [], []


def write(function):
    WRITES.append(function)
    return function


def no_write(function):
    NOT_WRITES.append(function)
    return function


def rename(name="Bo"):
    Author.objects.filter(name="Ann").update(name=name)


def fill():
    with transaction.atomic():
        for model in (Book, Author, Shelf, Series):
            model.objects.all().delete()
        book = Book.objects.create(title="Rain", author=Author.objects.create(name="Ann"))
        book.shelves.add(Shelf.objects.create(label="top"))
        Shelf.objects.create(label="low")
        Novel.objects.create(title="Snow", genre="crime")
        Chapter.objects.create(volume=Volume.objects.create(series=Series.objects.create()))


def read():
    """What the cache gives, what the database has, and which callbacks ran."""
    ran = set()

    def cached(name):
        return cache.remember(name, 600, lambda: ran.add(name) or QUERIES[name]())

    return {name: cached(name) for name in QUERIES}, {n: q() for n, q in QUERIES.items()}, ran


@pytest.fixture
def before(workers):
    writer, reader = workers
    writer(fill)
    reader(read)
    cached, actual, ran = reader(read)
    assert (cached, ran) == (actual, set())
    return actual


@write
def create():
    Author.objects.create(name="Bo")


@write
def save():
    author = Author.objects.get()
    author.name = "Bo"
    author.save()


@write
def save_a_child_model():
    novel = Novel.objects.get()
    novel.title = "Hail"
    novel.save()


@write
def update():
    rename()


@write
def update_through_a_join():
    Book.objects.filter(author__name="Ann").update(title="Hail")


@write
def bulk_create():
    Author.objects.bulk_create([Author(name="Bo"), Author(name="Cy")])


@write
def bulk_create_past_conflicts():
    Author.objects.bulk_create([Author(name="Ann"), Author(name="Cy")], ignore_conflicts=True)


@write
def bulk_update():
    Book.objects.bulk_update([Book(pk=b.pk, title="Hail") for b in Book.objects.all()], ["title"])


@write
def update_or_create():
    Author.objects.update_or_create(name="Ann", defaults={"name": "Bo"})


@write
def add_a_link():
    Book.objects.get(title="Rain").shelves.add(Shelf.objects.get(label="low"))


@write
def clear_links():
    Book.objects.get(title="Rain").shelves.clear()


@write
def delete_with_cascade():
    Author.objects.get().delete()


@write
def delete_with_the_databases_cascade():  # since Django 6.1
    Series.objects.all().delete()


@write
def raw_update():
    sql("/* by hand */ update library_author SET name = 'Bo; --' where name = 'Ann';")


@write
def raw_many():
    with connection.cursor() as cursor:
        insert = "insert into library_author (name, visits, note) values (%s, 0, '')"
        cursor.executemany(insert, [("Bo",), ("Cy",)])


@write
def raw_insert_whose_cursor_stays_open():
    global unclosed
    unclosed = connection.cursor()
    unclosed.execute(
        "insert into library_author (name, visits, note) values ('Bo', 0, ''), ('Cy', 0, '') "
        "returning name"
    )
    assert tuple(unclosed.fetchone()) == ("Bo",)


@write
def raw_transaction():
    sql("BEGIN")
    rename()
    sql("COMMIT")


@write
def write_in_a_with_clause():
    if connection.vendor == "postgresql":
        from psycopg.sql import SQL, Identifier

        text = SQL("WITH a AS (UPDATE {} SET name = 'Bo' RETURNING id) SELECT * FROM a")
        sql(text.format(Identifier("library_author")))
    elif connection.vendor == "sqlite":
        sql("WITH a AS (SELECT 'Bo' AS name) UPDATE library_author SET name = (SELECT name FROM a)")
    else:
        sql(
            "UPDATE library_author a JOIN library_book b ON b.author_id = a.id SET b.title = 'Hail'"
        )


@write
def data_migration():
    def forwards(apps, editor):
        apps.get_model("library", "Author").objects.update(name="Bo")

    migrate(migrations.RunPython(forwards))


@write
def schema_migration():
    # No statement in it writes the row, and none says which tables the view reads.
    migrate(migrations.RunSQL(["DROP VIEW library_title"]))
    migrate(migrations.RunSQL(["CREATE VIEW library_title AS SELECT 1 AS id, 'Hail' AS title"]))


def migrate(operation):
    migration = migrations.Migration("0002", "library")
    migration.operations = [operation]
    with connection.schema_editor() as editor:
        migration.apply(ProjectState.from_apps(Author._meta.apps), editor)


def restore_view():
    sql("DROP VIEW library_title")
    sql("CREATE VIEW library_title AS SELECT id, title FROM library_book")


@write
def nested_transactions():
    with transaction.atomic():
        with transaction.atomic():
            rename()
        with suppress(ZeroDivisionError), transaction.atomic():
            rename("Cy")
            raise ZeroDivisionError


@write
def manual_transaction():
    transaction.set_autocommit(False)
    rename()
    transaction.commit()
    transaction.set_autocommit(True)


@write
def switching_autocommit_back_on():
    transaction.set_autocommit(False)
    rename()
    if connection.vendor == "postgresql":  # the others commit by themselves
        transaction.commit()
    transaction.set_autocommit(True)


@write
def commit_hook_that_raises():
    with suppress(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        rename()


@write
def commit_hook_that_reads():
    seen = []
    with transaction.atomic():
        transaction.on_commit(lambda: seen.append(read()[0]["authors"]))
        rename()
    assert seen == [["Bo"]]


@write
def connecting_inside_an_execute_wrapper():
    fresh = connection.copy()
    with fresh.execute_wrapper(lambda execute, *args: execute(*args)):
        fresh.ensure_connection()
    with fresh.cursor() as cursor:
        cursor.execute("UPDATE library_author SET name = 'Bo'")
    fresh.close()


@write
def async_orm():
    async def edit():
        await Author.objects.acreate(name="Bo")
        await Book.objects.aupdate(title="Hail")

    asyncio.run(edit())


@write
def unseen_write_that_is_declared():
    with transaction.atomic():
        connection.connection.cursor().execute("UPDATE library_author SET name = 'Bo'")
        tables_changed(Author)


@pytest.mark.parametrize("change", WRITES, ids=lambda change: change.__name__)
def test_a_write_reaches_the_next_read(workers, before, change):
    writer, reader = workers
    writer(change)
    cached, actual, _ = reader(read)
    hits = reader(read)
    if change is schema_migration:
        writer(restore_view)
    assert cached == actual != before
    assert hits == (actual, actual, set())


def test_a_write_outdates_only_what_read_its_table(workers, before):
    writer, reader = workers
    writer(update_through_a_join)  # it names the authors too
    assert reader(read)[2] == {"books", "shelved", "view"}  # the novels' rows are the same


@no_write
def rollback():
    with suppress(ZeroDivisionError), transaction.atomic():
        rename()
        assert read()[0]["authors"] == ["Bo"]
        raise ZeroDivisionError


@no_write
def rollback_to_a_savepoint():
    with transaction.atomic():
        with transaction.atomic():
            rename()
            transaction.set_rollback(True)
        assert read()[2] == set()


@no_write
def manual_rollback():
    transaction.set_autocommit(False)
    rename()
    transaction.rollback()
    transaction.set_autocommit(True)


@no_write
def closing_in_a_transaction():
    with transaction.atomic():
        rename()
        connection.close()
    assert read()[2] == set()


@no_write
def locking_rows():
    with transaction.atomic():
        list(Author.objects.select_for_update())
        list(Author.objects.annotate(x=models.functions.Replace("name", models.Value("a"))))


@pytest.mark.parametrize("change", NOT_WRITES, ids=lambda change: change.__name__)
def test_what_is_not_committed_leaves_nothing_behind(workers, before, change):
    writer, reader = workers
    writer(change)
    assert reader(read) == writer(read) == (before, before, set())


def begin():
    transaction.set_autocommit(False)
    is_sqlite = connection.vendor == "sqlite"
    sql("BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    Shelf.objects.count()


def commit():
    transaction.commit()
    transaction.set_autocommit(True)


def forget():
    cache.delete_many(list(QUERIES))


def test_what_is_built_before_the_commit_is_outdated_by_it(workers, before):
    writer, reader = workers
    writer(begin)
    writer(rename)
    writer(forget)
    assert writer(read)[0]["authors"] == ["Bo"]
    assert reader(read)[0]["authors"] == ["Ann"]  # the writer's row was not stored
    assert writer(read)[0]["authors"] == ["Bo"]  # nor does the writer get the reader's
    writer(commit)
    assert reader(read)[0]["authors"] == ["Bo"]


def test_an_old_snapshot_is_not_stored_as_new(workers, before):
    writer, reader = workers
    reader(begin)
    writer(rename)
    assert reader(read)[0]["authors"] == ["Ann"]
    reader(commit)
    assert writer(read)[0]["authors"] == ["Bo"]


class DatabaseLog(logging.Handler):
    def emit(self, record):
        Shelf.objects.create(label="logged")


def rename_while_redis_is_away():
    logger = logging.getLogger("django_stampede")
    with (
        mock.patch.object(logger, "handlers", [DatabaseLog()]),
        mock.patch.object(cache.handle().store, "sync_ledger", side_effect=ConnectionError),
        transaction.atomic(),
    ):
        rename()


def test_logging_an_outage_to_the_database_fails_no_commit(workers, before):
    writer, reader = workers
    writer(rename_while_redis_is_away)
    eventually(lambda: reader(read)[0]["authors"] == ["Bo"])
    eventually(lambda: ("logged", None) in reader(read)[0]["shelved"])
