import threading

import pytest

from tests.support.callers import eventually, never, results, together
from tests.support.internals import wait_for_refreshes


def test_a_hard_invalidation_reaches_only_its_entries_through_every_read(cache):
    cache.put("a", 1, 60, tags=["red", "round"])
    cache.remember("b", 60, lambda: 2, tags="red")
    cache.flexible("c", (60, 600), lambda: 3, tags=("round",))
    cache.invalidate_tags("red", "unused")
    assert cache.get("a", "gone") == "gone"
    assert cache.get_many(["a", "b", "c"]) == {"c": 3}
    assert [cache.has_key(key) for key in "abc"] == [False, False, True]
    assert cache.inspect("a").state == "missing"
    assert not cache.touch("a")
    with pytest.raises(ValueError, match="not found"):
        cache.incr("a")
    assert cache.remember("b", 60, lambda: "new") == "new"  # though this caller names no tag
    assert cache.add("a", "added")
    assert not cache.add("c", "added")
    assert cache.get_many(["a", "c"]) == {"a": "added", "c": 3}


def test_a_tag_in_use_again_does_not_revive_old_entries(cache):
    cache.put("old", 1, 60, tags="t")
    cache.invalidate_tags("t")
    cache.put("new", 2, 60, tags="t")
    assert cache.get_many(["old", "new"]) == {"new": 2}


def test_a_soft_invalidation_serves_stale_while_it_refreshes(cache):
    cache.put("k", "old", (60, 600), tags="t")
    cache.invalidate_tags("t", soft=True)
    assert (cache.get("k"), cache.inspect("k").state) == ("old", "stale")
    assert cache.flexible("k", (60, 600), lambda: "new", tags="t") == "old"
    wait_for_refreshes(cache)
    assert (cache.get("k"), cache.inspect("k").state) == ("new", "fresh")


def test_an_entry_that_lacks_a_named_tag_is_a_miss(cache):
    cache.put("k", "old", 60, tags="a")
    assert cache.remember("k", 60, never, tags="a") == "old"
    assert cache.flexible("k", (60, 600), lambda: "new", tags=["a", "b"]) == "new"


@pytest.mark.parametrize("extend", ["touch", "persist", "expire"])
def test_a_tag_lives_as_long_as_its_longest_entry(cache, extend):
    cache.put("k", 1, 0.5, tags="t")
    getattr(cache, extend)("k", *([] if extend == "persist" else [60]))
    cache.put("short", 2, 0.6, tags="t")
    eventually(lambda: not cache.has_key("short"))
    assert cache.get("k") == 1


@pytest.mark.slow
def test_softly_invalidating_1000_entries_makes_no_reader_wait(cache):
    keys, gate = [f"k{n}" for n in range(1000)], threading.Event()
    cache.remember_many(keys, (60, 600), lambda ks: dict.fromkeys(ks, "old"), tags="all")
    cache.invalidate_tags("all", soft=True)

    def load():
        assert gate.wait(60)
        return "new"

    def read_all():
        return {cache.flexible(key, (60, 600), load, tags="all", wait=0) for key in keys}

    assert results(together(2, read_all)) == [{"old"}] * 2
    gate.set()
    eventually(lambda: set(cache.get_many(keys).values()) == {"new"}, 60)
