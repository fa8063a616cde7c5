"""Who is asking, as far as can be told before the view runs."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from django.conf import settings
from django.db.models import Model
from django.http import HttpRequest

from django_stampede.hooks import private
from django_stampede.pages.config import MAX_URL, session_cookie, site_settings
from django_stampede.runtime.executors import Executor

MESSAGES_COOKIE = "messages"
_COOKIE_FIRST_STORAGES = (
    "django.contrib.messages.storage.fallback",
    "django.contrib.messages.storage.cookie",
)


class Visitor(NamedTuple):
    """She has credentials if she has a session or is authenticated."""

    has_credentials: bool
    user: Model | None = None  # set where the page is kept per user
    has_messages: bool = False  # only with AUTO_HOLES does she get this far


def reason_to_bypass(request: HttpRequest, known: Container[str] = ()) -> str | None:
    """Why this request can neither get a stored page nor leave one, other than what is `known`."""
    meta, site = request.META, site_settings()
    if request.method not in ("GET", "HEAD") and "method" not in known:
        return "method"
    if "HTTP_AUTHORIZATION" in meta and "authorization" not in known:
        return "authorization"
    if not meta.keys().isdisjoint(site.bypass_headers) and "bypass-header" not in known:
        return "bypass-header"
    if (
        site.bypass_cookies
        and "bypass-cookie" not in known
        and any(name in request.COOKIES for name in site.bypass_cookies)
    ):
        return "bypass-cookie"
    if (meta.get("CONTENT_LENGTH") not in (None, "", "0") or "HTTP_TRANSFER_ENCODING" in meta) and (
        "request-body" not in known
    ):
        return "request-body"
    if (
        len(request.path) + len(meta.get("QUERY_STRING", "")) > MAX_URL
        and "url-length" not in known
    ):
        return "url-length"
    return None


async def has_pending_messages(executor: Executor, request: HttpRequest) -> bool:
    if (messages := private.message_storage(request)) is None:
        return False
    if private.has_queued_messages(messages) or request.COOKIES.get(MESSAGES_COOKIE):
        return True
    if type(messages).__module__ in _COOKIE_FIRST_STORAGES or not _has_session(request):
        return False
    return bool(await executor.call(lambda: len(messages)))


async def has_session_key(executor: Executor, request: HttpRequest, keys: Iterable[str]) -> bool:
    if (session := getattr(request, "session", None)) is None or not _has_session(request):
        return False
    return bool(await executor.call(lambda: any(key in session for key in keys)))


def _has_session(request: HttpRequest) -> bool:
    session = getattr(request, "session", None)
    return session_cookie() in request.COOKIES or bool(
        getattr(session, "session_key", None) or getattr(session, "modified", False)
    )


async def identify(executor: Executor, request: HttpRequest, per_user: bool) -> Visitor:
    has_session = _has_session(request)
    if (user := getattr(request, "user", None)) is None or (has_session and not per_user):
        return Visitor(has_session)
    if not private.is_unevaluated(user):
        authenticated = user.is_authenticated
    elif not has_session and private.module_that_loads(user) == "django.contrib.auth.middleware":
        authenticated = False  # known without loading it, which would touch the session
    else:
        authenticated = await executor.call(lambda: bool(user.is_authenticated))
    keyed = per_user and authenticated and hasattr(user, "_meta") and user.pk is not None
    return Visitor(has_session or authenticated, user if keyed else None)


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
