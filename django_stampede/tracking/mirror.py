"""This process's copy of a ledger, so that a hit need not read the whole ledger from Redis."""

import threading
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from django_stampede.core.ledger import STAMPS_PER_SECOND, LedgerStore, News, Position
from django_stampede.core.tables_read import TablesRead
from django_stampede.runtime.primitives import BoundedDict, clock
from django_stampede.tracking.copies import schema_changed, sites_changed
from django_stampede.tracking.marks import WHOLE_TABLE, Marks, MarkStamps, marks_of
from django_stampede.tracking.schema import EVERYTHING, SCHEMA, SITES

# Redis tells the time in whole milliseconds.
RESOLUTION = STAMPS_PER_SECOND // 1000
MAX_MEMOS = 4096
READINGS_KEPT = 256


class LedgerSnapshot(NamedTuple):
    """Every write up to one position.

    A write to a *watched* table changes the ledger's clock. So as long as Redis gives the same
    clock, the snapshot is complete for those tables.
    """

    position: Position
    clock: bytes
    written: Mapping[str, int]  # each table's stamp
    watched: frozenset[str]
    # The result of `newest_write` for each entry's marks or tables, if the tables are watched.
    newest: dict[bytes, int]
    marks: MarkStamps

    def changed(self, tables_read: TablesRead) -> frozenset[str]:
        """Those of an entry's tables that were written after it read them."""
        as_of = tables_read.as_of
        written = self.written
        if tables_read.epoch != self.position.epoch or written.get(EVERYTHING, 0) > as_of:
            return tables_read.tables
        if self.newest_write(tables_read) <= as_of:
            return frozenset()
        marks = marks_of(tables_read)
        return frozenset(t for t in tables_read.tables if self.last_change(t, marks)[0] > as_of)

    def last_change(self, table: str, marks: Marks) -> tuple[int, str]:
        """The stamp and the mark of the table's last write that concerns a reader of these."""
        own = marks.get(table)
        if own is None or WHOLE_TABLE in own:
            return self.written.get(table, 0), WHOLE_TABLE
        return self.marks.latest(table, own)

    def last_write(self, tables: Collection[str]) -> int:
        return max(self.written.get(table, 0) for table in (EVERYTHING, *tables))

    def newest_write(self, tables_read: TablesRead) -> int:
        stamp = self.newest.get(tables_read.marks or tables_read.listed)
        if stamp is None:
            marks = marks_of(tables_read)
            stamp = self.written.get(EVERYTHING, 0)
            for table in tables_read.tables:
                if self.written.get(table, 0) > stamp:
                    stamp = max(stamp, self.last_change(table, marks)[0])
            if tables_read.tables <= self.watched:
                if len(self.newest) >= MAX_MEMOS:
                    self.newest.clear()
                self.newest[tables_read.marks or tables_read.listed] = stamp
        return stamp

    def after(self, news: News, watched: frozenset[str]) -> "LedgerSnapshot":
        """This snapshot, brought up to date with a reply from the ledger."""
        if news.position.epoch != self.position.epoch:
            marks = MarkStamps()
            written = marks.take_from(news.written)
            return LedgerSnapshot(news.position, news.clock, written, watched, {}, marks)
        watched = self.watched if watched <= self.watched else self.watched | watched
        if not news.written:
            return self._replace(position=news.position, clock=news.clock, watched=watched)
        written = {**self.written, **self.marks.take_from(news.written)}
        return LedgerSnapshot(news.position, news.clock, written, watched, {}, self.marks)


class Reading(NamedTuple):
    """A ledger's position, and when this process heard of it."""

    position: Position
    heard_at: float


class Mirror:
    """Keeps the latest snapshot, and asks the ledger only for what is new."""

    def __init__(self) -> None:
        self.snapshot = LedgerSnapshot(Position(), b"", {}, frozenset(), {}, MarkStamps())
        # By its digest, where the ledger was when a probe was last found to give the same rows.
        self.confirmed: BoundedDict[Position] = BoundedDict()
        self._readings: deque[Reading] = deque(maxlen=READINGS_KEPT)
        self._lock = threading.Lock()

    async def sync(
        self, store: LedgerStore, written: Collection[str] = (), watch: Collection[str] = ()
    ) -> tuple[LedgerSnapshot, Reading]:
        """In one round trip: stamp tables, start to watch others, and fetch what is new."""
        known = self.snapshot
        watched = frozenset((EVERYTHING, *watch))
        news = await store.sync_ledger(known.position, written, watched)
        snapshot = known.after(news, watched)
        reading = Reading(news.position, clock())
        _note_changes_to_copies(known, snapshot, reading)
        with self._lock:
            latest = self.snapshot
            if latest.position.epoch == news.position.epoch and latest is not known:
                # Race: a writer's reply overtakes a reader's earlier one. Keeping the reader's
                # would make the process forget that write, so the later position wins.
                # Test: test_a_late_reply_does_not_make_the_mirror_forget_a_write
                later = max(latest, snapshot, key=lambda each: each.position)
                snapshot = later._replace(watched=latest.watched | snapshot.watched)
            self.snapshot = snapshot
            self._readings.append(reading)
        return snapshot, reading

    def stamp_at(self, moment: float, reading: Reading) -> int:
        """A stamp below that of each write that was committed after this moment."""
        (epoch, stamp), heard_at = reading
        if moment >= heard_at:
            return stamp
        # Stamps follow Redis' time, so count back from the reading. An earlier reading may give a
        # higher stamp that is just as safe.
        estimate = stamp - int((heard_at - moment) * STAMPS_PER_SECOND) - 2 * RESOLUTION
        with self._lock:
            earlier = next((r for r in reversed(self._readings) if r.heard_at <= moment), None)
        if earlier is None or earlier.position.epoch != epoch:
            return estimate
        return max(estimate, earlier.position.stamp)


def _note_changes_to_copies(old: LedgerSnapshot, new: LedgerSnapshot, reading: Reading) -> None:
    """It must come before `new` is shared, or another thread could find nothing new too early."""
    if new.written is old.written:
        return
    if new.last_write(SITES) != old.last_write(SITES):
        sites_changed.advance(reading.heard_at)
    stamp = new.written.get(SCHEMA)
    if stamp and stamp != old.written.get(SCHEMA):
        # Count back to when it was, or each new process would take the last migration for news.
        age = max(reading.position.stamp - stamp - 2 * RESOLUTION, 0) / STAMPS_PER_SECOND
        schema_changed.advance(reading.heard_at - age)
