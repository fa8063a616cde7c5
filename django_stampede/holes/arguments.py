"""A hole's arguments to JSON and back. A scalar stands for itself; the rest are [kind, ...]."""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from functools import reduce
from importlib import import_module
from typing import Any, cast
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models import Model
from django.templatetags.tz import datetimeobject
from django.utils.functional import LazyObject, Promise
from django.utils.safestring import SafeData, SafeString

from django_stampede.holes.giving_up import Placeholder
from django_stampede.holes.stored import CannotFill, StoredArgument, StoredRow
from django_stampede.hooks import private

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
# Gives an instance its index among the stored rows.
AddRow = Callable[[Model], int]
# Gives the instance, or a lazy one, for such an index. Format 1 has the row itself there.
GetRow = Callable[[int | StoredRow], object]


class Unstorable(TypeError):
    """A value is neither plain data nor a saved model."""


class Unnameable(Unstorable):
    """It is a member of an enumeration that another process could not import."""


def encode(value: Any, add_row: AddRow, *, may_evaluate: bool = False) -> StoredArgument:
    """Lazy values are unstorable unless `may_evaluate`: evaluating one may read the visitor."""

    def each(items: Any) -> list[StoredArgument]:
        return [encode(item, add_row, may_evaluate=may_evaluate) for item in items]

    kind = type(value)  # isinstance() would evaluate a lazy object
    if kind in _SCALARS:
        return value
    if may_evaluate and issubclass(kind, Promise):
        text = str(value)
        return encode(text, add_row) if isinstance(text, SafeData) else "".join(text)
    if may_evaluate and issubclass(kind, LazyObject) and isinstance(value, Model | dt.datetime):
        return encode(private.evaluate_lazy(value), add_row, may_evaluate=True)
    if issubclass(kind, Model):
        if value.pk is None or value._state.adding:
            raise Unstorable(f"an unsaved {value._meta.label} cannot be loaded again")
        return ["row", add_row(value)]
    if issubclass(kind, Enum):
        name = f"{kind.__qualname__}.{cast(Enum, value).name}"
        if find_by_name(kind.__module__, name) is not value:
            raise Unnameable(f"{kind.__qualname__} cannot be imported by its name")
        return ["member", kind.__module__, name]
    if kind in (SafeString, Decimal, UUID, ZoneInfo, dt.date, dt.time):
        return [kind.__name__, "".join(str(value))]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *each(value)]
    if kind is dict:
        return ["dict", *each(value.items())]
    if issubclass(kind, dt.datetime):
        # The `timezone` filter marks its result, so that it is not converted once more.
        is_converted = not getattr(value, "convert_to_local_time", True)
        naive = value.replace(tzinfo=None).isoformat()
        return [
            "converted" if is_converted else "datetime",
            *each([naive, value.tzinfo, value.fold]),
        ]
    if kind is dt.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is dt.timezone:
        return ["timezone", *each([value.utcoffset(None), value.tzname(None)])]
    raise Unstorable(f"a {kind.__name__} is neither plain data nor a model")


def no_row(row: object) -> Any:
    """For `encode` and `decode`, where the value can hold no row."""
    raise Unstorable("a model instance cannot stand here")


def decode(encoded: StoredArgument, get_row: GetRow) -> Any:
    if type(encoded) is not list:
        return encoded
    kind, *parts = encoded
    if kind == "row":
        return get_row(parts[0])
    if kind == "model":
        return get_row(StoredRow(*parts))
    parts = [decode(part, get_row) if type(part) is list else part for part in parts]
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](*parts)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](parts)
    match kind:
        case "dict":
            return dict(parts)
        case "datetime":
            return dt.datetime.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2])
        case "converted":
            value: Any = datetimeobject.fromisoformat(parts[0])
            value = value.replace(tzinfo=parts[1], fold=parts[2])
            value.convert_to_local_time = False
            return value
        case "timedelta":
            return dt.timedelta(*parts)
        case "timezone":
            return dt.timezone(*parts)
        case "member":
            member = find_by_name(*parts)
            if not isinstance(member, Enum):
                raise CannotFill(f"there is no {parts[1]} in {parts[0]}")
            return member
    raise CannotFill(f"an argument is of the unknown kind {kind!r}")


def is_placeholder(value: object) -> bool:
    return type(value) is Placeholder


def find_by_name(module: str, name: str) -> object:
    """None if it is not there."""
    try:
        return reduce(getattr, name.split("."), import_module(module))
    except (ImportError, AttributeError, ValueError):
        return None
