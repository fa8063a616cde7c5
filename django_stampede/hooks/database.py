"""Seeing each statement, and the end of each transaction, on every connection of every thread.

Django's `execute_wrapper()` covers one connection for one block. Its `on_commit()` would not do
either: a hook that raises drops the later ones, and those before ours would get old entries.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper

from django_stampede.hooks import events
from django_stampede.hooks.patching import Patch

_Method = Callable[..., Any]
# True while a statement runs, so that the patches in `drivers.py` do not announce it again.
is_announced: ContextVar[bool] = ContextVar("stampede.is_announced", default=False)


def announce_statement(
    proceed: events.Proceed, connection: BaseDatabaseWrapper, cursor: object, sql: object
) -> object:
    for listener in events.statement_running:
        proceed = partial(listener, proceed, connection, cursor, sql)
    token = is_announced.set(True)
    try:
        return proceed()
    finally:
        is_announced.reset(token)


@contextmanager
def unannounced() -> Iterator[None]:
    """For queries of our own on a driver's cursor."""
    token = is_announced.set(True)
    try:
        yield
    finally:
        is_announced.reset(token)


def _execute_with_wrappers(original: _Method) -> _Method:
    def execute(cursor: CursorWrapper, sql: object, *args: object, **kwargs: object) -> object:
        proceed = partial(original, cursor, sql, *args, **kwargs)
        return announce_statement(proceed, cursor.db, cursor.cursor, sql)

    return execute


def _callproc(original: _Method) -> _Method:
    def callproc(
        cursor: CursorWrapper, procname: object, *args: object, **kwargs: object
    ) -> object:
        proceed = partial(original, cursor, procname, *args, **kwargs)
        is_function = cursor.db.vendor == "postgresql" and isinstance(procname, str)
        sql = f"SELECT {procname}()" if is_function else "CALL a_procedure()"
        return announce_statement(proceed, cursor.db, cursor.cursor, sql)

    return callproc


def _announce(
    proceed: events.Proceed, connection: BaseDatabaseWrapper, step: events.TransactionStep
) -> None:
    for listener in events.transaction_ending:
        proceed = partial(listener, proceed, connection, step)
    proceed()


def _ending(step: events.TransactionStep, original: _Method) -> _Method:
    def end(connection: BaseDatabaseWrapper) -> None:
        _announce(partial(original, connection), connection, step)

    return end


def _set_autocommit(original: _Method) -> _Method:
    def set_autocommit(
        connection: BaseDatabaseWrapper, autocommit: bool, *args: object, **kwargs: object
    ) -> None:
        proceed = partial(original, connection, autocommit, *args, **kwargs)
        if autocommit and not connection.in_atomic_block:
            _announce(proceed, connection, "autocommit on")
        else:
            proceed()

    return set_autocommit


PATCHES = (
    Patch(CursorWrapper, "_execute_with_wrappers", _execute_with_wrappers),
    Patch(CursorWrapper, "callproc", _callproc),
    Patch(BaseDatabaseWrapper, "commit", partial(_ending, "commit")),
    Patch(BaseDatabaseWrapper, "rollback", partial(_ending, "rollback")),
    Patch(BaseDatabaseWrapper, "close", partial(_ending, "close")),
    Patch(BaseDatabaseWrapper, "set_autocommit", _set_autocommit),
)
