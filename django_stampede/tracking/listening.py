"""Where tracking hears from Django: statements, transactions, and changes to the models."""

from collections.abc import Mapping
from functools import cache

from django.apps import apps
from django.conf import settings
from django.core.cache import caches
from django.core.signals import setting_changed
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.backends.utils import CursorWrapper
from django.db.models import Model
from django.db.models.signals import class_prepared

from django_stampede.core.capture import Capture, open_captures, within_request
from django_stampede.core.database import Write
from django_stampede.hooks import events
from django_stampede.hooks.stack import calling_line
from django_stampede.tracking.observer import Observer, statements_in
from django_stampede.tracking.schema import current_schema
from django_stampede.tracking.statements import Statement, forget_statements
from django_stampede.tracking.tracker import TableTracker

_OBSERVER = "stampede_observer"


@cache
def tracked_aliases() -> tuple[str, ...]:
    stampede = {alias: given.get("STAMPEDE") for alias, given in settings.CACHES.items()}
    return tuple(
        alias
        for alias, given in stampede.items()
        if isinstance(given, Mapping) and given.get("TRACK") not in (None, False)
    )


def report(writes: frozenset[Write]) -> None:
    """Tell every cache with `TRACK` of writes that have been committed."""
    if not writes:
        return
    backends = [caches[alias] for alias in tracked_aliases()]
    trackers = [each.handle().runtime.tracker for each in backends if hasattr(each, "handle")]
    # Race: one cache has been told, and builds an entry from a part in another that has not.
    # So those that were told early are told again.
    for tracker in (*trackers, *trackers[-2::-1]):
        if isinstance(tracker, TableTracker):
            tracker.report(writes)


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
    if not tracked_aliases():
        return execute()
    return observer_of(cursor.db).run_statement(execute, cursor, sql)


def _note_in(capture: Capture, statements: tuple[Statement, ...]) -> None:
    """What a capture learns of a statement with or without `TRACK`."""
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
    if observer is None:  # it has run no statement under tracking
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


def _on_setting_changed(*, setting: str, **kwargs: object) -> None:
    if setting in ("CACHES", "INSTALLED_APPS"):
        tracked_aliases.cache_clear()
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
