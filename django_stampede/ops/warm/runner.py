"""Running tasks on a few threads, as a stream, at a bounded rate."""

import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from django_stampede.backends.base import abandon_leases
from django_stampede.core.counter import is_traffic
from django_stampede.core.options import UNSET, JitterArg
from django_stampede.ops.warm.report import Result
from django_stampede.runtime.context import shared_transactions
from django_stampede.runtime.primitives import Event, clock, start_thread

Task = Callable[[], Result]
# After Ctrl-C, how long a running callback gets to finish.
INTERRUPT_GRACE = 0.5
_POLL = 0.1


class Stopped(BaseException):
    """Unwinds a task that was waiting for its turn when the run was interrupted."""


@dataclass
class Run:
    """What one `warm_cache` was told, and the state that its threads share."""

    force: bool = False
    dry_run: bool = False
    jitter: JitterArg = UNSET
    concurrency: int = 4
    rate: float | None = None
    stop: Event = field(default_factory=Event)
    _next_turn: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def throttle(self) -> None:
        """Wait for a turn to run one callback or render."""
        delay = 0.0
        if self.rate:
            with self._lock:
                delay = max(self._next_turn - clock(), 0.0)
                self._next_turn = clock() + delay + 1 / self.rate
        if self.stop.block(delay):
            raise Stopped


def run_tasks(tasks: Iterable[Task | Result], run: Run, record: Callable[[Result], None]) -> None:
    """`tasks` is read, and `record` is called, on this thread alone."""
    todo: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
    done: queue.SimpleQueue[Result] = queue.SimpleQueue()
    unfinished = 0

    def collect(leave: int) -> None:
        nonlocal unfinished
        while unfinished > leave or not done.empty():
            with suppress(queue.Empty):
                record(done.get(timeout=_POLL))
                unfinished -= 1

    def work() -> None:
        is_traffic.set(False)
        with borrow(), suppress(Stopped):
            while (task := todo.get()) and not run.stop.is_set:
                try:
                    done.put(task())
                except Stopped:
                    raise
                except BaseException as error:  # such as sys.exit() in a callback
                    done.put(Result.of_error("a callback", error))

    with shared_transactions() as borrow:
        workers = [start_thread("warm", work) for _ in range(run.concurrency)]
        try:
            for task in tasks:
                if isinstance(task, Result):
                    record(task)
                    continue
                todo.put(task)
                unfinished += 1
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
                abandon_leases(held_by=workers)
                collect(leave=unfinished)
