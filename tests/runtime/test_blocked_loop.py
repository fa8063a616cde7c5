"""An event loop that is blocked past SOCKET_TIMEOUT says nothing about Redis."""

import asyncio
import time

import pytest
import redis

from tests.support.callers import PATIENCE, never
from tests.support.topologies import config_for

TIMEOUT = 0.5


@pytest.fixture
def cache(configure, own):
    return configure(config_for(own.url, SOCKET_TIMEOUT=TIMEOUT), ON_OUTAGE="raise")


async def blocked_during(step, cache, server, call):
    if step == "command":
        await cache.aget("connected")
    server.pause()
    task = asyncio.create_task(call())
    await asyncio.sleep(0 if step == "connect" else TIMEOUT / 20)
    assert not task.done()
    server.resume()
    time.sleep(TIMEOUT * 1.2)
    return await task


@pytest.mark.parametrize("step", ["connect", "handshake", "command"])
def test_a_hit_stays_a_hit(cache, own, events, step):
    cache.put("k", "cached", 60)
    reading = blocked_during(step, cache, own, lambda: cache.aremember("k", 60, never))
    assert asyncio.run(reading) == "cached"
    assert [event.kind for event in events] == ["hit"]


@pytest.mark.parametrize("step", ["handshake", "command"])
def test_an_increment_counts_once(cache, own, step):
    cache.set("n", 0)
    assert asyncio.run(blocked_during(step, cache, own, lambda: cache.aincr("n"))) == 1
    assert cache.get("n") == 1


@pytest.mark.parametrize("connected", [False, True])
def test_a_hung_server_times_out_on_a_loop_that_is_always_blocked(cache, own, connected):
    async def read():
        if connected:
            await cache.aget("connected")
        own.pause()
        task = asyncio.create_task(cache.aremember("k", 60, never))
        async with asyncio.timeout(PATIENCE):
            while not task.done():
                time.sleep(TIMEOUT / 4)
                await asyncio.sleep(0)
        return task.exception()

    assert isinstance(asyncio.run(read()), redis.TimeoutError)


def test_a_hung_handshake_on_a_free_loop_is_tried_once(cache, own, monkeypatch):
    opened, connect = [], redis.asyncio.Connection.connect
    monkeypatch.setattr(
        redis.asyncio.Connection, "connect", lambda self: opened.append(self) or connect(self)
    )
    own.pause()
    with pytest.raises(redis.TimeoutError):
        asyncio.run(cache.aremember("k", 60, never))
    assert len(opened) == 1
