"""For the reads and writes that tracking cannot see, and those that it should not."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import connections, router
from django.db.models import Model

from django_stampede.conf.tracking import tracked_aliases
from django_stampede.core.capture import Capture, capturing, current_capture
from django_stampede.core.database import Write
from django_stampede.hooks import events
from django_stampede.tracking.listening import observer_of
from django_stampede.tracking.schema import link_tables_of, tables_of

ModelArg = type[Model] | Model | str


@contextmanager
def untracked() -> Iterator[None]:
    """What is read inside does not count for the entry that is being built."""
    capture = Capture("block")
    capture.passes_on_tables = False
    with capturing(capture):
        yield


def depends_on(*models: ModelArg) -> None:
    """Count these models as read by the entry that is being built."""
    for given, model in zip(models, _classes(models, "depends_on"), strict=True):
        note_read(model, given._state.db if isinstance(given, Model) else None)


def note_read(model: type[Model], alias: str | None) -> None:
    """Count a model as read from this database, or with None from the router's choice."""
    connection = connections[alias or router.db_for_read(model)]
    observer_of(connection).read(frozenset(tables_of(model)))


def _on_search(models: Callable[[], Iterable[type[Model]]]) -> None:
    """An index follows its models, so what it answers is taken to depend on them."""
    if current_capture() and tracked_aliases():
        depends_on(*models())


events.index_searched.append(_on_search)


def tables_changed(*models: ModelArg, using: str | None = None) -> None:
    """Outdate what was built from these models: now, or when the open transaction commits."""
    by_alias: dict[str, set[str]] = {}
    for model in _classes(models, "tables_changed"):
        tables = by_alias.setdefault(using or router.db_for_write(model), set())
        tables |= tables_of(model) | link_tables_of(model)
    for alias, tables in by_alias.items():
        connection = connections[alias]
        with suppress(Exception):  # without the catalog, the write counts for all tables
            connection.ensure_connection()
        observer_of(connection).declare(frozenset(map(Write, tables)))


async def atables_changed(*models: ModelArg, using: str | None = None) -> None:
    await sync_to_async(tables_changed)(*models, using=using)


def _classes(models: Iterable[object], function: str) -> list[type[Model]]:
    classes: list[type[Model]] = []
    for given in models:
        if isinstance(given, str):
            given = apps.get_model(given)
        kind = given if isinstance(given, type) else given.__class__  # a lazy object's, too
        if not issubclass(kind, Model) or kind._meta.abstract:
            raise TypeError(
                f'{function}() takes models that have a table, or labels such as "shop.Product", '
                f"not {kind.__name__ if kind is given else f'a {kind.__name__}'}."
            )
        classes.append(kind)
    return classes
