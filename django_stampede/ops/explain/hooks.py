"""Hearing from Django what the rules see only afterwards, such as which line set a cookie.

They are put in when a process first explains a page, so no other process pays for them. In other
requests of that process they do nothing.
"""

from collections.abc import Callable
from functools import cache, wraps

from django.contrib.messages.storage.base import BaseStorage
from django.contrib.sessions.backends.base import SessionBase
from django.core.cache.backends.dummy import DummyCache
from django.http.response import HttpResponseBase, ResponseHeaders
from django.middleware.cache import FetchFromCacheMiddleware, UpdateCacheMiddleware
from django.utils.functional import SimpleLazyObject

from django_stampede.hooks import private
from django_stampede.ops.explain.trace import ResponseKind, Trace, current_trace
from django_stampede.visitor.outer import header_names

NO_CACHE = DummyCache("", {})
_LISTS: dict[str, ResponseKind] = {"cache-control": "directive", "vary": "vary"}


def _before(owner: type, name: str, hear: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def hooked(*args: object, **kwargs: object) -> object:
        if trace := current_trace.get():
            hear(trace, *args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, hooked)


def _on_cookie(trace: Trace, response: object, key: str, *args: object, **kwargs: object) -> None:
    trace.note_on_response("set-cookie", key)


def _on_header(trace: Trace, headers: ResponseHeaders, key: object, value: object) -> None:
    name = str(key).lower()
    if name == "set-cookie":
        trace.note_on_response("set-cookie", str(value).partition("=")[0].strip())
    elif kind := _LISTS.get(name):
        for item in header_names(str(value)) - header_names(headers.get(name, "")):
            trace.note_on_response(kind, item)


def _on_session(trace: Trace, session: object, name: str, value: object) -> None:
    if name == "modified" and value:
        trace.note("change-session")


def _on_lazy(trace: Trace, lazy: object, name: str) -> None:
    # Whatever is done with a lazy object, its own module then asks it for what it wraps.
    if private.current_frame(2).f_globals.get("__name__") == SimpleLazyObject.__module__:
        trace.note_use(lazy)


def _on_token(token: str) -> None:
    if trace := current_trace.get():
        trace.note("csrf")


def _switch_off(middleware: type) -> None:
    """Django's own page cache must neither answer for the view nor keep what it gave."""
    usual = vars(middleware)["cache"].fget
    middleware.cache = property(  # type: ignore[attr-defined]
        lambda self: NO_CACHE if current_trace.get() else usual(self)
    )


@cache
def hear_of_new_sessions(store: type[SessionBase]) -> None:
    for name in ("create", "acreate"):
        _before(store, name, lambda trace, session: trace.new_sessions.append(session))


@cache
def install() -> None:
    _before(HttpResponseBase, "set_cookie", _on_cookie)
    _before(ResponseHeaders, "__setitem__", _on_header)
    _before(SessionBase, "__setattr__", _on_session)
    _before(SimpleLazyObject, "__getattribute__", _on_lazy)
    _before(BaseStorage, "add", lambda trace, *args, **kwargs: trace.note("add-message"))
    for name in ("__len__", "__iter__", "__contains__"):
        _before(BaseStorage, name, lambda trace, *args: trace.note("read-messages"))
    private.report_csrf_tokens(_on_token)
    _switch_off(FetchFromCacheMiddleware)
    _switch_off(UpdateCacheMiddleware)
