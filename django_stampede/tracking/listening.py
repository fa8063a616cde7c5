"""Where tracking hears from Django: statements, transactions, responses and changed models."""

import logging
from collections.abc import AsyncIterator, Iterator

from django.apps import apps
from django.core.cache import caches
from django.core.signals import setting_changed
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.backends.utils import CursorWrapper
from django.db.models import Model
from django.db.models.signals import class_prepared
from django.http import FileResponse, StreamingHttpResponse

from django_stampede.conf.tracking import tracked_aliases
from django_stampede.core.capture import Capture, capturing, open_captures, within_request
from django_stampede.core.database import Write
from django_stampede.hooks import events
from django_stampede.hooks.stack import calling_line
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.tracking.observer import Observer, statements_in
from django_stampede.tracking.schema import current_schema
from django_stampede.tracking.statements import Statement, forget_statements
from django_stampede.tracking.tracker import TableTracker

logger = logging.getLogger("django_stampede")
_OBSERVER = "stampede_observer"
_reported_as_broken: BoundedDict[bool] = BoundedDict()


def report(writes: frozenset[Write]) -> None:
    """Tell every tracked cache of writes that have been committed."""
    if not (writes and tracked_aliases()):
        return
    trackers = [_tracker_of(alias) for alias in tracked_aliases()]
    # Race: this writer has told cache A, but not yet cache B. A reader rebuilds a page in A from an
    # old fragment that is still a hit in B. So after the last cache, the others are told again.
    # Test: test_an_entry_built_between_two_caches_reports_is_outdated
    second_round = reversed(trackers[:-1])
    for tracker in (*trackers, *second_round):
        if isinstance(tracker, TableTracker):
            tracker.report(writes)


def _tracker_of(alias: str) -> object:
    """None for a cache with another backend, or with wrong settings, which must fail no save."""
    try:
        backend = caches[alias]
        return backend.handle().runtime.tracker if hasattr(backend, "handle") else None
    except Exception as error:
        if not _reported_as_broken.get(alias):
            _reported_as_broken.put(alias, True)
            logger.error("The cache %r cannot be told of database writes: %r", alias, error)
        return None


def observer_of(connection: BaseDatabaseWrapper) -> Observer:
    observer: Observer | None = getattr(connection, _OBSERVER, None)
    if observer is None:
        observer = Observer(connection, report)
        setattr(connection, _OBSERVER, observer)
    return observer


def _on_statement(execute: events.Proceed, cursor: CursorWrapper, sql: object) -> object:
    captures = open_captures.get()
    if captures and (captures[-1].is_in_build or captures[-1].tracer):
        _note_in(captures[-1], statements_in(sql, cursor))
    return observer_of(cursor.db).run_statement(execute, cursor, sql)


def _note_in(capture: Capture, statements: tuple[Statement, ...]) -> None:
    """For the rules of sharing, and for `explain_cache`."""
    for statement in statements:
        for write in statement.writes:
            if write.table not in capture.writes:
                capture.writes[write.table] = calling_line() or "a logging handler"
        if capture.tracer and not statement.control:
            capture.tracer.note_statement(statement.reads, statement.writes)


def _on_transaction_ending(
    proceed: events.Proceed, connection: BaseDatabaseWrapper, step: events.TransactionStep
) -> None:
    observer: Observer | None = getattr(connection, _OBSERVER, None)
    if observer is None:  # it has run no statement
        proceed()
    else:
        observer.end_transaction(proceed, step)


def _on_connection(*, connection: BaseDatabaseWrapper, **kwargs: object) -> None:
    if hasattr(connection, _OBSERVER):
        observer_of(connection).reset()


def _on_view_starting() -> None:
    captures = within_request(open_captures.get())
    if captures and captures[0].kind == "request":
        captures[0].database.start_view()


def keep_reading(response: object, capture: Capture) -> None:
    """Have each chunk of a streamed body made inside the request's capture.

    The body is made after the handler has returned, yet it can show rows that the view loaded.
    """
    # A file shows no rows, and the server could no longer send a wrapped one by itself.
    if isinstance(response, StreamingHttpResponse) and not isinstance(response, FileResponse):
        body = response.streaming_content
        response.streaming_content = (
            _achunks(body, capture) if isinstance(body, AsyncIterator) else _chunks(body, capture)
        )


def _chunks(body: Iterator[bytes], capture: Capture) -> Iterator[bytes]:
    while True:
        with capturing(capture):
            chunk = next(body, None)
        if chunk is None:
            return
        yield chunk


async def _achunks(body: AsyncIterator[bytes], capture: Capture) -> AsyncIterator[bytes]:
    while True:
        with capturing(capture):
            chunk = await anext(body, None)
        if chunk is None:
            return
        yield chunk


def _on_setting_changed(*, setting: str, **kwargs: object) -> None:
    if setting in ("CACHES", "INSTALLED_APPS"):
        _forget_schema()


def _on_model(sender: type[Model], **kwargs: object) -> None:
    if sender._meta.apps is apps:
        _forget_schema()


def _forget_schema() -> None:
    current_schema.cache_clear()
    forget_statements()


events.statement_running.append(_on_statement)
events.transaction_ending.append(_on_transaction_ending)
events.view_starting.append(_on_view_starting)
connection_created.connect(_on_connection)
setting_changed.connect(_on_setting_changed)
class_prepared.connect(_on_model)
