"""One cache's side of tracking: it reports writes to the ledger, and judges entries by it."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from functools import cached_property

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured

from django_stampede import conf
from django_stampede.conf.tracking import is_tracked
from django_stampede.core.capture import current_capture, is_in_request
from django_stampede.core.database import Age, Part, Write
from django_stampede.core.entry import Entry
from django_stampede.core.handle import Runtime
from django_stampede.core.ledger import MARK_SEPARATOR, LedgerStore, Position
from django_stampede.core.tables_read import TablesRead
from django_stampede.proxies.keys import ALL_PAGES, table_key
from django_stampede.proxies.purging import purge
from django_stampede.runtime import primitives
from django_stampede.runtime.executors import drive
from django_stampede.runtime.retrying import FirstContact
from django_stampede.tracking.backlog import UnsentTables
from django_stampede.tracking.copies import sites_checked
from django_stampede.tracking.marks import (
    DECLARED,
    declared_name,
    describe,
    marks_of,
    names_to_stamp,
)
from django_stampede.tracking.mirror import LedgerSnapshot, Mirror, Reading
from django_stampede.tracking.policy import TrackPolicy
from django_stampede.tracking.recording import TrackedBuild
from django_stampede.tracking.recovery import Recovery
from django_stampede.tracking.schema import ANY_TABLE, EVERYTHING
from django_stampede.tracking.transactions import pending_writes, writing

logger = logging.getLogger("django_stampede")


def tracker_for(runtime: Runtime) -> "TableTracker | None":
    given = runtime.settings.track
    if given is None and not is_tracked(runtime.emit.alias):
        return None
    if apps.apps_ready and not apps.is_installed("django_stampede"):
        if given is not None:
            raise ImproperlyConfigured(
                'TRACK needs "django_stampede" in INSTALLED_APPS, or no write would be seen.'
            )
        logger.warning(
            'Add "django_stampede" to INSTALLED_APPS. Without it, the writes of management '
            "commands and task workers do not end cached pages."
        )
    stores = runtime.stores.blocking, runtime.fallback.blocking
    tracker = TableTracker(given or conf.TrackSettings(), *stores)
    if runtime.stores.blocking.last_change is None:  # it is in memory, and always answers
        tracker.first_contact.skip()
    return tracker


def _purge_proxies(tables: Collection[str]) -> None:
    purge([ALL_PAGES] if EVERYTHING in tables else map(table_key, (*tables, ANY_TABLE)))


class TableTracker:
    """The core's `Tracker`.

    Entries that are built during an outage are kept in the fallback store, in this process. That
    store has a ledger of its own, and so there are two mirrors.
    """

    def __init__(
        self, given: conf.TrackSettings, store: LedgerStore, fallback: LedgerStore
    ) -> None:
        self._given = given
        self._store = store
        self._mirror = Mirror()
        self._fallback = fallback
        self._fallback_mirror = Mirror()
        self._backlog = UnsentTables(lambda: drive(self._sync(store)))
        self.first_contact = FirstContact(lambda: drive(self._sync(store)))
        self._recovery = Recovery(lambda: drive(self._sync(store)))
        store.on_reconnect(self._recovery.note_reconnect)

    @cached_property
    def policy(self) -> TrackPolicy:
        return TrackPolicy(self._given)  # late, as a cache can be used before the models are loaded

    # Writing

    def report(self, writes: Collection[Write]) -> None:
        """Stamp what has been committed. A writer is never failed by its cache."""
        tables = self.policy.changed_by(writes)
        if not tables:
            return
        counted = [write for write in writes if self.policy.counts(write)]
        marks = names_to_stamp(counted, tables)
        tables |= {declared_name(w.table) for w in counted if w.marks and DECLARED in w.marks}
        drive(self._fallback.sync_ledger(self._fallback_mirror.snapshot.position, tables, ()))
        try:
            # `migrate`, `loaddata` and tests must not stall where no Redis is running.
            has_answered = self._mirror.snapshot.position.epoch
            if not (has_answered or is_in_request() or self.first_contact.is_over()):
                raise TimeoutError("Redis has not answered yet.")
            drive(self._sync(self._store, written=tables, marks=marks))
        except BaseException as error:
            self._backlog.add(tables, error)
            _purge_proxies(tables)
            if not isinstance(error, Exception):
                raise

    async def start_ledger(self, store: LedgerStore) -> None:
        await self._sync(store)

    def shut_down(self) -> None:
        self._backlog.close(last_attempt=not self.first_contact.is_hung())

    async def _sync(
        self,
        store: LedgerStore,
        written: Collection[str] = (),
        watch: Collection[str] = (),
        marks: Collection[str] = (),
    ) -> tuple[LedgerSnapshot, Reading]:
        if store is self._fallback:
            return await self._fallback_mirror.sync(store, written, watch)
        sent_at = primitives.clock()
        doubt = self._recovery.doubt
        if doubt and await doubt.outdate(store):
            _purge_proxies([EVERYTHING])
        with self._backlog.sending() as unsent:
            # The backlog keeps no marks, so a table that is in it must be stamped without any.
            marks = [mark for mark in marks if mark.partition(MARK_SEPARATOR)[0] not in unsent]
            reply = await self._mirror.sync(store, {*written, *unsent, *marks}, watch)
        self._recovery.settle(doubt)
        sites_checked.advance(sent_at)
        if written or unsent:
            _purge_proxies({*written, *unsent})
        return reply

    # Judging

    def is_current(self, tables_read: TablesRead, clock: bytes | None) -> bool:
        # The backlog comes before the mirror, for the reason given in `_changed`.
        if self._backlog.tables or self._recovery.doubt or writing.get():
            return False
        known = self._mirror.snapshot
        newest = known.newest.get(tables_read.marks or tables_read.listed, math.inf)
        return (
            clock == known.clock
            and newest <= tables_read.as_of
            and tables_read.epoch == known.position.epoch
            and tables_read.refresh_at == math.inf
        )

    async def judge(
        self, store: LedgerStore, entries: Sequence[Entry], clock: bytes | None
    ) -> list[Entry]:
        tables_of_each = [entry.tables_read.tables for entry in entries if entry.tables_read]
        await self._catch_up(store, frozenset().union(*tables_of_each), clock)
        return [self._judged(entry) for entry in entries]

    async def has_changed(self, store: LedgerStore, tables_read: TablesRead) -> bool:
        await self._catch_up(store, tables_read.tables, None)
        _, changed = self._changed(tables_read)
        _, deadline = self._limits(tables_read, changed)
        return deadline <= time.time()

    async def _catch_up(
        self, store: LedgerStore, tables: frozenset[str], clock: bytes | None
    ) -> None:
        """Ask the ledger, unless the clock shows that the mirror is complete for these tables."""
        known = self._mirror.snapshot
        is_behind = clock != known.clock or not tables <= known.watched or self._backlog.tables
        if is_behind or self._recovery.doubt or store is self._fallback:
            await self._sync(store, watch=tables)

    def _judged(self, entry: Entry) -> Entry:
        tables_read = entry.tables_read
        if tables_read is None:
            return entry
        if self.has_pending_writes(tables_read):
            return entry.marked(invalid=True)
        has_backlog = bool(self._backlog.tables)
        _, changed = self._changed(tables_read)
        refresh_at, deadline = self._limits(tables_read, changed)
        now = time.time()
        if now < refresh_at:
            return entry
        is_ended = now >= deadline
        has_other_faults = entry.invalid or tables_read.refresh_at < math.inf
        # A write that waits in the backlog has no stamp yet, by which to choose the probes.
        has_other_faults = has_other_faults or has_backlog
        may_be_current = tables_read.probes and entry.is_fresh(now) and not has_other_faults
        return entry.marked(invalid=is_ended, suspect=bool(is_ended and may_be_current))

    def _changed(self, tables_read: TablesRead) -> tuple[Position, frozenset[str]]:
        """The mirror's position, and which of the entry's tables were written up to there."""
        # Race: the retrying thread moves a write from the backlog to the mirror while a reader
        # looks at both. A reader who looked at the mirror first would find it in neither.
        # Test: test_a_write_that_leaves_the_backlog_during_a_read_is_not_missed
        unsent = self._backlog.tables
        snapshot = self._mirror.snapshot
        fallback = self._fallback_mirror.snapshot
        if tables_read.epoch == fallback.position.epoch:
            return fallback.position, fallback.changed(tables_read)
        changed = snapshot.changed(tables_read)
        if unsent:
            changed |= (
                tables_read.tables if EVERYTHING in unsent else tables_read.tables & {*unsent}
            )
        return snapshot.position, changed

    def _limits(self, tables_read: TablesRead, changed: Collection[str]) -> tuple[float, float]:
        """From when the entry is to be refreshed, and from when it may not be served."""
        if not changed:
            return tables_read.refresh_at, tables_read.deadline
        lag = tables_read.max_lag
        if lag < 0:  # the entry has none of its own
            lag = min(map(self.policy.max_lag, changed))
        # With no lag it ends at once, even if the clock of the host that built it is ahead.
        since = tables_read.read_at if lag else -math.inf
        return min(tables_read.refresh_at, since + lag / 2), min(tables_read.deadline, since + lag)

    def outdated_by(self, tables_read: TablesRead) -> tuple[str, ...]:
        return tuple(sorted(self._changed(tables_read)[1]))

    def writes_since(self, tables_read: TablesRead) -> dict[str, str]:
        """For each of those tables, its last write that concerns the entry, in words."""
        snapshot = self._mirror.snapshot
        is_lost = tables_read.epoch != snapshot.position.epoch
        if is_lost or snapshot.last_write(()) > tables_read.as_of:
            return {EVERYTHING: "a write that counts for all tables, such as a migration"}
        marks = marks_of(tables_read)
        return {
            table: describe(table, snapshot.last_change(table, marks)[1])
            for table in self.outdated_by(tables_read)
        }

    def has_pending_writes(self, tables_read: TablesRead | None = None) -> bool:
        if not writing.get():
            return False
        if tables_read is None:
            return bool(self.policy.changed_by(pending_writes()))
        return self.policy.changes_any(pending_writes(), tables_read.tables)

    # Building

    def depend_on(self, tables_read: TablesRead) -> None:
        capture = current_capture()
        if capture is None:
            return
        position, changed = self._changed(tables_read)
        now = time.time()
        refresh_at, deadline = self._limits(tables_read, changed)
        own = Position(tables_read.epoch, tables_read.as_of)
        if changed and now >= deadline:  # it is outdated, and so is what is built from it
            age = Age(own, tables_read.read_at, tables_read.refresh_at, tables_read.deadline)
        else:
            # It is as good as one built now. With its own stamp, a page would be outdated by
            # every write to the page's other tables since this part was built.
            latest = max(position, own) if position.epoch == own.epoch else position
            age = Age(latest, now, refresh_at, deadline)
        part = Part(self, tables_read.listed, tables_read.is_output, tables_read.probes)
        capture.database.add_part(part, age)

    async def record(self, store: LedgerStore, max_lag: float | None) -> TrackedBuild:
        # Race: a writer commits after the callback's query, but before its result is stored. This
        # stamp is taken before the callback, and the writer's after its commit, so that is higher.
        # Test: test_a_write_during_the_callback_outdates_its_result
        snapshot, start = await self._sync(store)
        mirror = self._fallback_mirror if store is self._fallback else self._mirror
        return TrackedBuild(self.policy, mirror, self, snapshot, start, max_lag)
