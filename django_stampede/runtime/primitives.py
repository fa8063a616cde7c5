"""Things to wait on that threads and tasks, on any event loop, can share."""

import asyncio
import os
import sys
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet, WeakValueDictionary

V = TypeVar("V")
# The bytes that Python spends on a cached item besides its key and its value. Maps that are
# bounded in bytes count it, or very many tiny items would pass for almost nothing.
ITEM_OVERHEAD = 300
# The clock for deadlines. freezegun stops time.monotonic(), which would make waits endless.
clock: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "clock_gettime")
    else partial(time.monotonic)
)
_bounded_dicts: "WeakValueDictionary[int, BoundedDict[Any]]" = WeakValueDictionary()


def restore(variable: ContextVar[V], inner: V, outer: V) -> None:
    """At the end of a block. A dropped task is closed wherever it happens to be collected, and
    must leave that context alone."""
    if variable.get() is inner or not isinstance(sys.exception(), GeneratorExit):
        variable.set(outer)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"stampede-{name}", daemon=True)
    thread.start()
    return thread


class Event:
    """Opens once. A waiter signs up before it looks, so it cannot miss the opening."""

    __slots__ = ("_wakers", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._wakers: deque[Callable[[], object]] = deque()

    def set(self) -> None:
        self.is_set = True
        while self._wakers:
            # IndexError: the last waiter just left. RuntimeError: its loop has closed.
            with suppress(IndexError, RuntimeError):
                self._wakers.popleft()()

    def block(self, timeout: float) -> bool:
        lock = threading.Lock()
        lock.acquire()
        with self._waking(lock.release):
            if not self.is_set and timeout > 0:
                lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))
        return self.is_set

    async def suspend(self, timeout: float) -> bool:
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        with self._waking(partial(loop.call_soon_threadsafe, woken.set)):
            if not self.is_set and timeout > 0:
                timer = loop.call_later(min(timeout, threading.TIMEOUT_MAX), woken.set)
                try:
                    await woken.wait()
                finally:
                    timer.cancel()
        return self.is_set

    @contextmanager
    def _waking(self, waker: Callable[[], object]) -> Iterator[None]:
        self._wakers.append(waker)
        try:
            yield
        finally:
            if not self.is_set:
                with suppress(ValueError, IndexError, RuntimeError):
                    self._wakers.remove(waker)


Wait = Callable[[Event, float], Awaitable[bool]]


async def block(event: Event, timeout: float) -> bool:
    return event.block(timeout)


class FairSemaphore:
    """A semaphore that serves in order of arrival, so a tight loop starves nobody."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._queue: deque[Event] = deque()
        self._lock = threading.Lock()

    def take(self) -> bool:
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            return False

    async def acquire(self, wait: Wait, timeout: float) -> bool:
        event = Event()
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            self._queue.append(event)
        granted = False
        try:
            granted = await wait(event, timeout)
        finally:
            if not granted:
                self._withdraw(event)
        return granted

    def release(self) -> None:
        with self._lock:
            if self._queue:
                self._queue.popleft().set()
            else:
                self._free += 1

    def _withdraw(self, event: Event) -> None:
        with self._lock:
            if not event.is_set:
                self._queue.remove(event)
                return
        self.release()  # the permit arrived just as its waiter gave up


class Wakeups:
    """Who in this process waits for which key to be let go."""

    def __init__(self) -> None:
        self._events: dict[str, set[Event]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def watch(self, keys: Iterable[str]) -> Iterator[Event]:
        event, watched = Event(), set(keys)
        with self._lock:
            for key in watched:
                self._events.setdefault(key, set()).add(event)
        try:
            yield event
        finally:
            with self._lock:
                for key in watched:
                    self._events[key].remove(event)
                    if not self._events[key]:
                        del self._events[key]

    def wake(self, keys: Iterable[str]) -> None:
        with self._lock:
            events = [event for key in keys for event in self._events.get(key, ())]
        for event in events:
            event.set()

    def wake_all(self) -> None:
        with self._lock:
            keys = list(self._events)
        self.wake(keys)


class ForkSafeLock:
    """For what outlives a fork. The child gets a new lock, as the thread that held it is gone."""

    def __init__(self) -> None:
        self.current = threading.Lock()
        _fork_safe_locks.add(self)


def _replace_locks() -> None:
    for lock in _fork_safe_locks:
        lock.current = threading.Lock()


_fork_safe_locks: WeakSet[ForkSafeLock] = WeakSet()
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_replace_locks)


def clear_bounded_dicts() -> None:
    """For tests: forget all that this process has learned."""
    for reference in _bounded_dicts.valuerefs():
        if bounded := reference():
            bounded.clear()


class BoundedDict(Generic[V]):
    """A bounded map of things that are safe to forget. A read is one lookup, with no lock."""

    def __init__(self, limit: int = 4096) -> None:
        self._limit = limit
        self._items: OrderedDict[str, V] = OrderedDict()
        self._lock = ForkSafeLock()
        self.get = self._items.get
        _bounded_dicts[id(self)] = self

    def put(self, key: str, value: V) -> None:
        with self._lock.current:
            self._items[key] = value
            self._items.move_to_end(key)
            if len(self._items) > self._limit:
                self._items.popitem(last=False)

    def discard(self, key: str) -> None:
        with self._lock.current:
            self._items.pop(key, None)

    def clear(self) -> None:
        with self._lock.current:
            self._items.clear()


class Turnstiles:
    """Lines up this process's waiters for a lock, so that only the first one asks the store."""

    def __init__(self) -> None:
        self._lines: dict[str, FairSemaphore] = {}
        self._waiters: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def line(self, key: str) -> Iterator[FairSemaphore]:
        with self._lock:
            line = self._lines.setdefault(key, FairSemaphore(1))
            self._waiters[key] += 1
        try:
            yield line
        finally:
            with self._lock:
                self._waiters[key] -= 1
                if not self._waiters[key]:
                    del self._waiters[key], self._lines[key]
