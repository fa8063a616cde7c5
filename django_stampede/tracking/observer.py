"""Watching one database connection: its statements, its commits and its rollbacks."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from itertools import islice
from typing import Any, Self

from django.db.backends.base.base import BaseDatabaseWrapper

from django_stampede.hooks import private
from django_stampede.runtime.primitives import clock
from django_stampede.tracking.reads import open_reads
from django_stampede.tracking.statements import UNKNOWN, Control, Statement, Write, classify
from django_stampede.tracking.transactions import Transaction

Execute = Callable[[Any, Any, bool, Any], object]
Report = Callable[[frozenset[Write]], None]


class Observer:
    """Tells open builds what a connection reads, and reports its writes once they are seen."""

    def __init__(self, connection: BaseDatabaseWrapper, report: Report) -> None:
        self._connection, self._report = connection, report
        self._transaction = Transaction()
        self._has_begun = False  # by a statement, of which Django knows nothing
        # First, because the end of someone's execute_wrapper() block pops the last one.
        connection.execute_wrappers.insert(0, self)
        # on_commit() would not do: a hook that raises drops the later ones, and those before
        # ours would be served old entries.
        for around in (self._commit, self._rollback, self._set_autocommit, self._close):
            self._wrap(around.__name__.removeprefix("_"), around)

    def _wrap(self, name: str, around: Callable[..., None]) -> None:
        method = getattr(self._connection, name)
        wrapper = wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs))
        setattr(self._connection, name, wrapper)

    @classmethod
    def of(cls, connection: BaseDatabaseWrapper) -> Self | None:
        for wrapper in connection.execute_wrappers:
            if isinstance(wrapper, cls):
                return wrapper
        return None

    def __call__(
        self, execute: Execute, sql: object, params: object, many: bool, context: Mapping[str, Any]
    ) -> object:
        statements = classify(sql) if type(sql) is str else _classify_object(sql, context)
        only_reads = True
        for statement in statements:
            if statement.reads:
                self.read(statement.reads)
            if statement.writes or statement.control:
                only_reads = False
        if self._transaction.began is None and self._is_in_transaction():
            self._transaction.began = clock()
        if only_reads:
            return execute(sql, params, many, context)
        has_succeeded = False
        try:
            result = execute(sql, params, many, context)
            if self._connection.vendor == "sqlite" and context["cursor"].description:
                result = self._finish_statement(context["cursor"])
            has_succeeded = True
            return result
        finally:
            for statement in statements:
                self._apply(statement, has_succeeded)

    def read(self, tables: frozenset[str]) -> None:
        if chain := open_reads.get():
            transaction = self._transaction
            chain[-1].add_query(self._connection.alias, tables, transaction.began or clock())
            if transaction.writes and not transaction.was_reported:
                chain[-1].uncommitted |= transaction.writes
                transaction.show_to_caller()

    def write(self, writes: frozenset[Write]) -> None:
        if chain := open_reads.get():
            chain[-1].written |= writes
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
        return (self._has_begun or not self._connection.autocommit) and not self._is_in_test_case()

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

    def _set_autocommit(
        self, switch: Callable[..., None], autocommit: bool, *args: object, **kwargs: object
    ) -> None:
        writes = self._transaction.writes
        if not autocommit or self._connection.in_atomic_block:
            switch(autocommit, *args, **kwargs)
            return
        try:
            self.reset()  # first, as the switch runs on_commit hooks, which may write
            switch(autocommit, *args, **kwargs)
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


def _classify_object(sql: Any, context: Mapping[str, Any]) -> tuple[Statement, ...]:
    if hasattr(sql, "as_string"):  # composed with psycopg.sql
        return classify(sql.as_string(context["cursor"].cursor))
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

    def fetchone(self) -> object:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[object]:
        return list(islice(self._rows, self.cursor.arraysize if size is None else size))

    def fetchall(self) -> list[object]:
        return list(self._rows)
