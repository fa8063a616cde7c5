"""The one place that runs a callback, and stores its result under a lease.

`Build._run` is the outline:

1. Note the versions of the tags and tables, so that a change during the run can be seen.
2. Call the loader, with a capture open.
3. After a success, make the entries and commit them. After a failure, release the lease.
4. Give the results to the callers who follow this one.
"""

import inspect
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal

from django_stampede.core.capture import (
    Capture,
    capturing,
    current_capture,
    note_hit,
    note_key_written,
    note_part,
    running_builds,
)
from django_stampede.core.drafts import Encoded, encode, expiry_of, keys_behind
from django_stampede.core.entry import LAGGING
from django_stampede.core.expiry import with_expiry
from django_stampede.core.flights import FlightResult
from django_stampede.core.handle import Handle, Runtime
from django_stampede.core.key_checks import keys_are_unchanged
from django_stampede.core.keys_read import KeysRead
from django_stampede.core.lease import Lease, VersionsAtStart, pin_time
from django_stampede.core.loaders import Answer, Declined, Loader
from django_stampede.core.options import TRY_ANYWAY, Options
from django_stampede.core.permits import Permit
from django_stampede.core.store import MAX_OVERLAPPING, Failure, Step, Store
from django_stampede.core.tables_read import TablesRead
from django_stampede.core.tags import Snapshot
from django_stampede.core.tracker import LedgerAtStart
from django_stampede.exceptions import RebuildFailed, RecursiveRebuild
from django_stampede.runtime.executors import BLOCKING, drive, running_loop
from django_stampede.runtime.primitives import clock

logger = logging.getLogger("django_stampede")
# Long enough for a waiting process to hear of a release, and to claim first.
YIELD_FOR = 0.05
LONGEST_ERROR = 200
# Pages and fragments do not share errors. After this many failures in a row, each within
# FAILURE_COUNTS_FOR seconds of the last, everyone is refused for REFUSAL seconds.
FAILURES_BEFORE_REFUSAL = 3
FAILURE_COUNTS_FOR = 10.0
REFUSAL = 1.0
# A page's failure that took this long counts twice. Its waiters hold workers that other pages need.
SLOW_FAILURE = 1.5
# A page that was outdated as it rendered may overlap its runs for this long, or for this many runs.
OVERLAP_FOR = 2.0
OVERLAP_FOR_RUNS = 5
Refresh = Literal["background", "inline"]
OnDone = Callable[[Mapping[str, FlightResult]], object]
# While one of these returns True, no result is stored or shared. See `ops/sandbox.py`.
store_vetoes: list[Callable[[], bool]] = []


def refuse_recursion(runtime: Runtime, loader: Loader, keys: Iterable[str]) -> None:
    """Raise if the caller is inside the callback of one of these keys."""
    for build in running_builds():
        for key in keys:
            if build.runtime is runtime and key in build.keys:
                raise RecursiveRebuild(
                    f"The callback for cache key {loader.names[key]!r} asked for that same key. "
                    "Give the inner call a key of its own, or read the old value with get()."
                )


def permit_for(handle: Handle, options: Options, view: str = "") -> Permit | None:
    """None without a cap. A nested build needs none either: it would queue behind its caller."""
    is_capped = handle.runtime.settings.max_concurrent_rebuilds and not running_builds()
    return Permit(handle, options, view) if is_capped else None


def log_failed_refresh(name: str, error: Exception) -> None:
    logger.error("Could not refresh cache key %r; the stale value stays.", name, exc_info=error)


def refusal(name: str) -> RebuildFailed:
    return RebuildFailed(
        f"{name!r} has just failed to render {FAILURES_BEFORE_REFUSAL} times in a row."
    )


def _no_followers(results: Mapping[str, FlightResult]) -> None:
    pass


class Build:
    """One run of a loader. If the lease is not held, the result is returned but not stored."""

    def __init__(
        self, lease: Lease, loader: Loader, keys: Sequence[str], refresh: Refresh | None = None
    ) -> None:
        # What a nested call needs to know: see `capture.RunningBuild`.
        self.runtime = lease.handle.runtime
        self.keys = keys
        self.in_background = refresh == "background"
        self.is_running = False

        self._lease = lease
        self._loader = loader
        self._is_refresh = refresh is not None
        self._results: dict[str, FlightResult] = {}  # for the followers
        self._on_done: OnDone = _no_followers

        self._capture = Capture("build", self)
        self._capture.passes_on_tables = not (loader.options.opts_out and self.runtime.tracker)
        self._capture.is_tracked |= loader.options.tracked
        self._snapshot = Snapshot()
        self._ledger: LedgerAtStart | None = None
        self._tables_read: TablesRead | None = None
        self._keys_read: KeysRead | None = None
        self._encoded: dict[str, Encoded] = {}
        self._shows_uncommitted_rows = False
        self._is_overtaken = False  # something that it read was changed while it ran

        self._began_at = clock()  # before the versions were read
        self._called_at = -math.inf  # just before the callback
        # It shows every change up to this moment: `_called_at`, unless it uses older reads.
        self._started_at = -math.inf

        self._loop = running_loop()
        self._has_begun = False
        self._is_orphan = False  # its caller was cancelled

    async def run(self, on_done: OnDone = _no_followers) -> dict[str, Answer]:
        """The caller's answers. `on_done` gets the followers' results, however the run ends."""
        self._on_done = on_done
        executor = self._lease.handle.executor
        limit = self.runtime.settings.max_rebuild
        try:
            answers = await executor.outlive(self._run(), self._become_orphan, limit)
        except BaseException as error:
            # Race: the event loop ends, and cancels the build's task before its first step. `_run`
            # then never gets to free the lease and the followers.
            # Test: test_a_loop_that_ends_at_any_step_leaves_the_key_free
            if not self._has_begun:
                on_done({})
                await self._release(error)
            raise
        self._tell_outer_builds()
        return answers

    def _tell_outer_builds(self) -> None:
        """They have seen its reads of the visitor as they happened, and now get the rest."""
        for key, item in self._encoded.items():
            note_hit(self.runtime, item.entry, stale=False, with_visitor_reads=False)
            if item.ttl and item.draft.tracked:  # it is meant to be kept, and is no marker
                note_key_written(self.runtime, key, item.entry)
                note_part(self.runtime, key, self._loader.options, item.entry)

    async def _run(self) -> dict[str, Answer]:
        self._has_begun = True
        left_running: list[Future[Any]] = []  # a sync callback whose task has been cancelled
        try:
            # The watch outlasts the callback, because pickling its result can read a lazy user.
            with ExitStack() as watching:
                try:
                    self._lease.keep_renewing(self._is_wanted)
                    if self.keys:
                        await self._take_versions()
                        watching.enter_context(self._loader.watching(self._capture))
                    outcome = await self._call(left_running)
                except BaseException as error:
                    if left_running:
                        # Race: the event loop ends and cancels this task, while the callback's
                        # thread goes on and then reads the visitor. So the watch goes with it.
                        # Test: test_a_callback_that_outlives_its_loop_is_still_watched
                        finish = partial(self._finish_on_thread, watching.pop_all())
                        left_running[0].add_done_callback(finish)
                    else:
                        await self._fail(error)
                    raise
                answers = await self._finish(outcome)
                await self._loader.follow_up(self._lease.handle.executor, answers)
                return answers
        finally:
            self._capture.build = None  # or the two would keep each other, and a response, alive
            self._on_done(self._results)

    def _become_orphan(self) -> None:
        self._is_orphan = True

    def _is_wanted(self) -> bool:
        """Whether to renew the lease once more. The renewer's thread asks."""
        if self._is_orphan and self.is_running and self._loop and not self._loop.is_running():
            self._lease.abandon()  # its loop has stopped, so nothing will finish it or cancel it
            self._on_done({})
        return self._lease.is_held

    async def _take_versions(self) -> None:
        """Read whichever versions did not come with the claim."""
        lease = self._lease
        options = self._loader.options
        versions = lease.versions or VersionsAtStart(self.runtime, options, with_tags=lease.is_held)
        await versions.take(lease.handle.store)
        if versions.error:
            # Without them the result cannot be stored. It is still built, unless this raises.
            in_outage = lease.handle.fall_back(versions.error, options, self.keys)
            await lease.release(keep_permit=True)
            versions = VersionsAtStart(self.runtime, options, with_tags=False)
            await versions.take(in_outage.store)
        self._began_at = min(self._began_at, versions.began_at)
        self._snapshot = versions.snapshot
        self._ledger = versions.ledger
        if self._ledger:
            self._capture.database.began = self._ledger.began

    async def _call(self, left_running: list[Future[Any]]) -> Any:
        executor = self._lease.handle.executor
        self.is_running = True
        self._started_at = self._called_at = clock()
        try:
            with capturing(self._capture):
                return await self._loader.run(executor, self.keys, left_running.append)
        finally:
            self.is_running = False

    def _finish_on_thread(self, watching: ExitStack, run: Future[Any]) -> None:
        """Store the result of a sync callback that has outlived its event loop."""
        self._lease.handle = self._lease.handle.on(BLOCKING)
        self._is_orphan = True
        try:
            with watching:
                if run.exception() or inspect.iscoroutine(run.result()):
                    self._lease.abandon()
                else:
                    drive(self._finish(run.result()))
        except Exception:
            logger.exception("Could not store cache key %r.", self._name)

    @property
    def _name(self) -> str:
        """For messages: the first key, as the caller wrote it."""
        return self._loader.names[self.keys[0]] if self.keys else ""

    # What the result was built from

    def _work_out_inputs(self, inherits: bool, is_marker: bool = False) -> None:
        """Which tables and keys the result shows. `inherits`: it is a page or a fragment."""
        capture = self._capture
        outer = current_capture()
        if inherits and outer and not capture.passes_on_tables:
            # A fragment may have run a lazy QuerySet that the rest of its template goes on to show.
            outer.database.add(capture.database)
        around = [each.database for each in capture.around]
        own = [capture.database, capture.untracked] if capture.untracked else [capture.database]
        if self.runtime.shows_uncommitted_rows(own, around if inherits else ()):
            self._shows_uncommitted_rows = True
        if self._ledger is None or is_marker:
            return
        self._tables_read = self._ledger.tables_read(capture.database, around, self._name, inherits)
        self._keys_read = keys_behind(self.runtime, capture, inherits, self._name)
        if self._tables_read and self._ledger.is_private(self._tables_read):
            self._shows_uncommitted_rows = True
        if self._tables_read or self._keys_read:
            # Race: the view loads a row, a writer changes it, and a follower arrives. Only then
            # does this build start, and show that row. So it counts as started at the view's read.
            # Test: test_nor_does_a_slow_reply_to_a_follower
            self._started_at = self._began_at - self._head_start

    @property
    def _head_start(self) -> float:
        inputs = self._tables_read, self._keys_read
        return max((each.head_start for each in inputs if each), default=0.0)

    async def _check_tables(self, store: Store) -> None:
        tracker = self.runtime.tracker
        if self._tables_read and tracker and await tracker.has_changed(store, self._tables_read):
            self._is_overtaken = True

    async def _check_keys(self) -> None:
        # Race: the callback reads a key, a writer changes it, and a follower arrives. The commit
        # goes through, as the lease is on another key, and the follower would get the old value.
        # Test: test_a_visitor_who_came_after_a_write_does_not_get_the_render_under_way
        if self._keys_read is None or self._is_overtaken:
            return
        self._is_overtaken = True  # until the store says otherwise
        with suppress(Exception):
            if await keys_are_unchanged(self._lease.handle, self._keys_read, "primary"):
                self._is_overtaken = False

    # After a success

    async def _finish(self, outcome: Any) -> dict[str, Answer]:
        """Store what the loader gave, if that is allowed, and answer the caller."""
        try:
            await self._pin_added_tags()
            encoded = await self._lease.handle.executor.compute(partial(self._encode, outcome))
        except Declined as declined:
            await self._fail(declined.failure or Declined())
            if declined.failure and self._is_refresh:
                log_failed_refresh(self._name, declined.failure)
            return dict.fromkeys(self.keys, Answer(None, None, "declined", outcome))
        except BaseException as error:
            await self._fail(error)
            raise
        self._count(clock() - self._started_at)
        if store_vetoes and any(veto() for veto in store_vetoes.copy()):
            self._shows_uncommitted_rows = True

        # A key that a batch left out is handed over as no bytes, which cannot say how old they are.
        if self._shows_uncommitted_rows or (self._head_start and len(encoded) < len(self.keys)):
            await self._release(Declined())

        has_lease = self._lease.is_held and not self._lease.is_extra
        can_be_fenced = has_lease and not self._lease.handle.is_fallback
        sent_at = clock()
        written: set[str] = set()
        try:
            if self._lease.is_held:
                written = await self._commit(encoded)
        except BaseException as error:
            await self._release(error)
            if not isinstance(error, Exception) or self._loader.options.on_outage is TRY_ANYWAY:
                raise
            self._go_on_without_storing(error)
            can_be_fenced = False
        await self._lease.return_permit()
        if has_lease and self._loader.may_overlap and not self._is_refresh:
            lost = [key for key in encoded if key not in written or encoded[key].entry.invalid]
            await self._allow_overlap(lost)

        self._encoded = encoded
        answers = {}
        took = clock() - self._began_at
        for key in self.keys:
            item = encoded.get(key)  # None if a batch left the key out
            is_written = key in written
            self._results[key] = self._result_for_followers(item, is_written, sent_at)
            if item:
                is_stored = is_written and item.ttl and not item.entry.invalid
                how: Literal["stored", "built"] = "stored" if is_stored else "built"
                answers[key] = Answer(item.value, item.entry, how, outcome)
            is_fenced = can_be_fenced and not is_written
            self.runtime.emit("fenced" if is_fenced else "rebuilt", self._loader.names[key], took)
        return answers

    async def _allow_overlap(self, keys: Sequence[str]) -> None:
        """This run left nothing usable for these keys, and the next is likely to fare the same."""
        store = self._lease.handle.store
        took = clock() - self._began_at
        ttl = max(OVERLAP_FOR, OVERLAP_FOR_RUNS * took)
        for key in keys:
            with suppress(Exception):  # its callers then wait as usual
                store.check([key])
                await store.allow_overlap(key, took / MAX_OVERLAPPING, ttl)

    def _go_on_without_storing(self, error: Exception) -> None:
        """The commit has failed. The caller still gets the value that it paid for."""
        handle = self._lease.handle
        options = self._loader.options
        if options.force:
            handle.fall_back(error, options, self.keys)  # the old value must still go
        elif not handle.store.is_unavailable(error):
            logger.exception("Could not store cache key %r.", self._name)

    def _result_for_followers(
        self, item: Encoded | None, is_written: bool, sent_at: float
    ) -> FlightResult:
        if self._shows_uncommitted_rows:
            return FlightResult()  # no follower may take this one
        # An entry says itself whether it was overtaken. An absence cannot.
        is_confirmed = is_written and (item or not self._is_overtaken)
        return FlightResult(
            entry=item.entry if item else None,
            started_at=self._started_at,
            confirmed_at=sent_at if is_confirmed else -math.inf,
            tables_read=self._tables_read,
            keys_read=self._keys_read,
        )

    def _count(self, seconds: float) -> None:
        counter = self.runtime.counter
        tracker = self.runtime.tracker
        if counter is None:
            return
        for key in self.keys:
            old = self._lease.seen.get(key)
            written_tables: tuple[str, ...] = ()  # those that ended the old entry
            if tracker and old and old.tables_read and old.flags & LAGGING:
                written_tables = tracker.outdated_by(old.tables_read)
            name = self._loader.counted_as or str(self._loader.names[key])
            counter.count_build(self._loader.kind, name, seconds / len(self.keys), written_tables)

    async def _pin_added_tags(self) -> None:
        """Add the tags of `add_tags()` to the snapshot, as they were before the callback."""
        handle = self._lease.handle
        capture = self._capture
        # A value takes on no other tag of its parts, nor does anything those of another cache.
        capture.added_tags = with_expiry(capture.added_tags, expiry_of(capture))
        tags = capture.added_tags
        if not (tags and self._lease.is_held):
            return
        try:
            handle.check(self.keys, self._loader.options)
            await self._snapshot.add(handle.store, tags, pin_time(self.runtime), self._called_at)
        except Exception as error:
            # In an outage their generations stay unknown, which makes the entry invalid.
            if not handle.store.is_unavailable(error):
                raise

    def _encode(self, outcome: Any) -> dict[str, Encoded]:
        """The entries to store, each with the capture's summary."""
        options = self._loader.options
        capture = self._capture
        encoded = {}
        # The capture is opened again, because pickling a lazy QuerySet runs its query.
        with capturing(capture):
            for key, draft in self._loader.drafts(outcome, self.keys).items():
                old = self._lease.seen.get(key)
                encoded[key] = encode(self.runtime, options, draft, self._snapshot, capture, old)
        drafts = [item.draft for item in encoded.values()]
        self._work_out_inputs(
            inherits=any(draft.inherits for draft in drafts),
            is_marker=any(not draft.tracked for draft in drafts),
        )
        visitor_reads = self._loader.visitor_reads(capture, outcome)
        summary = self._tables_read, visitor_reads, self._keys_read
        if any(summary):
            for key, item in encoded.items():
                entry = self.runtime.codec.rewritten(item.entry, 0, *summary)
                encoded[key] = item._replace(entry=entry)
        return encoded

    async def _commit(self, encoded: dict[str, Encoded]) -> set[str]:
        """Write the entries, and return the keys that were written.

        An entry whose tags or inputs changed during the run is marked so, in `encoded`.
        """
        generations_now: dict[str, bytes | None] = {}

        async def settle_tags(store: Store) -> None:
            ttl = max((item.ttl for item in encoded.values()), default=0)
            tags = [item.entry.tags for item in encoded.values()]
            generations_now.update(await self._snapshot.settle(store, tags, ttl))

        # These need only be sent after the callback has ended, so they travel with the commit.
        checks: list[Step[object]] = []
        if self._snapshot.generations or any(item.entry.tags for item in encoded.values()):
            checks.append(settle_tags)
        if self._tables_read:
            checks.append(self._check_tables)
        values = {key: (item.entry.raw, item.ttl) for key, item in encoded.items()}
        endings = await self._lease.commit(values, checks)

        written = {key for key, ending in endings.items() if ending.held}
        if written:
            await self._check_keys()
        usable = set()
        for key in written & encoded.keys():
            item = encoded[key]
            entry = item.entry.checked(generations_now)
            if self._is_overtaken:
                entry = entry.marked(invalid=True)
            encoded[key] = item._replace(entry=entry)
            if item.ttl and not (entry.invalid or entry.outdated):
                usable.add(key)
        self._yield_to_waiters(
            key for key, ending in endings.items() if ending.waited and key not in usable
        )
        return written

    # After a failure

    async def _fail(self, error: BaseException) -> None:
        """Release the lease, and decide whether the followers get the error too."""
        sent_at = clock()
        is_callbacks_error = self._called_at > -math.inf
        self._work_out_inputs(inherits=False)
        if self._shows_uncommitted_rows:  # then the error is only this caller's
            is_callbacks_error = False
            if isinstance(error, Exception):
                error = Declined()

        refuses_all = is_callbacks_error and self._is_last_try() and not isinstance(error, Declined)
        remember_for = 0.0
        if refuses_all:
            remember_for = REFUSAL
        elif is_callbacks_error and not self._is_refresh:
            remember_for = self._loader.options.error_ttl
        still_current = await self._release(error, remember_for)

        # An orphan may have used its caller's closed resources, so its error says nothing.
        if not isinstance(error, Exception) or self._is_orphan:
            return
        # Only where followers raise it: these frames hold the results, and a page's its response.
        traceback = error.__traceback__ if self._loader.shares_errors else None
        for key in self.keys:
            name = self._loader.names[key]
            if is_callbacks_error:
                self._results[key] = FlightResult(
                    error=(error, traceback),
                    started_at=self._started_at,
                    confirmed_at=sent_at if key in still_current else -math.inf,
                    refusal=refusal(name) if refuses_all else None,
                    tables_read=self._tables_read,
                    keys_read=self._keys_read,
                )
            if not isinstance(error, Declined):
                self.runtime.emit("failed", name, clock() - self._began_at, error)

    def _is_last_try(self) -> bool:
        """Whether its failure makes FAILURES_BEFORE_REFUSAL in a row, of a page or a fragment."""
        is_counted = not (self._loader.shares_errors or self._is_refresh)
        is_enough = self._lease.failures + 1 >= FAILURES_BEFORE_REFUSAL
        return is_counted and is_enough and self._loader.speaks_for_all

    async def _release(self, error: BaseException, error_ttl: float = 0) -> set[str]:
        """Give up the lease. Returns the keys that nothing has invalidated during the run."""
        if isinstance(error, GeneratorExit):  # a closed coroutine cannot await
            self._lease.forget(permit_too=True)
            return set()
        failure = None
        if isinstance(error, Exception) and not (isinstance(error, Declined) or self._is_orphan):
            text = f"{type(error).__name__}: {error}"[:LONGEST_ERROR]
            counts_for = 0 if self._loader.shares_errors else FAILURE_COUNTS_FOR
            is_slow = clock() - self._began_at >= SLOW_FAILURE and not self._is_refresh
            counts_as = 2 if is_slow and self._loader.view else 1
            failure = Failure(text, error_ttl, self._snapshot.basis, counts_for, counts_as)
        endings = await self._lease.release(failure)
        await self._lease.return_permit()
        self._yield_to_waiters(key for key, ending in endings.items() if ending.waited)
        if not endings:
            return set()
        store = self._lease.handle.store
        with suppress(Exception):  # the tags' pins will lapse by themselves
            generations_now = await self._snapshot.settle(store, (), error_ttl if failure else 0)
            if generations_now == self._snapshot.generations:
                await self._check_tables(store)
                await self._check_keys()
                if not self._is_overtaken:
                    return {key for key, ending in endings.items() if ending.held}
        return set()

    def _yield_to_waiters(self, keys: Iterable[str]) -> None:
        # Race: this run left nothing usable, so another process's waiter and our own next caller
        # both claim again. Ours needs no wake-up, and would win every time. So it pauses first.
        # Test: test_a_process_that_left_nothing_lets_a_waiting_one_go_first
        for key in () if self._lease.overlaps else keys:  # then neither has to lose
            self.runtime.yields_until.put(key, clock() + YIELD_FOR)
