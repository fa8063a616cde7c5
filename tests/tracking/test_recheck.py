"""After a write, an entry whose queries give the same rows is kept."""

import zlib
from contextlib import contextmanager
from unittest import mock

import pytest
from django.contrib.auth.models import User
from django.db import connection, connections, transaction
from django.db.models import Count, Func, Window
from django.test.utils import CaptureQueriesContext, isolate_apps
from django.utils import timezone

from django_stampede import depends_on, tables_changed
from django_stampede.core import rebuild
from django_stampede.core.entry import Entry
from django_stampede.hooks import fields
from django_stampede.tracking import probes, recording, shapes
from tests.support.callers import Loader, never, results
from tests.support.databases import sql
from tests.support.explaining import explain
from tests.support.internals import wait_for_followers
from tests.support.site import is_hit, status, template
from tests.support.tracker import as_request, claims_held, ledger_keys, tables_read_by
from tests.support.tracking import Query, elsewhere, name, rename
from tests.tracking.library.models import Author, Book

pytestmark = pytest.mark.usefixtures("ann")
once = pytest.mark.parametrize("through", ["middleware"])
RECHECKED = "hit; detail=rechecked"


def annotate():
    """A write to every author, which `name` does not show."""
    Author.objects.update(note="seen")


@contextmanager
def after_the_probes(step):
    def run(suspects):
        is_same = probes.give_same_rows(suspects)
        step()
        return is_same

    with mock.patch.object(recording, "give_same_rows", run):
        yield


def runs_after_a_write(cache, callback):
    query = Query(callback)
    cache.remember("k", 60, query)
    annotate()
    cache.remember("k", 60, query)
    return query.runs


def test_a_page_is_kept_if_its_rows_are_the_same(site):
    view = site.page(lambda request: name())
    site.get()
    annotate()
    response = site.get()
    assert (status(response), response.content, view.runs) == (RECHECKED, b"Ann", 1)
    assert status(site.get()).startswith("hit; ttl=")
    rename()
    assert (site.get().content, view.runs) == (b"Bo", 2)


@once
def test_a_rechecked_page_is_still_only_for_its_audience(site):
    site.page(lambda request: f"{name()} {request.COOKIES.get('theme')}")
    site.get()
    annotate()
    assert site.visitor(theme="dark").get().content == b"Ann dark"


@once
def test_a_page_is_rechecked_with_the_queries_of_its_parts(site, cache):
    source = "{% load stampede %}{% cache_flexible 60 600 f %}{{ name }}{% endcache_flexible %}"
    context = {"name": lambda: cache.remember("name", 60, name)}
    template(source).render(context)
    site.page(lambda request: template(source).render(context, request))
    site.get()
    annotate()
    assert status(site.get()) == RECHECKED
    rename()
    assert site.get().content == b"Bo"


def test_only_the_queries_that_the_write_concerns_are_run(cache):
    cache.remember("k", 60, lambda: (name(), Book.objects.count()))
    annotate()
    with CaptureQueriesContext(connection) as queries:
        assert cache.remember("k", 60, never) == ("Ann", 1)
    assert ["library_author" in query["sql"] for query in queries] == [True]


def test_a_batch_is_rechecked_once(cache, flavoured):
    def names(keys):
        return dict.fromkeys(keys, name())

    cache = flavoured(cache)
    cache.remember_many(["a", "b"], 60, names)
    annotate()
    with mock.patch.object(probes, "_gives_same_rows", wraps=probes._gives_same_rows) as run:
        assert cache.remember_many(["a", "b"], 60, never) == {"a": "Ann", "b": "Ann"}
    assert run.call_count == 1
    rename()
    assert cache.remember_many(["a", "b"], 60, names) == {"a": "Bo", "b": "Bo"}


def test_a_query_that_entries_share_is_run_once_for_each_write(cache):
    for key in "abc":
        cache.remember(key, 60, name)
    annotate()
    with CaptureQueriesContext(connection) as queries:
        assert [cache.remember(key, 60, never) for key in "ab"] == ["Ann", "Ann"]
    assert len(queries) == 1
    rename()
    assert cache.remember("c", 60, name) == "Bo"


def test_a_shared_answer_does_not_cover_a_write_during_its_recheck(cache):
    for key in "ab":
        cache.remember(key, 60, name)
    annotate()
    with after_the_probes(lambda: elsewhere(rename).result()):
        cache.remember("a", 60, never)
    assert cache.remember("b", 60, name) == "Bo"


def test_an_answer_that_may_lack_the_write_is_not_shared(cache):
    query = Query()
    for key in "ab":
        cache.remember(key, 60, query)
    cache.handle().runtime.tracker.policy._replica_lags["default"] = 60
    annotate()
    for key in "ab":
        cache.remember(key, 60, query)
    assert query.runs == 4


def test_it_keeps_the_entrys_times_and_tags(cache, server):
    cache.flexible("k", (60, 600), name, tags="t")
    key = cache.make_key("k")
    server.expire(key, 100)
    before = Entry(server.get(key))
    annotate()
    cache.flexible("k", (60, 600), never, tags="t")
    after = Entry(server.get(key))
    assert after.tables_read.as_of > before.tables_read.as_of
    assert (after.stored_at, after.fresh_until) == (before.stored_at, before.fresh_until)
    assert 50 < server.ttl(key) <= 100
    cache.invalidate_tags("t")
    assert cache.get("k") is None


def test_callers_who_miss_together_share_one_recheck(cache):
    cache.remember("k", 60, name)
    annotate()
    spy = mock.patch.object(recording, "give_same_rows", wraps=probes.give_same_rows)
    with spy as run, claims_held(cache) as gate:
        callers = [elsewhere(cache.remember, "k", 60, never) for _ in range(4)]
        wait_for_followers(cache, "k", 3)
        gate.finish()
        assert results(callers) == ["Ann"] * 4
    assert run.call_count == 1


def test_a_write_during_a_recheck_is_not_covered_by_it(cache):
    cache.remember("k", 60, name)
    annotate()
    with after_the_probes(lambda: elsewhere(rename).result()):
        assert cache.remember("k", 60, never) == "Ann"
    assert cache.remember("k", 60, name) == "Bo"


def test_a_delete_during_a_recheck_wins(cache):
    cache.remember("k", 60, name)
    annotate()
    with after_the_probes(lambda: cache.delete("k")):
        cache.remember("k", 60, never)
    assert cache.get("k") is None


def test_an_invalidation_before_a_recheck_starts_is_seen(cache):
    cache.remember("k", 60, lambda: name() + " old", tags="t")
    annotate()
    with claims_held(cache) as gate:
        leader = elsewhere(lambda: cache.remember("k", 60, lambda: "new", tags="t"))
        gate.wait_until_running()
        cache.invalidate_tags("t")
        follower = elsewhere(lambda: cache.remember("k", 60, lambda: "new", tags="t"))
        wait_for_followers(cache, "k", 1)
        gate.finish()
        assert results([leader, follower]) == ["new", "new"]


def test_a_recheck_does_not_trust_rows_from_before_the_write(cache):
    query = Query()
    cache.remember("k", 60, query)
    cache.handle().runtime.tracker.policy._replica_lags["default"] = 60
    annotate()
    cache.remember("k", 60, query)
    assert query.runs == 2


def test_nor_is_its_result_for_a_caller_who_came_after_its_stamp(cache):
    """The leader's transaction keeps its snapshot, in which the rows are still the same."""
    cache.remember("k", 60, name)
    annotate()
    gate, recheck = Loader(held=True), rebuild.recheck
    answers_from_snapshot = [True]

    def held(*args):
        gate()
        return recheck(*args)

    def run(suspects):
        return answers_from_snapshot.pop() if answers_from_snapshot else False

    with (
        mock.patch.object(rebuild, "recheck", held),
        mock.patch.object(recording, "give_same_rows", run),
    ):
        leader = elsewhere(cache.remember, "k", 60, name)
        gate.wait_until_running()
        rename()
        follower = elsewhere(cache.remember, "k", 60, name)
        wait_for_followers(cache, "k", 1)
        gate.finish()
        assert results([leader, follower]) == ["Ann", "Bo"]


def test_none_is_run_with_writes_pending(cache):
    query = Query()
    cache.remember("k", 60, query)
    annotate()
    with transaction.atomic():
        Book.objects.update(title="Hail")
        cache.remember("k", 60, query)
    assert query.runs == 2


def test_what_the_view_read_before_forces_a_build(cache):
    def view():
        note = Author.objects.get().note
        return cache.remember("k", 60, lambda: name() + note)

    assert as_request(view)() == "Ann"
    annotate()
    assert as_request(view)() == "Annseen"


@pytest.mark.parametrize("is_in_the_text", [False, True])
def test_a_query_for_what_is_due_by_now_finds_a_new_row(cache, is_in_the_text):
    def joined():
        if is_in_the_text:
            now = connection.ops.adapt_datetimefield_value(timezone.now())
            return User.objects.extra(where=[f"date_joined <= '{now}'"]).count()
        return User.objects.filter(date_joined__lte=timezone.now()).count()

    assert cache.remember("k", 60, joined) == 0
    User.objects.create(username="new")
    assert cache.remember("k", 60, joined) == 1


def locking():
    with transaction.atomic():
        return list(Author.objects.select_for_update().values_list("name"))


@pytest.mark.parametrize(
    "callback",
    [
        lambda: (depends_on(Author), name()),
        lambda: sql("SELECT name FROM library_author"),
        lambda: (sql("PRAGMA case_sensitive_like = 0"), name()),
        lambda: list(Author.objects.values_list("name").iterator()),
        lambda: list(Author.objects.values_list("name").order_by("?")),
        locking,
    ],
)
def test_what_cannot_be_compared_is_built_again(cache, callback):
    assert runs_after_a_write(cache, callback) == 2


@pytest.mark.parametrize(
    "limit", ["probes.MAX_SECONDS", "probes.MAX_PROBES", "probes.MAX_BYTES", "selects.MAX_ROWS"]
)
def test_so_is_what_is_over_a_limit(cache, monkeypatch, limit):
    monkeypatch.setattr(f"django_stampede.tracking.{limit}", 0)
    assert runs_after_a_write(cache, name) == 2


def test_tables_changed_is_taken_at_its_word(cache):
    cache.remember("k", 60, name)
    tables_changed(Author)
    assert cache.remember("k", 60, lambda: "built") == "built"


def test_a_probe_runs_only_for_its_own_tenant(cache, monkeypatch):
    monkeypatch.setattr(connections["default"], "schema_name", "one", raising=False)
    assert runs_after_a_write(cache, name) == 1
    annotate()
    connection.schema_name = "other"
    assert cache.remember("k", 60, lambda: "built") == "built"


def test_sql_that_the_project_did_not_sign_is_not_run(cache, server):
    cache.remember("k", 60, name)
    key = cache.make_key("k")
    entry = Entry(server.get(key))
    signed = entry.tables_read.probes
    edited = zlib.compress(zlib.decompress(signed[32:]).replace(b"LIMIT 1", b"LIMIT 7"))
    tables_read = entry.tables_read._replace(probes=signed[:32] + edited)
    server.set(key, entry.rewritten(entry.payload, entry.flags, tables_read).raw)
    annotate()
    with CaptureQueriesContext(connection) as queries:
        assert cache.remember("k", 60, lambda: "built") == "built"
    assert len(queries) == 0


def test_an_error_counts_as_a_change_and_is_kept_to_a_savepoint(cache):
    def fail_once(execute, text, *args):
        if text.startswith("SELECT") and not failed:
            failed.append(text)
            text = "SELECT no_such_column"
        return execute(text, *args)

    failed = []
    query = Query()
    cache.remember("k", 60, query)
    annotate()
    with transaction.atomic(), CaptureQueriesContext(connection) as queries:
        with connection.execute_wrapper(fail_once):
            assert (cache.remember("k", 60, query), query.runs) == ("Ann", 2)
        assert any(each["sql"].startswith("ROLLBACK TO") for each in queries)


@once
def test_explain_cache_says_which_write_outdated_a_page(site, ann):
    def notes():
        return [cause["summary"] for cause in explain()["causes"] if cause["detail"] == "outdated"]

    site.page(lambda request: name())
    site.get()
    assert notes() == []
    ann.save(update_fields=["name"])
    assert notes() == ["The stored page was outdated by an UPDATE of library_author.name."]
    ann.save()
    assert notes() == [
        "The stored page was outdated by an UPDATE of a whole row of library_author, as by save()."
    ]
    Author.objects.create(name="Bo")
    assert notes() == ["The stored page was outdated by an INSERT into library_author."]


# Quiet columns


@once
@pytest.mark.parametrize("shown", ["username", "last_login"])
def test_a_quiet_column_counts_only_for_a_page_that_read_it(site, shown):
    user = User.objects.create(username="cy")
    site.page(lambda request: str(getattr(User.objects.get(), shown)))
    site.get()
    user.last_login = timezone.now()
    user.save()
    response = site.get()
    assert response.content.decode() == str(getattr(user, shown))
    assert is_hit(response) == (shown == "username")


@once
def test_it_counts_where_a_subclass_has_wrapped_its_attribute(site):
    """As django-model-utils' `FieldTracker` does."""
    fields.uninstall()
    with isolate_apps("tests.tracking.library"):

        class Member(User):
            class Meta:
                app_label = "library"
                proxy = True

    wrapped = Member.last_login
    Member.last_login = property(
        wrapped.__get__, lambda self, new: vars(self).update(last_login=new)
    )
    try:
        user = User.objects.create(username="cy")
        site.page(lambda request: str(Member.objects.get().last_login))
        site.get()
        user.last_login = timezone.now()
        user.save()
        assert site.get().content.decode() == str(user.last_login)
    finally:
        del Member.last_login


def test_it_always_counts_for_a_value(cache):
    user = User.objects.create(username="cy")
    cache.remember("k", 60, User.objects.get)
    user.last_login = timezone.now()
    user.save()
    assert cache.remember("k", 60, User.objects.get).last_login == user.last_login


def test_a_watched_attribute_still_works_as_djangos_does(cache):
    User.objects.create(username="cy", last_login=timezone.now())
    cache.remember("k", 60, User.objects.get)
    user = User.objects.defer("last_login").get()
    assert user.get_deferred_fields() == {"last_login"}
    assert user.last_login is not None
    user.last_login = None
    del user.last_login
    assert user.last_login is not None


# Marks


def is_plain_hit(cache):
    return cache.inspect("k").state == "fresh"


def test_a_write_to_other_rows_needs_no_recheck(cache, ann):
    other = Author.objects.create(name="Bo")
    cache.remember("k", 60, lambda: list(Author.objects.get(pk=ann.pk).book_set.all()))
    other.save()
    Author.objects.create(name="Cy")
    Book.objects.create(title="Hail", author=other)
    assert is_plain_hit(cache)
    Book.objects.create(title="Snow", author=ann)
    assert not is_plain_hit(cache)


def test_saving_a_row_with_another_foreign_key_needs_none_either(cache, ann):
    book = Book.objects.create(title="Hail", author=Author.objects.create(name="Bo"))
    cache.remember("k", 60, lambda: list(ann.book_set.order_by("title")[:5]))
    book.title = "Sleet"
    book.save()
    assert is_plain_hit(cache)
    book.author = ann
    book.save()
    assert not is_plain_hit(cache)


def test_nor_does_saving_a_row_with_another_label(cache, ann):
    cache.remember("k", 60, lambda: list(Author.objects.filter(name="Bo")))
    ann.save()
    assert is_plain_hit(cache)
    ann.name = "Bo"
    ann.save()
    assert not is_plain_hit(cache)


def test_a_save_by_a_release_whose_model_lacks_that_label_is_not_missed(cache, ann):
    def read():
        return cache.remember("k", 60, lambda: [a.name for a in Author.objects.filter(name="Bo")])

    other = Author.objects.create(name="Cy")
    assert read() == []
    ann.name = "Bo"
    with mock.patch.object(shapes, "is_label", return_value=False):
        shapes.forget_shapes()
        ann.save()
    shapes.forget_shapes()
    other.save()  # by this release, which must not hide it
    assert read() == ["Bo"]


@pytest.mark.parametrize(
    "read",
    [
        lambda books: list(books),
        lambda books: list(books[1:]),
        lambda books: books.count(),
        lambda books: list(books.values_list("title")),
        lambda books: [b.rank for b in books.annotate(rank=Window(Count("pk"))).reverse()[:1]],
        lambda books: [
            b.rank for b in books.annotate(rank=Func("title", function="COUNT")).reverse()
        ],
    ],
    ids=["returned", "offset", "count", "no key", "window", "undeclared aggregate"],
)
def test_a_saved_row_that_leaves_a_list_changes_it(cache, ann, read):
    def books():
        return read(ann.book_set.order_by("title"))

    Book.objects.create(title="Snow", author=ann)
    leaving = Book.objects.create(title="Hail", author=ann)
    before = cache.remember("k", 60, books)
    leaving.author = None
    leaving.save()
    assert cache.remember("k", 60, books) == books() != before


def test_a_write_of_no_rows_is_none(cache):
    cache.remember("k", 60, lambda: depends_on(Book))
    Book.objects.filter(title="None such").update(title="Hail")
    assert is_plain_hit(cache)


def test_a_write_runs_no_more_sql(cache, ann):
    cache.remember("k", 60, name)
    statements = []
    connection.connection.set_trace_callback(statements.append)
    try:
        ann.save()
    finally:
        connection.connection.set_trace_callback(None)
    assert len(statements) == 1


def test_an_earlier_releases_write_is_not_hidden_by_a_later_one_with_marks(cache, ann, server):
    other = Author.objects.create(name="Bo")
    cache.remember("k", 60, lambda: Author.objects.get(pk=ann.pk).name)
    _, ledger = ledger_keys(cache)
    stamp = int(server.zscore(ledger, "last")) + 1
    server.zadd(ledger, {"wlibrary_author": stamp, "last": stamp})
    other.save()
    assert not is_plain_hit(cache)
    assert server.zscore(ledger, "wlibrary_author") > stamp  # which is all that release reads


def test_an_undone_insert_counts_in_a_test_case(cache, ann):
    with transaction.atomic():
        connection.atomic_blocks[0]._from_testcase = True
        with transaction.atomic():
            added = Author.objects.filter(pk=Author.objects.create(name="Bo").pk)
            assert cache.remember("k", 60, lambda: len(added.all())) == 1
            transaction.set_rollback(True)
        assert cache.remember("k", 60, lambda: len(added.all())) == 0


def test_the_ledger_is_bounded_and_has_no_marks_for_unread_tables(cache, server, monkeypatch):
    monkeypatch.setattr("django_stampede.tracking.marks.BUCKETS", 4)
    cache.remember("k", 60, name)
    for number in range(20):
        author = Author.objects.create(name=str(number))
        author.save(update_fields=["note"])
        Book.objects.create(title="Hail", author=author)
    members = [each.decode() for each in server.zrange(ledger_keys(cache)[1], 0, -1)]
    marks = {each.removeprefix("wlibrary_author\t") for each in members if "\t" in each}
    of_the_model = {mark for mark in marks if mark[0] == "&"}
    assert marks - of_the_model == {"#0", "#1", "#2", "#3", ".note", "+", "~", "!"}
    assert len(of_the_model) == 1
    assert tables_read_by(cache, "k").marks
