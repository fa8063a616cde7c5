"""A rebuild outlives a caller who is cancelled."""

import asyncio
import contextvars

import pytest
from asgiref.sync import sync_to_async

from django_stampede.core.capture import Capture, capturing
from tests.support.callers import Loader, eventually, never, spawn
from tests.support.internals import followers, wait_for_refreshes


@pytest.fixture(params=["standalone", "locmem"])
def deployment(request, deploy):
    return deploy(request.param)


@pytest.fixture(params=["sync callback", "async callback"])
def as_callback(request):
    def awaiting(load):
        async def callback(*args):
            return await asyncio.to_thread(load, *args)

        return callback

    return awaiting if request.param == "async callback" else lambda load: load


async def until(condition):
    await asyncio.to_thread(eventually, condition)


async def hang_up(call, load):
    caller = asyncio.create_task(call)
    await until(load.started.is_set)
    caller.cancel()
    await asyncio.wait([caller], timeout=10)
    assert caller.cancelled()


def test_the_caller_is_cancelled_at_once_and_the_result_is_stored(cache, as_callback):
    load = Loader(held=True)

    async def main():
        await hang_up(cache.aremember("k", 60, as_callback(load)), load)
        follower = asyncio.create_task(cache.aremember("k", 60, never))
        await until(lambda: followers(cache))
        load.finish()
        return await follower

    assert asyncio.run(main()) == cache.get("k") == "new"


def test_a_batch_and_an_inline_refresh_are_stored_too(cache, as_callback):
    batch, inline = Loader(lambda keys: dict.fromkeys(keys, 1), held=True), Loader(2, held=True)
    cache.put("k", "old", (0, 600))

    async def main():
        await hang_up(cache.aremember_many(["a"], 60, as_callback(batch)), batch)
        batch.finish()
        await hang_up(
            cache.aflexible("k", (60, 600), as_callback(inline), refresh="inline"), inline
        )
        inline.finish()
        await until(lambda: cache.get_many(["a", "k"]) == {"a": 1, "k": 2})

    asyncio.run(main())
    wait_for_refreshes(cache)


def test_an_orphans_error_is_neither_shared_nor_recorded(cache, as_callback, events):
    load = Loader(OSError("its request's connection is closed"), held=True)

    async def main():
        await hang_up(cache.aremember("k", 60, as_callback(load), error_ttl=60), load)
        follower = asyncio.create_task(cache.aremember("k", 60, lambda: "second"))
        await until(lambda: followers(cache))
        load.finish()
        return await follower

    assert asyncio.run(main()) == "second"
    assert [event.kind for event in events] == ["rebuilt"]


class Hang:
    def __init__(self):
        self.started, self.was_cancelled = Loader().started, False

    async def __call__(self):
        self.started.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.was_cancelled = True
            raise


def test_an_orphan_ends_at_max_rebuild(configure):
    cache, hang = configure(MAX_REBUILD=0.3), Hang()

    async def main():
        await hang_up(cache.aremember("k", 60, hang), hang)
        await until(lambda: hang.was_cancelled)
        return await cache.aremember("k", 60, lambda: "second")

    assert asyncio.run(main()) == "second"


@pytest.mark.parametrize("ending", ["closed", "stopped"])
def test_a_waiter_takes_over_when_the_loop_ends(configure, ending):
    cache, hang = configure(LEASE=0.3, MAX_CONCURRENT_REBUILDS=1), Hang()
    with asyncio.Runner() as runner:
        runner.run(hang_up(cache.aremember("k", 60, hang), hang))
        if ending == "closed":
            runner.close()
        assert spawn(cache.remember, "k", 60, lambda: "second", wait=5).result() == "second"


def test_a_callback_still_sets_its_callers_context_variables(cache):
    variable = contextvars.ContextVar("set by the callback")

    async def main():
        await cache.aremember("k", 60, sync_to_async(lambda: variable.set(7) and None))
        return variable.get()

    assert asyncio.run(main()) == 7


@pytest.mark.parametrize("deployment", ["locmem"], indirect=True)
@pytest.mark.parametrize("steps", range(4))
def test_a_loop_that_ends_at_any_step_leaves_the_key_free(cache, steps):
    async def main():
        caller = asyncio.create_task(cache.aremember("k", 60, Hang()))
        for _ in range(steps):
            await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.wait([caller])

    asyncio.run(main())
    assert cache.remember("k", 60, lambda: "second", wait=0) == "second"


def test_a_dropped_task_that_is_collected_during_a_build_hides_none_of_its_parts(cache):
    async def task():
        with capturing(Capture("build")):
            await asyncio.sleep(0)

    contextvars.Context().run((dropped := task()).send, None)
    with capturing(read := Capture("build")):
        dropped.close()
        cache.remember("part", 60, lambda: 1, tags="t")
    assert [list(tags) for tags in read.tags.values()] == [["t"]]
