"""The part of a capture that is about the database. `tracking/` fills it in, and judges it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from django_stampede.core.ledger import Position
from django_stampede.core.tables_read import tables_in
from django_stampede.runtime.primitives import clock

# In one capture. Further queries and parts count for their whole tables.
MAX_SELECTS = 500


class Write(NamedTuple):
    """A change to one table."""

    table: str
    columns: frozenset[str] | None = None  # known for an UPDATE
    marks: frozenset[str] | None = None  # where it is known which queries it can change


class Question(NamedTuple):
    """What it takes to run a SELECT again."""

    alias: str
    tenant: str
    sql: str
    params: str  # as JSON
    is_single: bool  # only its first row counts
    width: int  # how many of its columns count
    quiet: tuple[int, ...]  # the positions of its quiet columns


class SelectRun(NamedTuple):
    """One query of the ORM, and what it gave. `tracking/selects.py` makes it."""

    marks: tuple[tuple[str, frozenset[str]], ...]  # by table
    question: Question | None = None
    digests: tuple[bytes, ...] = ()
    quiet_fields: tuple[int, ...] = ()  # by their `id()`


class Part(NamedTuple):
    """What some tracked entries that were read have in common."""

    cache: object  # the tracker that judged them
    listed: bytes
    is_output: bool
    probes: bytes = b""


class Age(NamedTuple):
    """How far behind the database some parts may be."""

    position: Position
    read_at: float
    refresh_at: float
    deadline: float


class DatabaseUse:
    """The tables that were read and written. Threads and tasks may share it."""

    __slots__ = (
        "before_view", "began", "fields_read", "parts", "queries", "selects", "uncommitted",
        "whole_tables", "written",
    )  # fmt: skip

    def __init__(self) -> None:
        self.began = clock()
        # Each database alias and set of tables, with the earliest moment that its rows are from.
        self.queries: dict[tuple[str, frozenset[str]], float] = {}
        self.before_view: dict[tuple[str, frozenset[str]], float] = {}
        # Each table in `queries` is in one of these two, or in both.
        self.selects: dict[SelectRun, None] = {}
        self.whole_tables: set[str] = set()  # any write to one may change what was read
        self.fields_read: set[int] = set()  # the `id()`s of the quiet ones
        self.parts: dict[Part, Age] = {}
        self.uncommitted: set[Write] = set()  # the writes that were pending during a read
        self.written: set[Write] = set()

    def add_query(
        self, alias: str, tables: frozenset[str], at: float, *, has_select: bool = False
    ) -> None:
        """With `has_select`, the caller goes on to call `add_select`."""
        if not has_select:
            self.whole_tables |= tables
        if self.queries.setdefault((alias, tables), at) > at:
            self.queries[alias, tables] = at

    def add_select(self, select: SelectRun) -> None:
        if len(self.selects) < MAX_SELECTS:
            self.selects[select] = None
        elif select not in self.selects:
            self.whole_tables.update(table for table, _ in select.marks)

    def add_part(self, part: Part, age: Age) -> None:
        if len(self.parts) >= MAX_SELECTS and part not in self.parts:
            part = part._replace(probes=b"")
        known = self.parts.setdefault(part, age)
        if known is not age:
            # Of two epochs one is over, so no stamp will do.
            same = known.position.epoch == age.position.epoch
            position = min(known.position, age.position) if same else Position()
            self.parts[part] = Age(position, *map(min, known[1:], age[1:]))

    def add(self, other: "DatabaseUse") -> None:
        """Count the other's reads too, as of when they were made."""
        for (alias, tables), at in other.queries.copy().items():
            self.add_query(alias, tables, at, has_select=True)
        for select in other.selects.copy():
            self.add_select(select)
        self.whole_tables |= other.whole_tables
        self.fields_read |= other.fields_read
        for part, age in other.parts.copy().items():
            self.add_part(part, age)
        self.uncommitted |= other.uncommitted
        self.written |= other.written

    def start_view(self) -> None:
        """What middleware has read is not handed down to pages and fragments."""
        self.before_view |= self.queries
        self.queries = {}
        # The selects stay, for an entry that goes on to read one of their tables itself.
        for part in self.parts:
            self.whole_tables |= tables_in(part.listed)
        self.parts = {}
        self.uncommitted = set()


# Given what a build did and what was done around it: may it show rows that were not committed?
UncommittedTest = Callable[[Sequence[DatabaseUse], Sequence[DatabaseUse]], bool]
