"""Things to wait on that threads and tasks, on any event loop, can share."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

# The clock for deadlines. freezegun stops time.monotonic(), which would make waits endless.
clock: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "clock_gettime")
    else partial(time.monotonic)
)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"stampede-{name}", daemon=True)
    thread.start()
    return thread


class Gate:
    """Opens once. A waiter signs up before it looks, so it cannot miss the opening."""

    __slots__ = ("_wakers", "is_open")

    def __init__(self) -> None:
        self.is_open = False
        self._wakers: deque[Callable[[], object]] = deque()

    def open(self) -> None:
        self.is_open = True
        while self._wakers:
            # IndexError: the last waiter just left. RuntimeError: its loop has closed.
            with suppress(IndexError, RuntimeError):
                self._wakers.popleft()()

    def block(self, timeout: float) -> bool:
        lock = threading.Lock()
        lock.acquire()
        with self._waking(lock.release):
            if not self.is_open and timeout > 0:
                lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))
        return self.is_open

    async def suspend(self, timeout: float) -> bool:
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        with self._waking(partial(loop.call_soon_threadsafe, woken.set)):
            if not self.is_open and timeout > 0:
                timer = loop.call_later(min(timeout, threading.TIMEOUT_MAX), woken.set)
                try:
                    await woken.wait()
                finally:
                    timer.cancel()
        return self.is_open

    @contextmanager
    def _waking(self, waker: Callable[[], object]) -> Iterator[None]:
        self._wakers.append(waker)
        try:
            yield
        finally:
            if not self.is_open:
                with suppress(ValueError, IndexError, RuntimeError):
                    self._wakers.remove(waker)


Wait = Callable[[Gate, float], Awaitable[bool]]


async def block(gate: Gate, timeout: float) -> bool:
    return gate.block(timeout)


class Permits:
    """A semaphore that serves in order of arrival, so a tight loop starves nobody."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._queue: deque[Gate] = deque()
        self._lock = threading.Lock()

    def take(self) -> bool:
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            return False

    async def acquire(self, wait: Wait, timeout: float) -> bool:
        gate = Gate()
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            self._queue.append(gate)
        granted = False
        try:
            granted = await wait(gate, timeout)
        finally:
            if not granted:
                self._withdraw(gate)
        return granted

    def release(self) -> None:
        with self._lock:
            if self._queue:
                self._queue.popleft().open()
            else:
                self._free += 1

    def _withdraw(self, gate: Gate) -> None:
        with self._lock:
            if not gate.is_open:
                self._queue.remove(gate)
                return
        self.release()  # the permit arrived just as its waiter gave up


class Wakeups:
    """Who in this process waits for which key to be let go."""

    def __init__(self) -> None:
        self._gates: dict[str, set[Gate]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def watch(self, keys: Iterable[str]) -> Iterator[Gate]:
        gate, watched = Gate(), set(keys)
        with self._lock:
            for key in watched:
                self._gates.setdefault(key, set()).add(gate)
        try:
            yield gate
        finally:
            with self._lock:
                for key in watched:
                    self._gates[key].remove(gate)
                    if not self._gates[key]:
                        del self._gates[key]

    def wake(self, keys: Iterable[str]) -> None:
        with self._lock:
            gates = [gate for key in keys for gate in self._gates.get(key, ())]
        for gate in gates:
            gate.open()

    def wake_all(self) -> None:
        with self._lock:
            keys = list(self._gates)
        self.wake(keys)
