"""Small tools for concurrency that threads, and tasks on any event loop, can share.

A thread may wait for a build that a task runs, and the other way round. Neither `threading` nor
`asyncio` has an event or a semaphore that both can wait on.
"""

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
    """Set a context variable back from `inner` to `outer`, at the end of a block.

    The garbage collector closes a dropped task in whatever context happens to be current. That
    context is someone else's, and is left alone.
    """
    if variable.get() is inner or not isinstance(sys.exception(), GeneratorExit):
        variable.set(outer)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. Raises RuntimeError once the interpreter is shutting down."""
    thread = threading.Thread(target=target, name=f"stampede-{name}", daemon=True)
    thread.start()
    return thread


class Event:
    """An event that is set once, and that threads and tasks can both wait for.

    It needs no lock. A waiter signs up before it looks at `is_set`, and `set` raises the flag
    before it looks for waiters, so one of them always sees the other.
    """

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
        """Block the thread until the event is set or the time is up. Returns whether it is set."""
        lock = threading.Lock()
        lock.acquire()
        with self._waking(lock.release):
            if not self.is_set and timeout > 0:
                lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))
        return self.is_set

    async def suspend(self, timeout: float) -> bool:
        """Like `block`, but it suspends the task."""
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
        """Have `set` call the waker, for the length of the block."""
        self._wakers.append(waker)
        try:
            yield
        finally:
            if not self.is_set:
                with suppress(ValueError, IndexError, RuntimeError):
                    self._wakers.remove(waker)


# A way to wait for an event: `block` below, or `Event.suspend`.
Wait = Callable[[Event, float], Awaitable[bool]]


async def block(event: Event, timeout: float) -> bool:
    """`Event.block` as a coroutine that never suspends, for `drive()`."""
    return event.block(timeout)


class FairSemaphore:
    """A semaphore that serves in order of arrival, so a tight loop starves nobody."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._queue: deque[Event] = deque()
        self._lock = threading.Lock()

    def take(self) -> bool:
        """Take a place if one is free, without waiting."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            return False

    async def acquire(self, wait: Wait, timeout: float) -> bool:
        """Take a place, waiting up to `timeout` for it. Returns whether it was got."""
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
        # The place was granted just as its waiter gave up, so pass it on.
        self.release()


class Wakeups:
    """Who in this process waits for which lease, lock or permit to be let go."""

    def __init__(self) -> None:
        self._events: dict[str, set[Event]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def watch(self, keys: Iterable[str]) -> Iterator[Event]:
        """Give an event that is set when one of the keys is woken.

        Watch before asking the store, or a wake-up between the answer and the wait is missed.
        """
        event = Event()
        watched = set(keys)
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
    """A lock for objects that outlive a fork. Use it as `with lock.current:`.

    The child gets a new lock, since a thread that held the old one does not exist there.
    """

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
    """A map of things that are safe to forget. When it is full, the oldest write goes.

    A read is one dict lookup with no lock, so hits can afford it.
    """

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
        """Give the key's line, which exists only for as long as someone is in this block."""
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
