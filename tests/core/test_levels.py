"""A soft invalidation reaches values that are built from other values."""

import pytest

from tests.support.callers import Loader, eventually, never
from tests.support.internals import wait_for_refreshes

PAIR = (3600, 7200)


@pytest.fixture
def backend(cache):
    return getattr(cache, "_target", cache)


@pytest.fixture
def inner():
    return Loader("old")


@pytest.fixture
def outer(backend, inner):
    return Loader(lambda: backend.flexible("inner", PAIR, inner, tags=["t", "inner"]))


def test_one_request_sets_off_the_whole_chain(cache, backend, inner, outer):
    def top():
        return backend.flexible("outer", PAIR, outer, tags="t")

    cache.flexible("top", PAIR, top, tags="t")
    inner.value = "new"
    cache.invalidate_tags("t", soft=True)
    assert cache.flexible("top", PAIR, top, tags="t") == "old"
    wait_for_refreshes(cache)
    assert (cache.get("top"), cache.inspect("top").state) == ("new", "fresh")
    assert (inner.runs, outer.runs) == (2, 2)


def test_a_chain_waits_for_a_part_that_someone_else_is_refreshing(cache, inner, outer):
    cache.flexible("outer", PAIR, outer, tags="t")
    cache.invalidate_tags("t", soft=True)
    cache.flexible("inner", PAIR, other := Loader(held=True), tags=["t", "inner"])
    other.wait_until_running()
    cache.flexible("outer", PAIR, outer, tags="t")
    eventually(lambda: outer.runs == 2)
    other.finish()
    wait_for_refreshes(cache)
    assert (cache.get("outer"), inner.runs) == ("new", 1)


@pytest.mark.parametrize("method", ["remember", "flexible"])
def test_a_value_built_from_an_outdated_part_catches_up(cache, inner, outer, method):
    def read():
        if method == "remember":
            return cache.remember("outer", 3600, outer, tags="t")
        return cache.flexible("outer", PAIR, outer, tags="t", refresh="inline")

    read()
    inner.value = "new"
    cache.invalidate_tags("t", soft=True)
    assert (read(), cache.inspect("outer").state) == ("old", "stale")
    wait_for_refreshes(cache)
    assert (read(), cache.inspect("outer").state) == ("new", "fresh")


def test_it_takes_on_no_other_tags(cache, inner, outer):
    outer()
    cache.invalidate_tags("inner", soft=True)
    cache.remember("tagged", 60, outer, tags="t")
    cache.remember("plain", 60, outer)
    wait_for_refreshes(cache)
    cache.invalidate_tags("inner")
    assert cache.remember("tagged", 60, never, tags="t") == "old"
    assert (cache.inspect("plain").state, cache.inspect("plain").age) == ("fresh", None)


def test_a_part_that_stays_stale_is_tried_at_growing_intervals(cache, inner, outer, stopped_clock):
    def runs_after(seconds):
        stopped_clock.tick(seconds)
        before = outer.runs
        for _ in range(5):
            assert cache.flexible("outer", PAIR, outer, tags="t") == "old"
            wait_for_refreshes(cache)
        return outer.runs - before

    runs_after(0)
    inner.value = KeyError("down")
    cache.invalidate_tags("t", soft=True)
    pauses = [0, 0.9, 0.2, 1, 0.2, 2, 0.4, 100, 29, 2]
    assert list(map(runs_after, pauses)) == [2, 0, 1, 0, 1, 0, 1, 1, 0, 1]
    cache.invalidate_tags("t", soft=True)
    assert runs_after(0)
