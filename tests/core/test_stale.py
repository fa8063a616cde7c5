import threading
import time

import pytest
from freezegun import freeze_time

from tests.support.callers import Loader, eventually, never, results, spawn, together
from tests.support.internals import wait_for_refreshes

STALE = (0, 600)
PAIR = (60, 600)


def test_nobody_waits_and_it_refreshes_once(cache):
    cache.put("k", "old", STALE)
    load = Loader(held=True)
    assert results(together(20, lambda: cache.flexible("k", PAIR, load))) == ["old"] * 20
    load.finish()
    wait_for_refreshes(cache)
    assert cache.flexible("k", PAIR, never) == "new"
    assert load.runs == 1


def test_freshness_follows_the_wall_clock(cache):
    with freeze_time(real_asyncio=True) as clock:
        cache.flexible("k", (10, 600), lambda: "old")
        clock.tick(9)
        info = cache.inspect("k")
        assert (info.state, round(info.age), round(info.fresh_for)) == ("fresh", 9, 1)
        clock.tick(2)
        assert cache.inspect("k").state == "stale"
        assert cache.get("k") == "old"
        assert cache.remember("k", 60, lambda: "new") == "new"


def test_what_each_writer_stores_is_fresh_or_stale_to_flexible(cache):
    cache.put("put", "old", 60)
    cache.refresh("refresh", 60, lambda: "old")
    cache.set("set", "old")
    cache.remember("remember", 60, lambda: "old")
    cache.remember("tagged", 60, lambda: "old", tags="t")
    keys = ["put", "refresh", "set", "remember", "tagged"]
    assert [cache.remember(key, 60, never) for key in keys] == ["old"] * 5
    got = [cache.flexible(key, PAIR, lambda: "new", refresh="inline") for key in keys]
    assert got == ["old", "old", "new", "new", "new"]


@pytest.mark.parametrize("value", ["old", 49])
@pytest.mark.parametrize("writer", ["set", "put"])
def test_mark_stale_keeps_the_value_and_its_ttl(cache, writer, value):
    assert cache.mark_stale("k") is False
    getattr(cache, writer)("k", value, 600)
    assert cache.mark_stale("k") is True
    assert (cache.get("k"), cache.inspect("k").state) == (value, "stale")
    assert cache.ttl("k") > 590
    assert cache.remember("k", 60, lambda: "new") == "new"


def test_inline_gives_the_winner_the_new_value_and_the_others_stale(cache):
    cache.put("k", "old", STALE)
    load = Loader(held=True)
    winner = spawn(cache.flexible, "k", PAIR, load, refresh="inline")
    load.wait_until_running()
    assert cache.flexible("k", PAIR, never, refresh="inline") == "old"
    load.finish()
    assert winner.result() == "new"


def test_a_failed_inline_refresh_gives_stale(cache):
    cache.put("k", "old", STALE)
    assert cache.flexible("k", PAIR, Loader(KeyError("boom")), refresh="inline") == "old"
    assert "boom" in cache.inspect("k").last_error


def test_patience_gives_a_quick_refresh_and_not_a_slow_or_failed_one(cache):
    for key in ("quick", "slow", "failed"):
        cache.put(key, "old", STALE)
    slow = Loader(held=True)
    assert cache.flexible("quick", PAIR, Loader(), patience=20) == "new"
    assert cache.flexible("slow", PAIR, slow, patience=0.05) == "old"
    assert (
        spawn(cache.flexible, "failed", PAIR, Loader(KeyError()), patience=99).result(20) == "old"
    )
    second = spawn(cache.flexible, "slow", PAIR, never, patience=20)
    slow.finish()
    assert second.result() == "new"


def test_failures_keep_the_old_value_until_total_with_spaced_retries(cache):
    attempts = []

    def fail():
        attempts.append(time.monotonic())
        raise KeyError("down")

    cache.put("k", "old", (0, 2.5))
    stored = time.monotonic()
    with pytest.raises(KeyError):
        while time.monotonic() < stored + 10:
            assert cache.flexible("k", (1, 2.5), fail) == "old"
            time.sleep(0.005)
    assert 2.3 < time.monotonic() - stored < 5
    # The backoff ends with the value, so the last stale read may start one beside the cold call.
    assert len(attempts) <= 4
    assert sum(each < stored + 2.3 for each in attempts) <= 2  # at once, and a second later
    assert attempts[1] - attempts[0] > 0.9


@pytest.mark.parametrize("invalidate", ["mark_stale", "soft tag"])
def test_invalidation_clears_the_backoff(cache, invalidate):
    cache.put("k", "old", STALE, tags="t")

    def read(load):
        return cache.flexible("k", PAIR, load, tags="t", refresh="inline")

    read(Loader(KeyError()))
    blocked = Loader()
    assert (read(blocked), blocked.runs) == ("old", 0)
    cache.mark_stale("k") if invalidate == "mark_stale" else cache.invalidate_tags("t", soft=True)
    assert read(Loader()) == "new"


def test_cold_callers_and_refresh_ignore_the_backoff(cache):
    for key in ("a", "b"):
        cache.put(key, "old", STALE)
        cache.flexible(key, PAIR, Loader(KeyError()), refresh="inline")
    assert cache.remember("a", 60, Loader()) == cache.refresh("b", 60, Loader()) == "new"


def stall_pool(cache):
    blocker = Loader(held=True)
    cache.put("blocker", "old", STALE)
    cache.flexible("blocker", PAIR, blocker)
    blocker.wait_until_running()
    return blocker


def test_reads_during_a_stalled_pool_make_one_run(configure):
    cache, load = configure(WORKERS=1), Loader()
    blocker = stall_pool(cache)
    cache.put("k", "old", STALE)
    assert {cache.flexible("k", PAIR, load) for _ in range(100)} == {"old"}
    blocker.finish()
    wait_for_refreshes(cache)
    assert (cache.get("k"), load.runs) == ("new", 1)


def test_a_cold_caller_does_not_wait_for_a_queued_job(configure):
    cache, queued = configure(WORKERS=1), Loader("queued")
    blocker = stall_pool(cache)
    cache.put("k", "old", STALE)
    cache.flexible("k", PAIR, queued)
    cache.delete("k")
    assert cache.flexible("k", PAIR, lambda: "cold", wait=0) == "cold"
    blocker.finish()
    wait_for_refreshes(cache)
    assert (cache.get("k"), queued.runs) == ("cold", 0)


def test_past_the_queue_a_refresh_is_dropped(configure, events):
    cache = configure(WORKERS=1, MAX_QUEUE=2)
    blocker = stall_pool(cache)
    for n in range(4):
        cache.put(f"k{n}", "old", STALE)
        assert cache.flexible(f"k{n}", PAIR, Loader()) == "old"
    assert [event.key for event in events if event.kind == "dropped"] == ["k2", "k3"]
    blocker.finish()
    wait_for_refreshes(cache)


def test_a_hung_refresh_is_replaced(configure):
    cache = configure(WORKERS=1, LEASE=0.2, MAX_REBUILD=0.4)
    blocker = stall_pool(cache)
    eventually(lambda: cache.flexible("blocker", PAIR, lambda: "second") == "second")
    blocker.finish()


def test_one_hung_callback_among_200_leaves_the_pool_bounded_and_working(cache):
    hung, threads = stall_pool(cache), set()

    def load():
        threads.add(threading.get_ident())
        return "new"

    keys = [f"k{n}" for n in range(200)]
    cache.set_many(dict.fromkeys(keys, "old"))
    for key in keys:
        cache.flexible(key, PAIR, load)
    eventually(lambda: set(cache.get_many(keys).values()) == {"new"})
    assert len(threads) <= 3
    hung.finish()


def test_a_refresh_that_outlasts_the_old_value_still_commits(cache):
    cache.put("k", "old", (0, 0.5))
    load = Loader(held=True)
    cache.flexible("k", PAIR, load)
    load.wait_until_running()
    eventually(lambda: not cache.has_key("k"))
    cold = spawn(cache.flexible, "k", PAIR, never)
    load.finish()
    assert cold.result() == "new"


def test_refresh_keeps_the_old_value_until_the_swap(cache):
    cache.put("k", "old", 60)
    load = Loader(held=True)
    refresh = spawn(cache.refresh, "k", 60, load)
    load.wait_until_running()
    assert cache.remember("k", 60, never) == "old"
    load.finish()
    assert refresh.result() == cache.get("k") == "new"
