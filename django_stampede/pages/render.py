"""Step 3, render: run the view for the cache, and write down what it did."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.utils import translation

from django_stampede import hooks
from django_stampede.conf.lifetimes import Lifetime
from django_stampede.conf.pages import MAX_BODY, session_cookie, site_settings
from django_stampede.core.capture import Capture
from django_stampede.holes.collector import HoleCollector
from django_stampede.holes.facts import FactStore
from django_stampede.holes.filling import Filling
from django_stampede.holes.learner import Learner
from django_stampede.holes.lesson import Lesson
from django_stampede.holes.stored import Holes
from django_stampede.holes.tokens import Tokens
from django_stampede.hooks import private
from django_stampede.pages.filling import cut_holes
from django_stampede.pages.flags import DECORATED, EXEMPT, LANGUAGE, WATCHED
from django_stampede.pages.headers import UNBOUNDED, cookies_set, names_in, own_lifetime
from django_stampede.pages.learning import evidence_with_holes, keep_facts
from django_stampede.pages.signs import Signs, VariableSigns, signs_of
from django_stampede.pages.stored import IS_JSON, plain_data
from django_stampede.pages.visit import Learning, Visit
from django_stampede.visitor import secrets
from django_stampede.visitor.attributes import describe
from django_stampede.visitor.audience import can_differ, dependence_of
from django_stampede.visitor.identity import areason_for_preview, has_unknown_authenticator
from django_stampede.visitor.inputs import (
    CONDITIONS,
    PARAMETER,
    SESSION_CHANGE,
    USER,
    VIEW_STATE,
    Input,
    Inputs,
    Read,
)
from django_stampede.visitor.reads import WHOLE_QUERY
from django_stampede.visitor.reasons import Evidence
from django_stampede.visitor.transit import entered_unseen
from django_stampede.visitor.watch import watch_of

_UNKNOWN_READ = Read("the view")
_NO_FAILURES = Http404, PermissionDenied


class PageRender(NamedTuple):
    """A finished render. Outer layers go on to change its response, so the rest is a copy."""

    result: HttpResponseBase | Exception  # for its own request alone
    request: HttpRequest  # as it was before, which is what other requests are compared with
    evidence: Evidence
    keyed: Inputs  # what `vary_on` read
    signs: Signs
    watched_variables: frozenset[str]
    may_show_ignored_params: bool
    headers: list[list[str]]
    response_attributes: dict[str, object] | None
    body: bytes  # without the holes
    phrase: str | None
    longest: Lifetime  # that the response allows itself
    holes: Holes
    filling: Filling | None  # of those holes, for its own request
    lesson: Lesson
    with_holes: Evidence | None  # what it would be with learned holes, if that is a gain


async def render_page(visit: Visit, capture: Capture, learning: Learning = "off") -> PageRender:
    """`capture` is open. An exception from the view is returned, not raised."""
    hooks.install()
    request = visit.request
    executor = visit.handle.executor
    before = _Before(request, visit.policy.inside_view)
    variables = VariableSigns(visit.view_name, watch_of(request).state.dicts)
    collector = HoleCollector(capture, request)
    tokens = Tokens(request, collector)
    language_before = translation.get_language()
    holes = Holes()
    filling = None
    result: HttpResponseBase | Exception
    facts = None if learning == "off" else await FactStore.of(visit.handle)
    learner = None
    watching = watch_of(request).watching_page(capture, CONDITIONS)
    known = facts and (
        await facts.load() if learning == "defer" or capture.tracer else facts.last_seen
    )
    with _as_plain_get(request) as csrf, watching as reads, collector, ExitStack() as following:
        if known:
            learner = Learner(request, capture, collector, known, defers=learning == "defer")
            following.enter_context(learner)
            following.enter_context(reads.followed_by(learner.note_read))
        try:
            result = await visit.view.run()
        except Exception as error:
            result = error
    lesson = learner.finish(result) if learner else Lesson()
    if learner and lesson.is_spoiled:
        learner.discard_holes()
        result = HttpResponse()
    try:
        if isinstance(result, HttpResponseBase):
            holes = await cut_holes(executor, result, collector, tokens)
        if learner:
            holes = learner.add_to(holes, reads.inputs)
        if holes:
            filling = await executor.compute(lambda: Filling(holes, collector.own_scope))
    except Exception as error:
        result = error

    response = _response_to_judge(result)
    body: bytes = b"" if response.streaming else response.content  # type: ignore[attr-defined]
    headers = [list(header) for header in response.items()]
    stored_holes = holes.dumps() if holes else ""
    signs = signs_of(request, response, reads, variables.changed())
    text = f"{headers}{signs.stored}{stored_holes}"
    text += body.decode("latin-1") if len(body) <= MAX_BODY else ""
    shown = secrets.cookies_shown(text, before.request)

    inputs = {Input("cookie", name): _UNKNOWN_READ for name in shown}
    inputs |= before.unwatched_inputs() | reads.inputs
    can_be_keyed = any(each.kind in ("header", "attribute") and can_differ(each) for each in inputs)
    keyed = _only_headers_and_attributes(await visit.read_by_vary_on()) if can_be_keyed else {}
    vary = names_in(response, "Vary")
    attributes = _attributes_to_store(response, signs, language_before)
    # The decorator's numbers were chosen for this view. The middleware's were not.
    longest = UNBOUNDED if visit.policy.view else own_lifetime(headers, time.time())
    # A view that is being explained made this request, and its writes will be rolled back.
    is_in_dry_run = capture.tracer and not (visit.replay and visit.replay.explain)
    evidence = Evidence(
        inputs,
        dependence_of(inputs, keyed, vary),
        keeps_csrf_token=(
            tokens.hides_csrf
            or (csrf.was_used and not tokens.made)  # as by another thread
            or settings.CSRF_COOKIE_NAME in shown
            or secrets.holds_csrf_token(text, request)
        ),
        keeps_nonce=tokens.hides_nonce or secrets.holds_nonce(text, request),
        # With `per_user`, the same user's other sessions share the page.
        shows_session_key=visit.visitor.user is not None and session_cookie() in shown,
        writes=capture.writes.copy(),
        random_order="" if visit.policy.view else capture.random_order,  # a decorator asks for it
        tag_count=len(visit.options.tags) + len(capture.tags.get(visit.handle.runtime, ())),
        unfillable=collector.unfillable or (lesson.page if lesson.is_spoiled else ""),
        status=response.status_code,
        is_streaming=response.streaming,
        size=len(body) + len(stored_holes),
        directives=names_in(response, "Cache-Control"),
        vary=vary,
        cookies_set=list(cookies_set(response)),
        has_expired=longest.total <= 0,
        has_odd_attribute=attributes is None,
        is_exempt=before.was_exempted_since(),
        has_unknown_authenticator=_has_unknown_authenticator(response),
        logged_in_by_view=before.was_logged_in_since(),
        preview=await areason_for_preview(executor, request),  # the view may have made it one
        is_unseen=bool(is_in_dry_run) or entered_unseen(request),
    )
    with_holes = evidence_with_holes(visit.view_name, lesson, evidence, keyed)
    if facts and not capture.tracer:
        await keep_facts(facts, visit, lesson, gains=with_holes is not None)
    return PageRender(
        result, before.request, evidence, keyed, signs, reads.watched_variables,
        visit.has_ignored_params and _may_show_ignored_params(before.request, inputs, text),
        headers, attributes, body, private.own_reason_phrase(response), longest, holes, filling,
        lesson, with_holes,
    )  # fmt: skip


class _Before:
    """The request as it was before the render, to tell what the watch cannot."""

    def __init__(self, request: HttpRequest, inside_view: bool) -> None:
        self._current = request
        self.request = copy(request)
        self.request.META = dict(dict.items(request.META))
        self.request.COOKIES = dict(dict.items(request.COOKIES))
        self._attributes = vars(self.request)
        user = self._attributes.get("user")
        is_user_loaded = user is not None and not private.is_unevaluated(user)
        was_session_used = getattr(self._attributes.get("session"), "accessed", False)
        # With the decorator on a method, setup() or dispatch() may have kept what they read.
        self._may_know_user = inside_view and (is_user_loaded or was_session_used)
        self._inside_view = inside_view

    def _was_replaced(self, name: str) -> bool:
        return vars(self._current).get(name) is not self._attributes.get(name)

    def unwatched_inputs(self) -> dict[Input, Read]:
        inputs = {}
        if self._may_know_user:
            inputs[USER] = _UNKNOWN_READ
        if self._inside_view:
            state = describe(self.request, VIEW_STATE, self._attributes)
            inputs[Input("attribute", VIEW_STATE)] = _UNKNOWN_READ._replace(value=state)
        if "session" in self._attributes and self._was_replaced("session"):
            inputs[SESSION_CHANGE] = _UNKNOWN_READ
        return inputs

    def was_logged_in_since(self) -> bool:
        """DRF, for one, replaces `request.user` with whomever it has authenticated."""
        user: Any = vars(self._current).get("user")
        if user is None or not self._was_replaced("user"):
            return False
        return private.is_unevaluated(user) or bool(user.is_authenticated)

    def was_exempted_since(self) -> bool:
        has_inner_page = DECORATED in vars(self._current) and DECORATED not in self._attributes
        return has_inner_page or EXEMPT in vars(self._current)


class _CsrfUse:
    was_used = False


@contextmanager
def _as_plain_get(request: HttpRequest) -> Iterator[_CsrfUse]:
    """A whole page must come of the render, so the view sees no HEAD and no conditions."""
    meta = request.META
    method = request.method
    conditions = {name: meta.pop(name) for name in CONDITIONS if name in meta}
    had_csrf = meta.pop(private.CSRF_USED, False)
    was_watched = getattr(request, WATCHED, False)
    setattr(request, WATCHED, True)
    request.method = meta["REQUEST_METHOD"] = "GET"
    csrf = _CsrfUse()
    try:
        yield csrf
    finally:
        meta = request.META
        csrf.was_used = private.CSRF_USED in meta  # an inner csrf_protect sets it back to False
        if had_csrf:
            meta[private.CSRF_USED] = True
        if request.method == "GET":
            request.method = method
        meta.update(conditions, REQUEST_METHOD=request.method)
        setattr(request, WATCHED, was_watched)


def _may_show_ignored_params(request: HttpRequest, inputs: Inputs, text: str) -> bool:
    """As in a link that is built from the whole query. One that was read by name is a variant."""
    if WHOLE_QUERY in inputs:
        return True
    for name, values in request.GET.lists():
        is_left_out = site_settings().ignore_params.match(name)
        is_shown = any(len(each) >= secrets.SHORTEST_SECRET and each in text for each in values)
        if is_left_out and is_shown and Input("attribute", PARAMETER + name) not in inputs:
            return True
    return False


def _response_to_judge(result: object) -> HttpResponseBase:
    if isinstance(result, HttpResponseBase):
        return result
    # A view that returns something else has not failed: an outer layer may make a response of it.
    is_failure = isinstance(result, Exception) and not isinstance(result, _NO_FAILURES)
    return HttpResponse(status=500 if is_failure else 404)


def _only_headers_and_attributes(inputs: Inputs) -> Inputs:
    """A `vary_on` that asks whether the user is staff does not make the user's name safe."""
    return {each: read for each, read in inputs.items() if each.kind in ("header", "attribute")}


def _attributes_to_store(
    response: HttpResponseBase, signs: Signs, language_before: str | None
) -> dict[str, object] | None:
    """Those that outer middleware reads. None if one of them cannot be stored."""
    own = vars(response)
    try:
        kept = {name: plain_data(own[name]) for name in private.RESPONSE_ATTRIBUTES if name in own}
    except TypeError:
        return None
    language = translation.get_language()
    if language != language_before:
        kept[LANGUAGE] = language
    if isinstance(response, JsonResponse):
        kept[IS_JSON] = True
    return {**signs.stored, **kept}


def _has_unknown_authenticator(response: HttpResponseBase) -> bool:
    drf_request = (getattr(response, "renderer_context", None) or {}).get("request")
    return has_unknown_authenticator(map(type, getattr(drf_request, "authenticators", ())))
