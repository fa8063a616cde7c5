"""Tracked values, sync and async, on each store and topology."""

import asyncio
import contextvars
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_stampede import RebuildFailed, depends_on, memoize, tables_changed, untracked
from django_stampede.testing import capture_refreshes
from tests.support.callers import never
from tests.support.internals import wait_for_followers
from tests.support.params import EVERY_STORE
from tests.support.tracking import Query, elsewhere, name, rename, retitle, title
from tests.tracking.library.models import Author, Book

AUTHORS, BOOKS = "library_author", "library_book"
pytestmark = pytest.mark.usefixtures("ann")


@pytest.fixture(params=EVERY_STORE)
def deployment(request, deploy):
    return deploy(request.param)


@pytest.fixture
def outer(cache, flavoured):
    """The cache for the outermost call. Callbacks are sync, and use `cache`."""
    return flavoured(cache)


@pytest.mark.parametrize(("method", "ttl"), [("remember", 60), ("flexible", (60, 600))])
def test_a_write_costs_one_rebuild(outer, method, ttl):
    query, fetch = Query(), getattr(outer, method)
    assert [fetch("k", ttl, query), fetch("k", ttl, query)] == ["Ann", "Ann"]
    retitle()
    assert (fetch("k", ttl, query), query.runs) == ("Ann", 1)
    rename()
    assert [fetch("k", ttl, query), fetch("k", ttl, query), query.runs] == ["Bo", "Bo", 2]


def test_every_way_of_reading_sees_an_outdated_entry_as_missing(outer):
    outer.refresh("k", 60, lambda: (name(), title()), tags="t")
    info = outer.inspect("k")
    assert (info.state, info.tables, info.outdated_by) == ("fresh", (AUTHORS, BOOKS), ())
    assert outer.get("k") == ("Ann", "Rain")
    retitle()
    info = outer.inspect("k")
    assert (info.state, info.tables, info.outdated_by) == ("missing", (AUTHORS, BOOKS), (BOOKS,))
    assert (outer.get("k"), outer.get_many(["k"]), outer.has_key("k")) == (None, {}, False)


def test_an_entry_stays_tracked_when_it_is_changed_in_place(outer):
    assert outer.remember("k", 60, Author.objects.count) == 1
    assert outer.incr("k") == 2
    assert outer.mark_stale("k")
    assert outer.get("k") == 2
    rename()
    assert outer.get("k") is None


def test_batches(outer):
    query = Query(lambda keys: dict.fromkeys(keys, name()))
    outer.remember_many(["a"], 60, query)
    assert outer.remember_many(["a", "b"], 60, query) == {"a": "Ann", "b": "Ann"}
    rename()
    assert outer.remember_many(["a", "b"], 60, query) == {"a": "Bo", "b": "Bo"}
    assert query.calls == [(["a"],), (["b"],), (["a", "b"],)]


def test_what_is_not_tracked(outer):
    outer.get_or_set("a", name)
    outer.put("b", name(), 60)
    outer.remember("c", 60, name, track=False)
    outer.remember("d", 60, untracked()(name))
    outer.remember("e", 60, lambda: "Ann")
    rename()
    assert [outer.remember(key, 60, never) for key in "abcde"] == ["Ann"] * 5


def test_memoize(flavour):
    async def aname():
        return (await Author.objects.afirst()).name

    tracked, exempt = (
        memoize(60, track=track, key=lambda track=track: track)(
            aname if flavour == "async" else name
        )
        for track in (True, False)
    )
    call = (lambda f: async_to_sync(f)()) if flavour == "async" else (lambda f: f())
    assert [call(tracked), call(exempt)] == ["Ann", "Ann"]
    rename()
    assert [call(tracked), call(exempt)] == ["Bo", "Ann"]


def test_declared_reads_and_writes(outer, ann):
    query = Query(lambda: depends_on(ann, "library.Book"))
    outer.remember("k", 60, query)
    for model in (Author, Book):
        tables_changed(model)
        outer.remember("k", 60, query)
        outer.remember("k", 60, query)
    assert query.runs == 3


def test_a_lazy_queryset_is_tracked(outer):
    outer.remember("k", 60, lambda: Author.objects.all())
    rename()
    assert [a.name for a in outer.remember("k", 60, lambda: Author.objects.all())] == ["Bo"]


def test_a_write_during_the_callback_outdates_its_result(outer):
    def overtaken():
        old = name()
        elsewhere(rename).result()
        return old

    assert outer.remember("k", 60, overtaken) == "Ann"
    assert outer.remember("k", 60, name) == "Bo"


def test_a_dropped_task_that_is_collected_during_a_callback_hides_no_reads(cache):
    async def task():
        with untracked():
            await asyncio.sleep(0)

    contextvars.Context().run((dropped := task()).send, None)
    cache.remember("k", 60, lambda: dropped.close() or name())
    rename()
    assert cache.remember("k", 60, name) == "Bo"


def missing_author():
    return Author.objects.filter(name="Bo").values_list("name", flat=True).first()


@pytest.mark.parametrize("outcome", ["value", "error", "left out"])
def test_a_follower_who_came_after_the_write_gets_nothing_from_before_it(outer, cache, outcome):
    found = Query(missing_author, held=True)

    def load(keys):
        if (author := found()) is None and outcome == "error":
            raise LookupError
        return {} if author is None and outcome == "left out" else {"k": author}

    first = elsewhere(outer.remember_many, ["k"], 60, load)
    found.wait_until_running()
    rename()
    second = elsewhere(outer.remember_many, ["k"], 60, load)
    wait_for_followers(cache, "k", 1)
    found.finish()
    first.exception()
    assert second.result() == {"k": "Bo"}


def test_an_entry_that_shows_a_remembered_error_ends_with_it(outer, cache, stopped_clock):
    def part():
        with suppress(Author.DoesNotExist, RebuildFailed):
            return cache.remember("part", 600, lambda: Author.objects.get(name="Bo"), error_ttl=30)

    part()
    whole = Query(lambda: str(part()))
    assert [outer.remember("k", 600, whole) for _ in range(2)] == ["None"] * 2
    assert whole.runs == 1
    rename()
    cache.delete("part")  # the error lapses on Redis' clock, which is not stopped
    stopped_clock.tick(31)
    assert outer.remember("k", 600, whole) == "Bo"


def test_an_entry_takes_on_its_parts_tables(outer, cache):
    whole = Query(lambda: (cache.remember("part", 60, name), title()))
    cache.remember("part", 60, name)
    retitle()  # after the part's fence, which must not make the whole look outdated
    assert [outer.remember("k", 60, whole) for _ in range(2)] == [("Ann", "Hail")] * 2
    assert whole.runs == 1
    rename()
    assert outer.remember("k", 60, whole) == ("Bo", "Hail")


def test_a_lag_serves_then_refreshes_then_ends(configure, flavoured, stopped_clock):
    cache, query = flavoured(configure(TRACK={"MAX_LAG": {"library.Author": 30}})), Query()
    for key in "ab":
        cache.remember(key, 600, query)
    rename()
    with capture_refreshes() as refreshes:
        stopped_clock.tick(14)
        assert (cache.remember("a", 600, query), refreshes) == ("Ann", [])
        stopped_clock.tick(2)
        assert cache.remember("a", 600, query) == "Ann"
    assert cache.remember("a", 600, never) == "Bo"
    stopped_clock.tick(15)
    assert cache.remember("b", 600, query) == "Bo"
    stopped_clock.tick(100)
    assert cache.remember("b", 600, never) == "Bo"  # without a write, age does not matter


def test_a_lagging_part_does_not_become_permanent(outer, cache, stopped_clock):
    whole = Query(lambda: cache.remember("part", 600, name, max_lag=30))
    whole()
    rename()
    stopped_clock.tick(10)
    assert [outer.remember("k", 600, whole) for _ in range(2)] == ["Ann"] * 2
    assert whole.runs == 2
    stopped_clock.tick(21)
    assert outer.remember("k", 600, whole) == "Bo"


def test_a_transaction_sees_its_own_writes_and_shares_none(cache):
    other = Query(title)
    cache.remember("a", 60, name)
    with transaction.atomic():
        rename()
        assert [cache.remember(key, 60, name) for key in "ab"] == ["Bo", "Bo"]
        assert cache.refresh("c", 60, name) == "Bo"
        assert [cache.remember("d", 60, other) for _ in range(2)] == ["Rain"] * 2
        transaction.set_rollback(True)
    assert cache.get_many(["a", "b", "c"]) == {"a": "Ann"}
    assert other.runs == 1
