"""Interleavings in the core that a test has to stage step by step."""

import asyncio
import contextvars
from contextlib import contextmanager

import pytest
from django.test import RequestFactory

from django_stampede.core.capture import Capture, capturing
from django_stampede.core.entry import Entry
from django_stampede.core.lease import Lease
from django_stampede.runtime.executors import drive
from django_stampede.stores.redis.store import RedisStore
from django_stampede.visitor.summary import load_summary
from django_stampede.visitor.watch import watch_of
from tests.support.callers import PATIENCE, Loader, eventually, never, spawn
from tests.support.internals import (
    held_back,
    is_listening,
    location_and_params,
    never_recheck,
    wait_for_holder,
    wait_for_queue,
    wait_for_refreshes,
)
from tests.support.topologies import config_for


@pytest.fixture
def deployment(deploy):
    return deploy("standalone")


def backend_of(cache):
    return getattr(cache, "_target", cache)


def in_another_process(cache):
    """The same cache, with flights and a subscriber of its own."""
    location, params = location_and_params(backend_of(cache))
    stampede = {**params["STAMPEDE"], "MAX_QUEUE": 7}
    return type(backend_of(cache))(location, {**params, "STAMPEDE": stampede})


def after_first_reply(monkeypatch, method, step):
    """Call `step` with the arguments of the store's next such call, once that has its reply."""
    original, steps = getattr(RedisStore, method), [step]

    async def stepping_in(store, *args):
        reply = await original(store, *args)
        if steps:
            steps.pop()(*args)
        return reply

    monkeypatch.setattr(RedisStore, method, stepping_in)


@contextmanager
def until_woken(cache, name):
    """The block ends once this process has had a wake-up for that name."""
    with cache.handle().runtime.wakeups.watch([name]) as woken:
        yield
        assert woken.block(PATIENCE)


def test_a_holder_that_lets_go_just_after_a_claim_wakes_the_claimant(configure, monkeypatch):
    never_recheck(monkeypatch)
    cache = configure(LEASE=300)
    spawn(in_another_process(cache).remember, "k", 60, load := Loader(held=True))
    load.wait_until_running()
    eventually(lambda: is_listening(cache))

    def let_go(*args):
        with until_woken(cache, str(cache.make_key("k"))):
            load.finish()

    after_first_reply(monkeypatch, "claim", let_go)
    assert spawn(cache.remember, "k", 60, never, wait=300).result(PATIENCE) == "new"


def test_a_permit_that_is_passed_on_just_after_the_asking_wakes_its_waiter(configure, monkeypatch):
    never_recheck(monkeypatch)
    cache = configure(MAX_CONCURRENT_REBUILDS=1, LEASE=300)
    spawn(in_another_process(cache).remember, "busy", 60, busy := Loader(held=True))
    busy.wait_until_running()
    eventually(lambda: is_listening(cache))

    def pass_it_on(permit):
        with until_woken(cache, permit.token):
            busy.finish()

    after_first_reply(monkeypatch, "ask_for_permit", pass_it_on)
    assert spawn(cache.remember, "k", 60, Loader(), wait=300).result(PATIENCE) == "new"


def test_a_value_that_is_stored_between_a_read_and_its_claim_is_not_built_again(cache):
    with held_back(cache) as has_arrived:
        caller = spawn(cache.remember, "k", 60, never)
        has_arrived()
        in_another_process(cache).remember("k", 60, lambda: "theirs")
    assert caller.result() == "theirs"


def test_a_queued_refresh_does_not_repeat_another_processes(configure):
    cache, busy, again = configure(WORKERS=1), Loader(held=True), Loader()
    cache.put("busy", "old", (0, 600))
    cache.put("k", "old", (0, 600))
    cache.flexible("busy", (60, 600), busy)
    busy.wait_until_running()
    assert cache.flexible("k", (60, 600), again) == "old"
    in_another_process(cache).flexible("k", (60, 600), lambda: "theirs", refresh="inline")
    busy.finish()
    wait_for_refreshes(cache)
    assert (cache.get("k"), again.runs) == ("theirs", 0)


def test_a_process_that_left_nothing_lets_a_waiting_one_go_first(cache, monkeypatch):
    monkeypatch.setattr("django_stampede.core.build.YIELD_FOR", 1)
    other, failing = in_another_process(cache), Loader(KeyError(), held=True)
    first = spawn(cache.remember, "k", 60, failing)
    failing.wait_until_running()
    waiter = spawn(other.remember, "k", 60, lambda: "the waiter's")
    wait_for_holder(other)

    claim, wake_up = Lease.claim, Loader(held=True)

    def slow_to_wake(lease, *args, **kwargs):
        if lease.handle.runtime is other.handle().runtime:
            wake_up()
        return claim(lease, *args, **kwargs)

    monkeypatch.setattr(Lease, "claim", slow_to_wake)
    failing.finish()
    assert type(first.exception()) is KeyError
    next_caller = spawn(cache.remember, "k", 60, lambda: "our own")
    wake_up.wait_until_running()
    with pytest.raises(TimeoutError):
        next_caller.result(0.2)
    wake_up.finish()
    assert waiter.result() == next_caller.result() == "the waiter's"


def test_a_run_from_before_an_outage_counts_during_it(configure, own):
    cache = configure(base=config_for(own.url), MAX_CONCURRENT_REBUILDS=6)
    spawn(cache.remember, "busy", 60, busy := Loader(held=True))
    busy.wait_until_running()
    own.kill()
    waiter = spawn(cache.remember, "k", 60, load := Loader())
    wait_for_queue(cache, 1)
    assert load.runs == 0
    busy.finish()
    assert waiter.result() == "new"


@pytest.mark.parametrize("flavour", ["sync"])
def test_a_caller_that_is_cancelled_during_its_claim_leaves_the_key_free(cache, monkeypatch):
    def cancel(*args):
        raise asyncio.CancelledError

    after_first_reply(monkeypatch, "claim", cancel)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cache.aremember("k", 60, never))
    assert cache.remember("k", 60, lambda: "second", wait=0) == "second"


@pytest.mark.parametrize("flavour", ["sync"])
def test_a_callback_that_outlives_its_loop_is_still_watched(cache):
    request = RequestFactory().get("/", headers={"Cookie": "currency=EUR"})
    load = Loader(lambda: request.COOKIES["currency"], held=True)

    async def main():
        with capturing(Capture("request")) as capture:
            capture.watch = watch_of(request)
            caller = asyncio.create_task(cache.aremember("k", 60, load))
        await asyncio.to_thread(load.wait_until_running)
        return caller

    asyncio.run(main())
    load.finish()
    raw = eventually(lambda: drive(cache.handle().store.get(str(cache.make_key("k")), "primary")))
    assert Entry(raw).visitor_reads
    assert load_summary(Entry(raw).visitor_reads).inputs == (("cookie", "currency"),)


@pytest.mark.parametrize("flavour", ["sync"])
@pytest.mark.parametrize("where", ["same cache", "another cache"])
def test_a_thread_that_a_callback_leaves_behind_does_not_fail_its_build(cache, where):
    late = cache if where == "same cache" else in_another_process(cache)
    late.put("late", 1, 60, tags="late")
    threads = []

    class SteppingIn(bytes):
        """A generation whose comparison lets that thread run, as a thread switch would."""

        def __ne__(self, other):
            if threads:
                spawn(threads.pop().run, late.get, "late").result()
            return False

    def callback():
        cache.remember("part", 60, lambda: 1, tags="t")
        threads.append(contextvars.copy_context())
        return "built"

    with capturing(Capture("build")) as page:
        page.tags[cache.handle().runtime] = {"t": SteppingIn()}
        assert cache.remember("k", 60, callback) == "built"
    assert not threads
