"""The one way in and the one way out, for the decorator, the middleware and warming alike."""

import math
from functools import partial

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils import translation

from django_stampede.backends.aliases import get_cache_unless_dummy
from django_stampede.conf.pages import site_settings
from django_stampede.core.build import REFUSAL
from django_stampede.core.lookup import serve_hit
from django_stampede.core.uncached import NoPermit, run_under_cap
from django_stampede.holes.facts import FactStore
from django_stampede.holes.filling import Filling
from django_stampede.holes.stored import CannotFill
from django_stampede.hooks import private
from django_stampede.pages import browsers, guests, proxying, signs
from django_stampede.pages.config import PagePolicy
from django_stampede.pages.counting import count_request
from django_stampede.pages.filling import check_uncached, fill, leave_empty
from django_stampede.pages.flags import LANGUAGE, OUTCOME, STATUS
from django_stampede.pages.headers import conditional, make_private, own_age, report_status
from django_stampede.pages.loaders import render_for_sender
from django_stampede.pages.lookup import outcome_of
from django_stampede.pages.outcome import Outcome, bypass
from django_stampede.pages.pending import replace_entry
from django_stampede.pages.visit import Replay, RunView, ViewCall, Visit, prepare
from django_stampede.runtime.executors import Executor
from django_stampede.visitor.advice import warn_once
from django_stampede.visitor.identity import reasons_to_bypass
from django_stampede.visitor.reasons import REASONS
from django_stampede.visitor.transit import transit_of
from django_stampede.visitor.watch import REPLAY


async def serve(
    request: HttpRequest, policy: PagePolicy, view: ViewCall, *, is_async: bool, refusal: str | None
) -> HttpResponseBase:
    """The response to a request. `refusal` is the caller's reason to go past the cache, if any."""
    backend = get_cache_unless_dummy(policy.cache or site_settings().cache)
    if backend is None:
        return await respond(request, view.run, bypass("dummy-cache"), alias=policy.cache)
    replay: Replay | None = vars(request).get(REPLAY)
    reasons = [refusal] if refusal else reasons_to_bypass(request)
    if reasons and policy.per_user and "authorization" in reasons:
        reason = REASONS["per-user-token"]
        text = f"The view {policy.view}: {reason.message} {reason.remedy}"
        if not replay:
            warn_once(text, text)
    # `explain_cache` goes on, to find the page's other reasons as well.
    if reasons and not (replay and replay.explain and refusal != "excluded"):
        return await respond(request, view.run, bypass(reasons[0]), alias=policy.cache)
    visit = await prepare(backend.handle(is_async), request, policy, view)
    if isinstance(visit, str):
        return await respond(request, view.run, bypass(visit), alias=policy.cache)
    outcome = await (_outcome_of_replay(visit, replay) if replay else outcome_of(visit))
    return await respond(request, view.run, outcome, visit)


async def _outcome_of_replay(visit: Visit, replay: Replay) -> Outcome:
    if replay.target:
        return await render_for_sender(visit, replay.target)
    if replay.explain:
        explained: Outcome = await replay.explain(visit)
        return explained
    if replay.on_arrival:
        await visit.handle.executor.call(partial(replay.on_arrival, visit.handle, visit.address))
    return await outcome_of(visit)


async def respond(
    request: HttpRequest,
    run_view: RunView,
    outcome: Outcome,
    visit: Visit | None = None,
    alias: str | None = None,
) -> HttpResponseBase:
    """From an outcome to a response. The view is run here only if it has not been run yet."""
    cache_status = outcome.cache_status()
    if not outcome.hit:
        setattr(request, STATUS, cache_status)  # for where the view raises
    try:
        if outcome.kind == "refused":
            response: HttpResponseBase = _service_unavailable()
        elif visit is None or outcome.kind == "bypass":
            if visit and outcome.counts_against_cap:
                try:
                    response = await run_under_cap(
                        visit.builder, visit.options, visit.view_name, run_view
                    )
                except NoPermit:
                    refused = Outcome("refused", reason="overloaded")
                    return await respond(request, run_view, refused, visit)
            else:
                response = await run_view()
            check_uncached(response)
            if outcome.reason == "status" and getattr(response, "status_code", None) == 200:
                outcome = outcome._replace(reason="not-stored")  # the marker was another request's
                cache_status = outcome.cache_status()
        else:
            try:
                response = await _page_response(visit, outcome)
            except CannotFill as error:  # the hit is given up
                if outcome.pending or outcome.entry is None:
                    raise
                if outcome.filling and outcome.filling.facts:
                    await (await FactStore.of(visit.handle)).add(outcome.filling.facts)
                await replace_entry(visit.handle, visit.options, outcome.key, outcome.entry, b"", 0)
                # Not for the cache: holes have run, and what they loaded would be read unseen.
                instead = bypass(error.detail, counts_against_cap=True)
                return await respond(request, run_view, instead, visit)

        if not isinstance(response, HttpResponseBase):
            return response  # Django has the better error for a view that returned something else
        if visit and visit.visitor.user is not None:
            make_private(response)
        report_status(request, response, cache_status)
        if visit and outcome.pending:
            _hand_over(visit, outcome, response)
        if visit and outcome.page and site_settings().proxies:
            proxying.offer_on_leaving(visit, outcome)
        return response
    finally:
        if REPLAY in vars(request):
            _tell_sender(request, outcome)
        elif not (outcome.hit and visit) or visit.handle.runtime.counter:
            count_request(request, outcome, visit, alias)


async def _page_response(visit: Visit, outcome: Outcome) -> HttpResponseBase:
    """Step 6, fill: the stored page, or the visitor's own render, with its holes run."""
    request = visit.request
    page = outcome.page
    if outcome.pending:
        response = outcome.pending.render.result
        if isinstance(response, Exception):
            raise response
    else:
        assert page
        response = page.response()
        if page.attributes and LANGUAGE in page.attributes:
            # As the view did. LocaleMiddleware takes Content-Language from it.
            translation.activate(getattr(response, LANGUAGE) or settings.LANGUAGE_CODE)
    if outcome.filling and visit.replay:
        leave_empty(request, response, outcome.filling.holes)
    elif outcome.filling:
        await _fill(visit, outcome, outcome.filling, response)
    if page and page.attributes and not outcome.pending:
        signs.set_on_request(request, response)  # after the holes, which have rules of their own
    if outcome.hit:
        serve_hit(visit.handle, request.path, outcome.hit)

    browser_ttl = visit.policy.browser_ttl
    asked_session = page and (page.audience.anonymous_only or page.audience.session_keys)
    if asked_session and getattr(request, "session", None) is not None:
        request.session.accessed = True  # SessionMiddleware then adds the Vary of a render
    if page and browser_ttl:
        browsers.allow_caching(visit, page, response, outcome.entry)
    response = conditional(request, response)
    if page and outcome.entry and not outcome.pending:
        # Browsers take the age off max-age, and `browser_ttl` counts from now.
        time_stored = 0 if browser_ttl else int(outcome.entry.age or 0)
        private.header_store(response)["age"] = "Age", str(own_age(page.headers) + time_stored)
    return response


async def _fill(
    visit: Visit, outcome: Outcome, filling: Filling, response: HttpResponseBase
) -> None:
    entry = outcome.hit.entry if outcome.hit else None
    if entry and guests.is_worth_watching(visit, outcome.key, entry, filling.holes):
        await guests.fill_and_watch(visit, outcome.key, entry, response, filling)
    else:
        await fill(visit.handle.executor, visit.request, response, filling)


def _service_unavailable() -> HttpResponse:
    headers = {"Retry-After": math.ceil(REFUSAL), "Cache-Control": "no-store"}
    text = "This page is unavailable for a moment. Please try again."
    return HttpResponse(text, "text/plain; charset=utf-8", 503, headers=headers)


def _hand_over(visit: Visit, outcome: Outcome, response: HttpResponseBase) -> None:
    """The outer layers may yet make this a page that cannot be shared. Its headers then say so."""

    async def correct_headers(executor: Executor, left: HttpResponseBase | None) -> None:
        final = outcome.as_it_left()
        if left is not None and final.page is None:
            report_status(visit.request, left, final.cache_status())
            if visit.policy.browser_ttl:
                make_private(left)

    assert outcome.pending
    outcome.pending.hand_over(response)
    transit = transit_of(visit.request)
    if transit and outcome.page:
        transit.on_leave.append(correct_headers)


def _tell_sender(request: HttpRequest, outcome: Outcome) -> None:
    """The innermost cache's outcome counts. A replay with a target only cares for that page."""
    replay: Replay = vars(request)[REPLAY]
    if outcome.pending or not replay.target:
        vars(request).setdefault(OUTCOME, outcome)
