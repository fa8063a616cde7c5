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
_orphans: set[asyncio.Task[Any]] = set()  # a loop holds its tasks only weakly


class Shield:
    """Runs steps in a task of their own. A cancellation reaches it unless it is being protected."""

    def __init__(self) -> None:
        self._protection: tuple[Callable[[], object], float] | None = None
        self._is_orphan = False

    @contextmanager
    def protecting(self, on_orphaned: Callable[[], object], limit: float) -> Iterator[None]:
        """An orphan is cancelled after all once `limit` seconds have passed."""
        self._protection = on_orphaned, limit
        try:
            yield
        finally:
            self._protection = None

    async def run(self, steps: Coroutine[Any, Any, T]) -> T:
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        task = loop.create_task(self._run(steps), context=context)
        task.add_done_callback(lambda _: steps.close())  # in case it never started
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            _orphans.add(task)
            task.add_done_callback(_forget)
            await asyncio.sleep(0)  # so that it has started, and cleans up after itself
            if self._protection:
                on_orphaned, limit = self._protection
                self._is_orphan, timer = True, loop.call_later(limit, task.cancel)
                task.add_done_callback(lambda _: timer.cancel())
                on_orphaned()
            else:
                task.cancel()
                await asyncio.wait([task])
            raise
        private.restore_context(context)  # as if the steps had run in this task
        return task.result()

    async def _run(self, steps: Coroutine[Any, Any, T]) -> T:
        try:
            return await steps
        except (asyncio.CancelledError, GeneratorExit):
            self._is_orphan = False  # the loop is ending, and has no thread to spare
            raise
        finally:
            if self._is_orphan:  # its request is over, so nothing else will close them
                await sync_to_async(_close_connections)()


def _forget(task: asyncio.Task[Any]) -> None:
    _orphans.discard(task)
    if not task.cancelled():
        task.exception()  # nobody is left to raise it to


def _close_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()
