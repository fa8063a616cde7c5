"""A hole's arguments to JSON and back. A scalar stands for itself; the rest are [kind, ...]."""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.apps import apps
from django.conf import settings
from django.db.models import Choices, Model
from django.utils.functional import Promise
from django.utils.safestring import SafeData, SafeString

from django_stampede.holes.rows import LazyRow, RowKey, Rows
from django_stampede.holes.stored import CannotFill, StoredArgument

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "SafeString": SafeString,
    "Decimal": Decimal,
    "UUID": UUID,
    "ZoneInfo": ZoneInfo,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
}
_model_named = lru_cache(maxsize=1024)(apps.get_model)


class Unstorable(TypeError):
    """A value is neither plain data nor a saved model."""


def encode(value: Any, rows: Rows) -> StoredArgument:
    """Model instances are put into `rows`, so that the render's own response need not load them."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, Model):
        return _encode_model(value, rows)
    if isinstance(value, Choices):
        return encode(value.value, rows)
    if isinstance(value, Promise):
        value = str(value)
        return encode(value, rows) if isinstance(value, SafeData) else "".join(value)
    if kind in (SafeString, Decimal, UUID, ZoneInfo, dt.date, dt.time):
        return [kind.__name__, "".join(str(value))]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *(encode(item, rows) for item in value)]
    if kind is dict:
        return ["dict", *(encode(pair, rows) for pair in value.items())]
    if isinstance(value, dt.datetime):
        naive = value.replace(tzinfo=None).isoformat()
        return ["datetime", naive, encode(value.tzinfo, rows), value.fold]
    if kind is dt.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is dt.timezone:
        return ["timezone", encode(value.utcoffset(None), rows), value.tzname(None)]
    raise Unstorable(f"a {value.__class__.__name__} is neither plain data nor a model")


def _encode_model(instance: Model, rows: Rows) -> StoredArgument:
    if instance.pk is None or instance._state.adding:
        raise Unstorable(f"an unsaved {instance._meta.label} cannot be loaded again")
    key = RowKey.of(instance)
    if not issubclass(type(instance), LazyRow):  # that is an outer hole's, and loads itself
        rows.loaded[key] = instance
    return ["model", key.model._meta.label, key.database, encode(key.pk, rows)]


def decode(encoded: StoredArgument, row: Callable[[RowKey], object]) -> Any:
    """`row` gives the instance, or a lazy one, for each row in the argument."""
    if type(encoded) is not list:
        return encoded
    kind, *parts = encoded
    parts = [decode(part, row) if type(part) is list else part for part in parts]
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](*parts)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](parts)
    match kind:
        case "model":
            return row(_row_key(*parts))
        case "dict":
            return dict(parts)
        case "datetime":
            return dt.datetime.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2])
        case "timedelta":
            return dt.timedelta(*parts)
        case "timezone":
            return dt.timezone(*parts)
    raise CannotFill(f"an argument is of the unknown kind {kind!r}")


def _row_key(label: str, database: str, pk: object) -> RowKey:
    try:
        model = _model_named(label)
    except LookupError:
        raise CannotFill(f"there is no model {label}") from None
    if database not in settings.DATABASES:
        raise CannotFill(f"there is no database {database!r}")
    return RowKey(model, database, pk)
