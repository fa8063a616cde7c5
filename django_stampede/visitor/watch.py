"""Seeing what a render learns about its visitor.

Django's own flags are not enough: outer middleware may have set them already, and
`session.session_key` or a user that is already loaded sets none.
"""

from copy import copy
from functools import partial
from typing import Any, Self

from django.contrib.sessions.backends.base import SessionBase
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject

from django_stampede.hooks.private import (
    CSRF_USED,
    MESSAGES,
    is_unevaluated,
    message_storage,
    used_nonce,
)
from django_stampede.pages.config import site_settings
from django_stampede.pages.explainer import OnRead
from django_stampede.pages.flags import DECORATED, WATCHED
from django_stampede.visitor.inputs import InputWatch
from django_stampede.visitor.session import WatchedSession

CONDITIONS = (
    "HTTP_IF_MATCH", "HTTP_IF_MODIFIED_SINCE", "HTTP_IF_NONE_MATCH", "HTTP_IF_UNMODIFIED_SINCE",
)  # fmt: skip


class Watch:
    """Wraps one render. Meanwhile the request is a plain GET, so that a whole page comes of it."""

    def __init__(
        self, request: HttpRequest, inside_view: bool, on_read: OnRead | None = None
    ) -> None:
        self.request, self._on_read = request, on_read
        self._inside_view = inside_view
        self._inputs = InputWatch(request, hidden=CONDITIONS, on_read=on_read)
        self.reads = self._inputs.reads
        self.consulted_visitor = False
        self.used_csrf = False
        self.used_nonce = False
        self.used_messages = False
        self.modified_session = False
        # Only with AUTO_HOLES are these two watched.
        self.may_have_read_messages = not site_settings().auto_holes
        self.session_keys_lacked: set[str] = set()
        self.logged_in_by_view = False
        self._swapped: dict[str, tuple[Any, Any]] = {}

    def __enter__(self) -> Self:
        request, meta = self.request, self.request.META
        # The render may change its request, but other requests are compared with this.
        self.before = copy(request)
        self.before.META, self.before.COOKIES = dict(dict.items(meta)), dict(request.COOKIES)
        self._conditions = {name: meta.pop(name) for name in CONDITIONS if name in meta}
        self.had_csrf = bool(meta.pop(CSRF_USED, False))
        self.had_nonce = bool(used_nonce(request))
        self.was_decorated = hasattr(request, DECORATED)
        self._was_watched = getattr(request, WATCHED, False)
        setattr(request, WATCHED, True)
        self._swap("method", "GET")
        meta["REQUEST_METHOD"] = "GET"
        self._session = session = getattr(request, "session", None)
        self._flags = {
            f: getattr(session, f) for f in ("accessed", "modified") if hasattr(session, f)
        }
        if self._inside_view:  # setup() or dispatch() may have kept what they read
            user = getattr(request, "user", None)
            was_loaded = user is not None and not is_unevaluated(user)
            self.consulted_visitor = was_loaded or self._flags.get("accessed", False)
        for flag in self._flags:
            setattr(session, flag, False)
        if session is not None:
            self._swap("session", self._session_stand_in(session))
        if (user := getattr(request, "user", None)) is not None:
            self._swap("user", self._stand_in(user))
        if site_settings().auto_holes and (messages := message_storage(request)) is not None:
            self._swap(MESSAGES, SimpleLazyObject(partial(self._read_messages, messages)))
        if (auser := getattr(request, "auser", None)) is not None:
            self._swap("auser", lambda: self._consult(auser)())
        self._inputs.__enter__()
        return self

    def _swap(self, name: str, stand_in: object) -> None:
        self._swapped[name] = getattr(self.request, name), stand_in
        setattr(self.request, name, stand_in)

    def _stand_in(self, original: object) -> Any:
        return SimpleLazyObject(lambda: self._consult(original))

    def _session_stand_in(self, session: object) -> object:
        if not (site_settings().auto_holes and issubclass(type(session), SessionBase)):
            return self._stand_in(session)
        return WatchedSession(session, partial(self._consult, session), self._note_lacked)

    def _note_lacked(self, key: str) -> None:
        self.session_keys_lacked.add(key)
        if self._on_read:
            self._on_read("session-key", key)

    def _read_messages(self, storage: object) -> object:
        self.may_have_read_messages = True
        return storage

    def _consult(self, original: object) -> Any:
        self.consulted_visitor = True
        if self._on_read:
            self._on_read("session" if original is self._session else "user", "")
        return original

    def __exit__(self, *exc_info: object) -> None:
        self._inputs.__exit__()
        request, meta, session = self.request, self.request.META, self._session
        for name, (original, stand_in) in self._swapped.items():
            if getattr(request, name, None) is stand_in:
                setattr(request, name, original)
            elif name == "user":
                self._note_new_user(original, getattr(request, name, None))
            elif name == "session":
                self.modified_session = True
        self._inputs.note_writes()
        setattr(request, WATCHED, self._was_watched)
        meta.update(self._conditions, REQUEST_METHOD=request.method)
        self.used_csrf = CSRF_USED in meta  # an inner csrf_protect sets it back to False
        if self.had_csrf:
            meta[CSRF_USED] = True
        self.used_nonce = not self.had_nonce and bool(used_nonce(request))
        self.used_messages = bool(getattr(message_storage(request), "added_new", False))
        self.may_have_read_messages |= bool(getattr(message_storage(request), "used", False))
        self.modified_session |= bool(getattr(session, "modified", False))
        self.consulted_visitor |= bool(getattr(session, "accessed", False))
        for flag, was_set in self._flags.items():
            if was_set or (
                flag == "accessed" and (self.consulted_visitor or self.session_keys_lacked)
            ):
                setattr(session, flag, True)
        if "user" not in self._swapped:
            self._note_new_user(None, getattr(request, "user", None))

    def _note_new_user(self, original: object, user: Any) -> None:
        # DRF, for one, replaces request.user with whomever it has authenticated.
        if user is not None and user is not original:
            self.logged_in_by_view = is_unevaluated(user) or bool(user.is_authenticated)
