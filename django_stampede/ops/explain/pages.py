"""Explaining a page by replaying a first visit to it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from django.http import HttpResponseBase
from django.template import TemplateDoesNotExist, TemplateSyntaxError

from django_stampede.conf.pages import session_cookie, site_settings
from django_stampede.ops import sandbox
from django_stampede.ops.explain.causes import (
    FORBIDS_CACHING,
    cause_of,
    cause_of_fragment,
    causes_of_ending,
    causes_of_page,
    causes_of_writes,
    tables_at_stake,
)
from django_stampede.ops.explain.dry_run import DryPage, DryRun
from django_stampede.ops.explain.explanation import Cause, Explanation, Hole
from django_stampede.ops.explain.places import place_of_error, place_of_view
from django_stampede.ops.explain.trace import Query, Trace
from django_stampede.pages.keys import Address, has_token
from django_stampede.pages.outcome import Outcome
from django_stampede.pages.replay import Replayed, send_replay
from django_stampede.pages.visit import Replay
from django_stampede.visitor.audience import PRESENTATION
from django_stampede.visitor.identity import reasons_to_bypass
from django_stampede.visitor.reasons import REASONS, Finding

_OWN_TAGS = "stampede."
_OF_THE_VIEW = "no-view", "exempt", "arguments", "authenticator"
_TOKENS = {"csrf": "the CSRF token", "nonce": "the CSP nonce", "nonce-js": "the CSP nonce"}
# A shorter value is too likely to be in a tag by chance.
_SHORTEST_SECRET = 8


def explain(url: str, environ: Mapping[str, Any], login: dict[str, str] | None) -> Explanation:
    """`url` only names the page. `login` is from `sandbox.login_of`."""
    run = DryRun()
    cookies = dict(environ["stampede.cookies"])
    headers = [key for key in environ if key.startswith("HTTP_")]
    own = [environ[key] for key in headers if not key.startswith(("HTTP_HOST", *PRESENTATION))]
    is_personal = bool(login or own)
    try:
        response, outcome, view_error = _send(environ, cookies, login, run)
    except sandbox.BadUser as problem:
        return Explanation(url, error=str(problem))
    except Exception as error:
        return Explanation(url, error=_describe(error, is_personal))
    if view_error or response.status_code >= 500:
        error_text = _describe(view_error, is_personal) if view_error else _answer(response)
        return Explanation(url, response.status_code, "status", error_text)
    found = _explanation(url, run, outcome, response)
    words = (word for value in own for word in value.split())  # as after "Bearer"
    secrets = [text for text in (*cookies.values(), *words) if len(text) >= _SHORTEST_SECRET]
    tags = [_without(secrets, tag) for tag in found.tags]
    return found._replace(tags=tags)


def _send(
    environ: Mapping[str, Any],
    cookies: dict[str, str],
    login: dict[str, str] | None,
    run: DryRun,
) -> Replayed[HttpResponseBase]:
    """With `login`, `cookies` gains that of its session."""
    own_key = None
    try:
        with sandbox.rolled_back():
            if login:
                cookies[session_cookie()] = own_key = sandbox.start_session(login)
            replay = Replay(explain=run.outcome_of)
            result = send_replay(
                sandbox.with_cookies(environ, cookies), replay, lambda r: r, run.around
            )
            if login and run.page:
                sandbox.check_login(run.page.visit.request)
            return result
    finally:
        # The rollback does not reach a cache or a file. Any other session is a real visitor's.
        for key in filter(None, {own_key, *(new.session_key for new in run.trace.new_sessions)}):
            sandbox.end_session(key)


def _without(secrets: Iterable[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "...")
    return text


def _describe(error: BaseException, is_personal: bool) -> str:
    """A message may quote anything of the visitor's."""
    is_safe = not is_personal or isinstance(error, TemplateSyntaxError | TemplateDoesNotExist)
    place = place_of_error(error)
    where = f" at {place}" if place else ""
    return f"{type(error).__name__}{where}" + (f": {error}" if is_safe else "")


def _answer(response: HttpResponseBase) -> str:
    path = urlsplit(response.get("Location", "")).path
    is_shown = path and not has_token(Address("", "", path, ""))
    return f"HTTP {response.status_code}" + (f", a redirect to {path}" if is_shown else "")


def _explanation(
    url: str, run: DryRun, outcome: Outcome | None, response: HttpResponseBase
) -> Explanation:
    assert run.request
    request = run.request
    status = response.status_code
    view = place_of_view(getattr(request.resolver_match, "func", None))
    page = run.page if outcome and outcome.kind != "bypass" else None

    # The `detail`s, of which Cache-Status gives the first.
    if page:
        details = [*reasons_to_bypass(request), *page.pending.judgement.reasons]
    elif outcome:
        is_rendered_anyway = outcome.reason not in ("excluded", "dummy-cache", "exempt")
        details = [*(reasons_to_bypass(request) if is_rendered_anyway else ()), outcome.reason]
    else:
        details = ["no-view" if status == 200 else "status"]

    causes: list[Cause] = []
    if "status" in details:  # an error page's other causes are not the page's
        is_replaced = page and status == 200
        answer = f"HTTP {page.pending.render.evidence.status}" if page and is_replaced else ""
        causes = [cause_of(Finding(REASONS["status"], answer or _answer(response)), [view])]
        page = None
    elif page:
        causes = list(causes_of_page(page, run.trace))
    named = {each.detail for each in causes}
    if not named.isdisjoint(FORBIDS_CACHING):
        named.update(FORBIDS_CACHING)
    patterns = [p.pattern for p in site_settings().exclude_paths if p.search(request.path)]
    # Two of the details have more than one row in the table.
    rows = {
        "excluded": "excluded" if patterns else "admin",
        "authorization": "per-user-token"
        if page and page.visit.policy.per_user
        else "authorization",
    }
    before_render = [detail for detail in dict.fromkeys(details) if detail not in named]
    causes[:0] = [
        cause_of(
            Finding(REASONS[rows.get(detail, detail)]), [view] if detail in _OF_THE_VIEW else ()
        )
        for detail in before_render
    ]
    causes += map(cause_of_fragment, run.trace.refused_fragments)
    causes += causes_of_writes(run.page, run.trace)
    causes += causes_of_ending(page) if page else ()

    found = Explanation(url, status, details[0] if details else "", causes=causes)
    if "excluded" in details:
        return found._replace(excluded_by=patterns)
    if page is None:
        return found
    return found._replace(
        holes=list(_holes(page, run.trace)),
        queries=len(page.queries),
        tags=sorted({tag for tag in page.tags if not tag.startswith(_OWN_TAGS)}),
        tables=sorted(page.tables),
        is_tracked=page.is_tracked,
        at_stake=tables_at_stake(page, run.trace),
    )


def _holes(page: DryPage, trace: Trace) -> Iterator[Hole]:
    runs: dict[tuple[Literal["block", "learned"], str], list[list[Query]]] = {}
    for where, queries in page.blocks:
        runs.setdefault(("block", where), []).append(queries)
    for where, queries in page.learned:
        runs.setdefault(("learned", where), []).append(queries)
    for (kind, where), each in runs.items():
        queries = [query for run in each for query in run]
        on_each_hit = (query for query in queries if not trace.is_in_stored_fragment(query))
        lines = Counter(str(query.place or where) for query in on_each_hit)
        yield Hole(kind, where, len(each), lines.most_common(), len(queries) - lines.total())
    holes = page.pending.render.holes
    tokens = Counter(_TOKENS[hole] for _, hole in holes.places if isinstance(hole, str))
    yield from (Hole("token", name, times) for name, times in tokens.items())
    calls = Counter(f"{call.module}.{call.name}" for call in holes.calls)
    yield from (Hole("call", name, times) for name, times in calls.items())
