"""MAX_CONCURRENT_REBUILDS among processes, and when Redis loses its permits."""

import asyncio
import time

import pytest

from tests.support.callers import Loader, eventually, results, spawn
from tests.support.internals import never_recheck, wait_for_queue
from tests.support.processes import Counter, context
from tests.support.round_trips import Link
from tests.support.topologies import config_for, shards


def ask_for_50_keys(cache, number, ready, seconds):
    def load():
        began = time.monotonic()
        time.sleep(seconds)
        return began, time.monotonic()

    cache.remember(f"connect{number}", 60, int)
    ready.wait(60)
    return results([spawn(cache.remember, f"k{number}.{n}", 60, load, wait=60) for n in range(50)])


def runs_of_200_cold_keys(start_process, seconds):
    ready = context.Barrier(4)
    started = [start_process(ask_for_50_keys, n, ready, seconds) for n in range(4)]
    return [run for child in started for run in child.result()]


def peak(runs):
    return max(sum(began <= moment < ended for began, ended in runs) for moment, _ in runs)


def test_200_cold_keys_all_get_their_value_within_the_cap(each_topology, start_process):
    each_topology(MAX_CONCURRENT_REBUILDS=6)
    runs = runs_of_200_cold_keys(start_process, 0.03)
    assert len(set(runs)) == 200
    assert 1 < peak(runs) <= 6


@pytest.mark.slow
def test_200_cold_keys_keep_six_permits_busy(configure, start_process):
    configure(MAX_CONCURRENT_REBUILDS=6)
    runs = runs_of_200_cold_keys(start_process, 0.6)  # long, so a busy machine matters little
    span = max(ended for _, ended in runs) - min(began for began, _ in runs)
    busy = sum(ended - began for began, ended in runs) / (6 * span)
    print(f"permits busy: {busy:.0%}")
    assert (peak(runs), busy > 0.8) == (6, True)


def hold_a_permit(cache, key, asked):
    asked.add()
    cache.remember(key, 60, lambda: time.sleep(60), wait=60)


def test_killed_holders_and_waiters_leak_no_permit(each_topology, start_process):
    cache, asked = each_topology(MAX_CONCURRENT_REBUILDS=1, LEASE=2), Counter()
    started = [start_process(hold_a_permit, key, asked) for key in "ab"]
    eventually(lambda: asked.value == 2 and any(cache.inspect(key).rebuilding for key in "ab"), 60)
    time.sleep(0.3)  # for the other to queue
    assert cache.remember("k", 60, lambda: "ran", wait=0, fallback="held") == "held"
    for child in started:
        child.kill()
    assert cache.remember("k", 60, lambda: "ran", wait=15) == "ran"


@pytest.mark.parametrize("loss", ["flush", "restart"])
def test_runs_from_before_a_loss_still_count(configure, start_server, flavoured, loss):
    server = start_server()
    cache = flavoured(configure(config_for(server.url), MAX_CONCURRENT_REBUILDS=1))
    spawn(cache.remember, "busy", 60, busy := Loader(held=True))
    busy.wait_until_running()
    server.client().flushall() if loss == "flush" else (server.kill(), server.start())
    assert cache.remember("k", 60, lambda: "ran", wait=1, fallback="held") == "held"
    busy.finish()
    assert cache.remember("k", 60, lambda: "ran", wait=3) == "ran"


@pytest.mark.parametrize("on_outage", ["compute", "memory"])
def test_in_an_outage_a_process_runs_one_at_a_time(configure, start_server, flavoured, on_outage):
    server, inside, overlaps = start_server(), [], []
    cache = configure(config_for(server.url), MAX_CONCURRENT_REBUILDS=6, ON_OUTAGE=on_outage)

    def load():
        inside.append(1)
        time.sleep(0.01)
        overlaps.append(len(inside))
        return inside.pop()

    server.kill()
    read = flavoured(cache).remember
    assert results([spawn(read, f"k{n}", 60, load, tags="t") for n in range(20)]) == [1] * 20
    assert max(overlaps) == 1


def test_a_permit_is_pushed_to_its_waiter(configure, flavoured, monkeypatch):
    never_recheck(monkeypatch)
    cache = flavoured(configure(MAX_CONCURRENT_REBUILDS=1, LEASE=300))
    spawn(cache.remember, "busy", 60, busy := Loader(held=True))
    busy.wait_until_running()
    waiter = spawn(cache.remember, "k", 60, Loader(), wait=300)
    time.sleep(0.3)  # by now it listens, and would sleep for a minute
    wait_for_queue(cache, 1)
    busy.finish()
    assert waiter.result(20) == "new"


def test_a_cancelled_waiter_leaves_the_queue(configure):
    cache, busy = configure(MAX_CONCURRENT_REBUILDS=1, LEASE=60), Loader(held=True)
    spawn(cache.remember, "busy", 60, busy)
    busy.wait_until_running()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(cache.aremember("k", 60, Loader()), 0.2))
    busy.finish()
    assert cache.remember("k", 60, lambda: "free", wait=5) == "free"


def test_a_sync_caller_on_the_holders_loop_does_not_wait_for_it(configure):
    cache = configure(MAX_CONCURRENT_REBUILDS=1)

    async def main():
        started, finish = asyncio.Event(), asyncio.Event()
        holder = asyncio.create_task(
            cache.aremember("busy", 60, lambda: started.set() or finish.wait())
        )
        await asyncio.to_thread(eventually, started.is_set)
        got = cache.remember("k", 60, lambda: "ran", wait=5)
        finish.set()
        return got, await holder

    assert asyncio.run(main()) == ("ran", True)


def test_a_free_permit_costs_no_round_trip(configure, start_server, flavoured):
    def trips(**stampede):
        with Link(start_server().port) as link:
            cache = flavoured(configure(config_for(link.url), **stampede))
            cache.remember("connect", 60, int, tags="t")
            before = link.round_trips
            cache.remember("k", 60, int, tags="t")
            cache.remember("k", 60, int, tags="t")
            return link.round_trips - before

    assert trips(MAX_CONCURRENT_REBUILDS=4) == trips()


@pytest.mark.slow
def test_300_slow_callbacks_far_from_redis_keep_their_leases(configure, start_server):
    """Renewed one by one, the last of them would be 15 s late."""
    server, load, keys = start_server(), Loader(held=True), [f"k{n}" for n in range(300)]
    with Link(server.port, delay=0.05) as link:
        cache = configure(config_for(link.url), LEASE=3)
        callers = [spawn(cache.remember, key, 60, load) for key in keys]
        eventually(lambda: load.runs == 300)
        time.sleep(4)
        second = configure(config_for(server.url), LEASE=3)
        got = {second.remember(key, 60, lambda: "again", wait=0, fallback="held") for key in keys}
        load.finish()
        results(callers)
    assert got == {"held"}


def test_a_server_that_refuses_writes_leaves_the_queue_moving(configure, start_server, flavoured):
    server = start_server("min-replicas-to-write 1")
    read = flavoured(configure(config_for(server.url), MAX_CONCURRENT_REBUILDS=2)).remember
    load = Loader(lambda: time.sleep(0.01) or "ran")
    assert results([spawn(read, f"k{n}", 60, load) for n in range(20)]) == ["ran"] * 20
    assert server.client().info()["total_commands_processed"] < 2000


def test_losing_the_permits_shard_leaves_no_lease_behind(configure):
    with shards() as two:
        cache = configure(two.config, MAX_CONCURRENT_REBUILDS=2)
        cache.remember("first", 60, int)
        doomed, healthy = sorted(two.primaries, key=lambda s: not s.client().keys("*permits*"))
        doomed.kill()
        assert [cache.remember(f"k{n}", 60, Loader()) for n in range(10)] == ["new"] * 10
        assert healthy.client().keys("*lease*") == []
