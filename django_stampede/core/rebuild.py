"""From a miss to a value, with one run of the callback among all who miss together.

A caller goes round by round until each of its keys has an answer. In a round it takes one of two
parts for each key:

- The first caller in this process *leads* the key's flight, and claims the lease from the store.
  If it wins, it builds. If another process holds the lease, it waits and then reads again.
- Later callers *follow* that flight. They send nothing, and wait for the leader's result.

A result may be too old for a caller, who came after the key was invalidated. That caller goes
another round. Any run that starts after a caller came is new enough, whatever is invalidated
meanwhile. So a caller waits for the run that it found, and at most one more. Where that keeps
happening to a page, the store lets a few runs overlap, and the caller waits only for the new one.

A single key is a batch of one. A caller first sees to the keys that it leads, and only then waits
for those that it follows. It never waits while it holds a lease. So batches cannot deadlock.
"""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from django_stampede.core.build import (
    FAILURES_BEFORE_REFUSAL,
    Build,
    permit_for,
    refusal,
    refuse_recursion,
)
from django_stampede.core.capture import note_hit, note_keys_of, note_part
from django_stampede.core.entry import MARKED_STALE, Entry
from django_stampede.core.flights import Flight, FlightResult
from django_stampede.core.handle import Handle
from django_stampede.core.keys_read import ABSENT, UNKNOWN_VALUE
from django_stampede.core.lease import Lease
from django_stampede.core.loaders import Answer, Declined, Loader
from django_stampede.core.reader import UNDECODABLE, decode, read_entries, read_entry
from django_stampede.core.recheck import recheck
from django_stampede.core.store import Claim, Verdict
from django_stampede.core.tables_read import unknown
from django_stampede.core.tags import UNKNOWN
from django_stampede.exceptions import RebuildFailed, WaitTimeout
from django_stampede.runtime.primitives import Event, clock

# A follower gives up after this many runs that had nothing to store.
MAX_DECLINED_RUNS = 2
# After this many results that show rows from before it came, a caller builds its own.
MAX_TOO_OLD_RESULTS = 2
# A value that changed under a claim is read again at once, even this long after the deadline.
REREAD_ALLOWANCE = 1.0


class _OutOfTime(Exception):
    """The caller's `wait` is over."""


async def rebuild(
    handle: Handle, loader: Loader, seen: Mapping[str, Entry | None]
) -> dict[str, Answer]:
    """Get answers for the keys of `seen`, which has the unusable entry of each, if there is one."""
    refuse_recursion(handle.runtime, loader, seen)
    answers: dict[str, Answer] = {}
    try:
        answers = await _Rebuild(handle, loader, seen).run()
    finally:
        # A page that shows "not found" in place of a value must end when the key gets one.
        if not (loader.options.is_output or isinstance(sys.exception(), GeneratorExit)):
            for key in seen.keys() - answers:
                note_part(handle.runtime, key, loader.options, ABSENT)
    return answers


class _Rebuild:
    """One caller's progress towards its missing keys."""

    def __init__(self, handle: Handle, loader: Loader, seen: Mapping[str, Entry | None]) -> None:
        self._handle = handle  # replaced if an outage moves the call to the fallback store
        self._runtime = handle.runtime
        self._executor = handle.executor
        self._loader = loader
        self._options = loader.options

        # A key moves from the first of these to the second.
        self._missing = dict(seen)
        self._answers: dict[str, Answer] = {}
        # The flights that this caller leads in the present round.
        self._leading: dict[str, Flight] = {}

        self._arrived = clock()
        self._deadline = self._arrived + self._options.wait
        # For each key: a run that started after this moment is new enough for the caller.
        self._since = dict.fromkeys(seen, self._arrived)
        self._permit = permit_for(handle, self._options, loader.view)  # None without a cap
        self._has_claimed = False
        self._has_rechecked = False
        self._failed_runs = 0
        self._declined_runs = 0
        self._too_old_results = 0

        # Nobody else can see what the caller's open transaction has written. So where an entry
        # shows such a table, the caller must build its own.
        tracker = self._runtime.tracker
        self._has_pending_writes = bool(tracker and tracker.has_pending_writes())
        self._to_build_alone = {
            key for key, entry in seen.items() if entry and self._lacks_callers_writes(entry)
        }

    async def run(self) -> dict[str, Answer]:
        with suppress(_OutOfTime):
            while self._missing and self._declined_runs < MAX_DECLINED_RUNS:
                if self._too_old_results >= MAX_TOO_OLD_RESULTS:
                    self._to_build_alone.update(self._missing)
                alone = [key for key in self._missing if key in self._to_build_alone]
                if alone:
                    await self._build_alone(alone)
                else:
                    await self._round()
        if self._missing:
            await self._give_up(next(iter(self._missing)))
        return self._answers

    async def _round(self) -> None:
        """Join each missing key's flight. Lead those that are new, and then follow the others."""
        # Race: a build holds the last permit, and its callback asks for a key whose leader is
        # queued for that very permit. Each would wait for the other. So under a cap, a nested
        # caller follows nobody. It waits only for a lease, whose holder is running.
        # Test: test_a_nested_build_uses_its_callers_permit_even_if_its_key_is_queued
        is_nested = self._runtime.settings.max_concurrent_rebuilds and not self._permit
        self._leading, following = self._runtime.flights.join(
            {key: self._since[key] for key in self._missing},
            self._executor.needs_thread(),
            alone=bool(self._options.force or is_nested),
        )
        try:
            while self._leading:
                await self._lead()
        finally:
            for key in list(self._leading):
                self._finish_flight(key, None)
            await self._return_permit()
        if await self._build_if_waiting_would_deadlock(list(following)):
            return
        for key, flight in following.items():
            await self._follow(key, flight)

    async def _build_alone(self, keys: Sequence[str]) -> None:
        """Build with no lease. Nobody waits for this run, and it is not stored."""
        try:
            while self._permit and not self._permit.is_granted:
                await self._wait_for_permit()
            await self._build(Lease(self._handle, self._options, self._permit), keys)
        finally:
            await self._return_permit()

    async def _return_permit(self) -> None:
        is_closed = isinstance(sys.exception(), GeneratorExit)  # a closed coroutine cannot await
        if self._permit and not is_closed:
            await self._permit.give_back(self._executor)

    # Leading

    async def _lead(self) -> None:
        """Claim the leases once. Then build, or else wait for their holders and read again."""
        keys = list(self._leading)
        if self._is_queued() and not await self._wait_for_permit():
            await self._reread(keys)  # someone may have stored the values meanwhile
            return
        await self._let_other_processes_go_first(keys)

        lease = Lease(self._handle, self._options, self._permit)
        # Race: the holder lets go after our claim and before our wait, so that its wake-up finds
        # nobody listening. So start to listen before claiming.
        # Test: test_a_holder_that_lets_go_just_after_a_claim_wakes_the_claimant
        with self._runtime.wakeups.watch(keys) as woken:
            sent_at = clock()
            claims = await self._claim(lease, keys, sent_at)
            won = [key for key, claim in claims.items() if claim.verdict is Verdict.WON]
            if won:
                for key in set(claims).difference(won):
                    self._finish_flight(key, None)  # its followers need not wait for our callback
                if not await self._recheck(lease, won):
                    await self._build(lease, won)
            elif claims and not self._is_queued():
                await self._wait_for_holders(claims, woken, sent_at)
                if self._leading:
                    await self._reread(list(self._leading))

    def _is_queued(self) -> bool:
        return bool(self._permit and self._permit.is_queued)

    async def _let_other_processes_go_first(self, keys: Sequence[str]) -> None:
        """Pause if this process has just had one of the leases. See `Build._yield_to_waiters`."""
        pause = max(self._runtime.yields_until.get(key, 0.0) for key in keys) - clock()
        if pause > 0:
            await self._executor.wait(Event(), pause)

    async def _claim(self, lease: Lease, keys: Sequence[str], sent_at: float) -> dict[str, Claim]:
        """The store's verdicts. A key for which it hands over a result is dealt with here."""
        seen = {key: self._missing[key] for key in keys}
        since = {} if self._options.force else {key: self._leading[key].since for key in keys}
        # The caller's own writes may have cured a failure that the store remembers.
        obey = "nothing" if self._has_pending_writes else self._options.obey
        claims = await lease.claim(seen, obey, since, expects_to_win=not self._has_claimed)
        self._handle = lease.handle
        self._has_claimed = True
        for key in keys:
            if claims[key].overlaps:
                self._leading[key].close()
            if claims[key].verdict is Verdict.HANDED:
                self._take_hand_off(key, claims.pop(key), since[key], sent_at)
        return claims

    async def _recheck(self, lease: Lease, keys: Sequence[str]) -> bool:
        """True if the old entries have proved current, so that there is nothing to build."""
        if self._has_rechecked:  # this caller could not use what it confirmed
            return False
        results = await recheck(lease, self._options, keys)
        for key, result in results.items():
            self._has_rechecked = True
            self._finish_flight(key, result)
            if not (result.entry and self._take_entry(key, result.entry, "rechecked")):
                self._missing[key] = result.entry
                self._since[key] = clock()  # or the store would hand over the same result
        if results and lease.permit:
            self._permit = permit_for(self._handle, self._options, self._loader.view)
        return bool(results)

    async def _build(self, lease: Lease, keys: Sequence[str]) -> None:
        began = clock()
        loader = self._loader
        if not loader.shares_errors and lease.failures + 1 >= FAILURES_BEFORE_REFUSAL:
            loader = loader.for_last_try()

        # The build may outlive this caller, so the flights and the permit become the build's.
        flights = {key: self._leading.pop(key) for key in keys if key in self._leading}
        for flight in flights.values():
            flight.restart_clock()
        if lease.permit:
            self._permit = permit_for(self._handle, self._options, loader.view)
        results: dict[str, FlightResult] = {}

        def finish_flights(given: Mapping[str, FlightResult]) -> None:
            results.update(given)
            for key in list(flights):
                flight = flights.pop(key, None)  # the renewer's thread may be here too
                if flight:
                    self._runtime.flights.finish(key, flight, given.get(key))

        answers = await Build(lease, loader, keys).run(finish_flights)
        self._answers |= answers
        self._deadline += clock() - began  # `wait` is only for other callers' runs
        for key in keys:
            old = self._missing.pop(key)
            is_declined = key in answers and answers[key].how == "declined"
            if old and self._options.force and not is_declined:
                await self._remove_unless_replaced(key, old, results[key])

    async def _remove_unless_replaced(self, key: str, old: Entry, result: FlightResult) -> None:
        """After `refresh()` the old value must be gone, even if the new one was not stored."""
        # Race: another caller's mark_stale() revokes the lease of a refresh(). The new value is
        # then refused, and the one that it was to overwrite would stay.
        # Test: test_a_fenced_refresh_does_not_leave_the_value_that_it_replaces
        if result.confirmed_at > -math.inf:
            return
        try:
            entry = await read_entry(self._handle, key)
            if entry and (entry.fingerprint == old.fingerprint or entry.flags & MARKED_STALE):
                await self._handle.store.write({key: b""}, 0, entry.fingerprint)
        except Exception as error:
            self._handle.fall_back(error, self._options, [key])

    async def _wait_for_permit(self) -> bool:
        """Wait in the queue for one pause. True if the caller may now go on."""
        assert self._permit
        # Race: an async build holds the permit, and a sync caller waits for it on a thread that
        # the build needs. The build stands still as long as this caller runs, so go without one.
        # Test: test_a_sync_caller_on_the_holders_loop_does_not_wait_for_it
        if self._executor.blocks and self._runtime.flights.need_this_thread():
            await self._permit.give_back(self._executor)
            self._permit = None
            return True
        time_left = self._deadline - clock()
        if time_left <= 0:
            raise _OutOfTime
        self._handle, is_granted = await self._permit.wait(time_left)
        return is_granted

    async def _wait_for_holders(
        self, claims: Mapping[str, Claim], woken: Event, sent_at: float
    ) -> None:
        """Wait until it is worth reading again: a lease has ended, or may have lapsed."""
        for key, claim in claims.items():
            if claim.verdict is Verdict.BLOCKED:
                raise self._recent_failure(key, claim, sent_at)
            self._note_failed_runs(claim.failures)
        time_left = self._deadline - clock()
        if any(claim.verdict is Verdict.CHANGED for claim in claims.values()):
            if time_left < -REREAD_ALLOWANCE:
                raise _OutOfTime
            return
        if await self._build_if_waiting_would_deadlock(list(claims)):
            return
        if time_left <= 0:
            raise _OutOfTime
        first_lapse = min(claim.left for claim in claims.values())
        interval = min(map(self._handle.recheck_interval, claims))
        await self._executor.wait(woken, min(first_lapse, interval, time_left))

    def _recent_failure(self, key: str, claim: Claim, sent_at: float) -> RebuildFailed:
        """The error for a key whose last run failed, and which may not run again yet."""
        name = self._loader.names[key]
        if not self._loader.shares_errors:
            self._finish_flight(key, FlightResult(confirmed_at=sent_at, refusal=refusal(name)))
            return refusal(name)
        self._depend_on_run(key, FlightResult(tables_read=unknown(until=time.time() + claim.left)))
        return RebuildFailed(
            f"The callback for cache key {name!r} failed with {claim.error}. It runs again in "
            f"{claim.left:.1f} s; to retry sooner, delete the key or lower error_ttl."
        )

    def _note_failed_runs(self, count: int) -> None:
        # Pages and fragments do not share errors, so their waiters try in turn. Restart the wait
        # after a failure, or all of them would time out and render together.
        if self._failed_runs < count < FAILURES_BEFORE_REFUSAL and not self._loader.shares_errors:
            self._failed_runs = count
            self._deadline = clock() + self._options.wait

    async def _reread(self, keys: Sequence[str]) -> None:
        """Take the values that other processes have stored, and pass them to the followers."""
        sent_at = clock()
        try:
            self._handle.check(keys, self._options)
            entries = await read_entries(self._handle, keys, self._options.tags)
        except Exception as error:
            self._handle = self._handle.fall_back(error, self._options, keys)
            entries = await read_entries(self._handle, keys, self._options.tags)
        for key, entry in zip(keys, entries, strict=True):
            if entry and self._is_usable(key, entry) and self._take_entry(key, entry):
                self._finish_flight(key, FlightResult(entry, confirmed_at=sent_at))
            else:
                self._missing[key] = entry

    def _take_hand_off(self, key: str, claim: Claim, since: float, sent_at: float) -> None:
        """Take the result of another process's run, which may never have been stored."""
        flight = self._leading[key]
        entry = Entry(claim.raw) if claim.raw else None  # no bytes: a batch left the key out
        # The store vouches that the run started after `since`, and `claim.left` is its age.
        started_at = max(math.nextafter(since, math.inf), sent_at - claim.left)
        if entry:
            started_at -= entry.head_start
        tables_read = unknown() if entry is None and self._options.tracked else None
        self._finish_flight(key, FlightResult(entry, None, started_at, tables_read=tables_read))
        self._take_result(key, flight)
        if key in self._missing and started_at <= self._since[key]:
            self._since[key] = clock()  # or the store would hand over the same result again

    def _finish_flight(self, key: str, result: FlightResult | None) -> None:
        self._runtime.flights.finish(key, self._leading.pop(key), result)

    # Following

    async def _follow(self, key: str, flight: Flight) -> None:
        time_left = min(self._deadline, flight.expires) - clock()
        if await self._executor.wait(flight.finished, time_left):
            self._take_result(key, flight)
        elif clock() >= self._deadline:
            raise _OutOfTime

    def _take_result(self, key: str, flight: Flight) -> None:
        """Take a finished flight's value, or raise its error. Otherwise the key stays missing."""
        shares_errors = self._loader.shares_errors
        result = flight.result_for(self._since[key], partial(self._is_usable, key))
        if result is None and self._options.tracked:
            self._too_old_results += flight.used_rows_older_than(self._since[key])
        if result and self._lacks_callers_writes(result.entry):
            self._to_build_alone.add(key)
            return
        if result and result.refusal and not shares_errors:
            raise RebuildFailed(*result.refusal.args)
        if flight.error and not shares_errors:
            self._declined_runs += isinstance(flight.error, Declined)
            self._note_failed_runs(self._failed_runs + 1)
            return
        if result is None or (result.refusal and not result.error):
            return

        if result.error:
            self._depend_on_run(key, result)
            error, traceback = result.error
            raise error.with_traceback(traceback)
        if result.entry is None and self._loader.is_batch:  # the callback left the key out
            self._depend_on_run(key, result)
            del self._missing[key]
        elif not (result.entry and self._take_entry(key, result.entry)):
            self._since[key] = clock()  # or the store would hand over the same result again

    def _depend_on_run(self, key: str, result: FlightResult) -> None:
        """The caller got an error or no value. A page that shows this ends when the row appears."""
        if not self._options.tracked:  # nobody knows what that run read
            note_part(self._runtime, key, self._options, UNKNOWN_VALUE)
            return
        if result.tables_read and self._runtime.tracker:
            self._runtime.tracker.depend_on(result.tables_read)
        if result.keys_read:
            note_keys_of(self._runtime, result.keys_read)

    async def _build_if_waiting_would_deadlock(self, keys: Sequence[str]) -> bool:
        """True if the caller has built some of the keys itself, without storing them."""
        # Race: an async caller is building the key, and a sync caller waits for it on a thread
        # that the build needs, such as its event loop's. Neither could ever go on.
        # Test: test_a_sync_caller_that_would_block_the_rebuilder_computes_without_storing
        if not self._executor.blocks:
            return False
        stuck = [key for key in keys if self._runtime.flights.need_this_thread(key)]
        if not stuck:
            return False
        if self._options.force:  # refresh() must store its result
            raise _OutOfTime
        await self._build(Lease(self._handle, self._options), stuck)
        return True

    # Taking what another caller built

    def _lacks_callers_writes(self, entry: Entry | None) -> bool:
        """Whether it misses what the caller's open transaction has written.

        None stands for an error or an absence, which may be due to any table.
        """
        tracker = self._runtime.tracker
        # refresh() goes on to claim the lease all the same, because it must end the old entry.
        if not (self._has_pending_writes and tracker) or self._options.force:
            return False
        if entry is None:
            return True
        return bool(entry.tables_read and tracker.has_pending_writes(entry.tables_read))

    def _is_usable(self, key: str, entry: Entry) -> bool:
        options = self._options
        if options.force or entry.invalid or entry.lacks_any(options.tags):
            return False
        seen = self._missing[key]
        if seen and seen.fingerprint == entry.fingerprint:
            return False
        # It was written since this caller looked, so it is good whatever its writer's clock said.
        return options.serves_stale or not (entry.flags & MARKED_STALE or entry.outdated)

    def _take_entry(
        self, key: str, entry: Entry, how: Literal["waited", "rechecked"] = "waited"
    ) -> bool:
        """Make it the key's answer. False if this caller cannot read it, or it is for others."""
        name = self._loader.names[key]
        if entry.is_later_format or (entry.tables_read and not self._runtime.tracker):
            return False
        value = decode(self._handle, entry, name)
        if value is UNDECODABLE or not self._loader.accepts(value):
            return False
        del self._missing[key]
        self._answers[key] = Answer(value, entry, how)
        note_hit(self._runtime, entry, with_visitor_reads=self._loader.shows(entry))
        note_part(self._runtime, key, self._options, entry)
        event: Literal["hit", "waited"] = "hit" if how == "rechecked" else "waited"
        self._runtime.emit(event, name, clock() - self._arrived, age=entry.age)
        return True

    async def _give_up(self, key: str) -> None:
        """Answer with the loader's fallback, or raise WaitTimeout."""
        name = self._loader.names[key]
        waited = clock() - self._arrived
        error = WaitTimeout(
            f"Cache key {name!r} was still waiting for another caller's rebuild"
            f"{', or for a permit,' if self._permit else ''} after {waited:.1f} s. Pass a longer "
            "wait or a fallback, and check that no two callbacks ask for each other's key."
        )
        self._runtime.emit("timeout", name, waited, error)
        is_declined = self._declined_runs >= MAX_DECLINED_RUNS
        if self._permit and self._loader.computes_on_giving_up and not is_declined:
            raise error  # computing it now would go over the cap
        # A page that shows a fallback must not be kept as if it showed the value.
        note_hit(self._runtime, Entry.build(b"", 0, 0, dict.fromkeys(self._options.tags, UNKNOWN)))
        note_part(self._runtime, key, self._options, UNKNOWN_VALUE)
        value = await self._loader.give_up(self._executor, error)
        self._answers[key] = Answer(value, None, "gave up")
