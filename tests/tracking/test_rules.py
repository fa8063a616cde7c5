"""Which writes count, and who may be given what."""

import sqlite3

import pytest
from asgiref.sync import async_to_sync
from django.apps import apps
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.core.cache import caches
from django.db import connection, models, transaction
from django.db.models import F

from django_stampede import atables_changed, depends_on, tables_changed
from django_stampede.tracking.statements import forget_statements
from tests.support.callers import never
from tests.support.internals import wait_for_followers
from tests.support.tracker import claims_held
from tests.support.tracking import Query, elsewhere, name, rename, retitle, title
from tests.tracking.library.models import Author, Book, Loan, Novel, Shelf, Title


def is_outdated_by(cache, write, query=name):
    cache.refresh("k", 60, query)
    write()
    return not cache.has_key("k")


def test_an_ignored_field_covers_an_update_that_sets_nothing_else(configure, ann):
    cache, authors = configure(TRACK={"IGNORE": ["library.Author.visits"]}), Author.objects
    assert not is_outdated_by(cache, lambda: authors.filter(name="Ann").update(visits=F("pk") + 1))
    assert not is_outdated_by(cache, lambda: ann.save(update_fields=["visits"]))
    assert not is_outdated_by(cache, lambda: authors.bulk_update([ann], ["visits"]))
    assert is_outdated_by(cache, lambda: authors.update(visits=1, note="x"))
    assert is_outdated_by(cache, ann.save)


def test_an_inherited_field_is_ignored_in_its_own_table(configure, ann):
    cache, novel = configure(TRACK={"IGNORE": ["library.Novel.title"]}), Novel.objects.create()
    assert not is_outdated_by(cache, lambda: novel.save(update_fields=["title"]), title)


@pytest.mark.parametrize("label", ["library", "library.Book", "library.book"])
def test_ignored_apps_and_models(configure, ann, label):
    cache = configure(TRACK={"IGNORE": [label]})
    assert not is_outdated_by(cache, retitle, lambda: (title(), User.objects.count()))
    assert cache.inspect("k").tables == ("auth_user",)
    assert is_outdated_by(cache, rename) == (label != "library")


def test_logging_in_outdates_nothing(cache, ann, client):
    user = User.objects.create(username="ann")

    def query():
        depends_on(Title)  # which follows every write that counts
        return User.objects.count(), Session.objects.count()

    assert not is_outdated_by(cache, lambda: client.force_login(user), query)
    assert is_outdated_by(cache, lambda: Shelf.objects.create(), query)


def test_the_shortest_lag_of_the_changed_tables_counts(configure, ann):
    cache = configure(TRACK={"MAX_LAG": {"library.Book": 0, "*": 30}})
    assert not is_outdated_by(cache, rename, lambda: (name(), title()))
    assert cache.inspect("k").outdated_by == ("library_author",)
    assert is_outdated_by(cache, retitle, lambda: (name(), title()))
    cache.refresh("k", 60, name, max_lag=0)
    rename()
    assert not cache.has_key("k")


def test_what_a_replica_gave_soon_after_a_write_is_not_kept(configure, ann):
    for lag, is_kept in ((0, True), (60, False)):
        cache = configure(TRACK={"REPLICA_LAG": {"default": lag}})
        rename()
        assert is_outdated_by(cache, lambda: None) != is_kept


def test_a_callback_that_writes_what_it_reads_is_named_once(cache, ann, caplog):
    def count_visit():
        Book.objects.update(title=title())

    for _ in range(3):
        cache.remember("k", 60, count_visit)
    (message,) = caplog.messages
    assert "'k' wrote to the table library_book" in message
    assert "add 'library.Book.title' to TRACK[\"IGNORE\"]" in message


def test_a_write_is_not_a_read(cache, ann):
    cache.remember("k", 60, lambda: (name(), retitle()))
    assert cache.inspect("k").tables == ("library_author",)


def test_a_test_case_counts_as_autocommit_and_its_rollback_as_a_write(cache, db):
    Author.objects.create(name="Ann")
    cache.remember("k", 60, name)
    assert cache.remember("k", 60, never) == "Ann"
    with transaction.atomic():
        rename()
        assert cache.remember("k", 60, name) == "Bo"
        transaction.set_rollback(True)
    assert cache.remember("k", 60, name) == "Ann"


def test_one_test_case_leaves_nothing_for_the_next(cache, transactional_db):
    from django.test import TestCase

    class First(TestCase):
        def runTest(self):
            Author.objects.create(name="Ann")
            cache.remember("k", 60, name)
            assert cache.remember("k", 60, never) == "Ann"

    atomics = First._enter_atomics()
    First().runTest()
    First._rollback_atomics(atomics)
    assert cache.remember("k", 60, name) is None


def test_a_task_inside_a_transaction_sees_its_writes(cache, ann):
    cache.remember("k", 60, name)
    with transaction.atomic():
        rename()
        assert async_to_sync(cache.aremember)("k", 60, name) == "Bo"


@pytest.mark.parametrize("fails", [False, True])
def test_a_follower_gets_nothing_of_an_open_transaction(cache, ann, fails):
    def load():
        if name() == "Bo" and fails:
            raise LookupError
        return "uncommitted"

    def edit():
        with transaction.atomic():
            rename()
            try:
                return cache.remember("k", 60, load, error_ttl=60)
            finally:
                transaction.set_rollback(True)

    with claims_held(cache) as claim:
        editor = elsewhere(edit)
        claim.wait_until_running()
        follower = elsewhere(cache.remember, "k", 60, lambda: "her own")
        wait_for_followers(cache, "k", 1)
        claim.finish()
    assert follower.result() == "her own"
    assert bool(editor.exception()) == fails


def test_a_transaction_takes_no_result_that_lacks_its_writes(cache, ann):
    query = Query(held=True)
    leader = elsewhere(cache.remember, "k", 60, query)
    query.wait_until_running()

    def edit():
        with transaction.atomic():
            rename()
            return cache.remember("k", 60, name)

    editor = elsewhere(edit)
    wait_for_followers(cache, "k", 1)
    query.finish()
    assert (leader.result(), editor.result()) == ("Ann", "Bo")


def test_a_declared_write_waits_for_the_commit(cache, ann):
    cache.remember("k", 60, name)
    with transaction.atomic():
        tables_changed(Author)
        assert elsewhere(cache.get, "k").result() == "Ann"
    assert cache.get("k") is None
    assert is_outdated_by(cache, lambda: async_to_sync(atables_changed)(Author))


def test_a_part_may_be_in_another_tracked_cache(settings, cache, ann):
    first = settings.CACHES["default"]
    settings.CACHES = {
        "default": first,
        "parts": {**first, "KEY_PREFIX": first["KEY_PREFIX"] + "2"},
    }
    whole = Query(lambda: caches["parts"].remember("part", 60, name))
    whole()
    assert [caches["default"].remember("k", 60, whole) for _ in range(2)] == ["Ann"] * 2
    assert whole.runs == 2
    rename()
    assert caches["default"].remember("k", 60, whole) == "Bo"


@pytest.mark.parametrize("function", [depends_on, tables_changed])
def test_what_is_not_a_model_is_refused(function):
    with pytest.raises(TypeError, match="not a QuerySet"):
        function(Author.objects.all())
    with pytest.raises(LookupError, match="Nope"):
        function("library.Nope")


def test_an_ignored_field_counts_if_a_generated_one_is_computed_from_it(configure, ann):
    cache = configure(TRACK={"IGNORE": ["library.Loan.days", "library.Loan.reminders"]})
    Loan.objects.create()
    assert cache.remember("k", 60, lambda: Loan.objects.get().is_late) is False
    Loan.objects.update(reminders=1)
    assert cache.get("k") is False
    Loan.objects.update(days=20)
    assert cache.get("k") is None


def test_a_generated_field_may_name_the_column_in_a_template(cache, ann, monkeypatch):
    by_hand = models.Func(template="days > 14")
    monkeypatch.setattr(Loan._meta.get_field("is_late"), "expression", by_hand)
    forget_statements()
    loan = Loan.objects.create(days=0)
    late = Loan.objects.filter(is_late=True)
    assert cache.remember("k", 60, late.count) == 0
    loan.days = 20
    loan.save(update_fields=["days"])
    assert cache.remember("k", 60, late.count) == 1


def test_a_model_whose_app_is_not_installed_is_followed(cache, ann):
    class Stray(models.Model):
        class Meta:
            app_label = "not_installed"

        def __str__(self):
            return "stray"

    try:
        with connection.schema_editor() as editor:
            editor.create_model(Stray)
        assert cache.remember("k", 60, Stray.objects.count) == 0
        rename()
        assert cache.get("k") == 0
        Stray.objects.create()
        assert cache.get("k") is None
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(Stray)
        del apps.all_models["not_installed"]


def test_a_query_with_an_escape_and_a_semicolon_is_an_ordinary_read(cache, ann):
    def matching():
        return Author.objects.filter(name__contains="n").extra(where=["note <> ';'"]).count()

    cache.remember("title", 60, title)
    assert cache.remember("k", 60, matching) == 1
    assert cache.get_many(["k", "title"]) == {"k": 1, "title": "Rain"}
    rename()
    assert cache.remember("k", 60, matching) == 0


def test_the_cursor_that_execute_returns_is_still_the_drivers(ann):
    with connection.cursor() as cursor:
        insert = "INSERT INTO library_author (name, visits, note) VALUES (%s, 0, ''), (%s, 0, '')"
        returned = cursor.execute(f"{insert} RETURNING name", ["Bo", "Cy"])
        assert isinstance(returned, sqlite3.Cursor)
        assert (next(returned), list(cursor)) == (("Bo",), [("Cy",)])
        assert next(cursor.execute("SELECT count(*) FROM library_author")) == (3,)
