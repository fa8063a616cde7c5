"""Carrying a command to a node.

A sync caller blocks on the node's own pool. An async caller uses `redis.asyncio` connections that
belong to its event loop. Where the options cannot be mapped to `redis.asyncio`, or the loop lasts
only one call, the command goes to a thread that uses the blocking pool.
"""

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
# The most threads that carry commands for async callers who cannot use `redis.asyncio`.
THREADS = 16
# How many short timers a `LoopTimer` is made of.
SLICES = 10


class Transport:
    """Blocks the calling thread. Its methods are coroutines that never suspend."""

    async def send(self, node: Node, key: str, command: RedisCommand, resend: bool = True) -> Any:
        """The command's reply. Without `resend`, it is not repeated if it may have arrived."""
        return node.execute(key, command, resend)

    async def offload(self, work: Callable[[], T]) -> T:
        """Run blocking work, in a way that does not hold up an event loop."""
        return work()


class AsyncTransport(Transport):
    """Suspends the calling task."""

    def __init__(self, async_pool: Callable[[Node], redis.asyncio.ConnectionPool | None]) -> None:
        self._async_pool = async_pool
        self._loops: dict[asyncio.AbstractEventLoop, _LoopState] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="stampede-io")

    async def send(self, node: Node, key: str, command: RedisCommand, resend: bool = True) -> Any:
        loop = asyncio.get_running_loop()
        state = self._loops.get(loop)
        # async_to_sync makes a loop for each call, which would pay for a new connection each time.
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
            # Give up if the server went down while this waited for a thread.
            node.breaker.check(since=queued)
            return node.execute(key, command, resend)

        return await self.offload(execute)

    async def offload(self, work: Callable[[], T]) -> T:
        running = self._threads.submit(contextvars.copy_context().run, work)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            # A command that has started must end before the caller goes on. Otherwise the release
            # that a cancelled caller sends could overtake the claim that it is meant to undo.
            if not running.cancel():
                with suppress(Exception):
                    await asyncio.wrap_future(running)
            raise

    async def _adopt(self, loop: asyncio.AbstractEventLoop) -> "_LoopState":
        """Start to keep connections for this loop, and arrange to close them when it ends."""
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
    """A pipeline on a pinned client's one connection, which stays with that client."""

    def __init__(self, pinned: redis.asyncio.Redis) -> None:
        super().__init__(pinned.connection_pool, pinned.response_callbacks, False, None)
        self.connection = pinned.connection

    async def reset(self) -> None:  # type: ignore[override]
        # Let go of the connection, or the pipeline's finalizer would close it.
        self.connection = None


async def _pipelined(pinned: redis.asyncio.Redis, commands: Pipeline) -> list[Any]:
    pipeline = _AsyncPinnedPipeline(pinned)
    for command in commands:
        pipeline.execute_command(*command)
    return unless_read_only(await pipeline.execute(raise_on_error=False))


class _LoopState:
    """One event loop's connections to each node. None means that the node needs a thread."""

    closer: AsyncGenerator[None, None]

    def __init__(self) -> None:
        self.connections: dict[Node, _AsyncConnections | None] = {}


class _AsyncConnections:
    """A node's connections on one event loop: `Node` and `PinnedPool`, for `redis.asyncio`."""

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
        """Use an idle connection if there is one, and a new one if the server has closed that."""
        if self._idle:
            pinned = self._idle.pop()
            try:
                if resend:
                    return await self._use(pinned, command)
                # This command must not be sent twice, so first make sure that the connection is
                # still open. Only a round trip shows that. An ACL may forbid PING.
                await self._use(pinned, ("EXISTS", key))
                pinned = self._idle.pop()
            except (exceptions.ConnectionError, exceptions.ReadOnlyError):
                self._node.breaker.note_reconnect()
                await self.disconnect()
            else:
                return await self._use(pinned, command)
        return await self._use(await self._open(), command)

    async def _open(self) -> Any:
        """Connect, and try once more if the timeout was only due to a blocked event loop."""
        # redis-py's timeout also counts time in which the loop was blocked, and ours does not. So
        # if redis-py times out before ours is even half way, the server was not at fault.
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
        """Send the command, then keep the connection for the next one, or close it if in doubt."""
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
    """A timeout that hardly counts the time in which the event loop was blocked.

    After sync code has blocked the loop, an ordinary timer is overdue. It fires even though the
    reply came long ago, and a healthy server is taken for dead. This one counts SLICES short
    timers, one after another, so a block of any length uses up only one of them.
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
