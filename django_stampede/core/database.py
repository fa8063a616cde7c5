"""The part of a capture that is about the database. `tracking/` fills it in, and judges it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from django_stampede.core.ledger import Position
from django_stampede.runtime.primitives import clock


class Write(NamedTuple):
    """A change to one table."""

    table: str
    columns: frozenset[str] | None = None  # known for an UPDATE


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


class DatabaseUse:
    """The tables that were read and written. Threads and tasks may share it."""

    __slots__ = ("before_view", "began", "parts", "queries", "uncommitted", "written")

    def __init__(self) -> None:
        self.began = clock()
        # Each database alias and set of tables, with the earliest moment that its rows are from.
        self.queries: dict[tuple[str, frozenset[str]], float] = {}
        self.before_view: dict[tuple[str, frozenset[str]], float] = {}
        self.parts: dict[Part, Age] = {}
        self.uncommitted: set[Write] = set()  # the writes that were pending during a read
        self.written: set[Write] = set()

    def add_query(self, alias: str, tables: frozenset[str], at: float) -> None:
        if self.queries.setdefault((alias, tables), at) > at:
            self.queries[alias, tables] = at

    def add_part(self, part: Part, age: Age) -> None:
        known = self.parts.setdefault(part, age)
        if known is not age:
            # Of two epochs one is over, so no stamp will do.
            same = known.position.epoch == age.position.epoch
            position = min(known.position, age.position) if same else Position()
            self.parts[part] = Age(position, *map(min, known[1:], age[1:]))

    def add(self, other: "DatabaseUse") -> None:
        """Count the other's reads too, as of when they were made."""
        for (alias, tables), at in other.queries.copy().items():
            self.add_query(alias, tables, at)
        for part, age in other.parts.copy().items():
            self.add_part(part, age)
        self.uncommitted |= other.uncommitted
        self.written |= other.written

    def start_view(self) -> None:
        """What middleware has read is not handed down to pages and fragments."""
        self.before_view |= self.queries
        self.queries = {}
        self.parts = {}
        self.uncommitted = set()


# Given what a build did and what was done around it: may it show rows that were not committed?
UncommittedTest = Callable[[Sequence[DatabaseUse], Sequence[DatabaseUse]], bool]
