"""The one place that runs a callback, and stores its result under a lease."""

import inspect
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, Literal

from django_stampede.core.capture import (
    Capture,
    capturing,
    current_capture,
    note_hit,
    running_builds,
)
from django_stampede.core.drafts import Encoded, encode
from django_stampede.core.entry import LAGGING
from django_stampede.core.flights import FlightResult
from django_stampede.core.handle import Handle, Runtime
from django_stampede.core.lease import Lease
from django_stampede.core.loaders import Answer, Declined, Loader
from django_stampede.core.options import TRY_ANYWAY, Options
from django_stampede.core.permits import Permit
from django_stampede.core.store import Failure, Step, Store
from django_stampede.core.tables_read import TablesRead
from django_stampede.core.tags import Snapshot
from django_stampede.core.tracker import LedgerAtStart
from django_stampede.core.versions import VersionsAtStart, pin_time
from django_stampede.exceptions import RebuildFailed, RecursiveRebuild
from django_stampede.runtime.executors import BLOCKING, drive, running_loop
from django_stampede.runtime.primitives import clock

logger = logging.getLogger("django_stampede")
# Long enough for a waiting process to hear of a release and claim first.
HEAD_START = 0.05
LONGEST_ERROR = 200
# Where errors are not shared, this many failures in a row get everyone refused for a moment.
FAILURES_BEFORE_REFUSAL = 3
FAILURE_COUNTS_FOR = 10.0
REFUSAL = 1.0
Refresh = Literal["background", "inline"]
# While one of these returns True, no result is stored or shared. See `ops/sandbox.py`.
store_vetoes: list[Callable[[], bool]] = []


def refuse_recursion(runtime: Runtime, loader: Loader, keys: Iterable[str]) -> None:
    for build in running_builds():
        for key in keys:
            if build.runtime is runtime and key in build.keys:
                raise RecursiveRebuild(
                    f"The callback for cache key {loader.names[key]!r} asked for that same key. "
                    "Give the inner call a key of its own, or read the old value with get()."
                )


def permit_for(handle: Handle, options: Options) -> Permit | None:
    """A nested build needs none. If it queued, it could be waiting for its own caller's."""
    is_capped = handle.runtime.settings.max_concurrent_rebuilds and not running_builds()
    return Permit(handle, options) if is_capped else None


def log_failed_refresh(name: str, error: Exception) -> None:
    logger.error("Could not refresh cache key %r; the stale value stays.", name, exc_info=error)


def refusal(name: str) -> RebuildFailed:
    return RebuildFailed(
        f"{name!r} has just failed to render {FAILURES_BEFORE_REFUSAL} times in a row."
    )


class Build:
    """One run of a loader. If the lease is not held, the result is returned but not stored."""

    def __init__(
        self, lease: Lease, loader: Loader, keys: Sequence[str], refresh: Refresh | None = None
    ) -> None:
        self.runtime, self.keys = lease.handle.runtime, keys
        self.in_background = refresh == "background"
        self.is_running = self._has_begun = False
        self._lease, self._loader, self._is_refresh = lease, loader, refresh is not None
        self._results: dict[str, FlightResult] = {}
        self._on_done: Callable[[Mapping[str, FlightResult]], object] = len
        self._snapshot = Snapshot()
        self._capture = Capture("build", self)
        self._capture.passes_on_tables = loader.options.tracked or not self.runtime.tracker
        self._ledger: LedgerAtStart | None = None
        self._tables_read: TablesRead | None = None
        self._is_private = False  # it may have seen rows that its caller has not committed
        self._is_overtaken = False  # one of its tables was written while it ran
        self._began, self._started = clock(), -math.inf
        self._called_at = -math.inf  # `_started` can be moved back
        self._loop, self._is_orphan = running_loop(), False

    async def run(
        self, on_done: Callable[[Mapping[str, FlightResult]], object] = len
    ) -> dict[str, Answer]:
        """`on_done` gets the followers' results, also after an error or the caller's end."""
        self._on_done, limit = on_done, self.runtime.settings.max_rebuild
        try:
            answers = await self._lease.handle.executor.outlive(self._run(), self._orphan, limit)
        except BaseException as error:
            if not self._has_begun:  # Race: the loop ended before the task's first step.
                on_done({})
                await self._release(error)
            raise
        for answer in answers.values():
            if answer.entry:
                # The builds around this one have seen its reads of the visitor as they happened.
                note_hit(self.runtime, answer.entry, stale=False, with_visitor_reads=False)
        return answers

    def _orphan(self) -> None:
        self._is_orphan = True

    def _is_wanted(self) -> bool:
        if self._is_orphan and self.is_running and self._loop and not self._loop.is_running():
            self._lease.abandon()  # nothing will ever finish it, or cancel it
            self._on_done({})
        return self._lease.is_held

    async def _run(self) -> dict[str, Answer]:
        left_running: list[Future[Any]] = []
        self._has_begun = True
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
                    if left_running:  # its loop is ending, but its thread still finishes
                        left_running[0].add_done_callback(self._finish_late)
                    else:
                        await self._fail(error)
                    raise
                return await self._finish(outcome)
        finally:
            self._capture.build = None  # or the two would keep each other, and a response, alive
            self._on_done(self._results)

    async def _take_versions(self) -> None:
        lease, options = self._lease, self._loader.options
        handle = lease.handle
        versions = lease.versions or VersionsAtStart(self.runtime, options, with_tags=lease.is_held)
        await versions.take(handle.store)
        if versions.error:
            handle = handle.fall_back(versions.error, options, self.keys)
            await lease.release(keep_permit=True)
            versions = await VersionsAtStart(self.runtime, options, with_tags=False).take(
                handle.store
            )
        self._began, self._snapshot = min(self._began, versions.began), versions.snapshot
        self._ledger = versions.ledger
        if self._ledger:
            self._capture.database.began = self._ledger.began

    def _end_tracking(self, inherits: bool) -> None:
        """Work out which tables the result shows, and as of when."""
        capture = self._capture
        if inherits and not capture.passes_on_tables and (outer := current_capture()):
            # A fragment may have run a lazy QuerySet that the rest of its template goes on to show.
            outer.database.add(capture.database)
        if self._ledger is None:
            return
        name = next(iter(self._loader.names.values()), "")
        around = [outer.database for outer in capture.around]
        self._tables_read = self._ledger.tables_read(capture.database, around, name, inherits)
        if self._tables_read:
            self._is_private = self._ledger.is_private(self._tables_read)
            # Race: a follower came after a write that the view's earlier reads have missed.
            self._started = self._began - self._tables_read.head_start

    async def _check_tables(self, store: Store) -> bool:
        """Ask the ledger whether the result is still current."""
        if self._tables_read and self.runtime.tracker:
            self._is_overtaken = await self.runtime.tracker.has_changed(store, self._tables_read)
        return not self._is_overtaken

    async def _call(self, left_running: list[Future[Any]]) -> Any:
        executor = self._lease.handle.executor
        self.is_running = True
        self._started = self._called_at = clock()
        try:
            with capturing(self._capture):
                return await self._loader.run(executor, self.keys, left_running.append)
        finally:
            self.is_running = False

    def _finish_late(self, run: Future[Any]) -> None:
        self._lease.handle, self._is_orphan = self._lease.handle.on(BLOCKING), True
        try:
            if run.exception() or inspect.iscoroutine(run.result()):
                self._lease.abandon()
            else:
                drive(self._finish(run.result()))
        except Exception:
            logger.exception("Could not store cache key %r.", self._loader.names[self.keys[0]])

    # After a success

    async def _finish(self, outcome: Any) -> dict[str, Answer]:
        loader, handle = self._loader, self._lease.handle
        try:
            await self._take_added_tags()
            encoded = await handle.executor.compute(lambda: self._encode(outcome))
        except Declined as declined:
            await self._fail(declined.failure or Declined())
            if declined.failure and self._is_refresh:
                log_failed_refresh(loader.names[self.keys[0]], declined.failure)
            return dict.fromkeys(self.keys, Answer(None, None, "declined", outcome))
        except BaseException as error:
            await self._fail(error)
            raise
        self._count(clock() - self._started)
        if store_vetoes and any(veto() for veto in store_vetoes.copy()):
            self._is_private = True
        # A key that is left out is handed over as no bytes, which cannot say how old they are.
        shows_older_rows = self._tables_read and self._tables_read.head_start
        if self._is_private or (shows_older_rows and len(encoded) < len(self.keys)):
            await self._release(Declined())
        can_be_fenced, sent, written = (
            self._lease.is_held and not handle.is_fallback,
            clock(),
            set[str](),
        )
        try:
            written = await self._commit(encoded) if self._lease.is_held else written
        except BaseException as error:
            await self._release(error)
            if not isinstance(error, Exception) or loader.options.on_outage is TRY_ANYWAY:
                raise
            can_be_fenced = False  # the caller keeps the value that it paid for
            if loader.options.force:
                handle.fall_back(error, loader.options, self.keys)  # the old one must still go
            elif not handle.store.is_unavailable(error):
                logger.exception("Could not store cache key %r.", loader.names[self.keys[0]])
        await self._lease.return_permit()
        answers, took = {}, clock() - self._began
        for key in self.keys:
            item, is_written = encoded.get(key), key in written
            confirmed = sent if is_written and (item or not self._is_overtaken) else -math.inf
            entry = item and item.entry
            result = FlightResult(
                entry, None, self._started, confirmed, tables_read=self._tables_read
            )
            self._results[key] = FlightResult() if self._is_private else result
            if item:
                is_stored = is_written and item.ttl and not item.entry.invalid
                answers[key] = Answer(
                    item.value, item.entry, "stored" if is_stored else "built", outcome
                )
            is_fenced = can_be_fenced and not is_written
            self.runtime.emit("fenced" if is_fenced else "rebuilt", loader.names[key], took)
        return answers

    def _count(self, seconds: float) -> None:
        loader, counter, tracker = self._loader, self.runtime.counter, self.runtime.tracker
        if counter is None:
            return
        for key in self.keys:
            old = self._lease.seen.get(key)
            tables_read = old.tables_read if old and old.flags & LAGGING else None
            tables = tracker.outdated_by(tables_read) if tracker and tables_read else ()
            name = loader.counted_as or str(loader.names[key])
            counter.count_build(loader.kind, name, seconds / len(self.keys), tables)

    async def _take_added_tags(self) -> None:
        handle, tags = self._lease.handle, self._capture.added_tags
        if tags and self._lease.is_held:
            try:
                handle.check(self.keys, self._loader.options)
                await self._snapshot.add(
                    handle.store, tags, pin_time(self.runtime), self._called_at
                )
            except Exception as error:
                if not handle.store.is_unavailable(error):
                    raise  # otherwise they stay unknown, so the entry is invalid

    def _encode(self, outcome: Any) -> dict[str, Encoded]:
        """The entries to store, each with the capture's summary."""
        options, capture, seen = self._loader.options, self._capture, self._lease.seen
        # Pickling a lazy QuerySet runs its query.
        with capturing(capture):
            encoded = {
                key: encode(self.runtime, options, draft, self._snapshot, capture, seen.get(key))
                for key, draft in self._loader.drafts(outcome, self.keys).items()
            }
        self._end_tracking(any(item.draft.inherits for item in encoded.values()))
        visitor_reads = self._loader.visitor_reads(capture, outcome)
        for key, item in encoded.items():
            tables_read = self._tables_read if item.draft.tracked else None
            if tables_read or visitor_reads:
                entry = self.runtime.codec.rewritten(item.entry, 0, tables_read, visitor_reads)
                encoded[key] = item._replace(entry=entry)
        return encoded

    async def _commit(self, encoded: dict[str, Encoded]) -> set[str]:
        """The keys that were written. Their entries learn what their tags say by now."""
        current: dict[str, bytes | None] = {}

        async def settle_tags(store: Store) -> None:
            ttl = max((item.ttl for item in encoded.values()), default=0)
            tags = [item.entry.tags for item in encoded.values()]
            current.update(await self._snapshot.settle(store, tags, ttl))

        # These need only be sent after the callback has ended, so they travel with the commit.
        checks: list[Step[object]] = []
        if self._snapshot.generations or any(item.entry.tags for item in encoded.values()):
            checks.append(settle_tags)
        if self._tables_read:
            checks.append(self._check_tables)
        values = {key: (item.entry.raw, item.ttl) for key, item in encoded.items()}
        endings = await self._lease.commit(values, checks)
        written = {key for key, ending in endings.items() if ending.held}
        kept, usable = {key: item for key, item in encoded.items() if key in written}, set()
        for key, item in kept.items():
            entry = item.entry.checked(current)
            if entry.tables_read and self._is_overtaken:
                entry = entry.marked(invalid=True)
            encoded[key] = item._replace(entry=entry)
            if item.ttl and not (entry.invalid or entry.outdated):
                usable.add(key)
        self._yield_to_waiters(k for k, end in endings.items() if end.waited and k not in usable)
        return written

    # After a failure

    async def _fail(self, error: BaseException) -> None:
        loader, has_run, sent = self._loader, self._started > -math.inf, clock()
        self._end_tracking(inherits=False)
        if self._is_private:  # then so is the error
            has_run, error = False, Declined() if isinstance(error, Exception) else error
        refuses = has_run and self._ends_a_streak() and not isinstance(error, Declined)
        error_ttl = loader.options.error_ttl if has_run and not self._is_refresh else 0
        current = await self._release(error, REFUSAL if refuses else error_ttl)
        # An orphan may have used its caller's closed resources, so its error says nothing.
        if not isinstance(error, Exception) or self._is_orphan:
            return
        for key in self.keys:
            if has_run:
                raised, confirmed = (
                    (error, error.__traceback__),
                    sent if key in current else -math.inf,
                )
                refused = refusal(loader.names[key]) if refuses else None
                self._results[key] = FlightResult(
                    None, raised, self._started, confirmed, refused, self._tables_read
                )
            if not isinstance(error, Declined):
                self.runtime.emit("failed", loader.names[key], clock() - self._began, error)

    def _ends_a_streak(self) -> bool:
        is_counted = not (self._loader.shares_errors or self._is_refresh)
        is_enough = self._lease.failures + 1 >= FAILURES_BEFORE_REFUSAL
        return is_counted and is_enough and self._loader.speaks_for_all

    async def _release(self, error: BaseException, error_ttl: float = 0) -> set[str]:
        """The keys that nothing has invalidated since the callback started."""
        if isinstance(error, GeneratorExit):  # a closed coroutine cannot await
            self._lease.forget(permit_too=True)
            return set()
        failure = None
        if isinstance(error, Exception) and not (isinstance(error, Declined) or self._is_orphan):
            text = f"{type(error).__name__}: {error}"[:LONGEST_ERROR]
            counts_for = 0 if self._loader.shares_errors else FAILURE_COUNTS_FOR
            failure = Failure(text, error_ttl, self._snapshot.basis, counts_for)
        endings = await self._lease.release(failure)
        await self._lease.return_permit()
        self._yield_to_waiters(key for key, ending in endings.items() if ending.waited)
        if endings:
            snapshot, store = self._snapshot, self._lease.handle.store
            with suppress(Exception):  # the pins will lapse
                current = await snapshot.settle(store, (), error_ttl if failure else 0)
                has_same_tags = current == snapshot.generations
                if has_same_tags and await self._check_tables(store):
                    return {key for key, ending in endings.items() if ending.held}
        return set()

    def _yield_to_waiters(self, keys: Iterable[str]) -> None:
        # Race: nothing usable was left, and our own next caller is closer than any other process.
        # It would win every claim while they starve.
        for key in keys:
            self.runtime.yields_until.put(key, clock() + HEAD_START)
