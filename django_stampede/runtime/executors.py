"""The algorithm is written once, as coroutines. An executor says if its steps block or suspend."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from types import FunctionType
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation

from django_stampede.hooks import private
from django_stampede.runtime.primitives import Event, Wait, block
from django_stampede.runtime.shield import Shield

T = TypeVar("T")
Callback = Callable[[], Any]
# Tells whether the work in question cannot go on while the current thread is blocked.
NeedsThread = Callable[[], bool]
# Is handed a sync callback that is still running when its async caller has been cancelled.
LeftRunning = Callable[[Future[Any]], object] | None
# Raised by work that uses the ORM on an event loop's thread.
NeedsSyncThread = SynchronousOnlyOperation


def drive(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose every step blocks, with no event loop."""
    try:
        steps.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    except RuntimeError as error:
        # Python rewraps a callback's StopIteration on its way out of a coroutine.
        if error.args == ("coroutine raised StopIteration",) and error.__cause__:
            raise error.__cause__ from None
        raise
    steps.close()
    raise RuntimeError("A blocking step tried to suspend.")


def is_async(callback: object) -> bool:
    if type(callback) is FunctionType and not callback.__dict__:
        return callback.__code__.co_flags & inspect.CO_COROUTINE != 0
    return iscoroutinefunction(callback) or iscoroutinefunction(type(callback).__call__)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Executor:
    """Blocks the calling thread."""

    blocks = True
    wait: Wait = staticmethod(block)

    async def call(self, callback: Callback, left_running: LeftRunning = None) -> Any:
        result = callback()
        return self._settle(result) if inspect.isawaitable(result) else result

    async def compute(self, work: Callable[[], T]) -> T:
        """Do quick work here, unless it turns out to need the ORM, as pickling a QuerySet does."""
        try:
            return work()
        except NeedsSyncThread:
            if self.blocks:
                raise
        result: T = await self.call(work)
        return result

    def _settle(self, pending: Awaitable[object]) -> object:
        if inspect.iscoroutine(pending):
            pending.close()
        raise TypeError(
            "The callback returned an awaitable, which a sync method cannot wait for. "
            "Use its async twin, such as aremember(), aflexible() or alock()."
        )

    async def outlive(
        self, steps: Coroutine[Any, Any, T], on_orphaned: Callable[[], object], limit: float
    ) -> T:
        """Run steps that go on, for up to `limit` seconds, if their caller is cancelled."""
        return await steps

    def needs_thread(self) -> NeedsThread | None:
        return None

    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The caller's event loop, if that outlasts the call."""
        return None


class AsyncExecutor(Executor):
    """Suspends the calling task."""

    blocks = False
    wait: Wait = staticmethod(Event.suspend)

    def __init__(self, shield: Shield | None = None) -> None:
        """Give it a shield whose task it runs in, if its steps cannot move to another task."""
        self._shield = shield

    async def outlive(
        self, steps: Coroutine[Any, Any, T], on_orphaned: Callable[[], object], limit: float
    ) -> T:
        shield = self._shield or Shield()
        with shield.protecting(on_orphaned, limit):
            return await (steps if self._shield else shield.run(steps))

    async def call(self, callback: Callback, left_running: LeftRunning = None) -> Any:
        result = callback() if is_async(callback) else await self._in_thread(callback, left_running)
        return await result if inspect.isawaitable(result) else result

    async def _in_thread(self, callback: Callback, left_running: LeftRunning) -> object:
        running: Future[object] = Future()

        def run() -> None:
            if running.set_running_or_notify_cancel():
                try:
                    running.set_result(callback())
                except BaseException as error:
                    running.set_exception(error)

        try:
            await sync_to_async(run)()
        except asyncio.CancelledError:
            if not running.cancel():
                running.add_done_callback(_close_unawaited)
                if left_running:
                    left_running(running)
            raise
        return running.result()

    def needs_thread(self) -> NeedsThread:
        loop, is_its_sync_thread = asyncio.get_running_loop(), private.sync_thread_test()
        return lambda: running_loop() is loop or is_its_sync_thread()

    def loop(self) -> asyncio.AbstractEventLoop | None:
        loop = asyncio.get_running_loop()
        return None if private.is_short_lived(loop) else loop


def _close_unawaited(run: Future[object]) -> None:
    if run.exception() is None and inspect.iscoroutine(result := run.result()):
        result.close()


BLOCKING, AWAITING = Executor(), AsyncExecutor()
