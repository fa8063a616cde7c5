"""However often a key is invalidated, a caller in any process waits for two runs at most."""

import time

import pytest
from django.core.cache import caches

from tests.support.callers import Loader, eventually, never, results, spawn, together
from tests.support.internals import held_back, is_rebuilding, wait_for_followers, wait_for_holder
from tests.support.invalidations import HARD
from tests.support.processes import Counter, context

REMOVALS = ["delete", "delete_pattern", "tag"]
TICK = 0.02  # the server orders a caller and a run only if they are milliseconds apart


@pytest.fixture
def processes(each_topology, settings, flavoured):
    """One cache three times, each with flights of its own, as three processes would have."""
    each_topology(LEASE=2)
    base = settings.CACHES["default"]
    settings.CACHES = {
        str(n): {**base, "STAMPEDE": {**base["STAMPEDE"], "MAX_QUEUE": n}} for n in range(3)
    }
    return [flavoured(caches[str(n)]) for n in range(3)]


def read(cache, load):
    return spawn(cache.remember, "k", 60, load, tags="t")


def start(cache, value):
    read(cache, load := Loader(value, held=True))
    load.wait_until_running()
    return load


def beaten_to_the_lease(hers, other, call, value="second run"):
    """She comes, and another process starts a run before she can claim. She then waits for it."""
    with held_back(hers) as arrived:
        waiter = call()
        arrived()
        time.sleep(TICK)
        run = start(other, value)
    wait_for_holder(hers)
    return waiter, run


@pytest.mark.parametrize("removal", REMOVALS)
def test_a_run_that_began_after_she_came_is_hers_whatever_overtakes_it(processes, removal):
    hers, other, third = processes
    waiter, run = beaten_to_the_lease(hers, other, lambda: read(hers, never))
    HARD[removal](other, None)
    next_run = Loader("third run", held=True)
    latecomers = [read(third, next_run), read(hers, next_run)]
    wait_for_followers(hers, "k", 1)
    run.finish()
    assert waiter.result() == "second run"
    next_run.finish()
    assert (results(latecomers), next_run.runs) == (["third run"] * 2, 1)


def test_a_revoked_run_is_waited_for_beyond_its_first_lease(processes):
    hers, other, _ = processes
    waiter, run = beaten_to_the_lease(hers, other, lambda: read(hers, never))
    other.delete("k")
    time.sleep(2.5)
    run.finish()
    assert (waiter.result(), other.get("k")) == ("second run", None)


def test_a_run_that_began_before_she_came_is_not(processes):
    hers, other, _ = processes
    run = start(other, "old")
    other.invalidate_tags("t")
    waiter = read(hers, lambda: "own")
    wait_for_holder(hers)
    run.finish()
    assert waiter.result() == "own"


def test_if_that_run_fails_she_takes_over(processes):
    hers, other, _ = processes
    waiter, run = beaten_to_the_lease(hers, other, lambda: read(hers, lambda: "own"), KeyError())
    other.delete("k")
    run.finish()
    assert waiter.result() == "own"


def test_refresh_takes_none(processes):
    hers, other, _ = processes
    waiter, run = beaten_to_the_lease(hers, other, lambda: spawn(hers.refresh, "k", 60, Loader()))
    run.finish()
    assert waiter.result() == other.get("k") == "new"


def test_a_newcomer_who_leads_fetches_the_result_for_an_older_follower(processes):
    hers, other, _ = processes
    first = start(hers, "first run")
    other.delete("k")
    detour = Loader(dict.fromkeys, held=True)  # her batch's other key keeps her from leading
    older = spawn(hers.remember_many, ["k", "x"], 60, detour, tags="t")
    detour.wait_until_running()
    time.sleep(TICK)
    second = start(other, "second run")
    first.finish()
    eventually(lambda: not is_rebuilding(hers, "k"))
    time.sleep(TICK)
    newer = read(hers, lambda: "third run")
    first_pause = wait_for_holder(hers)
    detour.finish()
    wait_for_followers(hers, "k", 1)
    eventually(lambda: wait_for_holder(hers) is not first_pause)
    other.delete("k")
    second.finish()
    assert (older.result()["k"], newer.result()) == ("second run", "third run")


def test_a_batch_is_handed_its_values_and_the_keys_that_were_left_out(processes):
    hers, other, _ = processes
    load = Loader(lambda keys: {"a": 1}, held=True)
    with held_back(hers) as arrived:
        waiter = spawn(hers.remember_many, ["a", "b"], 60, never)
        arrived()
        time.sleep(TICK)
        spawn(other.remember_many, ["a", "b"], 60, load)
        load.wait_until_running()
    wait_for_holder(hers)
    other.delete_many(["a", "b"])
    load.finish()
    assert waiter.result() == {"a": 1}


RUN = 0.8


def time_each_call(cache, stop, ready):
    def load():
        time.sleep(RUN)

    def keep_calling():
        waits = []
        while not stop.value:
            began = time.monotonic()
            cache.remember("k", 60, load, tags="t")
            waits.append(time.monotonic() - began)
            time.sleep(RUN / 7)
        return waits

    callers = together(3, keep_calling)
    ready.add()
    return [wait for waits in results(callers) for wait in waits]


@pytest.mark.slow
@pytest.mark.parametrize("removal", ["delete", "tag"])
def test_eight_processes_form_no_convoy(cache, start_process, removal):
    ready, stop = Counter(), context.RawValue("b")
    started = [start_process(time_each_call, stop, ready) for _ in range(8)]
    eventually(lambda: ready.value == 8, 60)
    for _ in range(12):
        HARD[removal](cache, None)
        time.sleep(RUN / 2)
    stop.value = True
    waits = sorted(wait for child in started for wait in child.result())
    # In runs, with room for a busy machine. A convoy takes eight.
    assert waits[len(waits) * 9 // 10] / RUN < 3
