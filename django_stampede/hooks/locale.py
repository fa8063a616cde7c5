"""Seeing that the active language or time zone is used.

Translations, localized formats and translated URLs all go through the methods of
`translation._trans`. These run very often, so they announce no event: each adds its name to a set
in a context variable, if there is one.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.utils import timezone, translation

from django_stampede.hooks.patching import Patch

LANGUAGE = "language"
ZONE = "zone"
_used: ContextVar[set[str] | None] = ContextVar("stampede.locale_used", default=None)
_CURRENT_ZONE_CODE = timezone.get_current_timezone.__code__
_USE_THE_LANGUAGE = (
    "gettext", "ngettext", "pgettext", "npgettext", "get_language", "get_language_bidi",
)  # fmt: skip


@contextmanager
def noting_locale(used: set[str]) -> Iterator[None]:
    """Within the block, uses go into this set and no other."""
    outer = _used.get()
    _used.set(used)
    try:
        yield
    finally:
        _used.set(outer)  # not `reset`, which raises if a coroutine is closed in another context


def note_locale(*parts: str) -> None:
    used = _used.get()
    if used is not None:
        used.update(parts)


def _using_the_language(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: object) -> Any:
        used = _used.get()
        if used is not None:
            used.add(LANGUAGE)
        return original(*args)

    return call


def _get_default_timezone(original: Any) -> Callable[[], Any]:
    """`get_current_timezone` is imported by name, so it cannot be wrapped. It always calls this."""

    def get() -> Any:
        used = _used.get()
        if used is not None and sys._getframe(1).f_code is _CURRENT_ZONE_CODE:
            used.add(ZONE)
        return original()

    vars(get).update(cache_clear=original.cache_clear, cache_info=original.cache_info)
    return get


_functions = translation._trans  # type: ignore[attr-defined]
PATCHES = (
    *(Patch(_functions, name, _using_the_language) for name in _USE_THE_LANGUAGE),
    Patch(timezone, "get_default_timezone", _get_default_timezone),
)
