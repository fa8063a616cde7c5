"""Who is asking, as far as can be told before the view runs."""

from collections.abc import Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from django.db.models import Model
from django.http import HttpRequest

from django_stampede.conf.pages import MAX_URL, session_cookie, site_settings
from django_stampede.hooks import private
from django_stampede.keying import Unkeyable, dotted_name
from django_stampede.runtime.executors import Executor
from django_stampede.visitor.attributes import added_to

MESSAGES_COOKIE = "messages"
_COOKIE_FIRST_STORAGES = (
    "django.contrib.messages.storage.fallback",
    "django.contrib.messages.storage.cookie",
)
# These read only the session or the Authorization header, and other rules cover both.
_KNOWN_AUTHENTICATORS = frozenset(
    f"rest_framework.authentication.{kind}Authentication" for kind in ("Session", "Basic", "Token")
)


class Visitor(NamedTuple):
    has_credentials: bool  # a session, or a login by other means
    user: Model | None = None  # set where the page is kept per user
    has_messages: bool = False


async def identify(executor: Executor, request: HttpRequest, per_user: bool = False) -> Visitor:
    """It loads the user and the session only where the cookies leave a doubt."""
    with_session = has_session(request)
    has_messages = _quick_look_at_messages(request, with_session)
    if has_messages is None:
        has_messages = await executor.call(partial(has_pending_messages, request))
    user = getattr(request, "user", None)
    if user is None or (with_session and not per_user):
        return Visitor(with_session, None, has_messages)
    if not private.is_unevaluated(user):
        is_logged_in = may_be_logged_in(user)
    elif not with_session and private.module_that_loads(user) == "django.contrib.auth.middleware":
        is_logged_in = False  # known without loading it, which would touch the session
    else:
        is_logged_in = await executor.call(partial(may_be_logged_in, user))
    if not (is_logged_in or private.is_unevaluated(user)) and _has_additions(request, user):
        return Visitor(True, None, has_messages)  # middleware has made this guest unlike others
    is_keyed = per_user and is_logged_in and hasattr(user, "_meta") and user.pk is not None
    return Visitor(with_session or is_logged_in, user if is_keyed else None, has_messages)


def may_be_logged_in(user: Any) -> bool:
    """A site's own user may be any object, or raise as it loads. The view may never ask."""
    try:
        return bool(user.is_authenticated)
    except Exception:
        return True


def _has_additions(request: HttpRequest, user: object) -> bool:
    try:
        return bool(added_to(request, private.unwrap_lazy(user)))
    except Unkeyable:
        return True


def has_session(request: HttpRequest) -> bool:
    if session_cookie() in request.COOKIES:
        return True
    session = getattr(request, "session", None)
    return bool(getattr(session, "session_key", None) or getattr(session, "modified", False))


def has_session_key(request: HttpRequest, keys: Iterable[str]) -> bool:
    """It may load the session."""
    session = getattr(request, "session", None)
    return session is not None and has_session(request) and any(key in session for key in keys)


def has_pending_messages(request: HttpRequest) -> bool:
    """It may load the session."""
    known = _quick_look_at_messages(request, has_session(request))
    return bool(len(private.message_storage(request))) if known is None else known


def _quick_look_at_messages(request: HttpRequest, with_session: bool) -> bool | None:
    """None if only the session can tell."""
    storage = private.message_storage(request)
    if storage is None:
        return False
    if private.has_queued_messages(storage) or request.COOKIES.get(MESSAGES_COOKIE):
        return True
    if type(storage).__module__ in _COOKIE_FIRST_STORAGES or not with_session:
        return False
    return None


def reasons_to_bypass(request: HttpRequest) -> list[str]:
    """Why this request can neither get a stored page nor leave one."""
    meta = request.META
    site = site_settings()
    reasons = []
    if request.method not in ("GET", "HEAD"):
        reasons.append("method")
    if "HTTP_AUTHORIZATION" in meta:
        reasons.append("authorization")
    if not meta.keys().isdisjoint(site.bypass_headers):
        reasons.append("bypass-header")
    if site.bypass_cookies and any(name in request.COOKIES for name in site.bypass_cookies):
        reasons.append("bypass-cookie")
    if meta.get("CONTENT_LENGTH") not in (None, "", "0") or "HTTP_TRANSFER_ENCODING" in meta:
        reasons.append("request-body")
    if len(request.path) + len(meta.get("QUERY_STRING", "")) > MAX_URL:
        reasons.append("url-length")
    return reasons


# A preview may show what is not public yet. It neither reads nor stores pages or fragments.

# While it is set, each request counts as a preview. `verify_cache` gets its uncached renders so.
skips_cache = ContextVar("stampede.skips_cache", default=False)


def reason_for_preview(request: HttpRequest) -> str | None:
    if getattr(request, "is_preview", False) or skips_cache.get():
        return "preview"
    tests = site_settings().bypass_if
    return "bypass-if" if tests and any(test(request) for test in tests) else None


def may_be_preview(request: HttpRequest) -> bool:
    """False for nearly every request, and quick."""
    return bool(
        getattr(request, "is_preview", False) or site_settings().bypass_if or skips_cache.get()
    )


async def areason_for_preview(executor: Executor, request: HttpRequest) -> str | None:
    if not site_settings().bypass_if:
        return reason_for_preview(request)
    reason: str | None = await executor.call(partial(reason_for_preview, request))  # it may query
    return reason


# Django REST framework authenticates inside the view, by means that cannot be seen beforehand.


def has_unknown_authenticator(classes: Iterable[type]) -> bool:
    return any(dotted_name(kind) not in _KNOWN_AUTHENTICATORS for kind in classes)


def authenticators_of(view: Any) -> Iterable[type]:
    """Those of a DRF view: an `as_view()` function, or an instance."""
    owner = getattr(view, "cls", view)
    if not hasattr(owner, "get_authenticators"):
        return ()
    given = getattr(view, "initkwargs", {}).get("authentication_classes")
    classes = owner.authentication_classes if given is None else given
    is_fixed = (
        isinstance(classes, list | tuple)
        and owner.get_authenticators.__module__ == "rest_framework.views"
    )
    return classes if is_fixed else [object]  # chosen for each request, so they cannot be known
