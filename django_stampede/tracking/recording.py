"""Works out what a build's entry keeps about the database: which tables it shows, as of when."""

import logging
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from django_stampede.core.capture import Capture, capturing
from django_stampede.core.database import DatabaseUse
from django_stampede.core.tables_read import TablesRead, listing, tables_in
from django_stampede.runtime.primitives import BoundedDict, clock
from django_stampede.tracking.marks import declared_name
from django_stampede.tracking.mirror import LedgerSnapshot, Mirror, Reading
from django_stampede.tracking.policy import TrackPolicy, labels_to_ignore
from django_stampede.tracking.probes import QueryProbe, give_same_rows, summarize, unpack_probes
from django_stampede.tracking.transactions import pending_writes

logger = logging.getLogger("django_stampede")
# The tables that the log has named, so that it names each only once.
_advised: BoundedDict[bool] = BoundedDict()


class _RowsAsOf(NamedTuple):
    """From when some of the rows that a build shows are, by three clocks."""

    stamp: int
    unix_time: float
    moment: float  # on the deadline clock, and without a replica's lag, which the site allows


def _with_inherited(use: DatabaseUse | None, around: Sequence[DatabaseUse]) -> DatabaseUse:
    """A page or fragment may show rows and values that were loaded before it began."""
    reads = DatabaseUse()
    for outer in around:
        reads.add(outer)
    reads.parts = {part: age for part, age in reads.parts.items() if not part.is_output}
    if use:
        reads.add(use)
    return reads


class TrackedBuild:
    """The core's `LedgerAtStart`, for one tracked build."""

    def __init__(
        self,
        policy: TrackPolicy,
        mirror: Mirror,
        cache: object,
        snapshot: LedgerSnapshot,
        start: Reading,
        max_lag: float | None,
    ) -> None:
        self._policy = policy
        self._mirror = mirror
        self._cache = cache
        self._snapshot = snapshot
        self._start = start
        self._max_lag = max_lag
        self.began = clock()
        self._pending = pending_writes()

    def tables_read(
        self, use: DatabaseUse, around: Sequence[DatabaseUse], name: str, inherits: bool
    ) -> TablesRead | None:
        reads = _with_inherited(use, around) if inherits else use
        named = [tables for _, tables in reads.queries.copy()]
        named += (tables_in(part.listed) for part in reads.parts.copy())
        tables = self._policy.tracked(frozenset().union(*named))
        if not tables:
            return None
        self._pending |= reads.uncommitted | pending_writes()
        began = self.began
        epoch, stamp = self._start.position
        # The entry is as old as the oldest rows that it shows.
        sources = [_RowsAsOf(stamp, time.time() - (clock() - began), began)]
        sources += self._missed_writes(use, around, tables)
        self._warn_of_own_writes(use, name, tables)
        ages = reads.parts.copy().values()
        marks, probes = summarize(use, _with_inherited(None, around), tables, is_output=inherits)
        return TablesRead(
            epoch,
            as_of=min(each.stamp for each in sources),
            read_at=min(each.unix_time for each in sources),
            max_lag=-1.0 if self._max_lag is None else self._max_lag,
            refresh_at=min((age.refresh_at for age in ages), default=math.inf),
            deadline=min((age.deadline for age in ages), default=math.inf),
            head_start=began - min(each.moment for each in sources),
            is_output=inherits,
            listed=listing(tables),
            marks=marks,
            probes=probes,
        )

    def recheck(self, entries: Collection[TablesRead]) -> Mapping[TablesRead, TablesRead]:
        suspects: dict[str, QueryProbe] = {}
        for tables_read in entries:
            probes = self._suspects(tables_read)
            if probes is None:
                return {}
            suspects.update((probe.digest, probe) for probe in probes)
        if pending_writes():
            return {}

        # The caller's own capture hears of the entry, and not of these queries.
        block = Capture("block")
        block.passes_on_tables = False
        with capturing(block):
            if not give_same_rows(list(suspects.values())):
                return {}
        # Race: a writer commits, but the probes run on a replica or in a transaction that does not
        # show that yet. They answer that nothing has changed.
        # Test: test_a_recheck_does_not_trust_rows_from_before_the_write
        tables = {table for probe in suspects.values() for table in probe.marks}
        if any(self._missed_writes(block.database, (), tables)):
            return {}
        for digest in suspects:
            self._mirror.confirmed.put(digest, self._start.position)
        stamp = self._start.position.stamp
        read_at = time.time() - (clock() - self.began)
        return {old: old._replace(as_of=stamp, read_at=read_at, head_start=0.0) for old in entries}

    def _suspects(self, tables_read: TablesRead) -> list[QueryProbe] | None:
        """The probes that a write may have changed. None if they cannot settle it."""
        snapshot = self._mirror.snapshot  # it has all that the stamp covers, and perhaps more
        as_of = tables_read.as_of
        epochs = {snapshot.position.epoch, self._start.position.epoch, tables_read.epoch}
        if (
            len(epochs) > 1
            or snapshot.last_write([*map(declared_name, tables_read.tables)]) > as_of
        ):
            return None
        probes = unpack_probes(tables_read.probes)
        if probes is None:
            return None
        suspects = []
        for probe in probes:
            changed = max((snapshot.last_change(t, probe.marks)[0] for t in probe.marks), default=0)
            if changed > as_of and not self._was_confirmed_since(changed, probe):
                suspects.append(probe)
        return suspects if all(probe.question for probe in suspects) else None

    def _was_confirmed_since(self, stamp: int, probe: QueryProbe) -> bool:
        """Pages share queries, such as their menu's. One recheck's answer holds for them all."""
        confirmed = self._mirror.confirmed.get(probe.digest) if probe.question else None
        if confirmed is None or confirmed.epoch != self._start.position.epoch:
            return False
        return confirmed.stamp >= stamp

    def is_private(self, tables_read: TablesRead) -> bool:
        return self._policy.changes_any(self._pending, tables_read.tables)

    def _missed_writes(
        self, use: DatabaseUse, around: Sequence[DatabaseUse], tables: set[str]
    ) -> Iterator[_RowsAsOf]:
        """The reads from before the build began whose tables were written in between.

        An early read that has missed no write is as good as a new one, and is left out.
        """
        # Race: the view loads a row, a writer changes it, and only then does a fragment's build
        # take its stamp. The fragment may show that row, so it is as old as the view's read.
        # Test: test_a_write_after_the_views_read_outdates_what_is_built_from_it
        epoch = self._start.position.epoch
        to_unix = time.time() - clock()
        for reads in (use, *around):
            for (alias, read), at in (*reads.before_view.items(), *reads.queries.copy().items()):
                visible = at - self._policy.replica_lag(alias)
                shown = tables & read
                if shown and visible < self._start.heard_at:
                    stamp = self._mirror.stamp_at(visible, self._start)
                    if self._snapshot.last_write(shown) > stamp:
                        yield _RowsAsOf(stamp, visible + to_unix, at)
            for part, age in reads.parts.copy().items():
                may_be_shown = reads is use or not part.is_output
                shown = tables & tables_in(part.listed)
                if not (may_be_shown and shown):
                    continue
                if part.cache is self._cache:
                    stamp = age.position.stamp if age.position.epoch == epoch else -1
                else:  # another cache's stamps mean nothing in this ledger, so go by time
                    at = min(reads.began, age.read_at - to_unix)
                    stamp = self._mirror.stamp_at(at, self._start)
                if self._snapshot.last_write(shown) > stamp:
                    yield _RowsAsOf(stamp, age.read_at, reads.began)

    def _warn_of_own_writes(self, use: DatabaseUse, name: str, tables: set[str]) -> None:
        for write in use.written.copy():
            is_own = write.table in tables and self._policy.counts(write)
            if is_own and not (_advised.get(write.table) or self._lag_of(write.table)):
                _advised.put(write.table, True)
                logger.warning(
                    "Building cache key %r wrote to the table %s, which it also reads, so the "
                    "entry is outdated at once. If every build does that, it is never a hit. "
                    'Where the change need not show, add %s to TRACK["IGNORE"].',
                    name,
                    write.table,
                    ", ".join(map(repr, labels_to_ignore(write))),
                )

    def _lag_of(self, table: str) -> float:
        return self._policy.max_lag(table) if self._max_lag is None else self._max_lag
