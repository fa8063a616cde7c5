"""Keeping leases, permits and locks alive for as long as their holders work.

Each of these lapses soon unless it is renewed, so that a process that dies holds nobody up for
long. Its holder is busy with a callback, so one thread renews them all.
"""

import logging
import math
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeVar

from django_stampede.runtime.primitives import clock, start_thread

logger = logging.getLogger("django_stampede")
T = TypeVar("T")
# The thread ends after this many seconds with nothing to renew.
IDLE_EXIT = 5.0
# Renewals in the time that a lease lasts. With three, one can fail and the lease still holds.
RENEWALS_PER_PERIOD = 3


@dataclass(eq=False, slots=True)
class Renewal:
    """One thing to keep alive. Those with the same `renew` function share one call of it."""

    # Renews the items, and returns False for each that needs no more renewals.
    renew: Callable[[Sequence[Any]], Sequence[bool]]
    item: object
    # Gives the thing up, when its holder will never finish.
    abandon: Callable[[], object]
    interval: float
    due: float
    holder: threading.Thread = field(default_factory=threading.current_thread)


class Renewer:
    """One thread that keeps this process's leases, permits and locks alive."""

    def __init__(self) -> None:
        self._renewals: set[Renewal] = set()
        self._changed = threading.Condition()
        # When the thread next wakes by itself, or None while there is no thread.
        self._wakes_at: float | None = None

    def keep(
        self,
        interval: float,
        renew: Callable[[Sequence[T]], Sequence[bool]],
        item: T,
        abandon: Callable[[], object],
    ) -> Renewal:
        """Renew the item every `interval` seconds, until the result is passed to `drop`."""
        renewal = Renewal(renew, item, abandon, interval, clock() + interval)
        with self._changed:
            if self._wakes_at is None:
                # No thread can start at exit. The lease then simply lapses.
                with suppress(RuntimeError):
                    start_thread("renewer", self._run)
                    self._wakes_at = -math.inf
            elif renewal.due < self._wakes_at:
                self._changed.notify()
            self._renewals.add(renewal)
        return renewal

    def drop(self, renewal: Renewal | None) -> None:
        if renewal is not None:
            with self._changed:
                self._renewals.discard(renewal)

    def abandon(self, held_by: Collection[threading.Thread] | None = None) -> None:
        """Give up all that these threads hold or, if None, all that the process holds."""
        with self._changed:
            renewals = {r for r in self._renewals if held_by is None or r.holder in held_by}
            self._renewals -= renewals
        for renewal in renewals:
            with suppress(Exception):
                renewal.abandon()

    def _run(self) -> None:
        while together := self._wait_for_due():
            for renewal in together:
                renewal.due = clock() + renewal.interval
            try:
                kept = together[0].renew([renewal.item for renewal in together])
            except Exception:
                logger.debug("A renewal failed and will be tried again.", exc_info=True)
                continue
            for renewal, is_kept in zip(together, kept, strict=True):
                if not is_kept:
                    self.drop(renewal)

    def _wait_for_due(self) -> list[Renewal]:
        """Wait until a renewal is due, and return it with those that can share its call.

        An empty list means that the thread has been idle for long, and should end.
        """
        with self._changed:
            exit_at = clock() + IDLE_EXIT
            while True:
                now = clock()
                first = min(self._renewals, key=attrgetter("due"), default=None)
                if first and first.due <= now:
                    return [renewal for renewal in self._renewals if renewal.renew is first.renew]
                if not self._renewals and now >= exit_at:
                    self._wakes_at = None
                    return []
                self._wakes_at = first.due if first else exit_at
                self._changed.wait(self._wakes_at - now)
