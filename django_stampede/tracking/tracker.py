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
from django_stampede.core.footprint import Footprint
from django_stampede.core.handle import Runtime
from django_stampede.core.ledger import LedgerStore, Position
from django_stampede.runtime.executors import drive
from django_stampede.tracking.backlog import UnsentTables
from django_stampede.tracking.mirror import Mirror, Reading, Snapshot
from django_stampede.tracking.policy import Policy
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
    def policy(self) -> Policy:
        return Policy(self._given)  # late, as a cache can be used before the models are loaded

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
    ) -> tuple[Snapshot, Reading]:
        if store is self._fallback:
            return await self._fallback_mirror.sync(store, written, watch)
        with self._backlog.sending() as unsent:
            return await self._mirror.sync(store, {*written, *unsent}, watch)

    # Judging

    def is_current(self, footprint: Footprint, clock: bytes | None) -> bool:
        known = self._mirror.snapshot
        return (
            clock == known.clock
            and known.newest.get(footprint.listed, math.inf) <= footprint.as_of
            and footprint.epoch == known.position.epoch
            and footprint.refresh_at == math.inf
            and not (self._backlog.tables or writing.get())
        )

    async def judge(
        self, store: LedgerStore, entries: Sequence[Entry], clock: bytes | None
    ) -> list[Entry]:
        footprints = [entry.footprint for entry in entries if entry.footprint]
        await self._catch_up(store, frozenset().union(*(f.tables for f in footprints)), clock)
        return [self._judged(entry) for entry in entries]

    async def has_changed(self, store: LedgerStore, footprint: Footprint) -> bool:
        await self._catch_up(store, footprint.tables, None)
        return self._limits(footprint, self._changed(footprint)[1])[1] <= time.time()

    async def _catch_up(
        self, store: LedgerStore, tables: frozenset[str], clock: bytes | None
    ) -> None:
        known = self._mirror.snapshot
        is_behind = clock != known.clock or not tables <= known.watched or self._backlog.tables
        if is_behind or store is self._fallback:
            await self._sync(store, watch=tables)

    def _judged(self, entry: Entry) -> Entry:
        if (footprint := entry.footprint) is None:
            return entry
        if self.has_pending_writes(footprint):
            return entry.marked(invalid=True)
        refresh_at, deadline = self._limits(footprint, self._changed(footprint)[1])
        if (now := time.time()) < refresh_at:
            return entry
        return entry.marked(invalid=now >= deadline)

    def _changed(self, footprint: Footprint) -> tuple[Position, frozenset[str]]:
        """The tables that were written between the entry's fence and that position."""
        # Race: the backlog is sent and emptied. So look at it before the snapshot.
        unsent, snapshot = self._backlog.tables, self._mirror.snapshot
        if footprint.epoch == (own := self._fallback_mirror.snapshot).position.epoch:
            return own.position, own.changed(footprint)
        changed = snapshot.changed(footprint)
        if unsent:
            changed |= footprint.tables if EVERYTHING in unsent else footprint.tables & {*unsent}
        return snapshot.position, changed

    def _limits(self, footprint: Footprint, changed: Collection[str]) -> tuple[float, float]:
        """From when the entry is to be refreshed, and from when it may not be served."""
        if not changed:
            return footprint.refresh_at, footprint.deadline
        if (lag := footprint.max_lag) < 0:
            lag = min(map(self.policy.max_lag, changed))
        since = footprint.read_at if lag else -math.inf  # whatever its writer's clock said
        return min(footprint.refresh_at, since + lag / 2), min(footprint.deadline, since + lag)

    def outdated_by(self, footprint: Footprint) -> tuple[str, ...]:
        return tuple(sorted(self._changed(footprint)[1]))

    def has_pending_writes(self, footprint: Footprint | None = None) -> bool:
        if not writing.get():
            return False
        if footprint is None:
            return bool(self.policy.changed_by(pending_writes()))
        return touches(self.policy, pending_writes(), footprint.tables)

    # Building

    def depend_on(self, footprint: Footprint) -> None:
        capture = current_capture()
        if capture is None:
            return
        (position, changed), now = self._changed(footprint), time.time()
        refresh_at, deadline = self._limits(footprint, changed)
        own = Position(footprint.epoch, footprint.as_of)
        if changed and now >= deadline:  # it was overtaken, and so is what is built from it
            age = Age(own, footprint.read_at, footprint.refresh_at, footprint.deadline)
        else:
            # It is as good as one built now. With its own fence, a page would be outdated by
            # every write to the page's other tables since this part was built.
            latest = max(position, own) if position.epoch == own.epoch else position
            age = Age(latest, now, refresh_at, deadline)
        capture.database.add_part(Part(self, footprint.listed, footprint.is_output), age)

    async def record(self, store: LedgerStore, max_lag: float | None) -> Recorded:
        # Race: a write commits while the callback runs, or between its query and its commit.
        # Writers stamp after they commit, so a write that it missed has a stamp above this one.
        snapshot, start = await self._sync(store)
        mirror = self._fallback_mirror if store is self._fallback else self._mirror
        return Recorded(self.policy, mirror, self, snapshot, start, max_lag)
