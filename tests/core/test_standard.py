"""Django's own cache API, on plain keys and on those with a trailer."""

import pytest

from tests.support.callers import results, together

AWKWARD_KEYS = ["a}b", "{}{x}", "{user}:1", "a{b", "}{", "", "ключ 鍵", "[a]*?\\"]


@pytest.fixture(params=["set", "put"])
def write(request, cache):
    return getattr(cache, request.param)


def test_reads_and_removals(cache, write):
    for key, value in {"a": [1], "b": None, "c": 3}.items():
        write(key, value, 60)
    assert cache.get_many(["a", "b", "none"]) == {"a": [1], "b": None}
    assert (cache.get("none", "default"), cache.has_key("b")) == ("default", True)
    assert sorted(cache.keys("*")) == ["a", "b", "c"]
    assert not cache.add("a", "other")
    assert (cache.delete("a"), cache.delete("a")) == (True, False)
    assert cache.delete_many(["b", "none"]) == 1
    assert cache.delete_pattern("*") == 1
    assert (cache.get_many([]), cache.delete_many([]), cache.keys("*")) == ({}, 0, [])


def test_timeouts(cache, write):
    write("k", 1, 60)
    assert cache.touch("k", 600)
    assert cache.ttl("k") > 590
    assert cache.touch("k", None)
    assert cache.ttl("k") is None
    assert not cache.add("k", 2, 0)
    cache.set("k", 1, 0)
    assert not cache.touch("k", 60)
    assert cache.add("k", 2, 0)
    assert not cache.set("k", 1, xx=True)
    cache.set("k", 1)
    assert 280 < cache.ttl("k") <= 300


@pytest.mark.parametrize("start", [0, 2**53 + 1, 2**63 - 5, 0.5])
def test_incr_is_atomic_and_keeps_the_ttl(cache, write, start):
    write("n", start, 600)
    totals = results(together(20, lambda: cache.incr("n")))
    assert sorted(totals) == [start + n for n in range(1, 21)]
    assert cache.decr("n", 20) == start
    assert cache.ttl("n") > 590
    with pytest.raises(ValueError, match="not found"):
        cache.incr("none")
    assert cache.incr("none", 2, ignore_key_check=True) == 2


def test_versions(cache):
    cache.put("k", "value", (60, 600), tags="t", version=4)
    assert cache.get("k") is None
    assert cache.incr_version("k", version=4) == 5
    assert cache.get("k", version=4) is None
    assert cache.inspect("k", version=5).state == "fresh"
    cache.invalidate_tags("t")
    assert cache.get("k", version=5) is None


def test_any_key_goes_cold_stale_and_away(cache):
    for key in AWKWARD_KEYS:
        assert cache.flexible(key, (60, 600), lambda: "cold", tags=key + "}") == "cold"
        cache.mark_stale(key)
        assert cache.flexible(key, (60, 600), lambda: "new", refresh="inline") == "new"
    assert cache.get_many(AWKWARD_KEYS) == dict.fromkeys(AWKWARD_KEYS, "new")
    assert cache.delete_many(AWKWARD_KEYS) == len(AWKWARD_KEYS)
    cache.set_many(dict.fromkeys(AWKWARD_KEYS, 1))
    cache.clear()
    assert cache.get_many(AWKWARD_KEYS) == {}
