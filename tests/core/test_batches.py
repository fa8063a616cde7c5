import random

import pytest

from tests.support.callers import Loader, never, results, spawn, together
from tests.support.internals import wait_for_holder, wait_for_refreshes


def upper(keys):
    return {key: key.upper() for key in keys if key != "nowhere"}


def test_only_missing_keys_are_loaded_and_order_is_kept(cache):
    cache.set("b", None)
    load = Loader(upper)
    got = cache.remember_many(["c", "b", "a", "c", "nowhere"], 60, load)
    assert list(got.items()) == [("c", "C"), ("b", None), ("a", "A")]
    assert load.calls == [(["c", "a", "nowhere"],)]
    assert not cache.has_key("nowhere")
    assert cache.remember_many([], 60, never) == {}
    assert cache.remember_many(iter("ac"), 60, never) == {"a": "A", "c": "C"}


def test_it_builds_its_own_keys_and_waits_for_the_others(cache):
    other, load = Loader("theirs", held=True), Loader(upper)
    single = spawn(cache.remember, "a", 60, other)
    other.wait_until_running()
    batch = spawn(cache.remember_many, ["a", "b"], 60, load)
    load.wait_until_running()
    other.finish()
    assert batch.result() == {"a": single.result(), "b": "B"}
    assert load.calls == [(["b"],)]


def test_stale_keys_are_refreshed_together_and_one_left_out_goes(cache):
    for key in ("a", "b", "nowhere"):
        cache.put(key, "old", (0, 600))
    load = Loader(upper)
    got = cache.remember_many(["a", "b", "nowhere"], (60, 600), load)
    assert set(got.values()) == {"old"}
    wait_for_refreshes(cache)
    assert load.calls == [(["a", "b", "nowhere"],)]
    assert cache.get_many(["a", "b", "nowhere"]) == {"a": "A", "b": "B"}


def test_overlapping_batches_load_each_key_once(cache):
    keys, load, shuffle = [f"k{n}" for n in range(40)], Loader(upper), random.Random(1)
    for got in results(
        together(12, lambda: cache.remember_many(shuffle.sample(keys, 30), 60, load))
    ):
        assert len(got) == 30
        assert got == upper(got)
    loaded = [key for (batch,) in load.calls for key in batch]
    assert len(loaded) == len(set(loaded))


def test_mistakes_are_named_and_free_the_leases(cache):
    with pytest.raises(TypeError, match="must return a dict"):
        cache.remember_many(["a", "b"], 60, list)
    with pytest.raises(TypeError, match="list of keys"):
        cache.remember_many("ab", 60, upper)
    assert cache.remember_many(["a", "b"], 60, upper, wait=0) == {"a": "A", "b": "B"}


def test_a_slow_batch_does_not_hold_up_a_key_that_it_is_not_building(cache):
    other, load = Loader("theirs", held=True), Loader(upper, held=True)
    writer = spawn(cache.refresh, "b", 60, other)
    other.wait_until_running()
    batch = spawn(cache.remember_many, ["a", "b"], 60, load)
    load.wait_until_running()
    single = spawn(cache.remember, "b", 60, never)
    wait_for_holder(cache)
    other.finish()
    assert single.result(10) == writer.result()
    load.finish()
    assert batch.result() == {"a": "A", "b": "theirs"}
