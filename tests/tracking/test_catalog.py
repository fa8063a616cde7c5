"""What the database does by itself after one process's write reaches the next read in another."""

import logging
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
from django.apps.registry import Apps
from django.core.cache import cache
from django.core.management import call_command
from django.db import IntegrityError, connection, models, transaction
from django.db.models.signals import pre_migrate
from django.test.utils import CaptureQueriesContext

from django_stampede import tables_changed
from django_stampede.runtime.primitives import clock
from django_stampede.tracking import databases
from django_stampede.tracking.copies import schema_changed
from django_stampede.tracking.schema import current_schema
from django_stampede.tracking.vendors import vendor_named
from tests.support.databases import sql, vendor_of
from tests.support.tracking import name, rename, title
from tests.tracking.library.models import Author, Book, Legacy, Series, Shelf, Title

QUERIES = {
    "name": name,
    "title": title,
    "shelves": lambda: sorted(Shelf.objects.values_list("label", flat=True)),
    "series": lambda: Series.objects.count(),
    "view": lambda: list(Title.objects.values_list("title", flat=True)),
    "legacy": lambda: list(Legacy.objects.values_list("owner_id", flat=True)),
}
RETITLE = "UPDATE library_book SET title = 'Hail'"
# The statements that undo what a test has added to the schema.
undo = []


def read():
    """The queries that were no plain hit. Each must give what the database has."""
    ran = set()
    for key, query in QUERIES.items():
        if cache.inspect(key).state == "missing":
            ran.add(key)
        assert cache.remember(key, 600, query) == query(), key
    return ran


def create(statement, drop):
    sql(statement)
    undo.append(drop)


def start():
    finish()
    create(
        "CREATE TABLE library_legacy (id integer PRIMARY KEY, owner_id integer, FOREIGN KEY "
        "(owner_id) REFERENCES library_series (id) ON DELETE CASCADE ON UPDATE CASCADE)",
        "DROP TABLE library_legacy",
    )
    Book.objects.create(title="Rain", author=Author.objects.create(name="Ann"))
    Legacy.objects.create(id=1, owner=Series.objects.create(id=1))


def finish():
    while undo:
        sql(undo.pop())
    for model in (Book, Author, Shelf, Series):
        model.objects.all().delete()


def add_trigger(event, table, body, name="t"):
    head = f"CREATE TRIGGER {name} {event} ON {table} FOR EACH ROW"
    if connection.vendor == "postgresql":
        add_function(f"{name}_body", f"{body}; RETURN NEW", returns="trigger")
        create(f"{head} EXECUTE FUNCTION {name}_body()", f"DROP TRIGGER {name} ON {table}")
    else:
        create(f"{head} BEGIN {body}; END", f"DROP TRIGGER {name}")


def add_function(name, body, returns="integer"):
    code = f"BEGIN {body}; END"
    if connection.vendor == "postgresql":
        code = f"LANGUAGE plpgsql AS $$ {code} $$"
    create(f"CREATE FUNCTION {name}() RETURNS {returns} {code}", f"DROP FUNCTION {name}")


def reread_catalog():
    schema_changed.advance(clock())


@pytest.fixture
def outdated_by(workers):
    """Sets the scene with DDL, makes a change, and gives the queries that had to run again."""
    writer, reader = workers
    writer(start)

    def outdated_by(change, *ddl):
        for step in ddl:
            writer(*step)
        reader(read)
        assert reader(read) == set()
        writer(*change if isinstance(change, tuple) else (change,))
        return reader(read)

    yield outdated_by
    writer(finish)


def only_on(workers, *vendors):
    if workers[0](vendor_of) not in vendors:
        pytest.skip("this database does not have that")


def test_views_and_unmanaged_tables_are_outdated_only_by_their_own_writes(outdated_by):
    assert outdated_by(rename) == {"name"}
    assert outdated_by((sql, RETITLE)) == {"title", "view"}


def test_a_trigger_is_followed_for_its_event_only(outdated_by):
    trigger = add_trigger, "AFTER UPDATE", "library_author", RETITLE
    assert outdated_by(add_an_author, trigger) == {"name"}
    assert outdated_by(rename_ann) == {"name", "title", "view"}


def add_an_author():
    Author.objects.create(name="Cy")


def rename_ann():
    Author.objects.filter(name="Ann").update(name="Bo")


def add_column(table, name, definition):
    alter = f"ALTER TABLE {table}"
    create(f"{alter} ADD COLUMN {name} {definition}", f"{alter} DROP COLUMN {name}")


def add_search_column():
    kind = "VIRTUAL" if connection.vendor == "sqlite" else "STORED"
    add_column("library_book", "words", f"varchar(50) GENERATED ALWAYS AS (lower(title)) {kind}")


def search():
    found = Book.objects.extra(where=["words = 'hail'"])
    return cache.remember("search", 600, lambda: [book.title for book in found])


def save_title(update_fields):
    book = Book.objects.get()
    book.title = "Hail"
    book.save(update_fields=update_fields)


@pytest.mark.parametrize("update_fields", [None, ["title"]])
def test_a_generated_column_that_no_model_has_is_followed(workers, outdated_by, update_fields):
    writer, reader = workers
    writer(add_search_column)
    assert reader(search) == []
    writer(save_title, update_fields)
    assert reader(search) == ["Hail"]


def hail_by_ann():
    found = Book.objects.filter(author=Author.objects.get(), title="Hail")
    return cache.remember("hail", 600, lambda: [book.title for book in found])


def save_as_the_release_before_the_foreign_key():
    class Earlier(models.Model):
        title = models.CharField(max_length=50)

        class Meta:
            apps = Apps()
            app_label = "library"
            db_table = "library_book"

        def __str__(self):
            return self.title

    with mock.patch.dict(current_schema().models, library_book=Earlier):
        reread_catalog()
        Earlier(pk=Book.objects.get().pk, title="Hail").save()
    reread_catalog()


def test_so_is_a_save_by_a_release_whose_model_lacks_a_column(workers, outdated_by):
    writer, reader = workers
    assert reader(hail_by_ann) == []
    writer(save_as_the_release_before_the_foreign_key)
    assert reader(hail_by_ann) == ["Hail"]


def test_a_trigger_sets_off_other_triggers_and_cascades(outdated_by):
    first = add_trigger, "AFTER UPDATE", "library_author", RETITLE
    second = add_trigger, "AFTER UPDATE", "library_book", "DELETE FROM library_series", "u"
    assert outdated_by(rename, first, second) == QUERIES.keys() - {"shelves"}


def upsert():
    unique = {"unique_fields": ["name"]} if connection.vendor != "mysql" else {}
    authors = [Author(name="Ann", note="new")]
    Author.objects.bulk_create(authors, update_conflicts=True, update_fields=["note"], **unique)


def test_an_upsert_sets_off_an_update_trigger(outdated_by):
    trigger = add_trigger, "AFTER UPDATE", "library_author", RETITLE
    assert outdated_by(upsert, trigger) == {"name", "title", "view"}


def test_a_trigger_that_cannot_be_followed_counts_for_all_tables(workers, outdated_by):
    only_on(workers, "postgresql")
    body = "EXECUTE 'UPDATE library_' || 'book SET title = ''Hail'''"
    trigger = add_trigger, "AFTER UPDATE", "library_author", body
    assert outdated_by(rename, trigger) == QUERIES.keys()


def add_full_text_index():
    if connection.vendor == "sqlite":  # as Wagtail's search has it
        create("CREATE VIRTUAL TABLE words USING fts5(name)", "DROP TABLE words")
        body = "INSERT INTO words(name, rowid) VALUES (NEW.name, NEW.id)"
        add_trigger("AFTER UPDATE", "library_author", body)
        return
    create("ALTER TABLE library_author ADD words tsvector", "ALTER TABLE library_author DROP words")
    create(
        "CREATE TRIGGER t BEFORE UPDATE ON library_author FOR EACH ROW "
        "EXECUTE FUNCTION tsvector_update_trigger(words, 'pg_catalog.english', name)",
        "DROP TRIGGER t ON library_author",
    )
    add_trigger("BEFORE UPDATE", "library_author", "NEW.words := to_tsvector(NEW.name)", "u")


def count_a_visit():
    Author.objects.update(visits=1)


def test_a_full_text_trigger_costs_no_hits(workers, outdated_by):
    only_on(workers, "sqlite", "postgresql")
    assert outdated_by(count_a_visit, (add_full_text_index,)) == set()


def rename_at_each_update():
    if connection.vendor == "sqlite":
        add_trigger("AFTER UPDATE", "library_author", "UPDATE library_author SET name = 'Bo'")
    else:
        assignment = "SET NEW.name = 'Bo'" if connection.vendor == "mysql" else "NEW.name := 'Bo'"
        add_trigger("BEFORE UPDATE", "library_author", assignment)


def test_an_ignored_field_counts_if_a_trigger_sets_another(outdated_by):
    assert outdated_by(count_a_visit) == set()
    assert outdated_by(count_a_visit, (rename_at_each_update,)) == {"name"}


def delete_the_series():
    Series.objects.all().delete()


def renumber_the_series():
    Series.objects.update(id=2)


@pytest.mark.parametrize("change", [delete_the_series, renumber_the_series])
def test_a_foreign_keys_action_is_followed(outdated_by, change):
    assert outdated_by(change) == {"series", "legacy"}


def delete_unseen_and_say_so():
    with databases.unannounced():
        connection.connection.cursor().execute("DELETE FROM library_series")
    tables_changed(Series)


def test_a_declared_write_is_followed_too(outdated_by):
    assert outdated_by(delete_unseen_and_say_so) == {"series", "legacy"}


def update_through_the_view():
    Title.objects.update(title="Hail")


def test_a_write_through_a_view_counts_for_its_table(workers, outdated_by):
    ddl = [(add_trigger, "INSTEAD OF UPDATE", "library_title", RETITLE)]
    ddl = ddl if workers[0](vendor_of) == "sqlite" else []
    assert outdated_by(update_through_the_view, *ddl) == {"title", "view"}


def call_retitle():
    with connection.cursor() as cursor:
        cursor.callproc("retitle")


def test_a_function_that_writes_in_a_select_is_followed(workers, outdated_by):
    only_on(workers, "postgresql", "mysql")
    inner = add_function, "retitle", f"{RETITLE}; RETURN 1"
    outer = add_function, "tidy", "RETURN retitle()"
    harmless = add_function, "how_many", "RETURN (SELECT count(*) FROM library_book)"
    assert outdated_by((sql, "SELECT tidy()"), inner, outer, harmless) == {"title", "view"}
    assert outdated_by((sql, "SELECT how_many()")) == set()


def add_procedure():
    if connection.vendor == "mysql":
        create(f"CREATE PROCEDURE retitle() {RETITLE}", "DROP PROCEDURE retitle")
    else:
        add_function("retitle", f"{RETITLE}; RETURN 1")


def test_callproc_is_seen(workers, outdated_by):
    only_on(workers, "postgresql", "mysql")
    assert outdated_by(call_retitle, (add_procedure,)) >= {"title", "view"}


def remembered(query):
    """What the cache gives for this SQL, and whether that was a hit."""
    runs = []
    return cache.remember(query, 600, lambda: runs.append(1) or sql(query)[0][0]), not runs


def test_a_view_with_no_model_follows_every_write(workers, outdated_by):
    writer, reader = workers
    writer(create, "CREATE VIEW names AS SELECT name FROM library_author", "DROP VIEW names")
    query = "SELECT * FROM names"
    assert [reader(remembered, query) for _ in "12"] == [("Ann", False), ("Ann", True)]
    writer(rename)
    assert reader(remembered, query) == ("Bo", False)


def test_so_does_a_stored_function_that_another_process_has_just_added(workers, outdated_by):
    only_on(workers, "postgresql", "mysql")
    writer, reader = workers
    reader(read)
    writer(add_function, "how_many", "RETURN (SELECT count(*) FROM library_author)")
    query = "SELECT how_many()"
    assert [reader(remembered, query) for _ in "12"] == [(1, False), (1, True)]
    writer(add_an_author)
    assert reader(remembered, query) == (2, False)


def name_through_a_temporary_table():
    def load():
        sql("CREATE TEMPORARY TABLE copied AS SELECT name FROM library_author")
        try:
            return sql("SELECT name FROM copied")[0][0]
        finally:
            with databases.unannounced():  # or this DDL would outdate the result by itself
                connection.connection.cursor().execute("DROP TABLE copied")

    return cache.remember("copied", 600, load), cache.inspect("copied").tables


def test_what_a_temporary_table_was_filled_from_counts(workers, outdated_by):
    writer, reader = workers
    assert reader(name_through_a_temporary_table) == ("Ann", ("(any table)", "library_author"))
    writer(rename)
    assert reader(name_through_a_temporary_table)[0] == "Bo"


def test_a_trigger_that_another_process_has_just_added_is_not_missed(workers, outdated_by):
    writer, reader = workers
    reader(rename, "Ann")  # it has read the catalog
    writer(add_trigger, "AFTER UPDATE", "library_author", RETITLE)
    writer(read)
    reader(rename)
    assert writer(read) >= {"title"}
    reader(rename, "Cy")  # by now it has read it again
    assert writer(read) == {"name", "title", "view"}


def add_trigger_as_another_program():
    with mock.patch("django_stampede.hooks.events.statement_running", []):
        add_trigger("AFTER UPDATE", "library_author", RETITLE)


def rename_a_minute_later():
    later = clock() + databases.CATALOG_LIFETIME
    with (
        mock.patch("django_stampede.tracking.observer.clock", lambda: later),
        mock.patch("django_stampede.tracking.databases.clock", lambda: later),
    ):
        rename()
    databases._catalogs.clear()  # they are from the future
    connection.close()


def test_one_that_another_program_added_is_found_within_a_minute(outdated_by):
    ran = outdated_by(rename_a_minute_later, (add_trigger_as_another_program,))
    assert ran == {"name", "title", "view"}


@contextmanager
def readings(fail=False):
    """Gives a list with an item for each time that the catalog is read."""
    vendor, seen = vendor_named(connection.vendor), []
    fill = vendor.fill

    def counted(catalog, select):
        seen.append(catalog)
        return select("SELECT * FROM no_such_table") if fail else fill(catalog, select)

    reread_catalog()
    with mock.patch.object(vendor, "fill", counted):
        yield seen
    reread_catalog()


def write_twice_and_count():
    with readings() as seen, CaptureQueriesContext(connection) as queries:
        rename("Bo")
        rename("Cy")
    return len(seen), len(queries)


def test_it_is_read_once_and_past_djangos_count_of_queries(workers, outdated_by):
    assert workers[0](write_twice_and_count) == (1, 2)


def write_while_it_cannot_be_read():
    logger = logging.getLogger("django_stampede")
    with (
        readings(fail=True) as seen,
        mock.patch.object(logger, "warning") as warning,
        transaction.atomic(),
    ):
        rename()
        Shelf.objects.create(label="after")
    assert (len(seen), warning.call_count, name(), Shelf.objects.count()) == (1, 1, "Bo", 1)


def test_if_it_cannot_be_read_the_transaction_goes_on_and_outdates_all(outdated_by):
    assert outdated_by(write_while_it_cannot_be_read) == QUERIES.keys()


def fail_in_a_savepoint_then_write():
    with readings(), transaction.atomic():
        with suppress(IntegrityError), transaction.atomic():
            Author.objects.create(name="Ann")
        sql(RETITLE)


def test_a_first_write_that_fails_does_not_keep_it_from_being_read(outdated_by):
    assert outdated_by(fail_in_a_savepoint_then_write) == {"title", "view"}


def declare_with_autocommit_off():
    transaction.set_autocommit(False)
    with readings() as seen:
        tables_changed(Author)
        transaction.set_autocommit(True)  # PostgreSQL refuses that inside a transaction
    assert len(seen) == 1


def test_reading_it_leaves_no_transaction_open(outdated_by):
    assert outdated_by(declare_with_autocommit_off) == {"name"}


def migrate_and_count():
    def many_migrations(app_config, **kwargs):
        for _ in range(5) if app_config.label == "library" else ():
            sql("CREATE TABLE scratch (id integer)")
            sql("INSERT INTO scratch VALUES (1)")
            sql("DROP TABLE scratch")

    pre_migrate.connect(many_migrations)
    with readings() as seen:
        rename()
        call_command("migrate", verbosity=0)
        during = len(seen)
        rename()
    pre_migrate.disconnect(many_migrations)
    return during, len(seen)


def test_migrate_does_not_read_it_after_each_step(workers, outdated_by):
    assert workers[0](migrate_and_count) == (1, 2)
