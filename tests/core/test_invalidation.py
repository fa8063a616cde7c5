import pytest
from asgiref.sync import async_to_sync

from django_stampede.signals import cache_event
from django_stampede.stores.redis.values import LARGE_VALUE
from tests.support.callers import Loader, never, spawn
from tests.support.internals import wait_for_followers, wait_for_refreshes
from tests.support.invalidations import HARD, SOFT

EVERY = HARD | SOFT


@pytest.mark.parametrize("operation", EVERY)
def test_it_beats_a_cold_rebuild_in_flight(cache, operation):
    load = Loader("v1", held=True)
    leader = spawn(cache.remember, "k", 60, load, tags="t")
    load.wait_until_running()
    EVERY[operation](cache, "v2")
    late = spawn(cache.remember, "k", 60, lambda: "v2", tags="t")
    if operation != "put":
        wait_for_followers(cache, "k", 1)
    load.finish()
    assert leader.result() == "v1"
    assert late.result() == cache.get("k") == "v2"


@pytest.mark.parametrize("operation", EVERY)
def test_it_beats_a_refresh_in_flight(cache, operation):
    cache.put("k", "v0", (0, 600), tags="t")
    load = Loader("v1", held=True)
    cache.flexible("k", (60, 600), load, tags="t")
    load.wait_until_running()
    EVERY[operation](cache, "v2")
    load.finish()
    wait_for_refreshes(cache)
    if operation in SOFT:
        assert cache.inspect("k").state == "stale"
    else:
        assert cache.get("k", "v2") == "v2"


def test_refresh_does_not_take_the_result_of_an_earlier_callback(cache):
    load = Loader("v1", held=True)
    leader = spawn(cache.remember, "k", 60, load)
    load.wait_until_running()
    refresh = spawn(cache.refresh, "k", 60, lambda: "v2")
    load.finish()
    assert (leader.result(), refresh.result(), cache.get("k")) == ("v1", "v2", "v2")


def test_a_fenced_refresh_does_not_leave_the_value_that_it_replaces(cache):
    cache.put("k", "v0", 60)
    load = Loader("v1", held=True)
    refresh = spawn(cache.refresh, "k", 60, load)
    load.wait_until_running()
    cache.mark_stale("k")
    load.finish()
    assert refresh.result() == "v1"
    assert cache.get("k") is None


def test_late_joiners_share_the_next_run_even_if_that_is_fenced_too(cache):
    first, second = Loader("v1", held=True), Loader("v2", held=True)
    leader = spawn(cache.remember, "k", 60, first)
    first.wait_until_running()
    cache.delete("k")
    late = [spawn(cache.remember, "k", 60, second) for _ in range(5)]
    wait_for_followers(cache, "k", 5)
    first.finish()
    second.wait_until_running()
    wait_for_followers(cache, "k", 4)
    cache.delete("k")
    second.finish()
    assert [caller.result() for caller in [leader, *late]] == ["v1"] + ["v2"] * 5
    assert (second.runs, cache.get("k")) == (1, None)


def test_inside_a_transaction_it_happens_again_on_commit(
    cache, flavour, db, django_capture_on_commit_callbacks
):
    backend = getattr(cache, "_target", cache)
    invalidate = backend.invalidate_tags
    mark_stale = backend.mark_stale
    if flavour == "async":
        invalidate = async_to_sync(backend.ainvalidate_tags)
        mark_stale = async_to_sync(backend.amark_stale)
    with django_capture_on_commit_callbacks(execute=True):
        invalidate("t")
        mark_stale("marked")
        # Someone who cannot see the transaction yet rebuilds from the old rows.
        spawn(cache.remember, "k", 60, lambda: "old rows", tags="t").result()
        spawn(cache.remember, "marked", 60, lambda: "old rows").result()
        assert cache.remember("k", 60, never, tags="t") == "old rows"
    assert cache.remember("k", 60, lambda: "new", tags="t") == "new"
    assert cache.remember("marked", 60, lambda: "new") == "new"


@pytest.mark.parametrize("operation", ["delete", "tag"])
def test_a_caller_after_an_invalidation_does_not_get_an_earlier_runs_error(cache, operation):
    load = Loader(LookupError("no such row yet"), held=True)
    leader = spawn(cache.remember, "k", 60, load, tags="t")
    load.wait_until_running()
    HARD[operation](cache, None)
    late = spawn(cache.remember, "k", 60, lambda: "the new row", tags="t")
    wait_for_followers(cache, "k", 1)
    load.finish()
    assert (type(leader.exception()), late.result()) == (LookupError, "the new row")


@pytest.mark.parametrize("timeout", [60, None])
@pytest.mark.parametrize("size", [10, LARGE_VALUE + 1])
def test_setting_the_same_bytes_again_beats_a_refresh_in_flight(cache, size, timeout):
    value = "x" * size
    cache.set("k", value, timeout)
    load = Loader("from before the set", held=True)
    cache.flexible("k", (60, 600), load)
    load.wait_until_running()
    assert cache.set("k", value, timeout)
    load.finish()
    wait_for_refreshes(cache)
    assert cache.get("k") == value
    assert cache.inspect("k").expires_in == (timeout and pytest.approx(timeout, abs=10))


def test_a_caller_between_a_commit_and_its_leaders_return_does_not_get_a_deleted_value(cache):
    after_commit = Loader(held=True)

    def stall(event, **kwargs):
        if event.kind == "rebuilt" and not after_commit.runs:
            after_commit()

    backend = getattr(cache, "_target", cache)
    cache_event.connect(stall)
    try:
        leader = spawn(backend.remember, "k", 60, lambda: "v1")
        after_commit.wait_until_running()
        assert cache.delete("k")
        late = spawn(cache.remember, "k", 60, lambda: "v2")
        wait_for_followers(cache, "k", 1)
        after_commit.finish()
        assert (leader.result(), late.result()) == ("v1", "v2")
    finally:
        cache_event.disconnect(stall)


@pytest.mark.parametrize("ending", ["v1", KeyError()], ids=["commit", "release"])
def test_a_revoked_holder_leaves_its_successors_lease_alone(cache, ending):
    revoked, successor = Loader(ending, held=True), Loader("v2", held=True)
    first = spawn(cache.remember, "k", 60, revoked)
    revoked.wait_until_running()
    cache.delete("k")
    second = spawn(cache.refresh, "k", 60, successor)
    successor.wait_until_running()
    revoked.finish()
    first.exception()
    meanwhile = cache.get("k"), cache.inspect("k").rebuilding
    successor.finish()
    assert meanwhile == (None, True)
    assert second.result() == cache.get("k") == "v2"
