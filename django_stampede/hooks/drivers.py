"""Seeing what goes to a database driver past Django's cursor, and so past `database.py`.

Django's cursor hands on whatever it lacks, such as psycopg's `copy()`, and its `execute()` returns
the driver's own cursor. A driver is patched only once it has been imported for a connection.
"""

import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from itertools import islice
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.backends.sqlite3.base import SQLiteCursorWrapper

from django_stampede.hooks import events
from django_stampede.hooks.database import announce_statement, is_announced
from django_stampede.hooks.patching import Patch, PatchSet

_Method = Callable[..., Any]


def _owner_of(driver: Any) -> BaseDatabaseWrapper | None:
    """Django's connection around the driver's, unless this call has been announced already."""
    if is_announced.get():
        return None
    opened = connections.all(initialized_only=True)
    return next((each for each in opened if each.connection is driver), None)


def _execute(original: _Method) -> _Method:
    def execute(cursor: Any, query: object, *args: object, **kwargs: object) -> object:
        connection = None if is_announced.get() else _owner_of(cursor.connection)
        if connection is None:
            return original(cursor, query, *args, **kwargs)
        proceed = partial(original, cursor, query, *args, **kwargs)
        return announce_statement(proceed, connection, cursor, query)

    return execute


def _executescript(original: _Method) -> _Method:
    def executescript(cursor: sqlite3.Cursor, script: str, /) -> object:
        connection = _owner_of(cursor.connection)
        proceed = partial(original, cursor, script)
        if connection is None:
            return proceed()
        # It commits before it begins.
        return announce_statement(proceed, connection, cursor, f"COMMIT; {script}")

    return executescript


@contextmanager
def _in_block(driver: Any, cursor: Any = None, sql: object = None) -> Iterator[None]:
    """With `sql`, that statement runs in the course of the block."""
    connection = _owner_of(driver)
    with ExitStack() as stack:
        if connection is not None:
            for listener in events.driver_block:
                stack.enter_context(listener(connection))
            if sql is not None:
                announce_statement(lambda: None, connection, cursor, sql)
        yield


def _stream(original: _Method) -> _Method:
    def stream(cursor: Any, query: object, *args: object, **kwargs: object) -> Iterator[object]:
        with _in_block(cursor.connection, cursor, query):
            yield from original(cursor, query, *args, **kwargs)

    return stream


def _copy(original: _Method) -> _Method:
    @contextmanager
    def copy(cursor: Any, statement: object, *args: object, **kwargs: object) -> Iterator[object]:
        with (
            _in_block(cursor.connection, cursor, statement),
            original(cursor, statement, *args, **kwargs) as entered,
        ):
            yield entered

    return copy


def _block(original: _Method) -> _Method:
    @contextmanager
    def block(driver: Any, *args: object, **kwargs: object) -> Iterator[object]:
        with _in_block(driver), original(driver, *args, **kwargs) as entered:
            yield entered

    return block


def _sync(original: _Method) -> _Method:
    def sync(pipeline: Any) -> None:
        with _in_block(pipeline._conn):
            original(pipeline)

    return sync


SQLITE_PATCHES = PatchSet(
    Patch(SQLiteCursorWrapper, "execute", _execute),
    Patch(SQLiteCursorWrapper, "executemany", _execute),
    Patch(SQLiteCursorWrapper, "executescript", _executescript),
)


@cache
def psycopg_patches() -> PatchSet:
    psycopg = import_module("psycopg")
    return PatchSet(
        Patch(psycopg.Cursor, "execute", _execute),
        Patch(psycopg.Cursor, "executemany", _execute),
        Patch(psycopg.Cursor, "stream", _stream),
        Patch(psycopg.Cursor, "copy", _copy),
        Patch(psycopg.Connection, "transaction", _block),
        Patch(psycopg.Connection, "pipeline", _block),
        Patch(psycopg.Pipeline, "sync", _sync),
    )


def _in_use() -> Iterator[PatchSet]:
    yield SQLITE_PATCHES
    if "django.db.backends.postgresql.base" in sys.modules and "psycopg" in sys.modules:
        yield psycopg_patches()


def _apply(**kwargs: object) -> None:
    for patches in _in_use():
        if not patches.is_applied:
            patches.apply()


def install() -> None:
    _apply()
    connection_created.connect(_apply)


def uninstall() -> None:
    connection_created.disconnect(_apply)
    for patches in _in_use():
        patches.remove()


def fetch_ahead(cursor: Any) -> None:
    """Fetch all of an SQLite cursor's rows now. Its caller still gets them in the usual ways."""
    cursor = getattr(cursor, "__wrapped__", cursor)  # as by OpenTelemetry
    if type(cursor) is SQLiteCursorWrapper and cursor.description:
        rows = iter(cursor.fetchall())
        cursor.__class__ = _FetchedCursor
        vars(cursor)["rows_left"] = rows


class _FetchedCursor(SQLiteCursorWrapper):
    """Gives out rows that were fetched ahead. Its next statement makes it a plain cursor again."""

    rows_left: Iterator[Any]

    def _restored(self) -> Any:
        del self.rows_left
        self.__class__ = SQLiteCursorWrapper  # type: ignore[assignment]
        return self

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self._restored().execute(*args, **kwargs)

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        return self._restored().executemany(*args, **kwargs)

    def __next__(self) -> Any:
        return next(self.rows_left)

    def fetchone(self) -> Any:
        return next(self.rows_left, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self.rows_left, self.arraysize if size is None else size))

    def fetchall(self) -> list[Any]:
        return list(self.rows_left)
