"""Seeing each query of the ORM together with its compiler, which knows more than its SQL says.

`database.py` goes on to announce the statements that the query runs.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from django.db.models import Field, lookups
from django.db.models.expressions import Col
from django.db.models.fields.related_lookups import RelatedExact, RelatedIn
from django.db.models.sql import AggregateQuery, DeleteQuery, InsertQuery, UpdateQuery
from django.db.models.sql.compiler import SQLCompiler, SQLInsertCompiler
from django.db.models.sql.constants import MULTI, SINGLE
from django.db.models.sql.where import AND, WhereNode

from django_stampede.hooks import events
from django_stampede.hooks.patching import Patch

_Method = Callable[..., Any]
_EQUALS = lookups.Exact, lookups.IntegerFieldExact, RelatedExact
_ONE_OF = lookups.In, RelatedIn


class Column(NamedTuple):
    """A column of one of a query's tables."""

    alias: str  # of the table, in this query
    field: "Field[Any, Any]"


class OrmQuery:
    """One run of a compiler. Its SQL and parameters are known once it has compiled."""

    __slots__ = ("_compiler", "connection", "params", "result_type", "statements")

    def __init__(
        self,
        compiler: Any,
        result_type: object = MULTI,
        *args: object,
        **kwargs: object,
    ) -> None:
        self._compiler = compiler
        self.connection = compiler.connection
        self.result_type = result_type
        self.statements: Sequence[str] = ()
        self.params: Sequence[object] = ()

    def run(self, proceed: events.Proceed) -> Any:
        compiler = self._compiler
        attributes = vars(compiler)
        if "as_sql" in attributes:  # another package stands in for it
            return proceed()

        def as_sql(*args: object, **kwargs: object) -> Any:
            attributes.pop("as_sql", None)
            compiled = compiler.as_sql(*args, **kwargs)
            if self.is_insert:
                self.statements = [sql for sql, _ in compiled]
            else:
                self.statements = compiled[:1]
                self.params = compiled[1]
            return compiled

        attributes["as_sql"] = as_sql
        try:
            return proceed()
        finally:
            attributes.pop("as_sql", None)

    @property
    def is_insert(self) -> bool:
        return isinstance(self._compiler.query, InsertQuery)

    @property
    def is_update(self) -> bool:
        return isinstance(self._compiler.query, UpdateQuery)

    @property
    def is_write(self) -> bool:
        return isinstance(self._compiler.query, (InsertQuery, UpdateQuery, DeleteQuery))

    @property
    def is_single(self) -> bool:
        """Whether only its first row is fetched."""
        return self.result_type == SINGLE

    @property
    def takes_locks(self) -> bool:
        return bool(self._compiler.query.select_for_update)

    @property
    def loads_instances(self) -> bool:
        """Whether the columns without a name of their own go to attributes of models."""
        return bool(self._compiler.query.default_cols)

    def rows_in(self, result: Any) -> list[Sequence[object]] | None:
        """As the driver gave them. None if they are fetched only later."""
        if self.is_single:
            return [result] if result else []
        if self.result_type == MULTI and type(result) is list:
            return [row for chunk in result for row in chunk]
        return None

    def plain_columns(self) -> Iterator[tuple[int, Column]]:
        """Those in the select list that stand alone and have no name, with their positions."""
        for position, (expression, _, name) in enumerate(self._compiler.select or ()):
            if type(expression) is Col and name is None:
                yield position, Column(expression.alias, expression.target)

    def columns_of(self, ids: Container[int]) -> list[tuple[int, "Field[Any, Any]"]]:
        """Those plain columns whose fields have these `id()`s. A field's hash is slow."""
        return [
            (position, expression.target)
            for position, (expression, _, name) in enumerate(self._compiler.select or ())
            if type(expression) is Col and name is None and id(expression.target) in ids
        ]

    def pins(self) -> Iterator[tuple[Column, Sequence[object]]]:
        """Each column that must have one of some values, whatever else the WHERE clause says."""
        query = self._compiler.query
        unvisited = [] if isinstance(query, AggregateQuery) or query.combinator else [query.where]
        while unvisited:
            node = unvisited.pop()
            kind = type(node)
            if kind is WhereNode:
                if node.connector == AND and not node.negated:
                    unvisited += node.children
            elif kind in _EQUALS and type(node.lhs) is Col:
                yield Column(node.lhs.alias, node.lhs.target), [node.rhs]
            elif kind in _ONE_OF and type(node.lhs) is Col and type(node.rhs) in (list, tuple, set):
                yield Column(node.lhs.alias, node.lhs.target), list(node.rhs)

    def inserted(self, column: str) -> list[object] | None:
        """A column's values in an INSERT. None if they are left to the database."""
        query = self._compiler.query
        field = next((each for each in query.fields if each.column == column), None)
        return None if field is None else [getattr(row, field.attname) for row in query.objs]

    @property
    def may_update_on_conflict(self) -> bool:
        return bool(self._compiler.query.update_fields)


def _execute_sql(original: _Method) -> _Method:
    def execute_sql(compiler: Any, *args: Any, **kwargs: Any) -> object:
        proceed = partial(original, compiler, *args, **kwargs)
        for listener in events.query_running:
            proceed = partial(listener, proceed, OrmQuery(compiler, *args, **kwargs))
        return proceed()

    return execute_sql


PATCHES = (
    Patch(SQLCompiler, "execute_sql", _execute_sql),
    Patch(SQLInsertCompiler, "execute_sql", _execute_sql),
)
