"""MAX_CONCURRENT_REBUILDS, in one process. tests/system/ has it among several."""

import pytest

from django_stampede import WaitTimeout
from tests.support.callers import Loader, eventually, never, results, spawn
from tests.support.internals import wait_for_queue, wait_for_refreshes


@pytest.fixture
def cache(configure):
    return configure(MAX_CONCURRENT_REBUILDS=1)


@pytest.fixture
def backend(cache):
    """For calls from inside a callback, which is sync."""
    return getattr(cache, "_target", cache)


@pytest.fixture
def busy(cache):
    """A run that has the only permit."""
    spawn(cache.remember, "busy", 60, load := Loader(held=True))
    load.wait_until_running()
    yield load
    load.finish()


def test_visitors_go_in_order_of_arrival_and_before_refreshes(cache, busy):
    order, callers = [], []
    cache.put("stale", "old", (0, 600))
    assert cache.flexible("stale", (60, 600), lambda: order.append("refresh")) == "old"
    for n in range(3):
        wait_for_queue(cache, n + 1)
        callers.append(spawn(cache.remember, f"k{n}", 60, lambda n=n: order.append(n)))
    wait_for_queue(cache, 4)
    assert (order, cache.inspect("k0").rebuilding) == ([], False)
    busy.finish()
    results(callers)
    wait_for_refreshes(cache)
    assert order == [0, 1, 2, "refresh"]


def test_after_the_wait_nothing_computes(configure):
    cache = configure(MAX_CONCURRENT_REBUILDS=1, WAIT=0.05)
    spawn(cache.remember, "busy", 60, busy := Loader(held=True))
    busy.wait_until_running()
    assert cache.remember("k", 60, never, fallback="spare") == "spare"
    for call in (
        lambda: cache.remember("k", 60, never),
        lambda: cache.remember_many(["k"], 60, never),
        lambda: cache.refresh("k", 60, never),
        lambda: cache.get_or_set("k", never),
        lambda: cache.get_or_set("busy", never),
    ):
        with pytest.raises(WaitTimeout, match="permit"):
            call()
    busy.finish()
    eventually(lambda: cache.get("busy"))
    assert cache.remember("k", 60, lambda: "free", wait=1) == "free"  # none of them kept a place


def test_hits_go_on_and_an_inline_refresh_serves_stale(cache, busy):
    cache.put("fresh", "old", 60)
    cache.put("stale", "old", (0, 600))
    assert cache.remember("fresh", 60, never) == "old"
    assert cache.flexible("stale", (60, 600), never, refresh="inline") == "old"


def test_a_queued_caller_takes_a_value_that_arrives_meanwhile(cache, busy):
    caller = spawn(cache.remember, "k", 60, never)
    wait_for_queue(cache, 1)
    cache.put("k", "put", 60)
    assert caller.result() == "put"


def test_a_nested_build_uses_its_callers_permit_even_if_its_key_is_queued(cache, backend):
    outer = Loader(lambda: backend.remember("inner", 60, lambda: "nested", wait=5), held=True)
    holder = spawn(cache.remember, "outer", 60, outer)
    outer.wait_until_running()
    queued = spawn(cache.remember, "inner", 60, never)
    wait_for_queue(cache, 1)
    outer.finish()
    assert results([holder, queued]) == ["nested"] * 2


def test_a_background_refresh_inherits_no_permit(cache, backend):
    refresh = Loader()

    def outer():
        backend.flexible("stale", (60, 600), refresh)
        wait_for_queue(cache, 1)
        return refresh.runs

    cache.put("stale", "old", (0, 600))
    assert cache.remember("outer", 60, outer) == 0
    eventually(lambda: cache.get("stale") == "new")


@pytest.mark.parametrize("ending", [KeyError(), (row for row in ()), "fenced"])
def test_each_ending_returns_the_permit(cache, ending):
    caller = spawn(cache.remember, "k", 60, load := Loader(ending, held=True), tags="t")
    load.wait_until_running()
    cache.delete("k")
    load.finish()
    caller.exception()
    assert cache.remember("next", 60, lambda: "free", wait=0) == "free"
