"""What a fragment or a value keeps of its visitor: the inputs, and a digest of their values.

The values themselves are never stored. docs/stored-format.md describes the bytes.
"""

import json
import secrets
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings
from django.core.exceptions import SynchronousOnlyOperation
from django.http import HttpRequest

from django_stampede.conf.pages import session_cookie
from django_stampede.hooks import private
from django_stampede.hooks.objects import unwatched
from django_stampede.hooks.request import EVERY
from django_stampede.keying import Unkeyable, digest, spell
from django_stampede.visitor.attributes import added_to, describe_now
from django_stampede.visitor.audience import can_differ
from django_stampede.visitor.identity import (
    has_pending_messages,
    has_session,
    has_session_key,
    may_be_logged_in,
)
from django_stampede.visitor.inputs import (
    MESSAGE_ADDED,
    PERSONAL_PART,
    PROCESSORS_GAVE,
    SESSION_CHANGE,
    SESSION_IS_MODIFIED,
    Input,
    Inputs,
    header_value,
)

_EFFECTS = frozenset({SESSION_CHANGE, MESSAGE_ADDED, PERSONAL_PART})


class VisitorSummary(NamedTuple):
    inputs: tuple[Input, ...]
    keyed: frozenset[Input]  # those that a fragment's vary values read too
    # The digest of the inputs' values. Empty if the result suits no other request.
    before: str
    # The same once the build had evaluated lazy attributes, and left its memos on the request.
    after: str
    watched: frozenset[str] = frozenset()  # of a fragment: see state.py

    def dumps(self) -> bytes:
        inputs = [[*each, each in self.keyed] for each in self.inputs]
        return json.dumps(
            [inputs, self.before, self.after, sorted(self.watched)], separators=(",", ":")
        ).encode()


@lru_cache(maxsize=1024)
def load_summary(stored: bytes) -> VisitorSummary:
    listed, before, after, watched = json.loads(stored)
    inputs = tuple(Input(kind, name) for kind, name, _ in listed)
    keyed = frozenset(Input(kind, name) for kind, name, is_keyed in listed if is_keyed)
    return VisitorSummary(inputs, keyed, before, after, frozenset(watched))


def summarize(
    request: HttpRequest,
    inputs: Inputs,
    keyed: Collection[Input] = (),
    watched: Collection[str] = (),
) -> bytes:
    """Empty if nothing was read that can differ between visitors."""
    kept = tuple(sorted(each for each in inputs if can_differ(each) and each not in _EFFECTS))
    has_effects = not _EFFECTS.isdisjoint(inputs)
    if not (kept or has_effects or watched):
        return b""
    before = "" if has_effects else values_digest(request, kept, inputs)
    after = "" if has_effects else values_digest(request, kept)
    return VisitorSummary(
        kept, frozenset(kept).intersection(keyed), before, after, frozenset(watched)
    ).dumps()


def values_digest(request: HttpRequest, inputs: Iterable[Input], read: Inputs | None = None) -> str:
    """A name for the request's values of these inputs. `read` has attributes as they once were."""
    try:
        with unwatched():
            return digest(repr([_value_of(request, each, read) for each in inputs]))
    except SynchronousOnlyOperation:  # the user cannot be loaded on an event loop
        return _unlike_any_other()


def _value_of(request: HttpRequest, each: Input, read: Inputs | None) -> object:
    kind, name = each
    if kind == "attribute":
        return tuple(read[each].value if read else describe_now(request, name))
    if kind == "header":
        return sorted(request.headers.items()) if name == EVERY else header_value(request, name)
    if kind == "cookie":
        return _all_cookies(request) if name == EVERY else request.COOKIES.get(name)
    if each == SESSION_IS_MODIFIED:
        return bool(getattr(vars(request).get("session"), "modified", False))
    if kind == "variable":
        return name in vars(request).get(PROCESSORS_GAVE, ())
    if kind == "session-key":
        return has_session_key(request, [name]) and _unlike_any_other()
    if kind == "messages":
        return has_pending_messages(request) and _unlike_any_other()
    return _user_of(request) if kind == "user" else _session_of(request)


def _all_cookies(request: HttpRequest) -> object:
    cookies = request.COOKIES.items()
    return sorted(item for item in cookies if item[0] != settings.CSRF_COOKIE_NAME)


def _user_of(request: HttpRequest) -> object:
    user = getattr(request, "user", None)
    is_logged_in = user is not None and may_be_logged_in(user)
    user = private.unwrap_lazy(user)
    try:
        added = added_to(request, user)
        if is_logged_in:
            return spell(user) + added
        return (added, _session_of(request)) if added else _session_of(request)
    except Unkeyable:
        return _unlike_any_other()


def _session_of(request: HttpRequest) -> object:
    session = getattr(request, "session", None)
    if session is not None and hasattr(session, "accessed"):
        session.accessed = True  # SessionMiddleware then adds the Vary that the build would cause
    if not has_session(request):
        return None
    if getattr(session, "modified", False):
        return _unlike_any_other()
    return request.COOKIES.get(session_cookie()), getattr(session, "session_key", None)


def _unlike_any_other() -> str:
    return secrets.token_hex(16)
