"""The ledger: when each table was last written, in stamps that only ever increase."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

# The clock is kept where a tag of this name would be, so one read gets it along with a value.
CLOCK = "{stampede.ledger}"
STAMPS_PER_SECOND = 1_000_000
# It is told for how many seconds the server was away, or None if only a connection had ended.
Reconnected = Callable[[float | None], None]

# A mark is a name for a part of a table: the table's, this, and the rest. See `tracking/marks.py`.
MARK_SEPARATOR = "\t"
# Stamped along with a table's other marks. A table whose stamp differs from this one's was written
# without marks, as by an earlier release.
HAS_MARKS = "~"
UNMARKED = "!"  # keeps the stamp of such a write once the table has a later one


class Position(NamedTuple):
    """A moment in one ledger. A ledger that was lost starts again in a new epoch."""

    epoch: bytes = b""
    stamp: int = 0


class News(NamedTuple):
    """What a ledger tells a process."""

    position: Position  # now: every later write gets a higher stamp
    clock: bytes  # changes when a watched table is written
    written: Mapping[str, int]  # since the position that the process knew; all, in another epoch


class LedgerStore(Protocol):
    """The ledger of one cache."""

    async def sync_ledger(
        self, known: Position, written: Collection[str], watched: Collection[str]
    ) -> News:
        """Stamp the written tables, and let writes to the watched ones move the clock from now."""

    async def outdate_ledger(self, unless_within: float) -> bool:
        """Stamp every table, unless that was done within these last seconds. True if it did."""

    def on_reconnect(self, listener: Reconnected) -> None:
        """Call it when contact with the ledger's server is back. It must not block."""
