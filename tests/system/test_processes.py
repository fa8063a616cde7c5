"""The promises across real processes, sync and async."""

import os
import random
import time

import pytest

from tests.support.callers import eventually, never, results, spawn, together
from tests.support.internals import (
    followers,
    is_listening,
    is_rebuilding,
    never_recheck,
    wait_for_holder,
    wait_for_refreshes,
)
from tests.support.invalidations import HARD, SOFT
from tests.support.processes import Counter, children, context


@pytest.fixture(
    params=["standalone"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("shards", "sentinel", "cluster")]
)
def deployment(request, deploy):
    return deploy(request.param)


class Source:
    """A callback shared by processes. It counts its runs, and ends when `gate` opens."""

    def __init__(self, error=None):
        self.runs, self.arrived, self.gate = Counter(), Counter(), context.Event()
        self.error = error

    def __call__(self):
        self.runs.add()
        assert self.gate.wait(60)
        if self.error:
            raise self.error
        return "new"


def burst(cache, source, callers, options):
    def call():
        try:
            return cache.flexible("k", (60, 600), source, wait=60, **options)
        except Exception as error:
            return type(error).__name__

    calls = together(callers, call)

    def is_everyone_waiting():
        is_waiting = is_rebuilding(cache) and followers(cache) == callers - 1
        return is_waiting or all(call.done() for call in calls)

    eventually(is_everyone_waiting, 60)
    source.arrived.add()
    values = results(calls)
    wait_for_refreshes(cache)
    return values


def run_bursts(start, source, processes=4, callers=50, pause=0, **options):
    started = [start(burst, source, callers, options) for _ in range(processes)]
    eventually(lambda: source.arrived.value == processes, 90)
    time.sleep(pause)
    source.gate.set()
    return [value for child in started for value in child.result()]


def test_200_callers_on_a_cold_key_run_it_once(cache, start_process):
    source = Source()
    assert run_bursts(start_process, source) == ["new"] * 200
    assert source.runs.value == 1


def test_200_callers_on_a_stale_key_run_it_once_and_none_waits(cache, start_process):
    cache.put("k", "old", (0, 600))
    source = Source()
    assert run_bursts(start_process, source) == ["old"] * 200
    assert (source.runs.value, cache.get("k")) == (1, "new")


@pytest.mark.slow
def test_50_processes_run_it_once(cache, settings):
    source = Source()
    with children(lambda: settings.CACHES["default"]) as start:
        assert run_bursts(start, source, processes=50, callers=1) == ["new"] * 50
    assert source.runs.value == 1


def test_a_callback_three_times_the_lease_runs_once(configure, start_process):
    configure(LEASE=0.7)
    source = Source()
    assert run_bursts(start_process, source, callers=3, pause=2.1) == ["new"] * 12
    assert source.runs.value == 1


def test_a_failing_callback_runs_once_per_process(cache, start_process):
    source = Source(LookupError())
    assert run_bursts(start_process, source, callers=20) == ["LookupError"] * 80
    assert source.runs.value == 4


def test_with_error_ttl_it_runs_once_in_all(cache, start_process):
    source = Source(LookupError())
    got = run_bursts(start_process, source, callers=5, error_ttl=60)
    assert sorted(got) == ["LookupError"] * 5 + ["RebuildFailed"] * 15
    assert source.runs.value == 1


def test_a_killed_holder_is_replaced_within_the_lease(configure, start_process):
    cache, source = configure(LEASE=1), Source()
    holder = start_process(burst, source, 1, {})
    eventually(lambda: source.runs.value)
    holder.kill()
    assert cache.remember("k", 60, lambda: "second", wait=1.5) == "second"


def test_waiters_are_woken_by_a_push(cache, start_process, monkeypatch):
    never_recheck(monkeypatch)
    source = Source()
    holder = start_process(burst, source, 1, {})
    eventually(lambda: source.runs.value)
    eventually(lambda: is_listening(cache))
    waiter = spawn(cache.remember, "k", 60, never)
    woken = wait_for_holder(cache)
    source.gate.set()
    assert waiter.result() == holder.result()[0] == "new"
    assert woken.is_set


def load_batches(cache, barrier, seed):
    keys, loaded, order = [f"k{n}" for n in range(40)], [], random.Random(seed)

    def load(missing):
        loaded.extend(missing)
        time.sleep(0.05)
        return {key: key.upper() for key in missing}

    barrier.wait(60)
    got = results(together(5, lambda: cache.remember_many(order.sample(keys, 40), 60, load)))
    assert got == [{key: key.upper() for key in keys}] * 5
    return loaded


def test_20_callers_load_40_keys_once_each(cache, start_process):
    barrier = context.Barrier(4)
    started = [start_process(load_batches, barrier, seed) for seed in range(4)]
    assert sorted(key for c in started for key in c.result()) == sorted(f"k{n}" for n in range(40))


def count_under_lock(cache, path):
    def add_one():
        path.write_text(str(int(path.read_text()) + 1))

    results(together(10, lambda: cache.lock("x", 10).block(60, add_one)))


def test_a_lock_excludes_across_processes(cache, start_process, tmp_path):
    (path := tmp_path / "count").write_text("0")
    for child in [start_process(count_under_lock, path) for _ in range(4)]:
        child.result()
    assert path.read_text() == "40"


class World:
    """A source that a writer keeps changing. `settled` is the version of its last invalidation."""

    def __init__(self):
        self.version, self.settled = context.RawValue("q"), context.RawValue("q")
        self.hard_settled, self.stop = context.RawValue("q"), context.RawValue("b")
        self.readers, self.foreign = Counter(), context.RawValue("q")


def keep_reading(cache, world, seed):
    chance = random.Random(seed)

    def load():
        version = world.version.value
        time.sleep(chance.uniform(0, 0.03))  # so that most runs are overtaken
        return version, os.getpid()

    def version_of(value):
        if isinstance(value, int):
            return value  # the writer's own
        world.foreign.value += value[1] != os.getpid()
        return value[0]

    def read():
        count = 0
        while not world.stop.value:
            settled, hard_settled = world.settled.value, world.hard_settled.value
            if chance.random() < 0.5:
                assert version_of(cache.remember("k", 60, load, tags="t", wait=10)) >= settled
            else:  # may serve what was only softly invalidated
                value = cache.flexible("k", (60, 600), load, tags="t", wait=10)
                assert version_of(value) >= hard_settled
            count += 1
        return count

    readers = together(4, read)
    world.readers.add()
    return results(readers)


def test_no_old_value_and_no_starved_caller_under_random_invalidation(cache, start_process):
    world, chance = World(), random.Random(7)
    readers = [start_process(keep_reading, world, seed) for seed in range(3)]
    eventually(lambda: world.readers.value == 3, 60)
    refresh = {"refresh": lambda cache, value: cache.refresh("k", 60, lambda: value, tags="t")}
    operations = HARD | SOFT | refresh
    for name in chance.sample(sorted(operations) * 25, len(operations) * 25):
        world.version.value += 1
        operations[name](cache, world.version.value)
        world.settled.value = world.version.value
        if name not in SOFT:
            world.hard_settled.value = world.version.value
        time.sleep(chance.uniform(0, 0.01))
    world.stop.value = True
    assert min(count for reader in readers for count in reader.result()) > 20
    assert world.foreign.value > 20
