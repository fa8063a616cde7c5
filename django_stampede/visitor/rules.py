"""Whether a render may be shown to anyone else. Each reason is a `detail` of Cache-Status."""

import time
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from django.conf import settings
from django.http import HttpResponse, HttpResponseBase

from django_stampede.core.lifetimes import Lifetime
from django_stampede.holes.page import SharedRender
from django_stampede.hooks import private
from django_stampede.keying import dotted_name
from django_stampede.pages.config import MAX_BODY, Policy, meta_name, session_cookie, site_settings
from django_stampede.pages.flags import DECORATED, EXEMPT
from django_stampede.pages.freshness import UNBOUNDED, own_lifetime
from django_stampede.pages.record import (
    FOUND_CLEAN,
    Audience,
    HitForMiss,
    HitForMissOutside,
    Page,
    Record,
    plain_data,
)
from django_stampede.pages.scope import REPLAYED_KEYS
from django_stampede.pages.variants import values_of, variant_of
from django_stampede.visitor import advice, secrets
from django_stampede.visitor.dependence import Dependence, dependence_of
from django_stampede.visitor.outer import Additions, cookies_set, header_list
from django_stampede.visitor.reads import EVERY, Reads
from django_stampede.visitor.visitor import MESSAGES_COOKIE, Visitor, telling_cookies
from django_stampede.visitor.watch import Watch

# These read only the session or the Authorization header, and both are covered by other rules.
_KNOWN_AUTHENTICATORS = frozenset(
    f"rest_framework.authentication.{kind}Authentication" for kind in ("Session", "Basic", "Token")
)
# They answer something about this one request, and say nothing about the page.
_PASSING_STATUSES = frozenset({206, 304, 400, 406, 408, 412, 416, 429})
# So does a render that turned out to be a preview, or that is part of a dry run.
_PASSING_REASONS = frozenset({"preview", "bypass-if", "not-stored"})
_MAYBE_PERSONAL = frozenset(
    {"csrf", "messages", "session", "set-cookie", "write", "request-attribute"}
)
# A shorter cookie value is too likely to be in a page by chance.
_SHORTEST_SECRET = 10


class Judgement(NamedTuple):
    """What to store after a render."""

    record: Record | None  # None: leave what is stored as it is
    reasons: tuple[str, ...]  # all that stand against sharing it, the weightiest first
    status: int
    longest: Lifetime = UNBOUNDED  # for a page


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


class Render:
    """A finished render, as the rules found it. Outer layers go on to change its response."""

    def __init__(
        self,
        watch: Watch,
        shared: SharedRender,
        visitor: Visitor,
        policy: Policy,
        response: HttpResponseBase | None,
    ) -> None:
        """`response` is None where the view raised Http404 or PermissionDenied."""
        self.response = response = HttpResponse(status=404) if response is None else response
        self.watch, self.reads, self.request = watch, watch.reads, watch.before
        self.visitor, self.status = visitor, response.status_code
        self.shared, self.holes = shared, shared.holes.dumps() if shared.holes else ""
        self.is_trial = False  # it only shows whether a replay is worth sending
        self.directives = header_list(response, "Cache-Control")
        self.vary = header_list(response, "Vary")
        self.content = b"" if response.streaming else response.content  # type: ignore[attr-defined]
        self.headers = [list(header) for header in response.items()]
        self.cookies_set = list(cookies_set(response))
        self.phrase = private.own_reason_phrase(response)
        # The decorator's numbers were chosen for this view. The middleware's were not.
        self.longest = UNBOUNDED if policy.view else own_lifetime(self.headers, time.time())
        self.keyed = Reads()  # what `vary_on` read
        # A cookie can also be read from the raw header, or by outer middleware.
        self.cookies_shown = {
            name
            for name, value in self.request.COOKIES.items()
            if len(value) >= _SHORTEST_SECRET and value in self.text
        }
        self.reasons = [reason for reason, applies in _RULES.items() if applies(self)]

    @cached_property
    def text(self) -> str:
        body = self.content.decode("latin-1") if len(self.content) <= MAX_BODY else ""
        return f"{self.headers}{body}{self.holes}"

    @cached_property
    def attributes(self) -> dict[str, object] | None:
        own = vars(self.response)
        try:
            return {n: plain_data(own[n]) for n in private.RESPONSE_ATTRIBUTES if n in own}
        except TypeError:
            return None

    def dependence(self, added: Additions) -> Dependence:
        return dependence_of(self.reads, self.keyed, added.vary.union(self.vary))

    def audience(self, found: Dependence) -> Audience:
        asked = self.reads.cookies | self.cookies_shown
        asked_for_session = not asked.isdisjoint((session_cookie(), EVERY))
        anonymous_only = self.watch.consulted_visitor or asked_for_session
        shows_messages = self.watch.may_have_read_messages or asked & {MESSAGES_COOKIE, EVERY}
        return Audience(
            anonymous_only,
            sorted(telling_cookies(asked)),
            sorted(found.absent),
            sorted(self.watch.session_keys_lacked),
            not shows_messages,
        )

    def reasons_for_all(self, found: Dependence, added: Additions) -> tuple[str, ...]:
        """Those that keep the page from being stored, whoever its visitor is."""
        reasons = (*self.reasons, *found.reasons, *(refusal.reason for refusal in added.refusals))
        has_objects = found.objects and self.shared.expects_holes
        return (*reasons, "request-attribute") if has_objects else reasons

    def judge(self, added: Additions) -> Judgement:
        """`added` is what outer layers have added to the response, or are expected to."""
        visitor, status = self.visitor, self.status
        if status >= 500 or status in _PASSING_STATUSES:
            return Judgement(None, ("status",), status)
        found = self.dependence(added)
        reasons = self.reasons_for_all(found, added)
        if self.watch.logged_in_by_view and visitor.user is None and not visitor.has_credentials:
            return Judgement(None, reasons, status)  # by a means that cannot be seen beforehand
        if not _PASSING_REASONS.isdisjoint(reasons):
            return Judgement(None, reasons, status)
        audience = self.audience(found)
        if personal := audience.excludes(self.request, visitor):
            outside = HitForMissOutside(audience._replace(session_keys=()))
            return Judgement(outside, (*reasons, personal), status)
        if self.is_trial and not reasons:
            return Judgement(FOUND_CLEAN, ("credentials",), status)
        if not reasons:
            vary = sorted(added.vary.union(self.vary, found.variant))
            return Judgement(self._page(audience, vary), (), status, self.longest)
        if visitor.has_credentials and visitor.user is None:
            # Whatever made it uncacheable for her may not hold for anonymous visitors.
            return Judgement(HitForMissOutside(Audience(anonymous_only=True)), reasons, status)
        return Judgement(HitForMiss(reasons[0], reasons[0] in _MAYBE_PERSONAL), reasons, status)

    def _page(self, audience: Audience, vary: list[str]) -> Page:
        variant = variant_of(self.request, vary, self.reads.attributes)
        response = self.headers, self.attributes, self.content.decode("latin-1"), self.phrase
        needs_visitor = not self.reads.scope <= REPLAYED_KEYS
        return Page(
            audience, vary, variant, *response, needs_visitor=needs_visitor, holes=self.holes
        )

    def advise(self, view: str, page_key: str, added: Additions) -> None:
        """Warn about inputs, where nothing else stands in the page's way."""
        if self.reasons:
            return
        advice.about_reads(view, found := self.dependence(added))
        advice.about_additions(view, added)
        if self.shared.expects_holes:
            advice.about_objects(view, found)
        declared = {*map(meta_name, added.vary.union(self.vary)), *site_settings().vary_headers}
        names = [name for name in found.variant if meta_name(name) not in declared]
        values = values_of(self.request, names, self.reads.attributes)
        advice.about_splits(view, page_key, found, dict(values))

    def is_exempt(self) -> bool:
        request = self.watch.request
        has_inner_page = hasattr(request, DECORATED) and not self.watch.was_decorated
        return has_inner_page or hasattr(request, EXEMPT)

    def keeps_csrf_token(self) -> bool:
        if (tokens := self.shared.tokens) is None:
            return self.watch.used_csrf
        is_unseen = self.watch.used_csrf and not tokens.made  # as by another thread
        return (
            is_unseen
            or tokens.hides_csrf
            or secrets.holds_csrf_token(self.text, self.watch.request)
        )

    def keeps_nonce(self) -> bool:
        tokens = self.shared.tokens
        is_hidden = tokens.hides_nonce if tokens else self.watch.used_nonce
        return is_hidden or secrets.holds_nonce(self.text, self.watch.request)

    def shows_csrf_secret(self) -> bool:
        # What was fetched before the view ran sets no flag when the view uses it.
        secret = self.watch.request.META.get(private.CSRF_SECRET)
        return (
            settings.CSRF_COOKIE_NAME in self.cookies_shown
            or bool(secret and secret in self.text)
            or (self.watch.had_csrf and secrets.holds_csrf_token(self.text, self.watch.request))
        )

    def shows_own_session(self) -> bool:
        """With `per_user`, her other sessions share the page."""
        return self.visitor.user is not None and session_cookie() in self.cookies_shown

    def has_unknown_authenticator(self) -> bool:
        drf_request = (getattr(self.response, "renderer_context", None) or {}).get("request")
        return has_unknown_authenticator(map(type, getattr(drf_request, "authenticators", ())))


_RULES: dict[str, Callable[[Render], object]] = {
    "status": lambda r: r.response.status_code != 200,
    "exempt": Render.is_exempt,
    "streaming": lambda r: r.response.streaming,
    "csrf": lambda r: r.keeps_csrf_token() or r.shows_csrf_secret(),
    "nonce": Render.keeps_nonce,
    "messages": lambda r: r.watch.used_messages,
    "session": lambda r: r.watch.modified_session or r.shows_own_session(),
    "set-cookie": lambda r: r.response.cookies or r.response.has_header("Set-Cookie"),
    # RFC 9111, 5.2.2, and 4.1 for Vary.
    "private": lambda r: "private" in r.directives,
    "no-store": lambda r: "no-store" in r.directives,
    "no-cache": lambda r: "no-cache" in r.directives,
    "vary": lambda r: "*" in r.vary,
    "authenticator": Render.has_unknown_authenticator,
    "body-size": lambda r: len(r.content) + len(r.holes) > MAX_BODY,
    "credentials": lambda r: r.watch.logged_in_by_view,
    "attribute": lambda r: r.attributes is None,
    "expired": lambda r: r.longest.total <= 0,
    "write": lambda r: r.shared.has_written,
}
