"""Carrying a command to a node: by blocking, on `redis.asyncio`, or through a thread."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import redis.asyncio
from redis import exceptions

from django_stampede.hooks.private import is_short_lived
from django_stampede.runtime.loop_timer import LoopTimer
from django_stampede.runtime.primitives import Event, FairSemaphore, clock
from django_stampede.stores.redis.breaker import ERRORS
from django_stampede.stores.redis.connections import Node, queue_for
from django_stampede.stores.redis.pools import Command, Pipeline, keeps_connection, unless_read_only

T = TypeVar("T")
THREADS = 16


class Transport:
    async def send(self, node: Node, key: str, command: Command, resend: bool = True) -> Any:
        return node.execute(key, command, resend)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()


class AsyncTransport(Transport):
    def __init__(self, async_pool: Callable[[Node], redis.asyncio.ConnectionPool | None]) -> None:
        self._async_pool = async_pool
        self._loops: dict[asyncio.AbstractEventLoop, _LoopState] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="stampede-io")

    async def send(self, node: Node, key: str, command: Command, resend: bool = True) -> Any:
        loop = asyncio.get_running_loop()
        state = self._loops.get(loop)
        # A loop that lasts one call would pay for a new connection each time.
        if state is None and not is_short_lived(loop):
            state = await self._adopt(loop)
        if state is not None:
            if node not in state.lanes:
                pool = self._async_pool(node)
                state.lanes[node] = _AsyncLanes(node, pool) if pool else None
            if lanes := state.lanes[node]:
                return await lanes.execute(key, command, resend)
        queued = clock()

        def execute() -> Any:
            node.breaker.check(since=queued)
            return node.execute(key, command, resend)

        return await self.offload(execute)

    async def offload(self, work: Callable[[], T]) -> T:
        running = self._threads.submit(contextvars.copy_context().run, work)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            # Let it land first, or the release that follows could overtake the claim it undoes.
            if not running.cancel():
                with suppress(Exception):
                    await asyncio.wrap_future(running)
            raise

    async def _adopt(self, loop: asyncio.AbstractEventLoop) -> "_LoopState":
        with self._lock:
            for closed in [known for known in self._loops if known.is_closed()]:
                del self._loops[closed]
            state = self._loops[loop] = _LoopState()
        # A loop has no closing hook, but it does finish its async generators as it shuts down.
        state.closer = self._close_at_shutdown(loop, state)
        await anext(state.closer)
        return state

    async def _close_at_shutdown(
        self, loop: asyncio.AbstractEventLoop, state: "_LoopState"
    ) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            with self._lock:
                self._loops.pop(loop, None)
            for lanes in filter(None, list(state.lanes.values())):
                await lanes.disconnect()


class _PinnedPipeline(redis.asyncio.client.Pipeline):
    """Uses a client's one connection, and leaves it to that client."""

    def __init__(self, lane: redis.asyncio.Redis) -> None:
        super().__init__(lane.connection_pool, lane.response_callbacks, False, None)
        self.connection = lane.connection

    async def reset(self) -> None:  # type: ignore[override]
        self.connection = None  # or its finalizer would close it


async def _pipelined(lane: redis.asyncio.Redis, commands: Pipeline) -> list[Any]:
    pipeline = _PinnedPipeline(lane)
    for command in commands:
        pipeline.execute_command(*command)
    return unless_read_only(await pipeline.execute(raise_on_error=False))


class _LoopState:
    closer: AsyncGenerator[None, None]

    def __init__(self) -> None:
        self.lanes: dict[Node, _AsyncLanes | None] = {}


class _AsyncLanes:
    """A node's connections on one event loop."""

    def __init__(self, node: Node, pool: redis.asyncio.ConnectionPool) -> None:
        self._node = node
        self._pool = pool
        self._timeout = pool.connection_kwargs["socket_timeout"]
        self._shortest_step = min(self._timeout, pool.connection_kwargs["socket_connect_timeout"])
        self._permits = FairSemaphore(node.limits.connections)
        self._idle: list[Any] = []

    async def execute(self, key: str, command: Command, resend: bool) -> Any:
        node = self._node
        if not self._permits.take():
            await queue_for(self._permits, Event.suspend, node.limits, node.breaker)
        try:
            reply = await self._send(key, command, resend)
        except ERRORS as error:
            node.failed(key, error)
            raise
        finally:
            self._permits.release()
        if node.breaker.error is not None:
            node.breaker.close()
        return reply

    async def disconnect(self) -> None:
        while self._idle:
            await self._discard(self._idle.pop())

    async def _send(self, key: str, command: Command, resend: bool) -> Any:
        if self._idle:
            lane = self._idle.pop()
            try:
                if resend:
                    return await self._use(lane, command)
                # Only a round trip shows that an idle connection is still open.
                await self._use(lane, ("EXISTS", key))  # an ACL may forbid PING
                lane = self._idle.pop()
            except (exceptions.ConnectionError, exceptions.ReadOnlyError):
                await self.disconnect()
            else:
                return await self._use(lane, command)
        return await self._use(await self._open(), command)

    async def _open(self) -> Any:
        # redis-py's timers run on while the loop is blocked. If ours is far behind, that was why.
        with LoopTimer(self._shortest_step / 2) as timer:
            try:
                return await self._connect()
            except exceptions.TimeoutError:
                if timer.expired:
                    raise
        return await self._connect()

    async def _connect(self) -> Any:
        lane = redis.asyncio.Redis(connection_pool=self._pool)
        lane.connection = connection = self._pool.make_connection()
        try:
            await connection.connect()  # each step of the handshake has its own timeout
        except BaseException:
            await self._discard(lane)
            raise
        # One timer around a command costs less than redis-py's own, one for each read and write.
        connection.socket_timeout = None
        return lane

    async def _use(self, lane: Any, command: Command) -> Any:
        try:
            async with asyncio.timeout(None) as deadline:
                with LoopTimer(self._timeout, partial(deadline.reschedule, 0)):
                    if type(command) is Pipeline:
                        reply = await _pipelined(lane, command)
                    else:
                        reply = await lane.execute_command(*command)
        except BaseException as error:
            if keeps_connection(error):
                self._idle.append(lane)
            else:
                await self._discard(lane)
            if isinstance(error, TimeoutError):
                raise exceptions.TimeoutError(f"No reply within {self._timeout:g} s") from error
            raise
        self._idle.append(lane)
        return reply

    @staticmethod
    async def _discard(lane: Any) -> None:
        connection, lane.connection = lane.connection, None
        with suppress(*ERRORS, RuntimeError):
            await connection.disconnect(nowait=True)
