"""What a tracked entry keeps about the database. docs/stored-format.md describes the bytes."""

import math
import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

_NUMBERS = struct.Struct(">16sqddddd?")
_END = b"\0\0"  # of the tables, where more follows


class TablesRead(NamedTuple):
    """The tables that an entry was built from, and as of when. Times are Unix times."""

    epoch: bytes  # the ledger that `as_of` is a stamp of
    as_of: int  # it shows every write with this stamp or an earlier one
    read_at: float  # when its oldest row was read, which is where a lag starts
    max_lag: float  # its caller's own; negative where the setting decides
    refresh_at: float  # this and the deadline come from parts that were lagging
    deadline: float
    head_start: float  # how long before its build it read a row that was written in between
    is_output: bool  # a page or fragment, which no later fragment can be showing
    listed: bytes  # the tables, which a hit has no need to take apart
    # Only `tracking/` can read these two. Without them, any write to its tables ends the entry.
    marks: bytes = b""
    probes: bytes = b""

    def pack(self) -> bytes:
        packed = _NUMBERS.pack(*self[:-3]) + self.listed
        if not self.marks:
            return packed
        return b"".join((packed, _END, len(self.marks).to_bytes(4), self.marks, self.probes))

    @property
    def tables(self) -> frozenset[str]:
        return tables_in(self.listed)


def unknown(until: float = 0.0) -> TablesRead:
    """For an answer that does not say which tables it is from. Whatever shows it ends by then."""
    return TablesRead(b"?", 0, 0.0, math.inf, until, until, 0.0, False, b"*")


def unpack(packed: bytes) -> TablesRead:
    listed, _, rest = packed[_NUMBERS.size :].partition(_END)
    end = 4 + int.from_bytes(rest[:4])
    return TablesRead._make((*_NUMBERS.unpack_from(packed), listed, rest[4:end], rest[end:]))


def listing(tables: Iterable[str]) -> bytes:
    return "\0".join(sorted(tables)).encode()


@lru_cache(maxsize=1024)
def tables_in(listed: bytes) -> frozenset[str]:
    return frozenset(listed.decode().split("\0") if listed else ())
