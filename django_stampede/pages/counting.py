"""Telling the statistics and the `bypass` event what became of a request, once."""

from functools import partial

from django.http import HttpRequest, HttpResponseBase

from django_stampede.backends.aliases import runtime_of
from django_stampede.core.counts import Result
from django_stampede.core.handle import Runtime
from django_stampede.core.lookup import Stale
from django_stampede.pages import handler
from django_stampede.pages.config import site_settings
from django_stampede.pages.flags import COUNTED, DECORATED, REPLAY
from django_stampede.pages.outcome import Awaited, Bypassed, Outcome, Refused, Rendered, Served
from django_stampede.pages.popularity import listing_for
from django_stampede.pages.record import Page
from django_stampede.pages.visit import Visit
from django_stampede.runtime.executors import Executor

# Health checks and the admin would otherwise decide the hit rate.
_OPTED_OUT = "excluded", "exempt"
_NoHit = Awaited | Rendered | Bypassed | Refused


def view_of(request: HttpRequest) -> str:
    """Its URL's name, or else its dotted path. Unlike paths, there are only so many."""
    return match.view_name if (match := request.resolver_match) else "(no view)"


def count_bypass(alias: str | None, request: HttpRequest, outcome: Outcome) -> None:
    """For a request that never came near its cache."""
    if runtime := runtime_of(alias or site_settings().cache):
        count_page(runtime, request, outcome, None)


def count_page(
    runtime: Runtime, request: HttpRequest, outcome: Outcome, visit: Visit | None
) -> None:
    """Where several layers have a say, the innermost comes first, and counts."""
    known = vars(request)
    if COUNTED in known or DECORATED in known or REPLAY in known:
        return
    known[COUNTED] = True
    if isinstance(outcome, Served):
        if visit and runtime.counter:
            result: Result = "stale" if type(outcome.hit) is Stale else "hit"
            url = listing_for(visit, outcome.page)
            runtime.counter.count("pages", result, view_of(request), "", url)
    elif type(outcome) is Rendered and outcome.page and (later := handler.callbacks_of(request)):
        # The outer layers may yet refuse the page. Callbacks run in reverse, so this is the last.
        later.insert(0, partial(_count_as_it_left, runtime, request, outcome, visit))
    else:
        _count(runtime, request, outcome, visit)


async def _count_as_it_left(
    runtime: Runtime,
    request: HttpRequest,
    rendered: Rendered,
    visit: Visit | None,
    executor: Executor,
    response: HttpResponseBase | None,
) -> None:
    assert rendered.departure
    record, reasons, *_ = rendered.departure.judgement
    if isinstance(record, Page):
        _count(runtime, request, rendered._replace(page=record), visit)
    else:
        _count(runtime, request, Bypassed(reasons[0] if reasons else "not-stored"), visit)


def _count(runtime: Runtime, request: HttpRequest, outcome: _NoHit, visit: Visit | None) -> None:
    result, reason, stored = _result_of(outcome)
    if runtime.counter and reason not in _OPTED_OUT:
        url = listing_for(visit, stored) if visit and stored else ""
        runtime.counter.count("pages", result, view_of(request), reason, url)
    if result == "bypass":
        runtime.emit("bypass", request.path, reason=reason)


def _result_of(outcome: _NoHit) -> tuple[Result, str, Page | None]:
    """With its reason, and the page if that is in the cache."""
    if isinstance(outcome, Awaited):
        return "miss", "collapsed" if outcome.how == "collapsed" else "uri-miss", outcome.page
    if isinstance(outcome, Rendered) and outcome.page:
        if outcome.stored:
            return "miss", outcome.found, outcome.page
        return "miss", "not-stored", None
    return "bypass" if isinstance(outcome, Rendered | Bypassed) else "miss", outcome.reason, None
