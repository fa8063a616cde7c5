"""One cache's side of tracking: it reports writes to the ledger, and judges entries by it."""

import math
import time
from collections.abc import Collection, Sequence
from functools import cached_property

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured

from django_stampede import conf
from django_stampede.core.capture import current_capture
from django_stampede.core.database import Age, Part, Write
from django_stampede.core.entry import Entry
from django_stampede.core.handle import Runtime
from django_stampede.core.ledger import LedgerStore, Position
from django_stampede.core.tables_read import TablesRead
from django_stampede.runtime.executors import drive
from django_stampede.tracking.backlog import UnsentTables
from django_stampede.tracking.mirror import LedgerSnapshot, Mirror, Reading
from django_stampede.tracking.policy import TrackPolicy
from django_stampede.tracking.recording import Recorded, touches
from django_stampede.tracking.schema import EVERYTHING
from django_stampede.tracking.transactions import pending_writes, writing


def tracker_for(runtime: Runtime) -> "TableTracker | None":
    if (given := runtime.settings.track) is None:
        return None
    if apps.apps_ready and not apps.is_installed("django_stampede"):
        raise ImproperlyConfigured(
            'TRACK needs "django_stampede" in INSTALLED_APPS, or no write would be seen.'
        )
    return TableTracker(given, runtime.stores.blocking, runtime.fallback.blocking)


class TableTracker:
    """The core's `Tracker`. Entries built during an outage have a ledger of their own."""

    def __init__(
        self, given: conf.TrackSettings, store: LedgerStore, fallback: LedgerStore
    ) -> None:
        self._given, self._store, self._fallback = given, store, fallback
        self._mirror, self._fallback_mirror = Mirror(), Mirror()
        self._backlog = UnsentTables(lambda: drive(self._sync(store)))

    @cached_property
    def policy(self) -> TrackPolicy:
        return TrackPolicy(self._given)  # late, as a cache can be used before the models are loaded

    # Writing

    def report(self, writes: Collection[Write]) -> None:
        """Stamp what has been committed. A writer is never failed by its cache."""
        if not (tables := self.policy.changed_by(writes)):
            return
        drive(self._fallback.sync_ledger(self._fallback_mirror.snapshot.position, tables, ()))
        try:
            drive(self._sync(self._store, written=tables))
        except BaseException as error:
            self._backlog.add(tables, error)
            if not isinstance(error, Exception):
                raise

    async def start_ledger(self, store: LedgerStore) -> None:
        await self._sync(store)

    def shut_down(self) -> None:
        self._backlog.close()

    async def _sync(
        self, store: LedgerStore, written: Collection[str] = (), watch: Collection[str] = ()
    ) -> tuple[LedgerSnapshot, Reading]:
        if store is self._fallback:
            return await self._fallback_mirror.sync(store, written, watch)
        with self._backlog.sending() as unsent:
            return await self._mirror.sync(store, {*written, *unsent}, watch)

    # Judging

    def is_current(self, tables_read: TablesRead, clock: bytes | None) -> bool:
        known = self._mirror.snapshot
        return (
            clock == known.clock
            and known.newest.get(tables_read.listed, math.inf) <= tables_read.as_of
            and tables_read.epoch == known.position.epoch
            and tables_read.refresh_at == math.inf
            and not (self._backlog.tables or writing.get())
        )

    async def judge(
        self, store: LedgerStore, entries: Sequence[Entry], clock: bytes | None
    ) -> list[Entry]:
        all_tables_read = [entry.tables_read for entry in entries if entry.tables_read]
        await self._catch_up(store, frozenset().union(*(f.tables for f in all_tables_read)), clock)
        return [self._judged(entry) for entry in entries]

    async def has_changed(self, store: LedgerStore, tables_read: TablesRead) -> bool:
        await self._catch_up(store, tables_read.tables, None)
        return self._limits(tables_read, self._changed(tables_read)[1])[1] <= time.time()

    async def _catch_up(
        self, store: LedgerStore, tables: frozenset[str], clock: bytes | None
    ) -> None:
        known = self._mirror.snapshot
        is_behind = clock != known.clock or not tables <= known.watched or self._backlog.tables
        if is_behind or store is self._fallback:
            await self._sync(store, watch=tables)

    def _judged(self, entry: Entry) -> Entry:
        if (tables_read := entry.tables_read) is None:
            return entry
        if self.has_pending_writes(tables_read):
            return entry.marked(invalid=True)
        refresh_at, deadline = self._limits(tables_read, self._changed(tables_read)[1])
        if (now := time.time()) < refresh_at:
            return entry
        return entry.marked(invalid=now >= deadline)

    def _changed(self, tables_read: TablesRead) -> tuple[Position, frozenset[str]]:
        """The tables that were written between the entry's fence and that position."""
        # Race: the backlog is sent and emptied. So look at it before the snapshot.
        unsent, snapshot = self._backlog.tables, self._mirror.snapshot
        if tables_read.epoch == (own := self._fallback_mirror.snapshot).position.epoch:
            return own.position, own.changed(tables_read)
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
        if (lag := tables_read.max_lag) < 0:
            lag = min(map(self.policy.max_lag, changed))
        since = tables_read.read_at if lag else -math.inf  # whatever its writer's clock said
        return min(tables_read.refresh_at, since + lag / 2), min(tables_read.deadline, since + lag)

    def outdated_by(self, tables_read: TablesRead) -> tuple[str, ...]:
        return tuple(sorted(self._changed(tables_read)[1]))

    def has_pending_writes(self, tables_read: TablesRead | None = None) -> bool:
        if not writing.get():
            return False
        if tables_read is None:
            return bool(self.policy.changed_by(pending_writes()))
        return touches(self.policy, pending_writes(), tables_read.tables)

    # Building

    def depend_on(self, tables_read: TablesRead) -> None:
        capture = current_capture()
        if capture is None:
            return
        (position, changed), now = self._changed(tables_read), time.time()
        refresh_at, deadline = self._limits(tables_read, changed)
        own = Position(tables_read.epoch, tables_read.as_of)
        if changed and now >= deadline:  # it was overtaken, and so is what is built from it
            age = Age(own, tables_read.read_at, tables_read.refresh_at, tables_read.deadline)
        else:
            # It is as good as one built now. With its own fence, a page would be outdated by
            # every write to the page's other tables since this part was built.
            latest = max(position, own) if position.epoch == own.epoch else position
            age = Age(latest, now, refresh_at, deadline)
        capture.database.add_part(Part(self, tables_read.listed, tables_read.is_output), age)

    async def record(self, store: LedgerStore, max_lag: float | None) -> Recorded:
        # Race: a write commits while the callback runs, or between its query and its commit.
        # Writers stamp after they commit, so a write that it missed has a stamp above this one.
        snapshot, start = await self._sync(store)
        mirror = self._fallback_mirror if store is self._fallback else self._mirror
        return Recorded(self.policy, mirror, self, snapshot, start, max_lag)
