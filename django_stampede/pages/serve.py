"""The one way in and the one way out, for the decorator, the middleware and warming alike."""

import math
from functools import partial

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.cache import patch_cache_control

from django_stampede.backends.aliases import get_cache_unless_dummy
from django_stampede.core.build import REFUSAL
from django_stampede.core.lookup import serve_hit
from django_stampede.core.uncached import NoPermit, run_under_cap
from django_stampede.holes.page import check_uncached, fill, leave_empty
from django_stampede.holes.stored import Outdated
from django_stampede.pages import downstream, status
from django_stampede.pages.config import Policy, site_settings
from django_stampede.pages.counting import count_bypass, count_page
from django_stampede.pages.engine import outcome_of, withdraw
from django_stampede.pages.explainer import current_explainer
from django_stampede.pages.flags import REPLAY, STATUS
from django_stampede.pages.loaders import render_for_refill
from django_stampede.pages.outcome import Awaited, Bypassed, Outcome, Refused, Rendered, Served
from django_stampede.pages.replay import Refill, Warming
from django_stampede.pages.visit import Render, ViewCall, Visit, prepare
from django_stampede.visitor.visitor import reason_to_bypass

_WITHOUT_A_PAGE = Bypassed, Refused


async def serve(
    request: HttpRequest, policy: Policy, view: ViewCall, *, is_async: bool, refusal: str | None
) -> HttpResponseBase:
    """The response to a request. The view is run at most once."""
    if (backend := get_cache_unless_dummy(policy.cache or site_settings().cache)) is None:
        return await respond(request, view.render, Bypassed("dummy-cache"), cache=policy.cache)
    if reason := refusal or reason_to_bypass(request):
        explainer = current_explainer.get()
        if not (explainer and explainer.renders_despite(request, reason)):
            return await respond(request, view.render, Bypassed(reason), cache=policy.cache)
    visit = await prepare(backend.handle(is_async), request, policy, view)
    if isinstance(visit, Bypassed):
        return await respond(request, view.render, visit, cache=policy.cache)
    if isinstance(visit.purpose, Refill):  # its sender holds the lease, and reads no response
        return await render_for_refill(visit, visit.purpose)
    if visit.purpose and (explainer := current_explainer.get()):
        return await respond(request, view.render, await explainer.outcome_of(visit), visit)
    if visit.purpose and visit.purpose.on_arrival:
        await visit.handle.executor.call(
            partial(visit.purpose.on_arrival, visit.handle, visit.address)
        )
    return await respond(request, view.render, await outcome_of(visit), visit)


async def respond(
    request: HttpRequest,
    render: Render,
    outcome: Outcome,
    visit: Visit | None = None,
    cache: str | None = None,
) -> HttpResponseBase:
    """Without a visit, `cache` is the alias that was gone past, if not the site's."""
    try:
        cache_status = outcome.cache_status()
        if not isinstance(outcome, Served):
            setattr(request, STATUS, cache_status)  # for where the view raises
        result: HttpResponseBase | None = None
        if isinstance(outcome, Refused):
            result = _refusal()
        elif visit and isinstance(outcome, Bypassed) and outcome.is_for_want_of_a_page:
            try:
                result = await run_under_cap(visit.builder, visit.options, render)
            except NoPermit:
                return await respond(request, render, Refused("overloaded"), visit)
        elif isinstance(outcome, Bypassed):
            result = await render()
        purpose = visit.purpose if visit else getattr(request, REPLAY, None)
        if isinstance(purpose, Warming) and purpose.outcome is None:  # the innermost cache's counts
            purpose.outcome = outcome
        if visit and not isinstance(outcome, _WITHOUT_A_PAGE):
            try:
                result = await _response_of(visit, outcome)
            except Outdated:
                if isinstance(outcome, Rendered):
                    raise
                await withdraw(visit, outcome)
                # Not for the cache: holes have run, and what they loaded would be read unseen.
                return await respond(request, render, Bypassed("deleted-row", True), visit)
        else:
            check_uncached(result)
        if isinstance(result, HttpResponseBase):  # if it is not, Django has the better message
            if visit and visit.visitor.user is not None:
                patch_cache_control(result, private=True)
            status.report(request, result, cache_status)
            if visit and isinstance(outcome, Rendered) and outcome.departure:
                outcome.departure.on_refusal = partial(_report_refusal, visit, outcome)
                outcome.departure.hand_over(result)
        return result  # type: ignore[return-value]
    finally:
        if visit is None:
            count_bypass(cache, request, outcome)
        elif type(outcome) is not Served or visit.handle.runtime.counter:
            count_page(visit.handle.runtime, request, outcome, visit)


def _refusal() -> HttpResponse:
    headers = {"Retry-After": math.ceil(REFUSAL), "Cache-Control": "no-store"}
    text = "This page is unavailable for a moment. Please try again."
    return HttpResponse(text, "text/plain; charset=utf-8", 503, headers=headers)


def _report_refusal(
    visit: Visit, rendered: Rendered, response: HttpResponseBase | None, reason: str
) -> None:
    """The outer layers have made the page one that cannot be shared after all."""
    outcome = rendered._replace(page=None, stored=None, reason=reason)
    if isinstance(visit.purpose, Warming) and visit.purpose.outcome is rendered:
        visit.purpose.outcome = outcome
    if response is not None:
        status.report(visit.request, response, outcome.cache_status())
        if visit.policy.browser_ttl:
            patch_cache_control(response, private=True)


async def _response_of(visit: Visit, outcome: Served | Awaited | Rendered) -> HttpResponseBase:
    request, page = visit.request, outcome.page
    if isinstance(outcome, Rendered):
        if isinstance(outcome.result, Exception):
            raise outcome.result
        response, entry = outcome.result, None
    else:
        response = outcome.page.response()
        entry = outcome.hit.entry if isinstance(outcome, Served) else outcome.entry
    if outcome.filling and visit.purpose:
        leave_empty(request, response, outcome.filling.holes)
    elif outcome.filling:
        await fill(visit.handle.executor, request, response, outcome.filling)
    if isinstance(outcome, Served):
        serve_hit(visit.handle, request.path, outcome.hit)
    browser_ttl = visit.policy.browser_ttl
    asked_session = page and (page.audience.anonymous_only or page.audience.session_keys)
    if asked_session and getattr(request, "session", None) is not None:
        request.session.accessed = True  # SessionMiddleware then adds the Vary of a render
    if page and browser_ttl:
        downstream.allow_caching(visit, page, response)
    response = status.conditional(request, response)
    if entry:
        # Browsers take the age off max-age, and `browser_ttl` counts from now.
        response["Age"] = 0 if browser_ttl else int(entry.age or 0)
    return response
