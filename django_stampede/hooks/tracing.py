"""Seeing which line sets a cookie or a header. `explain_cache` alone needs that.

These patches are in place only inside `with PATCHES.in_place()`. Meanwhile they do nothing in
other threads' requests, for which `listener` is None.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from django.contrib.sessions.backends.base import SessionBase
from django.core.cache.backends.dummy import DummyCache
from django.http.response import HttpResponseBase, ResponseHeaders
from django.middleware.cache import FetchFromCacheMiddleware, UpdateCacheMiddleware

from django_stampede.hooks.patching import Patch, PatchSet

NO_CACHE = DummyCache("", {})


class TraceListener(Protocol):
    def on_cookie(self, name: str) -> None: ...

    def on_header(self, name: str, old: str, new: str) -> None: ...

    def on_new_session(self, session: SessionBase) -> None: ...


listener: ContextVar[TraceListener | None] = ContextVar("stampede.tracing", default=None)


def _before(announce: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: object, **kwargs: object) -> object:
        current = listener.get()
        if current:
            announce(current, *args, **kwargs)
        return original(*args, **kwargs)

    return method


def _cookie(to: TraceListener, response: object, key: str, *args: object, **kwargs: object) -> None:
    to.on_cookie(key)


def _header(to: TraceListener, headers: ResponseHeaders, key: object, value: object) -> None:
    name = str(key).lower()
    to.on_header(name, headers.get(name, ""), str(value))


def _new_session(to: TraceListener, session: SessionBase) -> None:
    to.on_new_session(session)


def announce_reads(backend: object, on_read: Callable[[], None]) -> None:
    """For a cache with another backend. The instance must be the explained request's own."""

    def announcing(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(*args: object, **kwargs: object) -> object:
            if not (args and str(args[0]).startswith("django.contrib.sessions.")):
                on_read()
            return original(*args, **kwargs)

        return method

    # Django's other reads, and their async twins, come down to these.
    for name in ("get", "get_many", "has_key"):
        setattr(backend, name, announcing(getattr(backend, name)))


def _switched_off(cache: Any) -> property:
    """Django's own page cache must neither answer for the view nor keep what it gave."""
    return property(lambda middleware: NO_CACHE if listener.get() else cache.fget(middleware))


PATCHES = PatchSet(
    Patch(HttpResponseBase, "set_cookie", partial(_before, _cookie)),
    Patch(ResponseHeaders, "__setitem__", partial(_before, _header)),
    Patch(SessionBase, "_get_new_session_key", partial(_before, _new_session)),
    Patch(SessionBase, "_aget_new_session_key", partial(_before, _new_session)),
    Patch(FetchFromCacheMiddleware, "cache", _switched_off),
    Patch(UpdateCacheMiddleware, "cache", _switched_off),
)
