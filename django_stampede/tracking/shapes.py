"""Which marks a query of the ORM has, or stamps. `marks.py` says what each stands for.

A SELECT's columns are found in its text, so that no expression can hide one. The compiler only
tells which of them may be left out. Whatever is not understood counts for the whole table.
"""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from django.db.models import Field, ForeignKey, Model

from django_stampede.core.database import Write
from django_stampede.hooks.queries import OrmQuery
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.tracking.marks import (
    INSERTED,
    MAX_MARKS,
    READERS_MODEL,
    SAVED,
    WHOLE_TABLE,
    WRITERS_MODEL,
    column_mark,
    is_label,
    key_type,
    keys_in,
    labels_in,
    row_marks,
    value_marks,
)
from django_stampede.tracking.schema import current_schema
from django_stampede.tracking.statements import LONGEST_REMEMBERED

Rows = Sequence[Sequence[object]]

_NAME = r'["`]([^"`]+)["`]'
_ALIAS = r'["`]?\b([A-Z]+\d+)\b["`]?'
_AFTER_SOURCE = r"$|\)| (?:ON|INNER|LEFT|WHERE|GROUP|HAVING|ORDER|LIMIT|OFFSET|FOR)\b"
_SOURCE = re.compile(rf"\b(?:FROM|JOIN) {_NAME}(?: {_ALIAS})?(?={_AFTER_SOURCE})")
_COLUMN = re.compile(rf"(?:{_NAME}|\b([A-Z]+\d+))\.{_NAME}")
_WORD = re.compile(r"\w+")
_STAR = re.compile(r"(?:select|distinct|all|[.,])\s*\*")
_POSITION = re.compile(r"(?<!LIMIT )(?<!OFFSET )\b\d+\b")
_NOT_UNDERSTOOD = {"union", "intersect", "except", "minus", "natural", "using"}
# With these, a row that is not returned can still change the answer.
_COMBINES_ROWS = {"offset", "group", "having", "over", "distinct"}
_PLAIN_ASSIGNMENT = re.compile(rf"{_NAME} = (%s|NULL)")


class _Source(NamedTuple):
    """One table in a FROM clause."""

    table: str
    alias: str  # empty if several have it, so that nothing can be said of this one alone
    deciding: frozenset[str]  # the marks of the columns that are more than a returned value
    returned: frozenset[str]  # those of the others
    key_position: int | None  # of its primary key in the select list


class _Shape(NamedTuple):
    """What a SELECT's text says, whatever its parameters and rows are."""

    sources: Sequence[_Source]
    whole_tables: frozenset[str]
    lists_rows: bool = False  # it only filters, orders and limits them


_shapes: BoundedDict[_Shape] = BoundedDict(2048)


def forget_shapes() -> None:
    _shapes.clear()
    for each in (_foreign_keys, _labels, _digest_of):
        each.cache_clear()


def marks_of_select(
    query: OrmQuery, tables: frozenset[str], rows: Rows | None, is_text_exact: bool
) -> dict[str, set[str]]:
    """`tables` are all that it reads."""
    sql = query.statements[0]
    shape = _shapes.get(sql)
    if shape is None:
        shape = _shape_of(query, sql)
        if len(sql) <= LONGEST_REMEMBERED:
            _shapes.put(sql, shape)
    pins = _pins_of(query, with_labels=is_text_exact) if shape.sources else {}
    marks: dict[str, set[str]] = defaultdict(set)
    for source in shape.sources:
        own_pins = pins.get(source.alias, {})
        marks[source.table] |= _marks_of_source(source, own_pins, rows, shape.lists_rows)
    known = marks.keys() - shape.whole_tables
    return {table: marks[table] if table in known else {WHOLE_TABLE} for table in tables}


def _marks_of_source(
    source: _Source, pins: dict[str, set[int]], rows: Rows | None, lists_rows: bool
) -> set[str]:
    model = current_schema().models[source.table]
    key = model._meta.pk
    returned_keys = None
    position = source.key_position
    if rows is not None and position is not None and len(rows) <= MAX_MARKS:
        returned_keys = keys_in([row[position] for row in rows], key_type(key))

    asked_for = pins.get(_name_of(key))
    if asked_for is not None:
        has_all = returned_keys is not None and asked_for <= returned_keys
        return row_marks(asked_for) | (set() if has_all else {INSERTED})

    columns = source.deciding | source.returned if returned_keys is None else source.deciding
    marks = {*columns, *row_marks(returned_keys or ())}
    foreign = _pinned(model, _foreign_keys(model), pins) if pins else set()
    marks |= foreign or {INSERTED}

    # A saved row that enters such a list has the pinned value, and one that leaves it was returned.
    if pins and lists_rows and returned_keys is not None:
        pinned = foreign or _pinned(model, _labels(model), pins)
        if pinned:
            return marks | pinned
    if columns - {column_mark(_name_of(key))}:
        marks.add(SAVED)
    return marks


def _pinned(
    model: type[Model], fields: Sequence["Field[Any, Any]"], pins: dict[str, set[int]]
) -> set[str]:
    """The marks for the values of the first field that is pinned, if any is."""
    for column in map(_name_of, fields):
        if column in pins:
            return {*value_marks(column, pins[column]), READERS_MODEL + _digest_of(model)}
    return set()


def _pins_of(query: OrmQuery, with_labels: bool = False) -> dict[str, dict[str, set[int]]]:
    """By alias and column, the keys or labels that a row must have one of."""
    pins: dict[str, dict[str, set[int]]] = defaultdict(dict)
    for (alias, field), values in query.pins():
        if len(values) > MAX_MARKS:
            continue
        if with_labels and is_label(field):
            keys = labels_in(values)
        else:
            keys = keys_in(values, key_type(field))
        if keys and alias:
            pins[alias.lower()][_name_of(field)] = keys
    return pins


def _shape_of(query: OrmQuery, sql: str) -> _Shape:
    models = current_schema().models
    found = [(table.lower(), (alias or table).lower()) for table, alias in _SOURCE.findall(sql)]
    aliases = Counter(alias for _, alias in found)
    rest = _SOURCE.sub(" ", sql)
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for table, alias, column in _COLUMN.findall(rest):
        uses[(table or alias).lower()][column.lower()] += 1

    # What is left has no name of a table or a column in it, unless someone wrote SQL by hand.
    rest = _COLUMN.sub(" ", rest).lower()
    words = set(_WORD.findall(rest))
    is_understood = uses.keys() <= aliases.keys() and words.isdisjoint((*_NOT_UNDERSTOOD, *aliases))
    if not is_understood or _STAR.search(rest) or any(table not in models for table, _ in found):
        return _Shape((), frozenset())

    ordered_by = set(map(int, _POSITION.findall(sql.partition(" ORDER BY ")[2])))
    plain: dict[str, dict[int, str]] = defaultdict(dict)
    for position, (alias, field) in query.plain_columns():
        plain[(alias or "").lower()][position] = _name_of(field)

    sources = []
    for table, alias in found:
        meta = models[table]._meta
        selected = plain[alias] if aliases[alias] == 1 else {}
        returned = Counter(name for at, name in selected.items() if at + 1 not in ordered_by)
        columns = {_name_of(field) for field in meta.local_concrete_fields}
        deciding = {*(uses[alias] - returned), *(name for name in columns if _is_in(name, rest))}
        key_positions = (at for at, name in selected.items() if name == _name_of(meta.pk))
        sources.append(
            _Source(
                table,
                alias if aliases[alias] == 1 else "",
                frozenset(map(column_mark, deciding)),
                frozenset(map(column_mark, returned)),
                next(key_positions, None),
            )
        )
    has_expressions = "(" in sql.partition(" FROM ")[0]  # one may be an aggregate
    lists_rows = not has_expressions and words.isdisjoint(_COMBINES_ROWS)
    return _Shape(sources, current_schema().named_in(rest), lists_rows)


def _is_in(name: str, text: str) -> bool:
    return name in text and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def marks_of_write(query: OrmQuery, write: Write) -> frozenset[str] | None:
    """None where it may have changed any row."""
    model = current_schema().models.get(write.table)
    # A table that Django did not make may do more than its model says.
    if model is None or not model._meta.managed:
        return None
    if query.is_insert:
        return _marks_of_insert(query, model)
    if query.is_update and write.columns:
        return _marks_of_update(query, model, write.table, write.columns)
    return None


def _marks_of_insert(query: OrmQuery, model: type[Model]) -> frozenset[str] | None:
    if query.may_update_on_conflict:
        return None
    marks = {INSERTED, WRITERS_MODEL + _digest_of(model)}
    for field in _foreign_keys(model):
        values = query.inserted(field.column or "")
        keys = None if values is None else keys_in(values, key_type(field))
        if keys is None:
            return None
        marks |= value_marks(_name_of(field), keys)
    return frozenset(marks) if len(marks) <= MAX_MARKS else None


def _marks_of_update(
    query: OrmQuery, model: type[Model], table: str, columns: Collection[str]
) -> frozenset[str] | None:
    key = _name_of(model._meta.pk)
    keys = _pins_of(query)[table].get(key)
    if keys is None or key in columns:
        return None
    changed = _marks_of_save(query, model) or set(map(column_mark, columns))
    return frozenset(row_marks(keys) | changed)


def _marks_of_save(query: OrmQuery, model: type[Model]) -> set[str] | None:
    """None unless it gives each column a plain value, as `save()` does."""
    values = _values_set(query)
    fields = model._meta.local_concrete_fields
    if any(_name_of(f) not in values for f in fields if not (f.primary_key or f.generated)):
        return None
    marks = {SAVED, WRITERS_MODEL + _digest_of(model)}
    for field in (*_foreign_keys(model), *_labels(model)):
        if field.primary_key:
            continue  # a query that pins it goes by the row's own mark
        value = [values[_name_of(field)]]
        keys = labels_in(value) if is_label(field) else keys_in(value, key_type(field))
        if keys is None:
            return None
        marks |= value_marks(_name_of(field), keys)
    return marks


def _values_set(query: OrmQuery) -> dict[str, object]:
    """By column, as the database gets them. Empty if one of them is an expression."""
    assignments = query.statements[0].partition(" SET ")[2].partition(" WHERE ")[0]
    params = iter(query.params)
    values = {}
    for assignment in assignments.split(", "):
        match = _PLAIN_ASSIGNMENT.fullmatch(assignment)
        if match is None:
            return {}
        values[match[1].lower()] = None if match[2] == "NULL" else next(params)
    return values


@lru_cache(maxsize=4096)
def _foreign_keys(model: type[Model]) -> Sequence["Field[Any, Any]"]:
    fields = model._meta.local_concrete_fields
    return [field for field in fields if isinstance(field, ForeignKey) and key_type(field)]


@lru_cache(maxsize=4096)
def _labels(model: type[Model]) -> Sequence["Field[Any, Any]"]:
    return [field for field in model._meta.local_concrete_fields if is_label(field)]


@lru_cache(maxsize=4096)
def _digest_of(model: type[Model]) -> str:
    """Of the columns whose values get marks, and of how those are made."""
    fields = *_foreign_keys(model), *_labels(model)
    columns = sorted(f"{_name_of(field)} {key_type(field)}" for field in fields)
    return f"{zlib.crc32(repr(columns).encode()):x}"


def _name_of(field: "Field[Any, Any]") -> str:
    """Empty for a composite key, which has no column."""
    return (field.column or "").lower()
