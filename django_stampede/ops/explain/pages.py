"""Explaining a page by replaying a first visit to it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from django.http import HttpResponseBase
from django.template import TemplateDoesNotExist, TemplateSyntaxError

from django_stampede.ops.explain import sandbox
from django_stampede.ops.explain.causes import PageCauses, about_fragment, cause
from django_stampede.ops.explain.dry_run import DryPage, DryRun
from django_stampede.ops.explain.explanation import Cause, Explanation, Hole
from django_stampede.ops.explain.places import place_of_error, place_of_view
from django_stampede.ops.explain.queries import about_future_holes, about_writes, tables_at_stake
from django_stampede.ops.explain.sections import section_of
from django_stampede.ops.explain.trace import Query
from django_stampede.pages.config import session_cookie
from django_stampede.pages.keys import Address, has_token
from django_stampede.pages.outcome import Bypassed
from django_stampede.pages.replay import Warming, replay
from django_stampede.visitor.dependence import PRESENTATION

_OWN_TAGS = "stampede."
_OF_THE_VIEW = "no-view", "exempt", "arguments", "authenticator"
_TOKENS = {"csrf": "the CSRF token", "nonce": "the CSP nonce", "nonce-js": "the CSP nonce"}
# A shorter value is too likely to be in a tag by chance.
_SHORTEST_SECRET = 8


def explain(url: str, environ: Mapping[str, Any], login: dict[str, str] | None) -> Explanation:
    """`url` only names the page. `login` is from `sandbox.login_of`."""
    run, purpose, cookies = DryRun(), Warming(), dict(environ["stampede.cookies"])
    headers = [key for key in environ if key.startswith("HTTP_")]
    own = [environ[key] for key in headers if not key.startswith(("HTTP_HOST", *PRESENTATION))]
    is_personal = bool(login or own)
    try:
        response = _send(environ, cookies, login, purpose, run)
    except sandbox.BadUser as problem:
        return Explanation(url, error=str(problem))
    except Exception as error:
        return Explanation(url, error=_describe(error, is_personal))
    if purpose.error or response.status_code >= 500:
        error_text = _describe(purpose.error, is_personal) if purpose.error else _answer(response)
        return Explanation(url, response.status_code, "status", error_text)
    found = _explanation(url, run, purpose, response)
    words = (word for value in own for word in value.split())  # as after "Bearer"
    secrets = [text for text in (*cookies.values(), *words) if len(text) >= _SHORTEST_SECRET]
    tags = [_without(secrets, tag) for tag in found.tags]
    return found._replace(tags=tags, section=section_of(run.request, found))


def _send(
    environ: Mapping[str, Any],
    cookies: dict[str, str],
    login: dict[str, str] | None,
    purpose: Warming,
    run: DryRun,
) -> HttpResponseBase:
    """With `login`, `cookies` gains that of its session."""
    own_key = None
    try:
        with sandbox.rolled_back():
            if login:
                cookies[session_cookie()] = own_key = sandbox.start_session(login)
            response = replay(_with_cookies(environ, cookies), purpose, lambda r: r, run.around)
            if login and run.page:
                sandbox.check_login(run.page.visit.request)
            return response
    finally:
        # The rollback does not reach a cache or a file. Any other session is a real visitor's.
        for key in filter(None, {own_key, *(new.session_key for new in run.trace.new_sessions)}):
            sandbox.end_session(key)


def _with_cookies(environ: Mapping[str, Any], cookies: Mapping[str, str]) -> dict[str, Any]:
    header = "; ".join(f"{name}={value}" for name, value in cookies.items())
    return {**environ, "stampede.cookies": cookies} | ({"HTTP_COOKIE": header} if header else {})


def _without(secrets: Iterable[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "...")
    return text


def _describe(error: BaseException, is_personal: bool) -> str:
    """A message may quote anything of the visitor's."""
    is_safe = not is_personal or isinstance(error, TemplateSyntaxError | TemplateDoesNotExist)
    where = f" at {place}" if (place := place_of_error(error)) else ""
    return f"{type(error).__name__}{where}" + (f": {error}" if is_safe else "")


def _answer(response: HttpResponseBase) -> str:
    path = urlsplit(response.get("Location", "")).path
    is_shown = path and not has_token(Address("", "", path, ""))
    return f"HTTP {response.status_code}" + (f", a redirect to {path}" if is_shown else "")


def _explanation(
    url: str, run: DryRun, purpose: Warming, response: HttpResponseBase
) -> Explanation:
    page, status = run.page, response.status_code
    view = place_of_view(getattr(getattr(run.request, "resolver_match", None), "func", None))
    if page is None or isinstance(purpose.outcome, Bypassed):
        detail = purpose.outcome.reason if isinstance(purpose.outcome, Bypassed) else "no-view"
        page = None
        reasons = [*run.bypasses, detail if purpose.outcome or status == 200 else "status"]
    else:
        reasons = [*run.bypasses, *page.departure.judgement.reasons]
    detail = next(filter(None, reasons), "")
    causes: list[Cause] = []
    if "status" in reasons:  # an error page's other causes are not the page's
        inner = f"HTTP {page.departure.render.status}" if page else ""
        causes = [cause("stops", "status", [view], inner if status == 200 else _answer(response))]
        page = None
    elif page:
        causes = list(PageCauses(page, run.trace))
        causes += [*about_future_holes(page, run.trace, causes)]
    named = {each.detail for each in causes}
    unnamed = (each for each in dict.fromkeys(reasons) if each and each not in named)
    causes[:0] = [cause("stops", each, [view] if each in _OF_THE_VIEW else ()) for each in unnamed]
    causes += map(about_fragment, run.refused_fragments)
    causes += about_writes(run.page, run.trace)
    if page is None:
        return Explanation(url, status, detail, causes=causes)
    tags = sorted({tag for tag in page.tags if not tag.startswith(_OWN_TAGS)})
    contents = list(_holes(page)), len(page.queries), tags, sorted(page.tables)
    tracking = page.tracking is not None, tables_at_stake(page)
    return Explanation(url, status, detail, "", causes, *contents, *tracking)


def _holes(page: DryPage) -> Iterator[Hole]:
    runs: dict[str, list[list[Query]]] = {}
    for where, queries in page.blocks:
        runs.setdefault(where, []).append(queries)
    for where, each in runs.items():
        queries = [query for run in each for query in run]
        lines = Counter(str(q.place or where) for q in queries if not q.is_in_fragment)
        yield Hole("block", where, len(each), lines.most_common(), len(queries) - lines.total())
    holes = page.departure.render.shared.holes
    tokens = Counter(_TOKENS[hole] for _, hole in holes.places if isinstance(hole, str))
    yield from (Hole("token", name, times) for name, times in tokens.items())
    calls = Counter(f"{call.module}.{call.name}" for call in holes.calls)
    yield from (Hole("call", name, times) for name, times in calls.items())
