"""Watching one database connection: its statements, its commits and its rollbacks."""

import sqlite3
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper

from django_stampede.core.capture import current_capture
from django_stampede.core.database import Write
from django_stampede.hooks import private
from django_stampede.hooks.events import Proceed, TransactionStep
from django_stampede.runtime.primitives import clock
from django_stampede.tracking.statements import UNKNOWN, Control, Statement, classify
from django_stampede.tracking.transactions import Transaction

Report = Callable[[frozenset[Write]], None]


class Observer:
    """Tells open builds what a connection reads, and reports its writes once they are seen."""

    def __init__(self, connection: BaseDatabaseWrapper, report: Report) -> None:
        self._connection, self._report = connection, report
        self._transaction = Transaction()
        self._has_begun = False  # by a statement, of which Django knows nothing

    def run_statement(self, execute: Proceed, cursor: CursorWrapper, sql: object) -> object:
        statements = statements_in(sql, cursor)
        only_reads = True
        for statement in statements:
            if statement.reads:
                self.read(statement.reads)
            if statement.writes or statement.control:
                only_reads = False
        if self._transaction.began is None and self._is_in_transaction():
            self._transaction.began = clock()
        if only_reads:
            return execute()
        has_succeeded = False
        try:
            result = execute()
            if self._connection.vendor == "sqlite" and cursor.description:
                result = self._finish_statement(cursor)
            has_succeeded = True
            return result
        finally:
            for statement in statements:
                self._apply(statement, has_succeeded)

    def read(self, tables: frozenset[str]) -> None:
        capture = current_capture()
        if capture is None:
            return
        transaction = self._transaction
        capture.database.add_query(self._connection.alias, tables, transaction.began or clock())
        if transaction.writes and not transaction.was_reported:
            capture.database.uncommitted |= transaction.writes
            transaction.show_to_caller()

    def write(self, writes: frozenset[Write]) -> None:
        capture = current_capture()
        if capture:
            capture.database.written |= writes
        if self._is_in_transaction():
            self._transaction.add(writes)
            self._transaction.show_to_caller()
            return
        if self._is_in_test_case():
            self._transaction.add(writes)
            self._transaction.was_reported = True
        self._report(writes)

    def _apply(self, statement: Statement, has_succeeded: bool) -> None:
        transaction, control = self._transaction, statement.control
        if statement.writes:  # also after an error: some rows, or an unanswered commit, may stand
            self.write(statement.writes)
            # It may have committed: MySQL's DDL does, and a procedure can.
            if statement is UNKNOWN and self._connection.vendor == "mysql" and transaction.writes:
                self._report(transaction.writes)
        elif control is Control.COMMIT:
            self._report(transaction.writes)
        if not (control and has_succeeded):
            return
        if control is Control.BEGIN:
            if self._connection.vendor == "mysql":  # it commits what came before
                self._report(transaction.writes)
            self._has_begun = True
        elif control is Control.SAVEPOINT:
            transaction.savepoint(statement.savepoint)
        elif control is Control.RELEASE:
            transaction.release(statement.savepoint)
        elif control is Control.ROLLBACK_TO:
            self._undo(transaction.roll_back_to(statement.savepoint))
        else:
            self.reset()

    def _is_in_transaction(self) -> bool:
        # Django's `autocommit` is also false until the connection has been opened.
        is_manual = not self._connection.autocommit and self._connection.connection is not None
        return (self._has_begun or is_manual) and not self._is_in_test_case()

    def _is_in_test_case(self) -> bool:
        """A TestCase never commits, and all of it sees its writes. So they count at once."""
        blocks = self._connection.atomic_blocks
        return bool(blocks) and private.is_test_case_block(blocks[0])

    def _undo(self, writes: frozenset[Write]) -> None:
        if self._transaction.was_reported:
            self._report(writes)

    def _finish_statement(self, wrapper: Any) -> object:
        """SQLite commits a write that returns rows only when the last of them has been fetched."""
        cursor = wrapper.cursor
        with self._connection.wrap_database_errors:
            wrapper.cursor = _Fetched(cursor.cursor if isinstance(cursor, _Fetched) else cursor)
        return wrapper.cursor

    def reset(self) -> None:
        self._has_begun = False
        self._transaction.end()

    def end_transaction(self, proceed: Proceed, step: TransactionStep) -> None:
        if step == "commit":
            self._commit(proceed)
        elif step == "rollback":
            self._rollback(proceed)
        elif step == "autocommit on":
            self._switch_autocommit_on(proceed)
        else:
            self._close(proceed)

    def _commit(self, commit: Callable[[], None]) -> None:
        writes = self._transaction.writes
        try:
            commit()
            self.reset()
        finally:
            self._report(writes)  # a commit whose answer was lost may have gone through
        # A log handler or a receiver heard of an outage, and ran a query before autocommit was back
        # on. PostgreSQL would refuse that switch inside the transaction which this began.
        if writes and self._transaction.began is not None:
            self._commit(commit)

    def _rollback(self, rollback: Callable[[], None]) -> None:
        rollback()
        self._undo(self._transaction.writes)
        self.reset()

    def _switch_autocommit_on(self, switch: Callable[[], None]) -> None:
        writes = self._transaction.writes
        try:
            self.reset()  # first, as the switch runs on_commit hooks, which may write
            switch()
        finally:
            self._report(writes)  # on SQLite and MySQL the switch commits
            if not self._connection.autocommit:  # PostgreSQL refused, and the transaction goes on
                self.write(writes)

    def _close(self, close: Callable[[], None]) -> None:
        try:
            close()
        finally:
            if self._connection.connection is None or self._connection.closed_in_transaction:
                self._undo(self._transaction.writes)
                self.reset()


def statements_in(sql: Any, cursor: CursorWrapper) -> tuple[Statement, ...]:
    if type(sql) is str:
        return classify(sql)
    if hasattr(sql, "as_string"):  # composed with psycopg.sql
        return classify(sql.as_string(cursor.cursor))
    if isinstance(sql, bytes):
        return classify(sql.decode(errors="replace"))
    return classify(str(sql)) if isinstance(sql, str) else (UNKNOWN,)


class _Fetched:
    """An SQLite cursor whose rows have been fetched for it."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self.cursor = cursor
        self._rows: Iterator[object] = iter(cursor.fetchall())

    def __getattr__(self, name: str) -> object:
        if name.startswith("execute"):
            self._rows = self.cursor
        return getattr(self.cursor, name)

    def __iter__(self) -> Iterator[object]:
        return self._rows

    def __next__(self) -> object:
        return next(self._rows)

    def fetchone(self) -> object:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[object]:
        return list(islice(self._rows, self.cursor.arraysize if size is None else size))

    def fetchall(self) -> list[object]:
        return list(self._rows)
