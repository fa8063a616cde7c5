"""From a miss to a value, with one run of the callback among all who miss together.

In each process one caller leads a key's flight, and the rest follow it. The leader claims the
lease. If it wins, it builds. If not, it waits for the holder or for a permit, and reads again.
Any run that starts after a caller came is good for her, whatever is invalidated meanwhile, so
she waits for the run that she found and at most one more.

A single key is a batch of one. A caller first sees to the keys that it leads and only then
waits for those that it follows, and it never waits while it holds a lease. So overlapping
batches cannot deadlock.
"""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from django_stampede.core.build import (
    FAILURES_BEFORE_REFUSAL,
    Build,
    permit_for,
    refusal,
    refuse_recursion,
)
from django_stampede.core.capture import note_hit
from django_stampede.core.entry import MARKED_STALE, Entry
from django_stampede.core.flights import Flight, FlightResult
from django_stampede.core.handle import Handle
from django_stampede.core.lease import Lease
from django_stampede.core.loaders import Answer, Declined, Loader
from django_stampede.core.reader import UNDECODABLE, decode, read_entries, read_entry
from django_stampede.core.store import Claim, Verdict
from django_stampede.core.tables_read import TablesRead, unknown
from django_stampede.core.tags import UNKNOWN
from django_stampede.exceptions import RebuildFailed, WaitTimeout
from django_stampede.runtime.primitives import Event, clock

# A follower sits through this many runs that had nothing to store, and then gives up.
DECLINED_TO_SIT_THROUGH = 2
# After this many results that show rows from before she came, a caller builds her own.
TOO_OLD_TO_SIT_THROUGH = 2
# A value that changed under a claim is read again at once, also a little past the deadline.
REREAD_ALLOWANCE = 1.0


class _OutOfTime(Exception):
    pass


async def rebuild(
    handle: Handle, loader: Loader, seen: Mapping[str, Entry | None]
) -> dict[str, Answer]:
    """`seen` has each key to get, with the unusable entry that is there, if any."""
    refuse_recursion(handle.runtime, loader, seen)
    return await _Rebuild(handle, loader, seen).run()


class _Rebuild:
    """One caller's progress towards its missing keys."""

    def __init__(self, handle: Handle, loader: Loader, seen: Mapping[str, Entry | None]) -> None:
        self._handle, self._runtime, self._executor = handle, handle.runtime, handle.executor
        self._loader, self._options = loader, loader.options
        self._missing = dict(seen)
        self._answers: dict[str, Answer] = {}
        self._led: dict[str, Flight] = {}
        self._arrived = clock()
        self._since = dict.fromkeys(seen, self._arrived)  # she may take runs granted after this
        self._deadline = self._arrived + self._options.wait
        self._permit = permit_for(handle, self._options)
        self._has_claimed = False
        self._failures_seen = self._declines_seen = self._too_old_seen = 0
        tracker = self._runtime.tracker
        self._has_written = bool(tracker and tracker.has_pending_writes())
        self._own = {key for key, entry in seen.items() if entry and self._lacks_her_writes(entry)}

    async def run(self) -> dict[str, Answer]:
        with suppress(_OutOfTime):
            while self._missing and self._declines_seen < DECLINED_TO_SIT_THROUGH:
                if self._too_old_seen >= TOO_OLD_TO_SIT_THROUGH:
                    self._own.update(self._missing)
                own = [key for key in self._missing if key in self._own]
                await (self._build_alone(own) if own else self._round())
        if self._missing:
            await self._give_up(next(iter(self._missing)))
        return self._answers

    async def _round(self) -> None:
        # Race: a permit holder follows a leader who is queued for that very permit. So under a
        # cap a nested caller follows nobody. It waits only for a lease, whose holder is running.
        is_nested = self._runtime.settings.max_concurrent_rebuilds and not self._permit
        self._led, followed = self._runtime.flights.join(
            {key: self._since[key] for key in self._missing},
            self._executor.needs_thread(),
            alone=bool(self._options.force or is_nested),
        )
        try:
            while self._led:
                await self._lead()
        finally:
            for key in list(self._led):
                self._finish(key, None)
            await self._return_permit()
        if not await self._sidestep_deadlock(list(followed)):
            for key, flight in followed.items():
                await self._follow(key, flight)

    async def _build_alone(self, keys: Sequence[str]) -> None:
        """With no lease: nobody waits for this run, and it is not stored."""
        try:
            while self._permit and not self._permit.is_granted:
                await self._wait_for_permit()
            await self._build(Lease(self._handle, self._options, self._permit), keys)
        finally:
            await self._return_permit()

    async def _return_permit(self) -> None:
        if self._permit and not isinstance(sys.exception(), GeneratorExit):
            await self._permit.give_back(self._executor)

    # Leading

    async def _lead(self) -> None:
        keys, permit = list(self._led), self._permit
        if permit and permit.is_queued and not await self._wait_for_permit():
            return await self._reread(keys)
        if (pause := max(self._runtime.yields_until.get(k, 0.0) for k in keys) - clock()) > 0:
            await self._executor.wait(Event(), pause)
        lease, seen = (
            Lease(self._handle, self._options, self._permit),
            {k: self._missing[k] for k in keys},
        )
        # Race: the holder lets go between our claim and our wait. So watch before claiming.
        with self._runtime.wakeups.watch(keys) as woken:
            since = {} if self._options.force else {key: self._led[key].since for key in keys}
            obey = "nothing" if self._has_written else self._options.obey
            sent = clock()
            claims = await lease.claim(seen, obey, since, expects_to_win=not self._has_claimed)
            self._handle, self._has_claimed = lease.handle, True
            for key in keys:
                if claims[key].verdict is Verdict.HANDED:
                    self._take_hand_off(key, claims.pop(key), since[key], sent)
            if won := [key for key, claim in claims.items() if claim.verdict is Verdict.WON]:
                for key in set(claims).difference(won):
                    self._finish(key, None)  # their followers need not sit through our callback
                await self._build(lease, won)
            elif claims and not (self._permit and self._permit.is_queued):
                await self._wait_for_holders(claims, woken, sent)
                if self._led:
                    await self._reread(list(self._led))
        return None

    async def _build(self, lease: Lease, keys: Sequence[str]) -> None:
        began, loader, results = clock(), self._loader, dict[str, FlightResult]()
        if not loader.shares_errors and lease.failures + 1 >= FAILURES_BEFORE_REFUSAL:
            loader = loader.for_last_try()
        # The build takes the flights and the permit along, as it may outlive this caller.
        flights = {key: self._led.pop(key) for key in keys if key in self._led}
        if lease.permit:
            self._permit = permit_for(self._handle, self._options)
        for flight in flights.values():
            flight.restart_clock()

        def finish(given: Mapping[str, FlightResult]) -> None:
            results.update(given)
            for key in list(flights):
                if flight := flights.pop(key, None):
                    self._runtime.flights.finish(key, flight, given.get(key))

        answers = await Build(lease, loader, keys).run(finish)
        self._answers |= answers
        self._deadline += clock() - began  # `wait` is for other callers' runs only
        for key in keys:
            old = self._missing.pop(key)
            is_declined = key in answers and answers[key].how == "declined"
            if old and self._options.force and not is_declined:
                await self._remove_unless_replaced(key, old, results[key])

    async def _remove_unless_replaced(self, key: str, old: Entry, result: FlightResult) -> None:
        # Race: mark_stale() fences a refresh(), yet leaves the value that was to be overwritten.
        try:
            entry = None if result.confirmed > -math.inf else await read_entry(self._handle, key)
            if entry and (entry.fingerprint == old.fingerprint or entry.flags & MARKED_STALE):
                await self._handle.store.write({key: b""}, 0, entry.fingerprint)
        except Exception as error:
            self._handle.fall_back(error, self._options, [key])

    async def _wait_for_permit(self) -> bool:
        """False after one pause without it."""
        assert self._permit
        if self._executor.blocks and self._runtime.flights.need_this_thread():
            # Race: the permits' holders need this thread. Theirs stand still meanwhile.
            await self._permit.give_back(self._executor)
            self._permit = None
            return True
        if (left := self._deadline - clock()) <= 0:
            raise _OutOfTime
        self._handle, is_granted = await self._permit.wait(left)
        return is_granted

    async def _wait_for_holders(
        self, claims: Mapping[str, Claim], woken: Event, sent: float
    ) -> None:
        for key, claim in claims.items():
            if claim.verdict is Verdict.BLOCKED:
                raise self._refuse(key, claim, sent)
            self._note_failures(claim.failures)
        left = self._deadline - clock()
        if any(claim.verdict is Verdict.CHANGED for claim in claims.values()):
            if left < -REREAD_ALLOWANCE:
                raise _OutOfTime
        elif not await self._sidestep_deadlock(list(claims)):
            if left <= 0:
                raise _OutOfTime
            due = min(min(c.left, self._handle.recheck_interval(k)) for k, c in claims.items())
            await self._executor.wait(woken, min(due, left))

    def _refuse(self, key: str, claim: Claim, sent: float) -> RebuildFailed:
        name = self._loader.names[key]
        if not self._loader.shares_errors:
            self._finish(key, FlightResult(confirmed=sent, refusal=refusal(name)))
            return refusal(name)
        if self._options.tracked:
            self._depend_on_run(unknown(until=time.time() + claim.left))
        return RebuildFailed(
            f"The callback for cache key {name!r} failed with {claim.error}. It runs again in "
            f"{claim.left:.1f} s; to retry sooner, delete the key or lower error_ttl."
        )

    def _note_failures(self, count: int) -> None:
        # Were their wait to end now, all who are not handed errors would run at once, and fail.
        if self._failures_seen < count < FAILURES_BEFORE_REFUSAL and not self._loader.shares_errors:
            self._failures_seen, self._deadline = count, clock() + self._options.wait

    async def _reread(self, keys: Sequence[str]) -> None:
        sent = clock()
        try:
            self._handle.check(keys, self._options)
            entries = await read_entries(self._handle, keys, self._options.tags)
        except Exception as error:
            self._handle = self._handle.fall_back(error, self._options, keys)
            entries = await read_entries(self._handle, keys, self._options.tags)
        for key, entry in zip(keys, entries, strict=True):
            if entry and self._is_usable(key, entry) and self._take(key, entry):
                self._finish(key, FlightResult(entry, confirmed=sent))
            else:
                self._missing[key] = entry

    def _take_hand_off(self, key: str, claim: Claim, since: float, sent: float) -> None:
        # The store vouches that the run is younger than `since`, and its age says how much.
        started = max(math.nextafter(since, math.inf), sent - claim.left)
        flight, entry = self._led[key], Entry(claim.raw) if claim.raw else None
        if entry and entry.tables_read:
            started -= entry.tables_read.head_start
        tables_read = unknown() if entry is None and self._options.tracked else None
        self._finish(key, FlightResult(entry, started=started, tables_read=tables_read))
        self._take_result(key, flight)
        if key in self._missing and started <= self._since[key]:
            self._since[key] = clock()  # or she would be handed the same one again

    def _finish(self, key: str, result: FlightResult | None) -> None:
        self._runtime.flights.finish(key, self._led.pop(key), result)

    # Following

    async def _follow(self, key: str, flight: Flight) -> None:
        left = min(self._deadline, flight.expires) - clock()
        if await self._executor.wait(flight.finished, left):
            self._take_result(key, flight)
        elif clock() >= self._deadline:
            raise _OutOfTime

    def _take_result(self, key: str, flight: Flight) -> None:
        result = flight.result_for(self._since[key], partial(self._is_usable, key))
        if result is None and self._options.tracked:
            self._too_old_seen += flight.had_head_start(self._since[key])
        if self._has_written and result and self._lacks_her_writes(result.entry):
            self._own.add(key)
            return
        if result and result.refusal and not self._loader.shares_errors:
            raise RebuildFailed(*result.refusal.args)
        if flight.error and not self._loader.shares_errors:
            self._declines_seen += isinstance(flight.error, Declined)
            self._note_failures(self._failures_seen + 1)
        elif result is None or (result.refusal and not result.error):
            pass
        elif result.error:
            self._depend_on_run(result.tables_read)
            error, traceback = result.error
            raise error.with_traceback(traceback)
        elif result.entry is None and self._loader.is_batch:
            self._depend_on_run(result.tables_read)
            del self._missing[key]  # the callback left it out
        elif not (result.entry and self._take(key, result.entry)):
            # Or she would be handed the same one again.
            self._since[key] = clock()

    def _depend_on_run(self, tables_read: TablesRead | None) -> None:
        """An entry that shows "not found" must end when the row appears."""
        if tables_read and self._runtime.tracker:
            self._runtime.tracker.depend_on(tables_read)

    async def _sidestep_deadlock(self, keys: Sequence[str]) -> bool:
        """Race: a sync caller blocks the very thread that the async rebuilder needs to finish.

        It computes without storing instead.
        """
        if not self._executor.blocks:
            return False
        if not (stuck := [key for key in keys if self._runtime.flights.need_this_thread(key)]):
            return False
        if self._options.force:
            raise _OutOfTime
        await self._build(Lease(self._handle, self._options), stuck)
        return True

    # Taking what another caller built

    def _lacks_her_writes(self, entry: Entry | None) -> bool:
        """Those of her open transaction. None is an error or an absence, which may too."""
        tracker = self._runtime.tracker
        if not (self._has_written and tracker) or self._options.force:  # it must end the old entry
            return False
        return not entry or bool(
            entry.tables_read and tracker.has_pending_writes(entry.tables_read)
        )

    def _is_usable(self, key: str, entry: Entry) -> bool:
        options = self._options
        if options.force or entry.invalid or any(tag not in entry.tags for tag in options.tags):
            return False
        if (seen := self._missing[key]) and seen.fingerprint == entry.fingerprint:
            return False
        # It was written since this caller looked, so it is good whatever its writer's clock said.
        return options.serves_stale or not (entry.flags & MARKED_STALE or entry.outdated)

    def _take(self, key: str, entry: Entry) -> bool:
        name = self._loader.names[key]
        is_readable = not entry.is_later_format and (self._runtime.tracker or not entry.tables_read)
        value = decode(self._handle, entry, name) if is_readable else UNDECODABLE
        if value is UNDECODABLE or not self._loader.accepts(value):
            return False
        del self._missing[key]
        self._answers[key] = Answer(value, entry, "waited")
        note_hit(self._runtime, entry, with_visitor_reads=self._loader.shows(entry))
        self._runtime.emit("waited", name, clock() - self._arrived, age=entry.age)
        return True

    async def _give_up(self, key: str) -> None:
        name, waited = self._loader.names[key], clock() - self._arrived
        error = WaitTimeout(
            f"Cache key {name!r} was still waiting for another caller's rebuild"
            f"{', or for a permit,' if self._permit else ''} after {waited:.1f} s. Pass a longer "
            "wait or a fallback, and check that no two callbacks ask for each other's key."
        )
        self._runtime.emit("timeout", name, waited, error)
        is_declined = self._declines_seen >= DECLINED_TO_SIT_THROUGH
        if self._permit and self._loader.computes_on_giving_up and not is_declined:
            raise error
        # A page that shows a fallback must not be kept as if it showed the value.
        note_hit(self._runtime, Entry.build(b"", 0, 0, dict.fromkeys(self._options.tags, UNKNOWN)))
        value = await self._loader.give_up(self._executor, error)
        self._answers[key] = Answer(value, None, "gave up")
