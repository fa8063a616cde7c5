"""Sending a guest's or a user's request through the middleware, in this process.

Unlike a replay, such a request is a real visit to the cache: its holes are filled.
"""

import contextvars
import io
from collections.abc import Mapping
from typing import Any

from django.core.handlers.base import BaseHandler
from django.core.handlers.wsgi import WSGIRequest
from django.urls import set_script_prefix

from django_stampede import hooks
from django_stampede.conf.pages import session_cookie
from django_stampede.core.counts import is_traffic
from django_stampede.hooks import private
from django_stampede.ops import sandbox
from django_stampede.ops.verify.comparing import refreshing_here
from django_stampede.ops.verify.replies import Reply, reply_of
from django_stampede.visitor.identity import skips_cache


class SimulatedVisitor:
    """Each request is a first visit. `login` is from `sandbox.login_of`, or None for a guest."""

    def __init__(self, name: str, login: dict[str, str] | None) -> None:
        self.name = name
        self._login = login
        hooks.install()
        self._handler = BaseHandler()
        self._handler.load_middleware()

    def ask(self, environ: Mapping[str, Any]) -> Reply:
        # In a new context, so that one request's language and time zone do not reach the next.
        return contextvars.Context().run(self._ask, environ, skips_cache.get())

    def _ask(self, environ: Mapping[str, Any], is_uncached: bool) -> Reply:
        skips_cache.set(is_uncached)
        is_traffic.set(False)
        cookies = dict(environ["stampede.cookies"])
        given_key = cookies.get(session_cookie())
        own_keys = set()
        try:
            with sandbox.rolled_back():
                if self._login:
                    cookies[session_cookie()] = sandbox.start_session(self._login)
                    own_keys.add(cookies[session_cookie()])
                request = _request(sandbox.with_cookies(environ, cookies))
                try:
                    return self._send(request)
                finally:
                    own_keys.add(getattr(getattr(request, "session", None), "session_key", None))
        finally:
            # The rollback does not reach a cache or a file. A given session is a real visitor's.
            for key in filter(None, own_keys - {given_key}):
                sandbox.end_session(key)

    def _send(self, request: WSGIRequest) -> Reply:
        set_script_prefix(request.META["SCRIPT_NAME"] or "/")
        with sandbox.guarding_caches() as queries, refreshing_here():
            response = self._handler.get_response(request)
            # Not response.close(): its request_finished would close the connections.
            for close in private.resource_closers(response):
                close()
            reply = reply_of(request, response, queries.count)
        if self._login and response.status_code == 200:
            sandbox.check_login(request)
        return reply


def _request(environ: Mapping[str, Any]) -> WSGIRequest:
    request = WSGIRequest({**environ, "wsgi.input": io.BytesIO()})
    request.COOKIES = dict(request.META.pop("stampede.cookies"))
    vars(request).update(request.META.pop("stampede.asgi", {}))
    return request
