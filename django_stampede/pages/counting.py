"""Telling the statistics and the `bypass` event what became of a request, once."""

from django.http import HttpRequest

from django_stampede.backends.aliases import runtime_of
from django_stampede.conf.pages import site_settings
from django_stampede.core.counts import CountedResult
from django_stampede.core.handle import Runtime
from django_stampede.core.lookup import Stale
from django_stampede.pages.flags import COUNTED, DECORATED
from django_stampede.pages.outcome import Outcome
from django_stampede.pages.popularity import listing_for
from django_stampede.pages.stored import NEEDS_ANONYMOUS_RENDER
from django_stampede.pages.visit import Visit
from django_stampede.visitor.transit import transit_of
from django_stampede.visitor.watch import REPLAY

# Health checks and the admin would otherwise decide the hit rate.
_OPTED_OUT = "excluded", "exempt"


def view_of(request: HttpRequest) -> str:
    """Its URL's name, or else its dotted path. Unlike paths, there are only so many."""
    match = request.resolver_match
    return match.view_name if match else "(no view)"


def count_request(
    request: HttpRequest, outcome: Outcome, visit: Visit | None = None, alias: str | None = None
) -> None:
    """Without a visit, `alias` is the cache that was gone past, if not the site's."""
    runtime = visit.handle.runtime if visit else runtime_of(alias or site_settings().cache)
    flags = vars(request)
    # Where several layers have a say, the innermost comes first, and counts.
    if runtime is None or COUNTED in flags or DECORATED in flags or REPLAY in flags:
        return
    flags[COUNTED] = True
    transit = transit_of(request) if outcome.pending and outcome.page else None
    if transit is None:
        _count(runtime, request, outcome, visit)
        return

    async def count_as_it_left(*_: object) -> None:
        _count(runtime, request, outcome.as_it_left(), visit)

    transit.on_leave.append(count_as_it_left)


def _count(runtime: Runtime, request: HttpRequest, outcome: Outcome, visit: Visit | None) -> None:
    result, reason = _result_of(outcome)
    if runtime.counter and reason not in _OPTED_OUT:
        url = listing_for(visit, outcome.page) if visit and outcome.page and outcome.entry else ""
        runtime.counter.count("pages", result, view_of(request), reason, url)
    if result == "bypass" or _is_members_miss(outcome):
        runtime.emit("bypass", request.path, reason=outcome.reason)


def _result_of(outcome: Outcome) -> tuple[CountedResult, str]:
    if outcome.hit:
        return "stale" if type(outcome.hit) is Stale else "hit", ""
    if outcome.kind == "rechecked":
        return "hit", "rechecked"
    if outcome.kind == "refused":
        return "miss", outcome.reason
    if _is_members_miss(outcome):
        return "miss", "uri-miss"
    if outcome.page is None:
        return "bypass", outcome.reason
    if outcome.kind == "collapsed":
        return "miss", "collapsed"
    if outcome.entry is None:
        return "miss", "not-stored"
    return "miss", "stale" if outcome.replaces_stale else "uri-miss"


def _is_members_miss(outcome: Outcome) -> bool:
    """Whether a logged-in visitor found no page, and nothing is known against sharing one."""
    if outcome.reason != "credentials":
        return False
    if outcome.pending:
        return outcome.pending.judgement.record == NEEDS_ANONYMOUS_RENDER
    return outcome.counts_against_cap
