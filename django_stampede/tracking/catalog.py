"""What a database does by itself: triggers, views, cascades and stored functions.

A statement names one table, and the database may go on to write others. `Catalog.complete` follows
those steps to their end. `vendors.py` reads a catalog from each kind of database.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from django_stampede.core.database import Write
from django_stampede.runtime.primitives import ForkSafeLock
from django_stampede.tracking import sql as grammar
from django_stampede.tracking.schema import ANY_TABLE, EVERYTHING, current_schema, plain_name
from django_stampede.tracking.sql import Action, Tokens, at, name_in
from django_stampede.tracking.statements import WRITES_EVERYTHING, Statement

MAX_MEMOS = 2048
# With one of these, a body may write tables that it does not name.
_CANNOT_FOLLOW = {"alter", "copy", "create", "dblink_exec", "drop", "execute", "refresh"}
_BEFORE_ASSIGNMENT = {"", ",", "begin", "else", "loop", "set", "then"}


class Change(NamedTuple):
    """A write, with what it does to the rows."""

    table: str
    actions: Action = Action.ANY
    columns: frozenset[str] | None = None  # known for some UPDATEs


class Routine(NamedTuple):
    """What the body of a trigger or of a stored function does."""

    changes: frozenset[Change] = frozenset()
    calls: frozenset[str] = frozenset()
    assigns: frozenset[str] | None = frozenset()  # columns of a trigger's row; None for all


OPAQUE = Routine(frozenset({Change(EVERYTHING)}))


def routine_of(statements: list[Tokens] | None) -> Routine:
    """From a body, as `sql.split` gives it."""
    if not statements or any(_CANNOT_FOLLOW.intersection(tokens) for tokens in statements):
        return OPAQUE
    changes: set[Change] = set()
    calls: set[str] = set()
    assigns: set[str] = set()
    for tokens in statements:
        if "truncate" in tokens and "cascade" in tokens:
            return OPAQUE
        actions = grammar.actions_in(tokens)
        changes.update(Change(table, actions) for table in grammar.targets_in(tokens))
        calls |= grammar.calls_in(tokens)
        # A search vector only mirrors other columns, so it changes when one of those does.
        if "to_tsvector" not in tokens:
            assigns.update(_assigned_in(tokens))
    columns = None if "new" in assigns else frozenset(assigns)
    return Routine(frozenset(changes), frozenset(calls), columns)


def _assigned_in(tokens: Tokens) -> Iterator[str]:
    """The columns in `NEW.column := ...` and `INTO NEW.column`, or "new" for the whole row."""
    for index, token in enumerate(tokens):
        if token.partition(".")[0] != "new":
            continue
        before = at(tokens, index - 1)
        is_assigned = before in _BEFORE_ASSIGNMENT and at(tokens, index + 1) in ("=", ":=")
        if is_assigned or (before in ("into", "strict", ",") and "select" in tokens):
            yield name_in(token)


class ForeignKey(NamedTuple):
    """One that has the database change the referring rows."""

    table: str  # the referring one
    column: str | None  # the one that it refers to
    on_delete: str  # as in SQL, such as "CASCADE" or "NO ACTION"
    on_update: str


class Catalog:
    """One database's. It is filled once, and then only read."""

    def __init__(self, as_of: float, is_known: bool = True) -> None:
        self.as_of = as_of  # by `clock()`; it has all DDL from before then
        self.expires_at = -math.inf
        self.is_known = is_known
        self.is_replica = False
        # Whether two texts are equal only if they are the same, in each of its tables.
        self.compares_text_exactly = False
        self.tables: set[str] = set()
        # What each view selects from. A partitioned table is a view of its partitions.
        self.views: dict[str, set[str]] = defaultdict(set)
        self.referrers: dict[str, set[ForeignKey]] = defaultdict(set)
        self.triggers: dict[str, set[tuple[Action, Routine]]] = defaultdict(set)
        self.functions: dict[str, set[Routine]] = defaultdict(set)  # each overload
        # Tables whose rows follow rules that no statement shows: row security, or ON UPDATE.
        self.with_hidden_rules: set[str] = set()
        # Those with a column that their model lacks, or does not know to be generated.
        self.unlike_their_models: set[str] = set()
        self._completed: dict[Statement, Statement] = {}

    def add_view(self, name: str, definition: list[Tokens] | None) -> None:
        """Call it once the tables, the functions and the other views' names are there."""
        if not definition:  # hidden from this database user
            self.views[name].add(EVERYTHING)
            return
        for tokens in definition:
            for source in grammar.sources_in(tokens):
                is_listed = source in self.tables or source in self.views
                self.views[name].update([source] if is_listed else [source, ANY_TABLE])
            # Also each table that is named anywhere, so that no mistake in parsing can hide one.
            self.views[name].update(self.tables.intersection(map(name_in, tokens)))
            if not self.functions.keys().isdisjoint(grammar.calls_in(tokens)):
                self.views[name].add(ANY_TABLE)

    def add_columns(self, columns: Iterable[tuple[str, str, bool]]) -> None:
        """Each with its table, and whether it is generated.

        Marks go by the writer's model. Readers may ask about other columns: one that was added by
        hand for a search, or one that a later release has added.
        """
        declared = {
            (table, plain_name(field.column or "")): field.generated
            for table, model in current_schema().models.items()
            for field in model._meta.local_concrete_fields
        }
        for table, column, is_generated in columns:
            if declared.get((table.lower(), column.lower())) != bool(is_generated):
                self.unlike_their_models.add(table.lower())

    def complete(self, statement: Statement) -> Statement:
        """The statement, with all that the database reads and writes on its behalf."""
        completed = self._completed.get(statement)
        if completed is None:
            completed = self._follow(statement) if self.is_known else _assume_the_worst(statement)
            if len(self._completed) >= MAX_MEMOS:
                self._completed.clear()
            self._completed[statement] = completed
        return completed

    def is_plain(self, table: str) -> bool:
        """Whether a statement does to this table just what it says."""
        special = self.triggers, self.views, self.with_hidden_rules, self.unlike_their_models
        return self.is_known and not any(table in tables for tables in special)

    def _follow(self, statement: Statement) -> Statement:
        unvisited = [Change(w.table, statement.actions, w.columns) for w in statement.writes]
        unvisited += self._changes_by(Routine(calls=statement.calls))
        changes = set()
        while unvisited:
            change = unvisited.pop()
            if change not in changes:
                changes.add(change)
                unvisited += self._caused_by(change)
        writes = frozenset(Write(change.table, change.columns) for change in changes)
        reads = statement.reads
        if statement.is_query and not self.functions.keys().isdisjoint(statement.calls):
            reads |= {ANY_TABLE}
        is_query = statement.is_query and not writes
        return statement._replace(reads=reads, writes=writes, is_query=is_query)

    def _caused_by(self, change: Change) -> Iterator[Change]:
        """The next step from one change."""
        for source in self.views.get(change.table, ()):
            if source != ANY_TABLE:
                yield Change(source, change.actions)
        for key in self.referrers.get(change.table, ()):
            yield from _cascade(change, key)
        for actions, routine in self.triggers.get(change.table, ()):
            if actions & change.actions:
                yield from self._changes_by(routine)
                if change.columns is not None and routine.assigns != frozenset():
                    yield change._replace(columns=routine.assigns)

    def _changes_by(self, routine: Routine) -> Iterator[Change]:
        """Its own, and those of the functions that it calls."""
        unvisited = [routine]
        visited = set()
        while unvisited:
            routine = unvisited.pop()
            if routine not in visited:
                visited.add(routine)
                yield from routine.changes
                for name in routine.calls:
                    unvisited += self.functions.get(name, ())


def _cascade(change: Change, key: ForeignKey) -> Iterator[Change]:
    passive = ("NO ACTION", "RESTRICT")
    if Action.DELETE in change.actions and key.on_delete not in passive:
        yield Change(key.table, Action.DELETE if key.on_delete == "CASCADE" else Action.UPDATE)
    may_change_key = change.columns is None or key.column is None or key.column in change.columns
    if Action.UPDATE in change.actions and may_change_key and key.on_update not in passive:
        yield Change(key.table, Action.UPDATE)


def _assume_the_worst(statement: Statement) -> Statement:
    if statement.writes:
        return statement._replace(writes=statement.writes | WRITES_EVERYTHING)
    if statement.calls:
        return statement._replace(reads=statement.reads | {ANY_TABLE})
    return statement


# For when the catalog cannot be read. What it says holds whatever the schema is.
UNKNOWN_CATALOG = Catalog(as_of=math.inf, is_known=False)


class KnownViews:
    """The views of all catalogs that this process has read.

    A view is stamped along with the tables that it selects from. That is done when a write is
    reported, and not with the rest above, since a write that a cache ignores must stamp no view.
    """

    def __init__(self) -> None:
        # Both are replaced and never changed, so they are read with no lock.
        self._over: dict[str, frozenset[str]] = {}
        self._listed: frozenset[str] = frozenset()
        self._lock = ForkSafeLock()

    def add(self, catalog: Catalog) -> None:
        with self._lock.current:
            over = self._over.copy()
            for view, sources in catalog.views.items():
                for source in sources:
                    source = ANY_TABLE if source == EVERYTHING else source
                    over[source] = over.get(source, frozenset()) | {view}
            self._over = over
            self._listed = self._listed.union(catalog.tables, catalog.views)

    def with_views(self, tables: Iterable[str]) -> set[str]:
        """These written tables, and all that may show their rows."""
        unvisited = list(tables)
        if unvisited:
            # An unmanaged model that no catalog lists may be a view of anything.
            unvisited += [ANY_TABLE, *(current_schema().unmanaged - self._listed)]
        found = set()
        while unvisited:
            table = unvisited.pop()
            if table not in found:
                found.add(table)
                unvisited += self._over.get(table, ())
        return found


known_views = KnownViews()
