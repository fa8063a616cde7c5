"""A new, anonymous request for a page, sent through the whole middleware stack in this process."""

import contextvars
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from django.conf import settings
from django.core.handlers.base import BaseHandler
from django.core.handlers.wsgi import WSGIRequest
from django.core.signals import got_request_exception, setting_changed
from django.db import connections
from django.http import HttpRequest, HttpResponseBase
from django.http.request import HttpHeaders
from django.urls import set_script_prefix
from django.utils import translation
from django.utils.module_loading import import_string

from django_stampede import hooks
from django_stampede.conf.pages import site_settings, without_ignored
from django_stampede.core.capture import Capture, open_captures
from django_stampede.core.counts import is_traffic
from django_stampede.hooks import private
from django_stampede.hooks.request import meta_name
from django_stampede.hooks.variables import thread_dicts
from django_stampede.pages.flags import OUTCOME
from django_stampede.pages.keys import public_path
from django_stampede.pages.outcome import Outcome
from django_stampede.pages.visit import Replay
from django_stampede.runtime import scheduler
from django_stampede.runtime.primitives import start_thread
from django_stampede.visitor.audience import ATTRIBUTE
from django_stampede.visitor.inputs import PARAMETER, PLAIN_SCOPE_KEYS
from django_stampede.visitor.watch import REPLAY

# Not loopback, which INTERNAL_IPS and allowlists tend to trust.
NOBODY = "0.0.0.0"
# A page may show these, and still go to everybody.
_SAME_FOR_ALL = ("GATEWAY_INTERFACE", "SERVER_NAME", "SERVER_PORT", "SERVER_SOFTWARE")
_ERROR = "_stampede_error"
T = TypeVar("T")


class Replayed(NamedTuple, Generic[T]):
    """What came of a replay."""

    value: T  # what its sender made of the response
    outcome: Outcome | None  # None if it reached no cached view
    error: BaseException | None  # the exception that Django turned into a 500


@cache
def _handler() -> BaseHandler:
    hooks.install()
    handler = BaseHandler()
    handler.load_middleware()
    return handler


@cache
def template_response_hooks() -> list[Callable[..., Any]]:
    """The stack's `process_template_response` methods, without building it if there are none."""
    hook = "process_template_response"
    if not any(hasattr(import_string(path), hook) for path in settings.MIDDLEWARE):
        return []
    return private.template_response_hooks(_handler())


def _reload(**kwargs: object) -> None:
    _handler.cache_clear()
    template_response_hooks.cache_clear()


setting_changed.connect(_reload)


def _wsgi_text(text: str) -> str:
    return text.encode(errors="replace").decode("latin-1")


def environ_for(
    scheme: str,
    host: str,
    path: str,
    query_string: str = "",
    language: str | None = None,
    *,
    script_name: str = "",
    cookies: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """`path` is decoded, and stands after `script_name`."""
    name, _, port = host.rpartition(":") if host.rpartition(":")[2].isdigit() else (host, "", "")
    environ = {
        "REQUEST_METHOD": "GET",
        "SCRIPT_NAME": _wsgi_text(script_name),
        "PATH_INFO": _wsgi_text(path),
        "QUERY_STRING": query_string,
        "HTTP_HOST": host,
        "SERVER_NAME": name,
        "SERVER_PORT": port or ("443" if scheme == "https" else "80"),
        "SERVER_PROTOCOL": "HTTP/1.1",
        "REMOTE_ADDR": NOBODY,
        "wsgi.url_scheme": scheme,
        "wsgi.errors": sys.stderr,
        "stampede.cookies": dict(cookies or {}),
    }
    if language:
        environ["HTTP_ACCEPT_LANGUAGE"] = language
    if scheme == "https" and settings.SECURE_PROXY_SSL_HEADER:
        environ.update([settings.SECURE_PROXY_SSL_HEADER])
    return environ


def environ_like(request: HttpRequest, vary: Sequence[str]) -> dict[str, Any]:
    """What makes the same key as this request, and nothing else of its visitor's."""
    query = request.META.get("QUERY_STRING", "")
    parameter = ATTRIBUTE + PARAMETER
    read_by_name = [name.removeprefix(parameter) for name in vary if name.startswith(parameter)]
    environ = environ_for(
        request.scheme or "http",
        request.get_host(),
        request.path_info,
        without_ignored(
            query if isinstance(request, WSGIRequest) else _wsgi_text(query), read_by_name
        ),
        translation.get_language(),
        script_name=public_path(request).removesuffix(request.path_info),
        cookies={
            n: request.COOKIES[n] for n in site_settings().vary_cookies if n in request.COOKIES
        },
    )
    environ.update({name: request.META[name] for name in _SAME_FOR_ALL if name in request.META})
    for name in request.META.keys() & {"RAW_URI", "REQUEST_URI"}:
        path = request.META[name].partition("?")[0]
        environ[name] = f"{path}?{environ['QUERY_STRING']}".removesuffix("?")
    for name in (meta_name(name) for name in vary if name[0] != ATTRIBUTE):
        environ.pop(name, None)
        if name in request.META and name != "HTTP_COOKIE":
            environ[name] = request.META[name]
    scope = getattr(request, "scope", None)
    if isinstance(scope, dict):
        environ["stampede.asgi"] = {"scope": scope_like(scope, environ), "path": request.path}
    return environ


def scope_like(scope: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, object]:
    """A replay's ASGI scope, for code that reads `request.scope`. `scope` is the visitor's."""
    headers = HttpHeaders(environ).items()
    return {key: scope[key] for key in PLAIN_SCOPE_KEYS if key in scope} | {
        "method": "GET",
        "query_string": environ["QUERY_STRING"].encode("latin-1"),
        "headers": [(name.lower().encode(), value.encode("latin-1")) for name, value in headers],
        "client": (environ["REMOTE_ADDR"], 0),
    }


def send_replay(
    environ: Mapping[str, Any],
    replay: Replay,
    read: Callable[[HttpResponseBase], T],
    around: Callable[[HttpRequest], AbstractContextManager[object]] = nullcontext,
) -> Replayed[T]:
    """`read` is given the response. `around` is entered while the request is answered."""

    def send() -> Replayed[T]:
        request = WSGIRequest({**environ, "wsgi.input": io.BytesIO()})
        request.COOKIES = dict(request.META.pop("stampede.cookies"))
        vars(request).update(request.META.pop("stampede.asgi", {}))
        setattr(request, REPLAY, replay)
        is_traffic.set(False)
        # It works for its sender's builds, and so shares their permit. These captures are thrown
        # away, as what middleware reads is no part of the page.
        builds = replay.target.builds if replay.target else ()
        blocks = tuple(Capture("block", build) for build in builds)
        open_captures.set(blocks)
        set_script_prefix(request.META["SCRIPT_NAME"] or "/")
        with around(request):
            response = _handler().get_response(request)
        outcome: Outcome | None = vars(request).pop(OUTCOME, None)
        error = vars(request).pop(_ERROR, None)
        try:
            return Replayed(read(response), outcome and outcome.as_it_left(), error)
        finally:
            # Not response.close(): its request_finished would close the thread's connections.
            for close in private.resource_closers(response):
                close()
            # The request lives until the next garbage collection, and must not keep these alive.
            for block in blocks:
                block.build = None

    return contextvars.Context().run(send)


def is_in_test_case() -> bool:
    """A TestCase never commits, so no other thread can see its rows."""
    blocks = (each.atomic_blocks for each in connections.all(initialized_only=True))
    return any(each and private.is_test_case_block(each[0]) for each in blocks)


def apart_from_visitor(work: Callable[[], T], limit: float) -> T:
    """For a replay that a visitor waits for: it must not undo their thread-locals."""
    if scheduler.interceptors or is_in_test_case():
        return _with_thread_locals_put_back(work)
    return on_own_thread(work, limit)


def on_own_thread(work: Callable[[], T], limit: float) -> T:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)
        finally:
            connections.close_all()

    start_thread("replay", run)
    return result.result(limit)


def _with_thread_locals_put_back(work: Callable[[], T]) -> T:
    before = [(attributes, attributes.copy()) for _, attributes in thread_dicts()]
    try:
        return work()
    finally:
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)


def _note_error(sender: object, request: object = None, **kwargs: object) -> None:
    if hasattr(request, REPLAY):
        setattr(request, _ERROR, sys.exception())


got_request_exception.connect(_note_error)
