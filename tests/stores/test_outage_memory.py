"""ON_OUTAGE "memory"."""

import pytest
import redis
from django.core.cache import caches

from django_stampede import memoize
from tests.support.callers import Loader, eventually, never, spawn
from tests.support.internals import (
    is_using_outage_memory,
    knows_of_an_outage,
    limit_backlog,
    local_bytes,
    local_tier,
    pause_backlog_retries,
    wait_for_followers,
    wait_for_holder,
    wait_for_refreshes,
)
from tests.support.invalidations import HARD
from tests.support.topologies import config_for, shards

DOWN = (redis.ConnectionError, redis.TimeoutError)
PAIR = (3600, 7200)


@pytest.fixture
def own(start_server):
    """It comes back from `kill()` with its data."""
    return start_server("appendonly yes", "appendfsync no")


@pytest.fixture
def configure(configure, own, flavoured):
    def connect(options=None, **stampede):
        config = config_for(own.url, SOCKET_TIMEOUT=1)
        return flavoured(configure(config, options, **{"ON_OUTAGE": "memory", **stampede}))

    return connect


def read(cache, load=never):
    return cache.flexible("k", PAIR, load, tags="t")


def test_entries_are_fresh_for_outage_ttl_and_stale_for_as_long_again(cache, own, stopped_clock):
    own.kill()
    assert read(cache, Loader(1)) == cache.remember("plain", 3600, lambda: 1) == 1
    assert cache.flexible("short", (5, 10), lambda: 1) == 1
    stopped_clock.tick(29)
    assert read(cache) == cache.remember("plain", 3600, never) == 1
    assert cache.flexible("short", (5, 10), lambda: 2) == 2
    stopped_clock.tick(2)
    assert (read(cache, Loader(2)), cache.remember("plain", 3600, lambda: 2)) == (1, 2)
    wait_for_refreshes(cache)
    assert read(cache) == 2
    stopped_clock.tick(61)
    assert read(cache, Loader(3)) == 3


def test_the_memory_is_bounded_in_bytes(configure, own):
    cache = configure(LOCAL={"MAX_BYTES": 50_000})
    own.kill()
    for n in range(10):
        cache.remember(f"k{n}", 60, lambda: "x" * 10_000)
    kept = [cache.remember(f"k{n}", 60, lambda: "") != "" for n in range(10)]
    assert kept == [False] * 6 + [True] * 4


def test_local_copies_are_served_and_an_editors_save_arrives_later(configure, own):
    cache, keys = configure(LOCAL={}), [f"k{n}" for n in range(200)]
    cache.remember("start", 60, int)
    eventually(lambda: local_tier(cache).is_live)
    for key in keys:
        cache.put(key, "old", PAIR, tags=key)

    def read_all(load):
        return [cache.flexible(key, PAIR, load, tags=key) for key in keys]

    read_all(never), read_all(never)
    own.kill()
    assert read_all(never) == ["old"] * 200
    cache.invalidate_tags("k0")
    assert read_all(Loader()) == ["new"] + ["old"] * 199
    own.start()
    eventually(lambda: not own.client().exists(f"{cache.key_prefix}:stampede:tag:k0"))
    assert cache.get_many(["k0", "k1"]) == {"k1": "old"}


def copy_locally(cache):
    cache.put("k", "old" * 1000, PAIR)
    eventually(lambda: cache.remember("k", 60, never) and local_bytes(cache) > 3000)


def test_a_failed_delete_reaches_a_local_copy(configure, own):
    cache = configure({"IGNORE_EXCEPTIONS": True}, LOCAL={})
    cache.remember("start", 60, int)
    eventually(lambda: local_tier(cache).is_live)
    copy_locally(cache)
    own.kill()
    cache.delete_pattern("k*")
    assert cache.remember("k", 60, Loader()) == "new"


OURS = {
    "put": lambda cache: cache.put("k", "new", PAIR, tags="t"),
    "refresh": lambda cache: cache.refresh("k", PAIR, Loader(), tags="t"),
    "tag": lambda cache: cache.invalidate_tags("t"),
    "soft tag": lambda cache: cache.invalidate_tags("t", soft=True),
    "mark_stale": lambda cache: cache.mark_stale("k"),
}


@pytest.mark.parametrize("change", OURS)
def test_our_writes_apply_at_once_and_reach_redis_before_the_next_read(
    cache, own, change, monkeypatch
):
    pause_backlog_retries(monkeypatch)
    read(cache, Loader("in Redis"))
    own.kill()
    read(cache, Loader("in memory"))
    OURS[change](cache)
    read(cache, Loader())
    wait_for_refreshes(cache)
    assert read(cache) == "new"
    own.start()
    eventually(lambda: not knows_of_an_outage(cache))
    assert own.client().exists(cache.make_key("k"))
    assert cache.get("k") is None


def test_a_refresh_whose_commit_fails_still_removes_the_old_value(cache, own):
    cache.put("k", "old", PAIR)
    refresh = spawn(cache.refresh, "k", PAIR, load := Loader(held=True))
    load.wait_until_running()
    own.kill()
    load.finish()
    assert refresh.result() == "new"
    own.start()
    eventually(lambda: not knows_of_an_outage(cache))
    assert cache.get("k") is None


def test_a_memoized_functions_invalidation_does_not_raise(cache, own):
    answers = iter(range(9))

    @memoize(60, key=lambda: "next")
    def next_answer():
        return next(answers)

    own.kill()
    assert (next_answer(), next_answer(), next_answer.invalidate(), next_answer()) == (
        0,
        0,
        None,
        1,
    )


@pytest.mark.parametrize("name", ["delete", "delete_many", "delete_pattern", "clear", "set"])
def test_inherited_writes_still_raise_but_apply_to_the_memory(cache, own, name):
    own.kill()
    read(cache, Loader("old"))
    with pytest.raises(DOWN):
        HARD[name](cache, "set")
    assert read(cache, Loader()) == "new"


def test_locks_and_plain_reads_still_raise(cache, own):
    own.kill()
    read(cache, Loader())
    for call in (cache.lock("x", 5).get, lambda: cache.get("k")):
        with pytest.raises(DOWN):
            call()


def test_a_full_backlog_raises(cache, own, monkeypatch):
    limit_backlog(monkeypatch, 2)
    own.kill()
    cache.invalidate_tags("a", "b", "a")
    cache.invalidate_tags("b")
    with pytest.raises(redis.ConnectionError, match="already waiting"):
        cache.invalidate_tags("c")


def test_a_second_outage_does_not_bring_back_the_firsts_values(cache, own):
    own.kill()
    read(cache, Loader("first outage"))
    own.start()
    eventually(lambda: not is_using_outage_memory(cache))
    own.kill()
    assert read(cache, Loader()) == "new"


def test_a_refresh_that_the_outage_overtakes_removes_the_local_copy(configure, own):
    cache = configure(LOCAL={})
    cache.remember("start", 60, int)
    eventually(lambda: local_tier(cache).is_live)
    copy_locally(cache)
    refresh = spawn(cache.refresh, "k", PAIR, load := Loader(held=True))
    load.wait_until_running()
    own.kill()
    cache.remember("another", 60, int)
    load.finish()
    assert refresh.result() == cache.remember("k", 60, Loader()) == "new"


def test_a_caller_who_stays_behind_after_the_outage_confirms_nothing(cache, own):
    own.kill()
    spawn(cache.refresh, "k", PAIR, refresh := Loader(held=True))
    refresh.wait_until_running()
    leader = spawn(cache.remember, "k", 60, load := Loader("old", held=True))
    wait_for_holder(cache)
    own.start()
    load.wait_until_running()
    cache.delete("k")
    late = spawn(cache.remember, "k", 60, Loader())
    wait_for_followers(cache, "k", 1)
    load.finish()
    assert (leader.result(), late.result()) == ("old", "new")
    refresh.finish()


def test_a_dead_shards_backlog_leaves_the_other_shard_working(settings, flavoured):
    with shards() as two:
        settings.CACHES = {"default": {**two.config, "STAMPEDE": {"ON_OUTAGE": "memory"}}}
        cache, keys = flavoured(caches["default"]), [f"k{n}" for n in range(40)]
        cache.set_many(dict.fromkeys(keys, "old"))
        doomed, healthy = two.primaries
        alive = [key for key in keys if healthy.client().exists(cache.make_key(key))]
        doomed.kill()
        cache.put(next(key for key in keys if key not in alive), "new", 60)
        assert (cache.remember(alive[0], 60, never), cache.delete(alive[0])) == ("old", True)
