"""How one algorithm serves sync and async callers.

The algorithm is written once, as coroutines. Whatever has to wait, or to call the user's code, goes
through an executor. `AsyncExecutor` suspends the task, so its caller simply awaits the coroutine.
`Executor` blocks the thread and never suspends, so `drive()` can run the coroutine to its end with
no event loop.
"""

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
# Asked from some thread: would blocking this thread stop the work that the function belongs to? If
# so, waiting for that work here would be a deadlock.
NeedsThread = Callable[[], bool]
# A thread cannot be cancelled. This is handed the future of a sync callback that is still running
# when its async caller has been cancelled.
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
    """Whether calling this gives a coroutine."""
    # Every hit asks this, so take a short cut for a plain function that nothing has marked.
    if type(callback) is FunctionType and not callback.__dict__:
        return callback.__code__.co_flags & inspect.CO_COROUTINE != 0
    return iscoroutinefunction(callback) or iscoroutinefunction(type(callback).__call__)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Executor:
    """For sync callers: each step blocks the calling thread."""

    blocks = True
    wait: Wait = staticmethod(block)

    async def call(self, callback: Callback, left_running: LeftRunning = None) -> Any:
        """Run the user's callback, and return its result."""
        result = callback()
        return self._settle(result) if inspect.isawaitable(result) else result

    async def compute(self, work: Callable[[], T]) -> T:
        """Do quick work, such as pickling, on the current thread.

        It may turn out to need the ORM, as pickling a QuerySet does. Django forbids that on an
        event loop, so for an async caller it is then done again on a thread.
        """
        try:
            return work()
        except NeedsSyncThread:
            if self.blocks:
                raise
        result: T = await self.call(work)
        return result

    def _settle(self, pending: Awaitable[object]) -> object:
        """Deal with a callback that looked sync, but returned something to await."""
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
        """A test for the threads that this caller's work depends on besides its own, if any."""
        return None

    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The caller's event loop, if that outlasts the call."""
        return None


class AsyncExecutor(Executor):
    """For async callers: each step suspends the calling task."""

    blocks = False
    wait: Wait = staticmethod(Event.suspend)

    def __init__(self, shield: Shield | None = None) -> None:
        """Without `shield`, each build moves to a task of its own, so it can outlive its caller.

        Steps that cannot move to another task must already run in a shield's. Pass that shield.
        """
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
        """Run a sync callback on the request's own thread, where its transaction is."""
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
    """Close a coroutine that a cancelled caller's callback returned, or Python would warn."""
    if run.exception() is None and inspect.iscoroutine(result := run.result()):
        result.close()


BLOCKING = Executor()
AWAITING = AsyncExecutor()
