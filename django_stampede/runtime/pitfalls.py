"""Under DEBUG, a warning for values that store more, or less, than they seem to."""

import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from django.conf import settings
from django.core.paginator import Page
from django.db.models.query import RawQuerySet
from django.utils.functional import SimpleLazyObject

_PITFALLS = {
    Page: "a paginator Page, which stores the rows of every page. Return list(page)",
    RawQuerySet: "a RawQuerySet, which runs its query again after each hit. Return list(rows)",
    SimpleLazyObject: "a lazy object such as request.user, which stores every field, "
    "the password hash too. Return the fields that you need",
}
_ITEMS_LOOKED_AT = 20


def warn_about_pitfalls(key: str, value: Any) -> None:
    if not settings.DEBUG:
        return
    for kind in set(_types_in(value, depth=2)):
        for pitfall, advice in _PITFALLS.items():
            if issubclass(kind, pitfall):
                message = f"The value for cache key {key!r} holds {advice} instead."
                warnings.warn(message, RuntimeWarning, stacklevel=2)


def _types_in(value: Any, depth: int) -> Iterator[type]:
    """The value's type, and those of the first items of the containers in it."""
    kind = type(value)  # isinstance() would evaluate a lazy object
    yield kind
    if depth and issubclass(kind, dict | list | tuple):
        for item in islice(value.values() if issubclass(kind, dict) else value, _ITEMS_LOOKED_AT):
            yield from _types_in(item, depth - 1)
