"""Seeing a request enter Django's handler, and its response leave.

Django has no hook at the way out. Its signals carry no response, and `close()` comes only once the
client has read the body, on a response that middleware may have replaced.
"""

from collections.abc import Awaitable, Callable

from django.core.handlers.base import BaseHandler
from django.http import HttpRequest, HttpResponseBase
from django.urls import ResolverMatch

from django_stampede.hooks import events
from django_stampede.hooks.patching import Patch

_Respond = Callable[[BaseHandler, HttpRequest], HttpResponseBase]
_RespondAsync = Callable[[BaseHandler, HttpRequest], Awaitable[HttpResponseBase]]
_Resolve = Callable[[BaseHandler, HttpRequest], ResolverMatch]
_MakeAtomic = Callable[[BaseHandler, object], object]


def _load_middleware(original: Callable[..., None]) -> Callable[..., None]:
    def load_middleware(self: BaseHandler, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        for listener in events.middleware_loaded:
            listener(vars(self).get("_middleware_chain"))

    return load_middleware


def _get_response(original: _Respond) -> _Respond:
    def get_response(self: BaseHandler, request: HttpRequest) -> HttpResponseBase:
        for on_start in events.request_started:
            on_start(request)
        response = None
        try:
            response = original(self, request)
            return response
        finally:
            for on_leave in events.response_leaving:
                on_leave(request, response)

    return get_response


def _get_response_async(original: _RespondAsync) -> _RespondAsync:
    async def get_response_async(self: BaseHandler, request: HttpRequest) -> HttpResponseBase:
        for on_start in events.request_started:
            on_start(request)
        response = None
        try:
            response = await original(self, request)
            return response
        finally:
            for on_leave in events.async_response_leaving:
                await on_leave(request, response)

    return get_response_async


def _resolve_request(original: _Resolve) -> _Resolve:
    def resolve_request(self: BaseHandler, request: HttpRequest) -> ResolverMatch:
        for on_start in events.url_resolving:
            on_start(request)
        match = original(self, request)
        for listener in events.url_resolved:
            listener(request, match)
        return match

    return resolve_request


def _make_view_atomic(original: _MakeAtomic) -> _MakeAtomic:
    """It is the handler's last call before the view."""

    def make_view_atomic(self: BaseHandler, view: object) -> object:
        for listener in events.view_starting:
            listener()
        return original(self, view)

    return make_view_atomic


PATCHES = (
    Patch(BaseHandler, "load_middleware", _load_middleware),
    Patch(BaseHandler, "get_response", _get_response),
    Patch(BaseHandler, "get_response_async", _get_response_async),
    Patch(BaseHandler, "resolve_request", _resolve_request),
    Patch(BaseHandler, "make_view_atomic", _make_view_atomic),
)
