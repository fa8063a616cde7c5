"""Letting a build outlive its caller.

A client that hangs up cancels its request, but the query's thread runs on. Were the build
cancelled too, each new request would start the query again and none would ever be cached.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import connections

from django_stampede.hooks import private

T = TypeVar("T")
# Tasks whose callers are gone. An event loop holds its tasks only weakly, so these need a home.
_orphans: set[asyncio.Task[Any]] = set()


class Shield:
    """Runs steps in a task of their own.

    If the caller is cancelled, so is that task, unless it is inside `protecting` at the time. It
    then goes on as an orphan.
    """

    def __init__(self) -> None:
        self._protection: tuple[Callable[[], object], float] | None = None
        self._is_orphan = False

    @contextmanager
    def protecting(self, on_orphaned: Callable[[], object], limit: float) -> Iterator[None]:
        """For the length of this block, let the task go on if its caller is cancelled.

        `on_orphaned` is called when that happens, and the task then has `limit` seconds to end.
        """
        self._protection = on_orphaned, limit
        try:
            yield
        finally:
            self._protection = None

    async def run(self, steps: Coroutine[Any, Any, T]) -> T:
        """Run the steps in a new task, and return their result."""
        loop = asyncio.get_running_loop()
        context = contextvars.copy_context()
        task = loop.create_task(self._run(steps), context=context)
        # If the task is cancelled before it starts, the steps must still be closed.
        task.add_done_callback(lambda _: steps.close())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            _orphans.add(task)
            task.add_done_callback(_forget)
            # Let the task start. One that is cancelled before that would skip its own clean-up.
            await asyncio.sleep(0)
            if self._protection:
                on_orphaned, limit = self._protection
                self._is_orphan = True
                timer = loop.call_later(limit, task.cancel)
                task.add_done_callback(lambda _: timer.cancel())
                on_orphaned()
            else:
                task.cancel()
                await asyncio.wait([task])
            raise
        # Pass on the context variables that the steps set, as if they had run in this task.
        private.restore_context(context)
        return task.result()

    async def _run(self, steps: Coroutine[Any, Any, T]) -> T:
        try:
            return await steps
        except (asyncio.CancelledError, GeneratorExit):
            # The loop may be shutting down, and then cannot run the clean-up below on a thread.
            self._is_orphan = False
            raise
        finally:
            # The request is over, so Django will not close the connections that the build used.
            if self._is_orphan:
                await sync_to_async(_close_connections)()


def _forget(task: asyncio.Task[Any]) -> None:
    _orphans.discard(task)
    if not task.cancelled():
        # Nobody is left to raise it to. Fetching it keeps asyncio from logging it.
        task.exception()


def _close_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()
