"""How many processes share the cap, so that each knows its share while the store is away."""

import os
import threading
from collections import deque
from contextlib import suppress

from django_stampede.core.store import Store
from django_stampede.runtime.executors import drive
from django_stampede.runtime.primitives import Event, start_thread

# A short management command ends before it is counted.
FIRST_COUNT = 0.5
COUNT_INTERVAL = 1.0
COUNTS_FOR = 10.0
# A store that has just lost its data counts too few, until each process has been back.
COUNTS_KEPT = 5


class Census:
    """A thread that tells the store that this process is alive, even if it serves only hits."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._token = os.urandom(8).hex()
        self._counts: deque[int] = deque(maxlen=COUNTS_KEPT)
        self._processes: int | None = None
        self._started = threading.Lock()
        self._closed = Event()

    def share_of(self, cap: int) -> int:
        """One, if this process has never heard how many there are."""
        return max(1, cap // self._processes) if self._processes else 1

    def start(self) -> None:
        """Only the first call does anything."""
        if self._started.acquire(blocking=False):
            with suppress(RuntimeError):  # no thread can start at exit
                start_thread("census", self._run)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        pause = FIRST_COUNT
        while not self._closed.block(pause):
            pause = COUNT_INTERVAL
            with suppress(Exception):  # the last count stands
                self._count()

    def _count(self) -> None:
        self._store.check([self._store.permit_key()])
        self._counts.append(drive(self._store.count_processes(self._token, COUNTS_FOR)))
        # The first count may have come before those of the processes that started with this one.
        if len(self._counts) > 1:
            self._processes = max(self._counts)
