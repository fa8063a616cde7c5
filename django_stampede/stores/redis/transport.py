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
from django_stampede.runtime.primitives import Event, FairSemaphore, clock
from django_stampede.stores.redis.errors import ERRORS
from django_stampede.stores.redis.node import Node, queue_for
from django_stampede.stores.redis.pools import (
    Pipeline,
    RedisCommand,
    keeps_connection,
    unless_read_only,
)

T = TypeVar("T")
THREADS = 16
SLICES = 10


class Transport:
    async def send(self, node: Node, key: str, command: RedisCommand, resend: bool = True) -> Any:
        return node.execute(key, command, resend)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()


class AsyncTransport(Transport):
    def __init__(self, async_pool: Callable[[Node], redis.asyncio.ConnectionPool | None]) -> None:
        self._async_pool = async_pool
        self._loops: dict[asyncio.AbstractEventLoop, _LoopState] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="stampede-io")

    async def send(self, node: Node, key: str, command: RedisCommand, resend: bool = True) -> Any:
        loop = asyncio.get_running_loop()
        state = self._loops.get(loop)
        # A loop that lasts one call would pay for a new connection each time.
        if state is None and not is_short_lived(loop):
            state = await self._adopt(loop)
        if state is not None:
            if node not in state.connections:
                pool = self._async_pool(node)
                state.connections[node] = _AsyncConnections(node, pool) if pool else None
            if connections := state.connections[node]:
                return await connections.execute(key, command, resend)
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
            for connections in filter(None, list(state.connections.values())):
                await connections.disconnect()


class _AsyncPinnedPipeline(redis.asyncio.client.Pipeline):
    """Uses a client's one connection, and leaves it to that client."""

    def __init__(self, pinned: redis.asyncio.Redis) -> None:
        super().__init__(pinned.connection_pool, pinned.response_callbacks, False, None)
        self.connection = pinned.connection

    async def reset(self) -> None:  # type: ignore[override]
        self.connection = None  # or its finalizer would close it


async def _pipelined(pinned: redis.asyncio.Redis, commands: Pipeline) -> list[Any]:
    pipeline = _AsyncPinnedPipeline(pinned)
    for command in commands:
        pipeline.execute_command(*command)
    return unless_read_only(await pipeline.execute(raise_on_error=False))


class _LoopState:
    closer: AsyncGenerator[None, None]

    def __init__(self) -> None:
        self.connections: dict[Node, _AsyncConnections | None] = {}


class _AsyncConnections:
    """A node's connections on one event loop."""

    def __init__(self, node: Node, pool: redis.asyncio.ConnectionPool) -> None:
        self._node = node
        self._pool = pool
        self._timeout = pool.connection_kwargs["socket_timeout"]
        self._shortest_step = min(self._timeout, pool.connection_kwargs["socket_connect_timeout"])
        self._turns = FairSemaphore(node.limits.connections)
        self._idle: list[Any] = []

    async def execute(self, key: str, command: RedisCommand, resend: bool) -> Any:
        node = self._node
        if not self._turns.take():
            await queue_for(self._turns, Event.suspend, node.limits, node.breaker)
        try:
            reply = await self._send(key, command, resend)
        except ERRORS as error:
            node.failed(key, error)
            raise
        finally:
            self._turns.release()
        if node.breaker.error is not None:
            node.breaker.close()
        return reply

    async def disconnect(self) -> None:
        while self._idle:
            await self._discard(self._idle.pop())

    async def _send(self, key: str, command: RedisCommand, resend: bool) -> Any:
        if self._idle:
            pinned = self._idle.pop()
            try:
                if resend:
                    return await self._use(pinned, command)
                # Only a round trip shows that an idle connection is still open.
                await self._use(pinned, ("EXISTS", key))  # an ACL may forbid PING
                pinned = self._idle.pop()
            except (exceptions.ConnectionError, exceptions.ReadOnlyError):
                await self.disconnect()
            else:
                return await self._use(pinned, command)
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
        pinned = redis.asyncio.Redis(connection_pool=self._pool)
        pinned.connection = connection = self._pool.make_connection()
        try:
            await connection.connect()  # each step of the handshake has its own timeout
        except BaseException:
            await self._discard(pinned)
            raise
        # One timer around a command costs less than redis-py's own, one for each read and write.
        connection.socket_timeout = None
        return pinned

    async def _use(self, pinned: Any, command: RedisCommand) -> Any:
        try:
            async with asyncio.timeout(None) as deadline:
                with LoopTimer(self._timeout, partial(deadline.reschedule, 0)):
                    if type(command) is Pipeline:
                        reply = await _pipelined(pinned, command)
                    else:
                        reply = await pinned.execute_command(*command)
        except BaseException as error:
            if keeps_connection(error):
                self._idle.append(pinned)
            else:
                await self._discard(pinned)
            if isinstance(error, TimeoutError):
                raise exceptions.TimeoutError(f"No reply within {self._timeout:g} s") from error
            raise
        self._idle.append(pinned)
        return reply

    @staticmethod
    async def _discard(pinned: Any) -> None:
        connection, pinned.connection = pinned.connection, None
        with suppress(*ERRORS, RuntimeError):
            await connection.disconnect(nowait=True)


class LoopTimer:
    """Counts in slices, one after another, so a blocked loop uses up one however long it stays so.

    A single timer would be overdue once the loop runs again, and beat a reply that came long ago.
    """

    __slots__ = ("_handle", "_left", "_on_expiry", "_slice")

    def __init__(self, seconds: float, on_expiry: Callable[[], object] = lambda: None) -> None:
        self._slice = seconds / SLICES
        self._left = SLICES
        self._on_expiry = on_expiry

    @property
    def expired(self) -> bool:
        return not self._left

    def __enter__(self) -> "LoopTimer":
        self._start_slice()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._handle.cancel()

    def _start_slice(self) -> None:
        self._handle = asyncio.get_running_loop().call_later(self._slice, self._end_slice)

    def _end_slice(self) -> None:
        self._left -= 1
        if self._left:
            self._start_slice()
        else:
            self._on_expiry()
