"""From what a build read to whom its result is for."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from django.conf import settings
from django.core.signals import setting_changed
from django.http import HttpRequest

from django_stampede.conf.pages import session_cookie, site_settings
from django_stampede.hooks import private
from django_stampede.hooks.request import EVERY, header_name, meta_name
from django_stampede.visitor.identity import MESSAGES_COOKIE, Visitor
from django_stampede.visitor.inputs import (
    CONDITIONS,
    MESSAGE_ADDED,
    MESSAGES,
    PERSONAL_PART,
    SESSION,
    SESSION_CHANGE,
    USER,
    Input,
    Inputs,
    Read,
    header_value,
    is_covered,
)

# In a list of what a result varies on, this starts the name of a request attribute. No header's
# name can hold it.
ATTRIBUTE = "@"
# A page's key holds these, or they are the same for each request that is rendered for the cache.
_SHARED_KEYS = frozenset(
    {"HTTP_HOST", "SERVER_NAME", "SERVER_PORT", "SCRIPT_NAME", "PATH_INFO", "QUERY_STRING"}
    | {"RAW_URI", "REQUEST_URI", "REQUEST_METHOD", "SERVER_PROTOCOL", "SERVER_SOFTWARE"}
    | {"GATEWAY_INTERFACE", "CONTENT_LENGTH", "HTTP_TRANSFER_ENCODING"}
    | {*CONDITIONS, private.CSRF_SECRET, private.CSRF_USED}
)
# The starts of headers that select a presentation. The forwarded ones are here for sites whose
# settings do not put them into the key.
PRESENTATION = (
    "HTTP_ACCEPT", "HTTP_X_REQUESTED_WITH", "HTTP_HX_", "HTTP_TURBO_FRAME", "HTTP_X_INERTIA",
    "HTTP_X_FORWARDED_HOST", "HTTP_X_FORWARDED_PORT", "HTTP_X_FORWARDED_PROTO", "CONTENT_TYPE",
)  # fmt: skip
_CLIENT_ADDRESS = ("REMOTE_ADDR", "REMOTE_HOST", "REMOTE_PORT")


class Audience(NamedTuple):
    """The visitors for whom a render would come out the same: those who lack what it asked for."""

    anonymous_only: bool = False
    cookies: Sequence[str] = ()
    headers: Sequence[str] = ()  # as keys of META
    session_keys: Sequence[str] = ()  # `excludes` leaves these to its caller, as that may block
    allows_messages: bool = False  # the render is known not to have read them

    def excludes(self, request: HttpRequest, visitor: Visitor) -> str | None:
        """Why this visitor needs a render of their own, if they do."""
        if visitor.has_messages and not self.allows_messages:
            return "messages"
        if self.anonymous_only and visitor.has_credentials and visitor.user is None:
            return "credentials"
        if self.cookies:
            carried = telling_cookies(request.COOKIES)
            if carried and (EVERY in self.cookies or not carried.isdisjoint(self.cookies)):
                return "cookie"
        if self.headers and any(header_value(request, key) is not None for key in self.headers):
            return "header"
        return None


class Dependence(NamedTuple):
    """A build's inputs, sorted by what they mean for sharing its result."""

    audience: Audience
    # Headers, and attributes after an "@". Each combination of their values gets a variant.
    vary: Sequence[str]
    # META keys that differ for everyone.
    personal: Sequence[str]
    # Attributes that cannot be compared between requests, such as a basket.
    objects: Sequence[str]


def dependence_of(
    inputs: Inputs, keyed: Collection[Input] = (), vary: Collection[str] = ()
) -> Dependence:
    """The key covers the `keyed` inputs already. `vary` has the headers that a response names."""
    declared = {*map(meta_name, vary), *site_settings().vary_headers}
    names: dict[str, list[str]] = {"cookie": [], "session-key": [], "header": [], "attribute": []}
    for each in inputs:
        if each.kind in names and can_differ(each) and each not in keyed:
            names[each.kind].append(each.name)

    variants, personal, absent = [], [], []
    for key in names["header"]:
        if key == EVERY or key in _CLIENT_ADDRESS:
            personal.append(key)
        elif key in declared or key.startswith(PRESENTATION):
            variants.append(header_name(key))
        else:
            absent.append(key)

    # A lazy attribute's own reads are seen. It still varies, as the next request's may be plain.
    variants += [ATTRIBUTE + name for name in names["attribute"]]
    reads = {name: inputs[Input("attribute", name)] for name in names["attribute"]}
    objects = [
        n for n, read in reads.items() if read.value.kind == "object" and not read.only_class
    ]

    cookies = set(names["cookie"])
    asked_who = any(each in inputs and each not in keyed for each in (USER, SESSION))
    asked_for_session_cookie = not cookies.isdisjoint((session_cookie(), EVERY))
    read_messages = MESSAGES in inputs or not cookies.isdisjoint((MESSAGES_COOKIE, EVERY))
    audience = Audience(
        anonymous_only=asked_who or asked_for_session_cookie,
        cookies=sorted(telling_cookies(cookies)),
        headers=sorted(absent),
        session_keys=sorted(names["session-key"]),
        allows_messages=not read_messages,
    )
    return Dependence(audience, sorted(variants), personal, objects)


def keeps_some_out(each: Input, read: Read) -> bool:
    """Whether a page that has read this is for some visitors only, or for none."""
    if each in (SESSION_CHANGE, MESSAGE_ADDED, PERSONAL_PART):
        return True
    audience, _, personal, objects = dependence_of({each: read})
    is_limited = audience.anonymous_only or not audience.allows_messages
    # Requests with these go past the cache anyway.
    headers = set(audience.headers) - {"HTTP_AUTHORIZATION", *site_settings().bypass_headers}
    return bool(is_limited or audience.cookies or headers or personal or objects)


def can_differ(each: Input) -> bool:
    """False for an input that is the same for all, or that another rule covers."""
    if each.kind == "header":
        return not is_shared(each.name)
    if each.kind == "attribute":
        return not is_covered(each.name)
    # A key of the scope that matters also counts as a header or an attribute.
    return each.kind != "scope"


def is_shared(key: str) -> bool:
    return key in _shared_keys() or key.startswith("wsgi.")


@cache
def _shared_keys() -> frozenset[str]:
    in_the_key = {
        "HTTP_X_FORWARDED_HOST": settings.USE_X_FORWARDED_HOST,
        "HTTP_X_FORWARDED_PORT": settings.USE_X_FORWARDED_PORT,
        (settings.SECURE_PROXY_SSL_HEADER or [""])[0]: True,
    }
    return _SHARED_KEYS.union(filter(in_the_key.get, in_the_key), site_settings().ignore_headers)


setting_changed.connect(lambda **kwargs: _shared_keys.cache_clear(), weak=False)


def telling_cookies(names: Iterable[object]) -> set[str]:
    """Those of the cookie names that no other rule covers."""
    covered = (
        session_cookie(),
        settings.CSRF_COOKIE_NAME,
        settings.LANGUAGE_COOKIE_NAME,
        MESSAGES_COOKIE,
        *site_settings().vary_cookies,
    )
    return {name for name in names if isinstance(name, str) and name not in covered}
