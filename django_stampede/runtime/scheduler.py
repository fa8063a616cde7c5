"""The refreshes that this process has taken on, and the bounded pool that runs them."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping

from django.db import connections

from django_stampede.conf import Settings
from django_stampede.runtime.primitives import BoundedDict, Event, clock, start_thread

logger = logging.getLogger("django_stampede")
# A worker thread ends after this many seconds without a job.
IDLE_EXIT = 30.0

# For `django_stampede.testing`: while this is not empty, its last function gets each job in place
# of the pool.
interceptors: list[Callable[["Job"], None]] = []


class Job:
    """The refresh of some keys."""

    def __init__(self, owner: "Scheduler", keys: list[str], expires: float) -> None:
        self.owner = owner
        self.keys = keys
        # After this time the job counts as hung, and its keys may be refreshed by another.
        self.expires = expires
        self.done = Event()
        self.name = ""
        self.work: Callable[[], object] = lambda: None

    def run(self) -> None:
        try:
            self.work()
        finally:
            self.owner.complete(self)


class Scheduler:
    """Runs at most one refresh at a time for each key, on threads that it starts as needed.

    A stale hit asks `is_due`, then takes a job with `reserve`, and hands it over with `submit`. A
    `state` is bytes that change with each write of the key, and each soft invalidation of its tags.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._jobs: dict[str, Job] = {}
        # Keys that are not to be refreshed for now: in which state, and until when.
        self._held_off: BoundedDict[tuple[bytes, float]] = BoundedDict()
        self._queue: deque[Job] = deque()
        self._running: set[Job] = set()
        self._threads = 0
        self._stopping = False
        self._changed = threading.Condition()

    def is_due(self, key: str, state: bytes) -> bool:
        """False while a refresh is under way or held off. It takes no lock, as hits call it."""
        job = self._jobs.get(key)
        if job and job.expires > clock():
            return False
        hold = self._held_off.get(key)
        if hold is None:
            return True
        held_state, until = hold
        # A hold is for one state of the entry, so an invalidation lifts it.
        return until <= clock() or held_state != state

    def hold_off(self, key: str, state: bytes, seconds: float) -> None:
        """Start no refresh of this key for a while, unless its state changes."""
        self._held_off.put(key, (state, clock() + seconds))

    def job_for(self, key: str) -> Job | None:
        return self._jobs.get(key)

    def reserve(self, stale: Mapping[str, bytes]) -> Job | None:
        """A job for those keys that are due, or None. The caller must submit or complete it."""
        with self._changed:
            keys = [key for key, state in stale.items() if self.is_due(key, state)]
            if not keys:
                return None
            job = Job(self, keys, clock() + self._settings.max_rebuild)
            self._jobs.update(dict.fromkeys(keys, job))
            return job

    def complete(self, job: Job) -> None:
        """Free the job's keys, and wake whoever waits for it."""
        with self._changed:
            for key in job.keys:
                if self._jobs.get(key) is job:
                    del self._jobs[key]
        job.done.set()

    def submit(self, job: Job, name: str, work: Callable[[], object]) -> bool:
        """Queue the job's work. Returns False if the queue is full or the process is exiting."""
        job.name = name
        job.work = work
        if interceptors:
            interceptors[-1](job)
            return True
        with self._changed:
            # A hung callback keeps its thread. Allow another in its place, up to twice WORKERS in
            # all.
            hung = sum(running.expires <= clock() for running in self._running)
            capacity = self._settings.workers + min(hung, self._settings.workers)
            load = len(self._running) + len(self._queue)
            if self._stopping or load >= capacity + self._settings.max_queue:
                return False
            if self._threads <= load and self._threads < capacity:
                start_thread("refresh", self._work)
                self._threads += 1
            self._queue.append(job)
            self._changed.notify()
            return True

    def finish(self, grace: float) -> None:
        """Drop what is queued, and give what is running a moment to end."""
        with self._changed:
            self._stopping = True
            self._queue.clear()
            running = list(self._running)
        deadline = clock() + grace
        for job in running:
            job.done.block(deadline - clock())

    def _work(self) -> None:
        while job := self._next_job():
            try:
                try:
                    job.run()
                finally:
                    connections.close_all()
            except BaseException:  # even SystemExit must not cost the pool a thread
                logger.exception("The refresh of cache key %r was cut short.", job.name)
            with self._changed:
                self._running.remove(job)
            # Otherwise the callback's closure would stay in memory while this thread idles.
            del job

    def _next_job(self) -> Job | None:
        """Wait for a job. None means that the thread has been idle for long, and should end."""
        with self._changed:
            while not self._queue:
                if not self._changed.wait(IDLE_EXIT) and not self._queue:
                    self._threads -= 1
                    return None
            job = self._queue.popleft()
            job.expires = clock() + self._settings.max_rebuild
            self._running.add(job)
            return job
