"""Coalescing within a process: one caller per key deals with the store, and the rest follow it.

That caller is the *leader*, and its attempt is a *flight*. So 200 threads that miss one key send
the store one claim.
"""

import math
import threading
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import NamedTuple

from django_stampede.core.entry import Entry
from django_stampede.core.keys_read import KeysRead
from django_stampede.core.tables_read import TablesRead
from django_stampede.exceptions import RebuildFailed
from django_stampede.runtime.executors import NeedsThread
from django_stampede.runtime.primitives import Event, Wakeups, clock

# A follower that came before its leader by less than this is not worth a new claim.
NEGLIGIBLE = 0.01


class FlightResult(NamedTuple):
    """What a leader got. With neither an entry nor an error, a batch left the key out."""

    entry: Entry | None = None
    error: tuple[Exception, TracebackType | None] | None = None
    started_at: float = -math.inf  # just before the callback started
    confirmed_at: float = -math.inf  # just before the read or commit that found it current
    refusal: RebuildFailed | None = None  # for followers who are not handed the error itself
    # What the run read, for an error or an absence, which has no entry to say so.
    tables_read: TablesRead | None = None
    keys_read: KeysRead | None = None


class Flight:
    """One leader's attempt to get one key."""

    def __init__(
        self, since: float, lifespan: float, needs_thread: NeedsThread | None, joinable: bool
    ) -> None:
        self.since = since  # when its oldest caller came. It waits for runs younger than that.
        self.needs_thread = needs_thread
        self.finished = Event()
        self.is_followed = False
        self._lifespan = lifespan
        self._joinable = joinable
        self._result: FlightResult | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self.expires = clock() + self._lifespan  # so a hung leader does not hold its key for ever

    def is_joinable(self, now: float) -> bool:
        return self._joinable and self.expires > now

    def close(self) -> None:
        """Whoever comes from now on leads a flight of their own."""
        self._joinable = False

    def finish(self, result: FlightResult | None) -> None:
        """With no result the followers go round again, and one of them leads."""
        self._result = result
        self.finished.set()

    @property
    def error(self) -> Exception | None:
        return self._result.error[0] if self._result and self._result.error else None

    def used_rows_older_than(self, moment: float) -> bool:
        """Whether its callback started after that moment, yet shows what was read before it."""
        result = self._result
        if result is None or result.entry is None:
            return False
        return result.started_at <= moment < result.started_at + result.entry.head_start

    def result_for(
        self, joined_at: float, is_usable: Callable[[Entry], bool]
    ) -> FlightResult | None:
        """The result, if it may go to a follower whose call began at that time."""
        result = self._result
        if result is None or joined_at < result.started_at:
            return result  # the callback started after any invalidation that came before the call
        # Race: the callback reads a row, a writer changes it and deletes the key, and only then
        # does the follower arrive. It must get neither the old row nor an error about its absence.
        # Only a read or a commit that was sent after it came shows that there was no such delete.
        # Test: test_a_caller_between_a_commit_and_its_leaders_return_does_not_get_a_deleted_value
        if joined_at < result.confirmed_at and (result.entry is None or is_usable(result.entry)):
            return result
        return None


class Flights:
    """This process's flights, by key."""

    def __init__(self, lifespan: float, wakeups: Wakeups) -> None:
        self._lifespan = lifespan
        self._wakeups = wakeups
        self._by_key: dict[str, list[Flight]] = {}
        self._lock = threading.Lock()

    def join(
        self, since: Mapping[str, float], needs_thread: NeedsThread | None, *, alone: bool = False
    ) -> tuple[dict[str, Flight], dict[str, Flight]]:
        """The flights that the caller now leads, and those that it follows.

        `since` has the time of its call for each key. `alone`: it neither follows nor is followed.
        """
        leading = {}
        following = {}
        now = clock()
        with self._lock:
            for key, arrived in since.items():
                flights = self._by_key.setdefault(key, [])
                flight = next((each for each in flights if each.is_joinable(now)), None)
                if alone or flight is None:
                    leading[key] = Flight(arrived, self._lifespan, needs_thread, joinable=not alone)
                    flights.append(leading[key])
                    continue
                following[key] = flight
                flight.is_followed = True
                # Race: a newcomer takes the lead before a caller who sat through the last run, and
                # for whom an older run would do. So wake the leader, to claim for that caller too.
                # Test: test_a_newcomer_who_leads_fetches_the_result_for_an_older_follower
                if arrived < flight.since - NEGLIGIBLE:
                    flight.since = arrived
                    self._wakeups.wake([key])
        return leading, following

    def finish(self, key: str, flight: Flight, result: FlightResult | None = None) -> None:
        with self._lock:
            flights = self._by_key[key]
            flights.remove(flight)
            if not flights:
                del self._by_key[key]
        flight.finish(result)

    def is_followed(self, key: str) -> bool:
        """Whether a second caller has joined one of the key's flights."""
        with self._lock:
            return any(flight.is_followed for flight in self._by_key.get(key, ()))

    def need_this_thread(self, key: str | None = None) -> bool:
        """Whether blocking this thread could stall a rebuild of the key, or of any key."""
        with self._lock:
            lists = self._by_key.values() if key is None else [self._by_key.get(key, [])]
            flights = [flight for each in lists for flight in each]
        return any(flight.needs_thread and flight.needs_thread() for flight in flights)
