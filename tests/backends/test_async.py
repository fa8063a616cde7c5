"""What is particular to event loops."""

import asyncio
import contextvars
import threading
from contextlib import contextmanager

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import User
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from tests.support.callers import Awaited, Loader, eventually, never, spawn
from tests.support.internals import count_thread_hops, wait_for_refreshes

PAIR = (60, 600)


async def until(condition):
    await asyncio.to_thread(eventually, condition)


def test_1000_tasks_share_one_run_on_a_few_connections_and_no_thread(cache, server, monkeypatch):
    thread_hops = count_thread_hops(monkeypatch)
    runs, before = [], server.info()["total_connections_received"]

    async def load():
        runs.append(1)
        await asyncio.sleep(0.05)
        return "new"

    async def main():
        await cache.aset("n", 0)
        await asyncio.gather(*(cache.aincr("n") for _ in range(1000)))
        values = await asyncio.gather(*(cache.aflexible("k", PAIR, load) for _ in range(1000)))
        return set(values), await cache.aget("n")

    assert (asyncio.run(main()), len(runs)) == (({"new"}, 1000), 1)
    assert server.info()["total_connections_received"] - before <= 55
    assert not thread_hops


def test_callbacks_of_either_kind_and_the_sync_methods_refusal(cache):
    async def load():
        return "async"

    async def main():
        return [
            await cache.aremember("a", 60, load),
            await cache.aremember("b", 60, lambda: load()),
            await cache.aget_or_set("c", load),
            await cache.alock("x", 5).block(1, load),
        ]

    assert async_to_sync(main)() == ["async"] * 4
    for call in (cache.remember, cache.refresh):
        with pytest.raises(TypeError, match=f"a{call.__name__}"):
            call("a", 60, load)
    with pytest.raises(TypeError, match="async twin"):
        cache.remember("d", 60, lambda: load())
    with pytest.raises(TypeError, match="alock"):
        cache.lock("x").get(load)


def test_stop_iteration_stays_the_callbacks_own(cache):
    with pytest.raises(StopIteration):
        cache.remember("k", 60, lambda: next(iter(())))


def test_a_cancelled_callers_sync_callback_commits_to_its_own_key_alone(cache):
    load = Loader("inner", held=True)

    async def outer():
        return ["outer", await cache.aremember("inner", 60, load)]

    async def main():
        task = asyncio.create_task(cache.aremember("outer", 60, outer))
        await until(load.started.is_set)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    load.finish()
    assert cache.remember("inner", 60, never) == "inner"
    assert cache.remember("outer", 60, lambda: "rebuilt", wait=0) == "rebuilt"


@pytest.mark.parametrize("ticks", range(0, 40, 3))
def test_cancellation_at_any_moment_leaves_no_lock(cache, ticks):
    async def main():
        task = asyncio.create_task(cache.alock("x").block(5, lambda: asyncio.sleep(0)))
        for _ in range(ticks):
            await asyncio.sleep(0.0002)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert eventually(lambda: not cache.lock("x").locked(), 5)


def test_cancellation_inside_block_propagates_and_frees_the_lock(cache):
    async def main():
        async def cancel_self():
            asyncio.current_task().cancel()
            await asyncio.sleep(5)

        await cache.alock("x", 60).block(5, cancel_self)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert not cache.lock("x").locked()


@pytest.mark.parametrize("where", ["on the loop", "on the thread-sensitive thread"])
def test_a_sync_caller_that_would_block_the_rebuilder_computes_without_storing(cache, where):
    async def main():
        started, finish = asyncio.Event(), asyncio.Event()

        async def load():
            started.set()
            await finish.wait()
            return await sync_to_async(lambda: "async")()

        def call():
            return cache.remember("k", 60, lambda: "sync", wait=2), cache.get("k")

        leader = asyncio.create_task(cache.aremember("k", 60, load))
        await started.wait()
        got = call() if where == "on the loop" else await sync_to_async(call)()
        finish.set()
        return got, await leader

    assert asyncio.run(main()) == (("sync", None), "async")


def on_a_kept_loop(function):
    loop = asyncio.new_event_loop()
    loop.run_until_complete(function())
    return loop


@pytest.mark.parametrize(
    "run", [lambda f: async_to_sync(f)(), lambda f: asyncio.run(f()), on_a_kept_loop]
)
def test_an_async_refresh_finishes_after_its_callers_loop_has_stopped(cache, run):
    async def load():
        await asyncio.sleep(0.05)
        return await sync_to_async(lambda: "new")()

    async def main():
        assert await cache.aflexible("k", PAIR, load) == "old"

    cache.put("k", "old", (0, 600))
    loop = run(main)
    assert eventually(lambda: cache.get("k") == "new")
    if loop:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


tenant = threading.local()
request_id = contextvars.ContextVar("request_id", default=None)


def carry_tenant():
    name = getattr(tenant, "name", None)

    @contextmanager
    def as_tenant():
        tenant.name = name
        yield
        del tenant.name

    return as_tenant()


def tenant_key(key, prefix, version):
    return f"{prefix}:{getattr(tenant, 'name', 'public')}:{key}"


def surroundings():
    zone = timezone.get_current_timezone_name()
    return (
        translation.get_language(),
        zone,
        get_urlconf(),
        get_script_prefix(),
        request_id.get(),
        tenant.name,
    )


@pytest.mark.parametrize("is_async", [False, True])
def test_a_refresh_has_its_callers_context_and_key(configure, loop, is_async):
    cache = configure(CARRY=[f"{__name__}.carry_tenant"], params={"KEY_FUNCTION": tenant_key})

    def request():
        tenant.name = "acme"
        request_id.set(7)
        set_urlconf("tests.support.site")
        set_script_prefix("/shop/")
        cache.put("k", "old", (0, 600))
        with translation.override("de"), timezone.override("Asia/Tokyo"):
            if is_async:
                async_to_sync(cache.aflexible)("k", PAIR, sync_to_async(surroundings))
            else:
                cache.flexible("k", PAIR, surroundings)
        wait_for_refreshes(cache)
        return cache.get("k")

    assert spawn(request).result() == (
        "de",
        "Asia/Tokyo",
        "tests.support.site",
        "/shop/",
        7,
        "acme",
    )


def test_an_async_refresh_runs_on_its_callers_loop(cache, loop):
    async def load():
        return asyncio.get_running_loop() is loop, await sync_to_async(translation.get_language)()

    async def request():
        with translation.override("de"):
            await cache.aflexible("k", PAIR, load)

    cache.put("k", "old", (0, 600))
    Awaited(None, loop)._await(request())
    wait_for_refreshes(cache)
    assert cache.get("k") == (True, "de")


def test_a_key_function_sees_the_requests_thread(configure):
    cache = configure(params={"KEY_FUNCTION": tenant_key})

    async def request():
        await cache.aset("k", tenant_name := await sync_to_async(lambda: tenant.name)(), nx=True)
        locked = await cache.alock("x", 5).get()
        return await cache.aget("k"), await cache.aremember("r", 60, lambda: tenant_name), locked

    def as_tenant(name):
        tenant.name = name
        return async_to_sync(request)()

    assert [spawn(as_tenant, name).result() for name in "ab"] == [
        ("a", "a", True),
        ("b", "b", True),
    ]


@pytest.mark.django_db
def test_a_lazy_queryset_is_stored_from_a_task(cache):
    user = User.objects.create(username="alice")

    async def main():
        await cache.aset("set", User.objects.all())
        await cache.aput("put", User.objects.all(), 60)
        await cache.aremember("remembered", 60, User.objects.all)

    async_to_sync(main)()
    assert [list(cache.get(key)) for key in ("set", "put", "remembered")] == [[user]] * 3


@pytest.mark.parametrize("is_async", [False, True])
def test_without_carry_a_tenants_key_is_refreshed_inline(configure, caplog, is_async):
    cache = configure(params={"KEY_FUNCTION": tenant_key})
    read = async_to_sync(cache.aflexible) if is_async else cache.flexible

    def request(name):
        tenant.name = name
        cache.put("k", "old", (0, 600))
        served = read("k", PAIR, lambda: getattr(tenant, "name", "public"))
        wait_for_refreshes(cache)
        return served, cache.get("k")

    got = [spawn(request, name).result() for name in ("acme", "zenith", "public")]
    assert got == [("acme", "acme"), ("zenith", "zenith"), ("old", "public")]
    assert caplog.text.count("CARRY") == 1
