"""Running a callback on a worker thread as if its caller had.

A callback may depend on the active language, time zone and URLconf, on context variables, and on
whatever the CARRY setting names. A refresh that lost these would store the wrong value under the
caller's key. So they are read from the caller, and set up again on the worker.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from asgiref.sync import async_to_sync
from django.db import connections
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from django_stampede.conf import Settings
from django_stampede.hooks import private
from django_stampede.hooks.locale import noting_locale
from django_stampede.runtime.executors import (
    Callback,
    Executor,
    LeftRunning,
    NeedsThread,
    drive,
    is_async,
    running_loop,
)
from django_stampede.runtime.primitives import Event, start_thread

# Context variables that stay behind. asgiref's hold the caller's executors and database
# connections, and ours say what the caller is in the middle of. None of that is true of the worker.
_NOT_CARRIED = (*private.ASGIREF_VARIABLES, "stampede.")
T = TypeVar("T")
_LOOP_CHECK_INTERVAL = 0.1
_CHECKS_BEFORE_GIVING_UP = 5


async def in_callers_context(
    caller: Executor, settings: Settings, steps: Callable[[Executor], Coroutine[Any, Any, object]]
) -> Callable[[], object]:
    """Return a function that runs the steps in this caller's language, zone and tenant.

    The context is read now. The function is for another thread to call, at any later time.
    """
    carriers = settings.carry
    # For an async caller this runs on the request's own thread, where a thread-local tenant is.
    carried = await caller.call(lambda: [carry() for carry in carriers]) if carriers else ()
    variables = contextvars.copy_context()
    urlconf = get_urlconf()
    prefix = get_script_prefix()
    with noting_locale(set()):  # carrying them is no use of them
        language = translation.get_language()
        zone = timezone.get_current_timezone()
    worker = WorkerExecutor(caller.loop(), settings.max_rebuild)

    def work() -> None:
        for variable, value in variables.items():
            if not variable.name.startswith(_NOT_CARRIED):
                variable.set(value)
        set_urlconf(urlconf)
        set_script_prefix(prefix)
        with translation.override(language), timezone.override(zone), ExitStack() as stack:
            for manager in carried:
                stack.enter_context(manager)
            drive(steps(worker))

    return lambda: contextvars.Context().run(work)


async def result_on_a_worker(caller: Executor, settings: Settings, work: Callable[[], T]) -> T:
    """Run quick work on a new thread, in the context that a refresh would have.

    Comparing its result with the caller's own shows whether that context is complete.
    """
    result: Future[T] = Future()
    done = Event()

    async def steps(worker: Executor) -> None:
        result.set_result(work())

    def run() -> None:
        try:
            in_context()
        except Exception as error:
            result.set_exception(error)
        finally:
            connections.close_all()
            done.set()

    in_context = await in_callers_context(caller, settings, steps)
    start_thread("probe", run)
    await caller.wait(done, settings.lease)
    return result.result(0)


@contextmanager
def shared_transactions() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Gives a context manager for helper threads, in which they see this thread's uncommitted rows.

    Those are visible through one connection only, so the helpers borrow it. Any other that they
    open is closed for them.
    """
    lent = [c for c in connections.all(initialized_only=True) if c.in_atomic_block]

    @contextmanager
    def borrow() -> Iterator[None]:
        for connection in lent:
            connections[connection.alias] = connection
        try:
            yield
        finally:
            for connection in lent:
                del connections[connection.alias]
            connections.close_all()

    for connection in lent:
        connection.inc_thread_sharing()
    try:
        yield borrow
    finally:
        for connection in lent:
            connection.dec_thread_sharing()


class _LoopGone(Exception):
    """The caller's event loop ended before the callback did."""


class WorkerExecutor(Executor):
    """Blocks a worker thread, and runs async callbacks on their caller's event loop.

    A callback may use clients that are bound to that loop. Its sync_to_async calls come back to
    this thread, so they see what CARRY set up, and use database connections that the worker closes.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None, limit: float) -> None:
        self._loop = loop
        self._limit = limit

    async def call(self, callback: Callback, left_running: LeftRunning = None) -> Any:
        try:
            if is_async(callback):
                return async_to_sync(self._await)(callback)
            return await super().call(callback)
        except _LoopGone:
            # A script may call asyncio.run() for each read. If the refresh died with each such
            # loop, the value would never be refreshed. So run the callback again, on a loop of our
            # own.
            self._loop = None
            return await self.call(callback)

    def _settle(self, pending: Awaitable[object]) -> object:
        return async_to_sync(self._await)(lambda: pending)

    def needs_thread(self) -> NeedsThread | None:
        return (lambda: running_loop() is self._loop) if self._loop else None

    async def _await(self, start: Callable[[], Awaitable[object]]) -> object:
        async with asyncio.timeout(self._limit):
            if self._loop is None:
                return await start()
            return await self._await_on(self._loop, start)

    async def _await_on(
        self, loop: asyncio.AbstractEventLoop, start: Callable[[], Awaitable[object]]
    ) -> object:
        """Run the callback on another thread's loop. Raises `_LoopGone` if that loop ends first."""
        context = contextvars.copy_context()

        async def run() -> object:
            # asgiref's locals belong to the thread that set them, until they are restored like
            # this.
            private.restore_context(context)
            return await start()

        steps = run()
        try:
            running = asyncio.run_coroutine_threadsafe(steps, loop)
        except RuntimeError:
            steps.close()
            raise _LoopGone from None
        result = asyncio.wrap_future(running)
        # A loop that stops tells nobody, so count the checks in a row that find it stopped.
        stopped_for = 0
        try:
            while not result.done() and stopped_for < _CHECKS_BEFORE_GIVING_UP:
                await asyncio.wait([result], timeout=_LOOP_CHECK_INTERVAL)
                stopped_for = 0 if loop.is_running() or running.done() else stopped_for + 1
        finally:
            if not loop.is_closed():
                result.cancel()
        if not result.done():
            steps.close()
        if not result.done() or result.cancelled():
            raise _LoopGone
        return result.result()
