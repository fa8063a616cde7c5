"""Where tracking hears from Django: statements, transactions, responses and changed models."""

import logging
from collections.abc import AsyncIterator, Iterator
from functools import cache

from django.apps import apps
from django.core.cache import caches
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models import Model
from django.db.models.signals import class_prepared, post_migrate, pre_migrate
from django.http import FileResponse, StreamingHttpResponse

from django_stampede.conf.tracking import tracked_aliases
from django_stampede.core.capture import (
    Capture,
    capturing,
    innermost_build,
    note_commit,
    open_captures,
    within_request,
)
from django_stampede.core.database import Write
from django_stampede.hooks import events
from django_stampede.hooks.queries import OrmQuery
from django_stampede.hooks.stack import calling_line
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.tracking.databases import router_writes_to
from django_stampede.tracking.observer import Observer
from django_stampede.tracking.quiet import note_field_read, quiet_fields
from django_stampede.tracking.schema import SCHEMA, SITES, current_schema
from django_stampede.tracking.shapes import forget_shapes
from django_stampede.tracking.sites import current_site
from django_stampede.tracking.statements import Statement, forget_statements
from django_stampede.tracking.tracker import TableTracker

logger = logging.getLogger("django_stampede")
_OBSERVER = "stampede_observer"
_reported_as_broken: BoundedDict[bool] = BoundedDict()


def report(writes: frozenset[Write]) -> None:
    """Tell every tracked cache of writes that have been committed."""
    note_commit(writes)
    if not (writes and tracked_aliases()):
        return
    trackers = _trackers()
    # Race: this writer has told cache A, but not yet cache B. A reader rebuilds a page in A from an
    # old fragment that is still a hit in B. So after the last cache, the others are told again.
    # Test: test_an_entry_built_between_two_caches_reports_is_outdated
    second_round = reversed(trackers[:-1])
    for tracker in (*trackers, *second_round):
        tracker.report(writes)


def _trackers() -> list[TableTracker]:
    trackers = map(_tracker_of, tracked_aliases())
    return [tracker for tracker in trackers if isinstance(tracker, TableTracker)]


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
        observer = Observer(connection, report, _note_in)
        setattr(connection, _OBSERVER, observer)
    return observer


def _on_statement(
    execute: events.Proceed, connection: BaseDatabaseWrapper, cursor: object, sql: object
) -> object:
    return observer_of(connection).run_statement(execute, cursor, sql)


def _on_query(proceed: events.Proceed, query: OrmQuery) -> object:
    if not tracked_aliases():
        return proceed()
    return observer_of(query.connection).run_query(proceed, query, _quiet_fields)


@cache
def _quiet_fields() -> frozenset[int]:
    return quiet_fields([label for each in _trackers() for label in each.policy.ignored_labels])


def _note_in(capture: Capture, statement: Statement) -> None:
    """For the rules of sharing, and for `explain_cache`."""
    if not (capture.is_in_build or capture.tracer):
        return
    writes = statement.writes
    if writes:
        writes = frozenset(write for write in writes if write.table != SCHEMA)
    for write in writes:
        if write.table not in capture.writes and not _sets_only_ignored_fields(write):
            capture.writes[write.table] = calling_line() or "a logging handler"
    build = innermost_build() if statement.is_random else None
    if build and not build.random_order:
        build.random_order = calling_line() or ""
    if capture.tracer and (writes or not statement.control):
        capture.tracer.note_statement(statement.reads, writes)
        if statement.is_random:
            capture.tracer.note("random")


def _sets_only_ignored_fields(write: Write) -> bool:
    """The site has said that such a write does not matter, so it need not cost a page its hits."""
    policies = [tracker.policy for tracker in _trackers()] if write.columns else []
    return bool(policies) and all(policy.ignores_fields_of(write) for policy in policies)


def _on_site_wanted(get_current: events.Proceed, manager: object) -> object:
    if not tracked_aliases():
        return get_current()
    return current_site(get_current, manager, _longest_lag)


def _longest_lag(alias: str) -> float:
    return max((tracker.policy.replica_lag(alias) for tracker in _trackers()), default=0.0)


def _on_migrate(*, signal: object, using: str, **kwargs: object) -> None:
    observer_of(connections[using]).is_migrating = signal is pre_migrate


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
        observer_of(connection).reconnect()


def _on_view_starting() -> None:
    captures = within_request(open_captures.get())
    if captures and captures[0].kind == "request":
        captures[0].start_view()
        database = captures[0].database
        # Middleware loads the current site for `request.site`, which pages go on to show.
        for (alias, tables), as_of in database.before_view.items():
            if tables == SITES:
                database.add_query(alias, tables, as_of)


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
    elif setting == "DATABASE_ROUTERS":
        router_writes_to.cache_clear()


def _on_model(sender: type[Model], **kwargs: object) -> None:
    if sender._meta.apps is apps:
        _forget_schema()


def _forget_schema() -> None:
    current_schema.cache_clear()
    forget_statements()
    forget_shapes()
    _quiet_fields.cache_clear()


events.statement_running.append(_on_statement)
events.query_running.append(_on_query)
events.field_read.append(note_field_read)
events.transaction_ending.append(_on_transaction_ending)
events.driver_block.append(lambda connection: observer_of(connection).driver_block())
events.site_wanted.append(_on_site_wanted)
events.view_starting.append(_on_view_starting)
connection_created.connect(_on_connection)
setting_changed.connect(_on_setting_changed)
class_prepared.connect(_on_model)
pre_migrate.connect(_on_migrate)
post_migrate.connect(_on_migrate)
