"""Noting a query of the ORM in the open capture, with what is needed to ask it again."""

import hashlib
import io
import json
import pickle
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.db.backends.base.base import BaseDatabaseWrapper

from django_stampede.core.database import Question, SelectRun
from django_stampede.hooks.queries import OrmQuery
from django_stampede.tracking.quiet import quiet_columns
from django_stampede.tracking.shapes import Rows, marks_of_select

MAX_ROWS = 1000
DAY = 86_400
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d")
# The parameters that JSON lacks, each with how it is read from text.
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "Decimal": Decimal,
    "UUID": UUID,
    "bytes": bytes.fromhex,
}


def select_of(
    query: OrmQuery,
    tables: frozenset[str],
    result: object,
    quiet: frozenset[int] | None,
    is_text_exact: bool,
) -> SelectRun:
    """`quiet` is None for a query that is not to be run again."""
    rows = query.rows_in(result)
    marks = marks_of_select(query, tables, rows, is_text_exact)
    select = SelectRun(tuple((table, frozenset(each)) for table, each in marks.items()))
    if quiet is None or rows is None or len(rows) > MAX_ROWS or query.takes_locks:
        return select
    sql = query.statements[0]
    if "'" in sql and _DATE_OR_TIME.search(sql):  # it may be the present time: see `_plain`
        return select
    with suppress(Exception):  # a parameter or a value is of a kind that cannot be kept
        columns = quiet_columns(query, quiet)
        question = Question(
            query.connection.alias,
            tenant_of(query.connection),
            sql,
            json.dumps([_plain(each) for each in query.params]),
            query.is_single,
            len(rows[0]) if rows else 0,
            tuple(position for position, _ in columns),
        )
        fields = tuple(field for _, field in columns)
        return SelectRun(select.marks, question, digests_of(rows, question.quiet), fields)
    return select


def tenant_of(connection: BaseDatabaseWrapper) -> str:
    """django-tenants has the same tables in each schema, and some sites switch databases."""
    return f"{connection.settings_dict['NAME']}/{getattr(connection, 'schema_name', '')}"


def digests_of(rows: Rows, quiet: Sequence[int]) -> tuple[bytes, ...]:
    """One for all the columns that are not quiet, and then one for each that is."""
    if not quiet:
        return (_digest([tuple(row) for row in rows]),)
    columns: list[object] = list(zip(*rows, strict=True))
    apart = []
    for position in quiet:
        apart.append(_digest(columns[position] if rows else None))
        if rows:
            columns[position] = None
    return (_digest(columns), *apart)


def _digest(values: object) -> bytes:
    # Unlike `repr`, a pickle leaves nothing out. It is never loaded.
    pickled = io.BytesIO()
    pickler = pickle.Pickler(pickled, 4)
    pickler.fast = True  # or equal values would differ by which of them are one object
    pickler.dump(values)
    return hashlib.sha256(pickled.getbuffer()).digest()


def _plain(param: object) -> object:
    """A parameter as JSON can hold it. One that may be the present time is refused.

    A render asks for `published__lte=now()` with a later time, and finds the post that was
    published meanwhile. The same parameters would answer that nothing has changed.
    """
    if param is None:
        return None
    if isinstance(param, str) and not _DATE_OR_TIME.match(param):
        return param
    if isinstance(param, int | float | Decimal) and _may_be_unix_time(float(param)):
        raise ValueError
    if isinstance(param, int | float):
        return param
    if isinstance(param, list):
        return [_plain(each) for each in param]
    if type(param) in (Decimal, UUID):
        return {type(param).__name__: str(param)}
    if type(param) is bytes:
        return {"bytes": param.hex()}
    raise ValueError


def _may_be_unix_time(number: float) -> bool:
    if number < 1e9:
        return False
    return any(abs(number / unit - time.time()) < 366 * DAY for unit in (1, 1e3, 1e6, 1e9))


def params_of(question: Question) -> tuple[Any, ...]:
    return tuple(json.loads(question.params, object_hook=_from_text))


def _from_text(tagged: dict[str, Any]) -> object:
    ((kind, text),) = tagged.items()
    return _FROM_TEXT[kind](text)
