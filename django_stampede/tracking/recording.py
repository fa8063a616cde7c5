"""From what a build read to its entry's tables_read."""

import logging
import math
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from django_stampede.core.database import DatabaseUse, Write
from django_stampede.core.tables_read import TablesRead, listing, tables_in
from django_stampede.runtime.primitives import BoundedDict, clock
from django_stampede.tracking.mirror import LedgerSnapshot, Mirror, Reading
from django_stampede.tracking.policy import TrackPolicy, labels_to_ignore
from django_stampede.tracking.schema import EVERYTHING
from django_stampede.tracking.transactions import pending_writes

logger = logging.getLogger("django_stampede")
_advised: BoundedDict[bool] = BoundedDict()


class _Input(NamedTuple):
    """How old something is that a build shows, by three clocks."""

    stamp: int
    unix_time: float
    moment: float  # on the deadline clock, and without a replica's lag, which the site allows


def touches(policy: TrackPolicy, writes: Collection[Write], tables: Collection[str]) -> bool:
    changed = policy.changed_by(writes) if writes and tables else set()
    return EVERYTHING in changed or not changed.isdisjoint(tables)


def _with_inherited(use: DatabaseUse, around: Sequence[DatabaseUse]) -> DatabaseUse:
    """A page or fragment may show rows and values that were loaded before it began."""
    reads = DatabaseUse()
    for outer in around:
        reads.add(outer)
    reads.parts = {part: age for part, age in reads.parts.items() if not part.is_output}
    reads.add(use)
    return reads


class Recorded:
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
        self._policy, self._mirror, self._cache = policy, mirror, cache
        self._snapshot, self._start, self._max_lag = snapshot, start, max_lag
        self.began = clock()
        self._pending = pending_writes()

    def tables_read(
        self, use: DatabaseUse, around: Sequence[DatabaseUse], name: str, inherits: bool
    ) -> TablesRead | None:
        reads = _with_inherited(use, around) if inherits else use
        policy = self._policy
        named = [tables for _, tables in reads.queries.copy()]
        named += (tables_in(part.listed) for part in reads.parts.copy())
        if not (tables := policy.tracked(frozenset().union(*named))):
            return None
        self._pending |= reads.uncommitted | pending_writes()
        began, (epoch, fence) = self.began, self._start.position
        inputs = [_Input(fence, time.time() - (clock() - began), began)]
        inputs += self._missed_writes(use, around, tables)
        self._advise(use, name, tables)
        ages = reads.parts.copy().values()
        return TablesRead(
            epoch,
            as_of=min(each.stamp for each in inputs),
            read_at=min(each.unix_time for each in inputs),
            max_lag=-1.0 if self._max_lag is None else self._max_lag,
            refresh_at=min((age.refresh_at for age in ages), default=math.inf),
            deadline=min((age.deadline for age in ages), default=math.inf),
            head_start=began - min(each.moment for each in inputs),
            is_output=inherits,
            listed=listing(tables),
        )

    def is_private(self, tables_read: TablesRead) -> bool:
        return touches(self._policy, self._pending, tables_read.tables)

    def _missed_writes(
        self, use: DatabaseUse, around: Sequence[DatabaseUse], tables: set[str]
    ) -> Iterator[_Input]:
        """The inputs that were read before the build began, and written in between.

        Race: the view loads a row, a writer commits, and only then is the fence taken. The build
        may show that row, so it is as old as that read. Other early reads are as good as new.
        """
        epoch, to_unix = self._start.position.epoch, time.time() - clock()
        for reads in (use, *around):
            for (alias, read), at in (*reads.before_view.items(), *reads.queries.copy().items()):
                visible = at - self._policy.replica_lag(alias)
                if visible < self._start.heard_at and (shown := tables & read):
                    stamp = self._mirror.stamp_at(visible, self._start)
                    if self._snapshot.last_write(shown) > stamp:
                        yield _Input(stamp, visible + to_unix, at)
            for part, age in reads.parts.copy().items():
                is_input = reads is use or not part.is_output
                if not (is_input and (shown := tables & tables_in(part.listed))):
                    continue
                if part.cache is self._cache:
                    stamp = age.position.stamp if age.position.epoch == epoch else -1
                else:  # its stamps mean nothing here
                    at = min(reads.began, age.read_at - to_unix)
                    stamp = self._mirror.stamp_at(at, self._start)
                if self._snapshot.last_write(shown) > stamp:
                    yield _Input(stamp, age.read_at, reads.began)

    def _advise(self, use: DatabaseUse, name: str, tables: set[str]) -> None:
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
