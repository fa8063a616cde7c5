"""What a request or a build has read from the database so far."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import NamedTuple

from django_stampede.core.ledger import Position
from django_stampede.runtime.primitives import clock, restore
from django_stampede.tracking.statements import Write


class Part(NamedTuple):
    """What some tracked entries that were read have in common."""

    cache: object  # the tracker that judged them
    listed: bytes
    is_output: bool


class Age(NamedTuple):
    """How far behind the database some parts may be."""

    position: Position
    read_at: float
    refresh_at: float
    deadline: float


class Reads:
    """The reads of one request, build or `untracked()` block. Threads and tasks may share it."""

    def __init__(self, *, is_request: bool = False) -> None:
        self.is_request = is_request
        self.began = clock()
        # Each database alias and set of tables, with the earliest moment that its rows are from.
        self.queries: dict[tuple[str, frozenset[str]], float] = {}
        self.before_view: dict[tuple[str, frozenset[str]], float] = {}
        self.parts: dict[Part, Age] = {}
        self.uncommitted: set[Write] = set()  # those that were pending during a read
        self.written: set[Write] = set()

    def add_query(self, alias: str, tables: frozenset[str], at: float) -> None:
        if self.queries.setdefault((alias, tables), at) > at:
            self.queries[alias, tables] = at

    def add_part(self, part: Part, age: Age) -> None:
        if (known := self.parts.setdefault(part, age)) is not age:
            # Of two epochs one is over, so no stamp will do.
            same = known.position.epoch == age.position.epoch
            position = min(known.position, age.position) if same else Position()
            self.parts[part] = Age(position, *map(min, known[1:], age[1:]))

    def add(self, other: "Reads") -> None:
        for (alias, tables), at in other.queries.copy().items():
            self.add_query(alias, tables, at)
        for part, age in other.parts.copy().items():
            self.add_part(part, age)
        self.uncommitted |= other.uncommitted
        self.written |= other.written

    def start_view(self) -> None:
        """What middleware has read is not handed down to pages and fragments."""
        self.before_view |= self.queries
        self.queries, self.parts, self.uncommitted = {}, {}, set()


# The outermost comes first. Only the last one is told of a read, until it closes.
open_reads: ContextVar[tuple[Reads, ...]] = ContextVar("stampede.reads", default=())


class reading:  # not a generator, as each request pays for one
    """Unless `counts` is false, what is read inside also counts for the block around it."""

    def __init__(self, reads: Reads, *, counts: bool = True) -> None:
        self._reads, self._counts = reads, counts

    def __enter__(self) -> None:
        self._outer = open_reads.get()
        self._inner = (*self._outer, self._reads)
        open_reads.set(self._inner)

    def __exit__(self, *exc_info: object) -> None:
        restore(open_reads, self._inner, self._outer)
        if self._outer and self._counts:
            self._outer[-1].add(self._reads)


def within_request(chain: Iterable[Reads]) -> list[Reads]:
    """The end of the chain, from its last request on."""
    found: list[Reads] = []
    for reads in chain:
        found = [reads] if reads.is_request else [*found, reads]
    return found


def read_again(reads: Reads) -> None:
    """Count these, as of when they were made, for what is being built."""
    if chain := open_reads.get():
        chain[-1].add(reads)
