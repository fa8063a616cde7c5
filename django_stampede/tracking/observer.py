"""Watching one database connection: its statements, its commits and its rollbacks.

A read is noted in the open capture, with the moment that its rows are from. A write is added to the
connection's `Transaction`, and reported once that is over: at once, in autocommit mode.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_stampede.core.capture import Capture, current_capture, open_captures, within_request
from django_stampede.core.database import Write
from django_stampede.hooks import drivers, private
from django_stampede.hooks.events import Proceed, TransactionStep
from django_stampede.hooks.queries import OrmQuery
from django_stampede.runtime.primitives import clock
from django_stampede.tracking.catalog import UNKNOWN_CATALOG, Catalog
from django_stampede.tracking.copies import schema_changed
from django_stampede.tracking.databases import catalog_of
from django_stampede.tracking.marks import DECLARED
from django_stampede.tracking.schema import ANY_TABLE, SCHEMA
from django_stampede.tracking.selects import select_of
from django_stampede.tracking.shapes import marks_of_write
from django_stampede.tracking.statements import (
    UNREADABLE,
    WRITES_EVERYTHING,
    Control,
    Statement,
    classify,
)
from django_stampede.tracking.transactions import Transaction
from django_stampede.tracking.vendors import has_unfinished_query, vendor_named

Report = Callable[[frozenset[Write]], None]
NoteStatement = Callable[[Capture, Statement], None]
QuietFields = Callable[[], frozenset[int]]
_SCHEMA_CHANGE = Write(SCHEMA)
# In one transaction. Further writes count for their whole tables.
MAX_MARKED_WRITES = 200


class Observer:
    """Tells open builds what a connection reads, and reports its writes once they are committed."""

    def __init__(self, connection: BaseDatabaseWrapper, report: Report, note: NoteStatement):
        self._connection = connection
        self._report = report
        self._note = note
        self._vendor = vendor_named(connection.vendor)
        self._cursors = _SQLiteCursors() if connection.vendor == "sqlite" else None
        self._transaction = Transaction()
        # Django knows nothing of a transaction that a statement or the driver began.
        self._has_begun = False  # there was a BEGIN
        self._is_open = False  # the driver said so, after the last statement that was no query
        self._blocks = 0  # how many of psycopg's blocks, such as `pipeline()`, are open

        self._catalog = UNKNOWN_CATALOG
        self._followed_as_of = math.inf  # of the oldest catalog that the writes were followed in
        self.is_migrating = False

        self._query: OrmQuery | None = None  # the ORM's that is running
        self._query_reads: Statement | None = None  # its SELECT, once that has been sent
        self._configured_at = -math.inf  # when a statement such as SET last changed the connection

    # Queries of the ORM

    def run_query(self, proceed: Proceed, query: OrmQuery, quiet: QuietFields) -> object:
        """Its statements come to `run_statement`, which can then tell more about them."""
        capture = current_capture()
        if not (capture or query.is_write):
            return proceed()
        outer = self._query, self._query_reads
        self._query = query
        self._query_reads = None
        select = None
        try:
            result = query.run(proceed)
            if capture and self._query_reads:
                statement = self._query_reads
                fields = quiet() if self._can_repeat(statement, capture) else None
                with suppress(Exception):  # a compiler that is not Django's may lack something
                    select = select_of(
                        query, statement.reads, result, fields, self._is_text_exact()
                    )
            return result
        finally:
            if capture and select:
                capture.database.add_select(select)
            elif capture and self._query_reads:
                capture.database.whole_tables |= self._query_reads.reads
            self._query, self._query_reads = outer

    def _is_text_exact(self) -> bool:
        # On SQLite only a write reads the catalog, so this one may be from before a migration.
        return self._catalog.compares_text_exactly and self._catalog.as_of > schema_changed.at

    def _can_repeat(self, statement: Statement, capture: Capture) -> bool:
        """Whether a recheck could run it, and get the same rows if none have changed."""
        if not capture.is_tracked or statement.is_random or ANY_TABLE in statement.reads:
            return False
        began = within_request(open_captures.get())[0].database.began
        is_filtered = not statement.reads.isdisjoint(self._catalog.with_hidden_rules)
        return self._configured_at < began and not is_filtered

    def _query_of(self, sql: object, statements: Sequence[Statement]) -> OrmQuery | None:
        query = self._query
        is_its_own = query and len(statements) == 1 and any(sql is s for s in query.statements)
        return query if is_its_own else None

    def _refined(
        self, query: OrmQuery, given: Statement, completed: Statement, cursor: Any
    ) -> frozenset[Write]:
        """What a write of the ORM has changed: with its marks, or nothing if it found no rows."""
        if completed.writes != given.writes or len(given.writes) != 1:
            return completed.writes
        (write,) = given.writes
        calls_function = not self._catalog.functions.keys().isdisjoint(given.calls)
        if calls_function or not self._catalog.is_plain(write.table):
            return completed.writes
        with suppress(Exception):
            # With RETURNING, SQLite counts no rows. In a pipeline, nothing has run yet.
            is_counted = not (query.is_insert or self._blocks or cursor.description)
            if is_counted and cursor.rowcount == 0:
                return frozenset()
            if len(self._transaction.writes) < MAX_MARKED_WRITES:
                return frozenset({write._replace(marks=marks_of_write(query, write))})
        return completed.writes

    # Statements

    def run_statement(self, execute: Proceed, cursor: Any, sql: object) -> object:
        """`cursor` is the driver's."""
        connection = self._connection
        statements = statements_in(sql, connection)
        given = statements
        query = self._query_of(sql, statements)
        as_of = self._cursors.add(cursor, connection.connection) if self._cursors else clock()
        if self._transaction.began is None and self._is_in_transaction():
            self._transaction.began = as_of
        as_of = self._transaction.began or as_of
        capture = current_capture()

        catalog = None
        if self._vendor.reads_catalog_first and _needs_catalog(statements, capture):
            catalog = self._current_catalog(as_of)
            statements = [catalog.complete(each) for each in statements]
        if capture:
            if query and statements[0].is_query and statements[0].reads:
                self._query_reads = statements[0]
            for statement in statements:
                if statement.reads:
                    self.read(statement.reads, as_of, bool(query and statement.is_query))
            if _configures(statements, sql, connection):
                self._configured_at = clock()
        if len(statements) == 1 and statements[0].is_query:
            if capture:
                self._note(capture, statements[0])
            return execute()

        has_succeeded = False
        try:
            result = execute()
            if self._cursors and any(each.writes for each in statements):
                # SQLite commits a write that returns rows only when the last has been fetched.
                with connection.wrap_database_errors:
                    drivers.fetch_ahead(result or cursor)
            has_succeeded = True
            return result
        finally:
            if catalog is None and _needs_catalog(_writing(statements), None):
                catalog = self._current_catalog(as_of)
                statements = [catalog.complete(each) for each in statements]
            changed = None
            if query and has_succeeded and catalog is self._catalog:
                changed = self._refined(query, given[0], statements[0], cursor)
            self._apply(statements, catalog or UNKNOWN_CATALOG, has_succeeded, changed)

    def read(
        self, tables: frozenset[str], as_of: float | None = None, has_select: bool = False
    ) -> None:
        capture = current_capture()
        if capture is None:
            return
        transaction = self._transaction
        as_of = as_of or transaction.began or clock()
        capture.database.add_query(self._connection.alias, tables, as_of, has_select=has_select)
        if transaction.writes and not transaction.was_reported:
            capture.database.uncommitted |= transaction.writes
            transaction.show_to_caller()

    def declare(self, writes: frozenset[Write]) -> None:
        """For writes whose SQL was not seen."""
        catalog = self._current_catalog(self._transaction.began or clock())
        completed = catalog.complete(Statement(writes=writes)).writes
        self._add(frozenset(w._replace(marks=frozenset({DECLARED})) for w in completed), catalog)
        if self._is_in_transaction():
            self._transaction.show_to_caller()
        elif not self._is_in_test_case():
            self._end_as_committed()

    def _current_catalog(self, as_of: float) -> Catalog:
        transaction = self._transaction
        if _SCHEMA_CHANGE in transaction.writes and not transaction.was_reported:
            return UNKNOWN_CATALOG  # the commit will outdate everything anyway
        catalog = self._catalog
        if catalog.as_of <= schema_changed.at or clock() >= catalog.expires_at:
            # `migrate` would read it again after each of its migrations.
            catalog = catalog_of(self._connection, as_of, may_read=not self.is_migrating)
            self._catalog = catalog
        return catalog

    def _apply(
        self,
        statements: Sequence[Statement],
        catalog: Catalog,
        succeeded: bool,
        changed: frozenset[Write] | None,
    ) -> None:
        """`changed` takes the place of a single statement's writes."""
        capture = current_capture()
        for statement in statements:
            if capture:
                self._note(capture, statement)
            # Also after an error: some rows, or a commit whose answer was lost, may stand.
            writes = statement.writes if changed is None else changed
            if writes:
                self._add(writes, catalog)
            if statement.control:
                self._control(statement, succeeded, is_alone=len(statements) == 1)
        if not self._blocks:
            self._ask_driver()
        elif self._transaction.writes:
            self._transaction.show_to_caller()

    def _add(self, writes: frozenset[Write], catalog: Catalog) -> None:
        capture = current_capture()
        if capture:
            capture.database.written |= writes
        transaction = self._transaction
        if transaction.was_reported or not transaction.writes:
            self._followed_as_of = math.inf
        self._followed_as_of = min(self._followed_as_of, catalog.as_of)
        transaction.add(writes)
        if self._is_in_test_case():
            transaction.was_reported = True
            self._publish(writes)

    def _control(self, statement: Statement, has_succeeded: bool, is_alone: bool) -> None:
        transaction = self._transaction
        control = statement.control
        if control in (Control.BEGIN, Control.COMMIT_ON_MYSQL, Control.MAY_COMMIT_ON_MYSQL):
            if self._connection.vendor == "mysql":
                if has_succeeded and control is not Control.MAY_COMMIT_ON_MYSQL:
                    self._end_as_committed()
                elif self._is_in_transaction():
                    self._publish(transaction.writes)
            self._has_begun |= has_succeeded and control is Control.BEGIN
        elif not has_succeeded:
            if control is Control.COMMIT:  # only its answer may have been lost
                self._publish(transaction.writes)
        elif control is Control.SAVEPOINT:
            transaction.savepoint(statement.savepoint)
        elif control is Control.RELEASE:
            transaction.release(statement.savepoint)
        elif control is Control.ROLLBACK_TO:
            self._undo(transaction.roll_back_to(statement.savepoint))
        elif control is Control.ROLLBACK and is_alone:
            self._end_as_rolled_back()
        else:  # a script's writes may have been committed one by one before its ROLLBACK
            self._end_as_committed()

    # Transactions

    @contextmanager
    def driver_block(self) -> Iterator[None]:
        """Inside one of psycopg's blocks, a statement may return before it has run or committed."""
        self._current_catalog(self._transaction.began or clock())  # a pipeline would not allow it
        self._blocks += 1
        try:
            yield
        finally:
            self._blocks -= 1
            self._ask_driver()

    def _ask_driver(self) -> None:
        """A transaction can end with no COMMIT, as on SQLite with the release of a savepoint."""
        connection = self._connection
        driver = connection.connection
        try:
            is_open = self._vendor.is_in_transaction(driver, self._has_begun, connection.autocommit)
        except Exception:  # it is closed, or it is not one of the usual drivers
            is_open = self._has_begun or not connection.autocommit
        self._is_open = is_open and driver is not None
        if not self._is_open:
            self._end_as_committed()
        elif self._transaction.writes and not self._transaction.was_reported:
            self._transaction.show_to_caller()

    def _is_in_transaction(self) -> bool:
        # Django's `autocommit` is also false until the connection has been opened.
        is_manual = not self._connection.autocommit and self._connection.connection is not None
        return bool(is_manual or self._is_open or self._blocks) and not self._is_in_test_case()

    def _is_in_test_case(self) -> bool:
        """A TestCase never commits, and all of it sees its writes. So they count at once."""
        blocks = self._connection.atomic_blocks
        return bool(blocks) and private.is_test_case_block(blocks[0])

    def _publish(self, writes: frozenset[Write]) -> None:
        if not writes:
            return
        followed_as_of = self._followed_as_of
        self._report(writes)
        if _SCHEMA_CHANGE in writes:
            schema_changed.advance(clock())
        elif followed_as_of <= schema_changed.at:
            # Race: another process added a trigger after this one had read the catalog, and only
            # the ledger's reply has just told of it. What else the write changed is not known.
            # Test: test_a_trigger_that_another_process_has_just_added_is_not_missed
            self._report(WRITES_EVERYTHING)

    def _undo(self, writes: frozenset[Write]) -> None:
        if self._transaction.was_reported:
            # To undo an INSERT is to delete, so the marks do not hold.
            self._publish(frozenset(write._replace(marks=None) for write in writes))

    def _end_as_committed(self) -> None:
        writes = self._transaction.writes
        self.reset()
        self._publish(writes)

    def _end_as_rolled_back(self) -> None:
        self._undo(self._transaction.writes)
        self.reset()

    def reset(self) -> None:
        self._has_begun = False
        self._is_open = False
        self._transaction.end()

    def reconnect(self) -> None:
        self.reset()
        self._catalog = UNKNOWN_CATALOG  # it may be to another database
        self._configured_at = -math.inf  # what Django has set, it sets for each connection

    def end_transaction(self, proceed: Proceed, step: TransactionStep) -> None:
        if step == "commit":
            self._commit(proceed)
        elif step == "rollback":
            proceed()
            self._end_as_rolled_back()
        elif step == "autocommit on":
            self._switch_autocommit_on(proceed)
        else:
            self._close(proceed)

    def _commit(self, commit: Proceed) -> None:
        writes = self._transaction.writes
        try:
            commit()
            self.reset()
        finally:
            self._publish(writes)  # a commit whose answer was lost may have gone through
        # A log handler or a receiver heard of an outage, and ran a query before autocommit was back
        # on. PostgreSQL would refuse that switch inside the transaction which this began.
        if writes and self._transaction.began is not None:
            self._commit(commit)

    def _switch_autocommit_on(self, switch: Proceed) -> None:
        writes = self._transaction.writes
        try:
            self.reset()  # first, as the switch runs on_commit hooks, which may write
            switch()
        finally:
            self._publish(writes)  # on SQLite and MySQL the switch commits
            if writes and not self._connection.autocommit:  # PostgreSQL refused, and goes on
                self._transaction.add(writes)
                self._transaction.show_to_caller()

    def _close(self, close: Proceed) -> None:
        try:
            close()
        finally:
            if self._connection.connection is None or self._connection.closed_in_transaction:
                self._end_as_rolled_back()
                self.is_migrating = False  # a `migrate` that fails does not say so


def statements_in(sql: Any, connection: BaseDatabaseWrapper) -> Sequence[Statement]:
    if type(sql) is not str:
        if hasattr(sql, "as_string"):  # composed with psycopg.sql
            sql = sql.as_string(connection.connection)
        elif isinstance(sql, bytes):
            sql = sql.decode(errors="replace")
        elif not isinstance(sql, str):
            return [UNREADABLE]
    return classify(sql, connection.vendor)


def _configures(
    statements: Sequence[Statement], sql: object, connection: BaseDatabaseWrapper
) -> bool:
    """Whether it may change what later queries on this connection give, as SET does."""
    text = sql if isinstance(sql, str) else ""
    if hasattr(connection, "schema_name") and text.startswith("SET search_path"):
        return False  # django-tenants does so for a recheck too
    has_other_effect = any(not (s.is_query or s.writes or s.control) for s in statements)
    return has_other_effect or "set_config" in text or "SET_CONFIG" in text


def _writing(statements: Sequence[Statement]) -> list[Statement]:
    return [statement for statement in statements if statement.writes]


def _needs_catalog(statements: Sequence[Statement], capture: Capture | None) -> bool:
    for statement in statements:
        if statement.writes >= WRITES_EVERYTHING:
            continue
        # For a plain query, the catalog tells whether the database is a replica.
        if statement.writes or statement.calls or (capture and statement.reads):
            return True
    return False


class _SQLiteCursors:
    """While one query has rows left, as in `iterator()`, SQLite keeps others on its snapshot."""

    def __init__(self) -> None:
        self._cursors: list[weakref.ref[Any]] = []  # those that may have rows left
        self._since = 0.0

    def add(self, cursor: Any, driver: Any) -> float:
        """A statement is about to run on this cursor. Gives the moment that its rows are from."""
        others = [each for each in self._cursors if each() not in (None, cursor)]
        if not (others and has_unfinished_query(driver)):
            others = []
            self._since = clock()
        others.append(weakref.ref(cursor))
        self._cursors = others
        return self._since
