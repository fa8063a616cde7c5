"""Running tasks on a few threads, as a stream, at a bounded rate."""

import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from django_stampede.backends.base import abandon_leases
from django_stampede.core.counts import is_traffic
from django_stampede.core.options import UNSET, JitterArg
from django_stampede.ops.warm.report import WarmResult
from django_stampede.runtime.context import shared_transactions
from django_stampede.runtime.primitives import Event, clock, start_thread

Task = Callable[[], WarmResult]
# How many seconds a running callback gets to finish after Ctrl-C.
INTERRUPT_GRACE = 0.5
# The main thread waits in slices of this many seconds, so that it notices Ctrl-C.
_POLL = 0.1


class Stopped(BaseException):
    """Unwinds a task that was waiting for its turn when the run was interrupted."""


@dataclass
class WarmRun:
    """The options of one `warm_cache`, and the state that its threads share."""

    force: bool = False
    dry_run: bool = False
    jitter: JitterArg = UNSET
    concurrency: int = 4
    rate: float | None = None
    stop: Event = field(default_factory=Event)
    _next_turn: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def throttle(self) -> None:
        """Wait until `--rate` allows another callback or render. Raises `Stopped`."""
        delay = 0.0
        if self.rate:
            with self._lock:
                delay = max(self._next_turn - clock(), 0.0)
                self._next_turn = clock() + delay + 1 / self.rate
        if self.stop.block(delay):
            raise Stopped


def run_tasks(
    tasks: Iterable[Task | WarmResult], run: WarmRun, record: Callable[[WarmResult], None]
) -> None:
    """Run the tasks on worker threads, and pass each result to `record`.

    Only the calling thread reads `tasks` and calls `record`, so neither has to be thread-safe.
    """
    todo: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
    done: queue.SimpleQueue[WarmResult] = queue.SimpleQueue()
    unfinished = 0

    def collect(leave: int) -> None:
        """Record results until at most `leave` tasks are unfinished."""
        nonlocal unfinished
        while unfinished > leave or not done.empty():
            with suppress(queue.Empty):
                record(done.get(timeout=_POLL))
                unfinished -= 1

    def work() -> None:
        is_traffic.set(False)  # keeps warming out of the statistics
        with borrow_connections(), suppress(Stopped):
            while True:
                task = todo.get()
                if task is None or run.stop.is_set:
                    return
                try:
                    done.put(task())
                except Stopped:
                    raise
                except BaseException as error:  # such as sys.exit() in a callback
                    done.put(WarmResult.of_error("a callback", error))

    # In a TestCase, the workers use the test's connections, since no other sees its rows.
    with shared_transactions() as borrow_connections:
        workers = [start_thread("warm", work) for _ in range(run.concurrency)]
        try:
            for task in tasks:
                if isinstance(task, WarmResult):
                    record(task)
                    continue
                todo.put(task)
                unfinished += 1
                # Read only a little ahead of the workers, since `tasks` may be very long.
                collect(leave=run.concurrency)
            collect(leave=0)
        finally:
            run.stop.set()
            deadline = clock() + INTERRUPT_GRACE
            for _ in workers:
                todo.put(None)
            for worker in workers:
                worker.join(max(deadline - clock(), 0))
            if unfinished:
                # Release their keys now, or visitors would wait until the leases expire.
                abandon_leases(held_by=workers)
                collect(leave=unfinished)
