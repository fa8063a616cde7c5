"""A new, anonymous request for a page, sent through the whole middleware stack in this process."""

import contextvars
import io
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from django.conf import settings
from django.core.handlers.base import BaseHandler
from django.core.handlers.wsgi import WSGIRequest
from django.core.signals import got_request_exception, setting_changed
from django.db import connections
from django.http import HttpRequest, HttpResponseBase
from django.urls import set_script_prefix
from django.utils import translation
from django.utils.module_loading import import_string

from django_stampede.core.build import Build, enclosing_builds
from django_stampede.core.counter import is_traffic
from django_stampede.core.dependencies import Dependencies
from django_stampede.core.handle import Handle
from django_stampede.core.options import UNSET, JitterArg
from django_stampede.hooks import private
from django_stampede.pages.config import meta_name, site_settings
from django_stampede.pages.flags import REPLAY
from django_stampede.pages.keys import Address, public_path, without_ignored
from django_stampede.pages.outcome import Outcome
from django_stampede.pages.record import ATTRIBUTE
from django_stampede.pages.scope import scope_like
from django_stampede.runtime.primitives import start_thread
from django_stampede.visitor.rules import Judgement

# Not loopback, which INTERNAL_IPS and allowlists tend to trust.
NOBODY = "0.0.0.0"
WARMING_JITTER = "10%"
T = TypeVar("T")


@dataclass
class Refill:
    """A replay that renders one known key, whose lease its sender holds."""

    key: str
    dependencies: Dependencies | None = None  # its sender's
    vary: Sequence[str] = ()
    variant: str = ""  # the replay has arrived only if it is this variant
    builds: tuple[Build, ...] = ()  # its sender is in these, whose permit it shares
    arrived: bool = False
    judgement: Judgement | None = None


@dataclass
class Warming:
    """A replay that stores whichever page it arrives at."""

    force: bool = False
    jitter: JitterArg = UNSET
    # Called once the page's cache and address are known, before anything is looked up.
    on_arrival: Callable[[Handle, Address], object] | None = None
    outcome: Outcome | None = None  # None if no cached view was reached
    error: BaseException | None = None


def warming_jitter(from_flag: JitterArg, own: JitterArg) -> JitterArg:
    return next(jitter for jitter in (from_flag, own, WARMING_JITTER) if jitter is not UNSET)


@cache
def _handler() -> BaseHandler:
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


def environ_like(request: HttpRequest, vary: Iterable[str]) -> dict[str, Any]:
    """What makes the same key as this request, and nothing else of its visitor's."""
    query = request.META.get("QUERY_STRING", "")
    environ = environ_for(
        request.scheme or "http",
        request.get_host(),
        request.path_info,
        without_ignored(query if isinstance(request, WSGIRequest) else _wsgi_text(query)),
        translation.get_language(),
        script_name=public_path(request).removesuffix(request.path_info),
        cookies={
            n: request.COOKIES[n] for n in site_settings().vary_cookies if n in request.COOKIES
        },
    )
    for name in (meta_name(name) for name in vary if name[0] != ATTRIBUTE):
        environ.pop(name, None)
        if name in request.META and name != "HTTP_COOKIE":
            environ[name] = request.META[name]
    if isinstance(scope := getattr(request, "scope", None), dict):
        environ["stampede.asgi"] = {"scope": scope_like(scope, environ), "path": request.path}
    return environ


def replay(
    environ: Mapping[str, Any],
    purpose: Refill | Warming,
    read: Callable[[HttpResponseBase], T],
    around: Callable[[HttpRequest], AbstractContextManager[object]] = nullcontext,
) -> T:
    """What `read` makes of the response. `around` is entered while the request is answered."""

    def send() -> T:
        request = WSGIRequest({**environ, "wsgi.input": io.BytesIO()})
        request.COOKIES = dict(request.META.pop("stampede.cookies"))
        vars(request).update(request.META.pop("stampede.asgi", {}))
        setattr(request, REPLAY, purpose)
        is_traffic.set(False)
        if isinstance(purpose, Refill):
            enclosing_builds.set(purpose.builds)
        set_script_prefix(request.META["SCRIPT_NAME"] or "/")
        with around(request):
            response = _handler().get_response(request)
        try:
            return read(response)
        finally:
            # Not response.close(): its request_finished would close the thread's connections.
            for close in private.resource_closers(response):
                close()

    return contextvars.Context().run(send)


def on_own_thread(work: Callable[[], T], limit: float) -> T:
    """For a replay that a visitor waits for: it must not see or undo her thread-locals."""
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


def _note_error(sender: object, request: object = None, **kwargs: object) -> None:
    # Django turns an exception into a bare 500. Whoever is warming wants to know which.
    if isinstance(purpose := getattr(request, REPLAY, None), Warming):
        purpose.error = sys.exception()


got_request_exception.connect(_note_error)
