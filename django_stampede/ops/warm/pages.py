"""Warming pages by replaying a first visit to each."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponseBase

from django_stampede.core.handle import Handle
from django_stampede.ops.warm.clients import browsers
from django_stampede.ops.warm.report import WarmResult
from django_stampede.ops.warm.runner import Task, WarmRun
from django_stampede.ops.warm.urls import BadSource, Url
from django_stampede.pages.keys import Address, url_tag
from django_stampede.pages.outcome import Outcome
from django_stampede.pages.replay import send_replay
from django_stampede.pages.visit import Replay
from django_stampede.runtime.executors import BLOCKING, drive
from django_stampede.runtime.primitives import clock

_NOT_CACHED = "its view has no @cache_flexible, and the middleware did not see it"


class _Outdater:
    """For `--force`: makes all of a page's variants stale, before the run renders any of them."""

    def __init__(self, urls: Iterable[Url]) -> None:
        # Without a query, a URL's tag is that of every query. So it must come before them all.
        self._without_query = {(url.host, url.path) for url in urls if not url.query}
        self._done: set[tuple[object, str]] = set()
        self._lock = threading.Lock()

    def __call__(self, url: Url, handle: Handle, address: Address) -> None:
        query = "" if (url.host, url.path) in self._without_query else address.query
        tag = url_tag(address.host, address.path, query)
        with self._lock:
            if (handle.runtime, tag) not in self._done:
                # Not again on commit, as invalidate_url() would under ATOMIC_REQUESTS.
                drive(handle.on(BLOCKING).store.invalidate_tags([tag], True))
                self._done.add((handle.runtime, tag))


def page_tasks(
    urls: Iterable[Url | WarmResult],
    languages: Sequence[str],
    headers: Mapping[str, str],
    run: WarmRun,
) -> Iterator[Task | WarmResult]:
    seen = set()
    outdater = None
    if run.force:
        urls = list(urls)
        outdater = _Outdater(url for url in urls if isinstance(url, Url))
    for url in urls:
        if isinstance(url, WarmResult):
            yield url
            continue
        for language in languages or [url.language]:
            page = url._replace(language=language, is_counted=False)
            if page not in seen:
                seen.add(page)
                yield partial(_warm, url, language, headers, outdater, run)


def check_host(url: Url) -> None:
    request = HttpRequest()
    request.META["HTTP_HOST"] = url.host
    try:
        request.get_host()
    except DisallowedHost:
        raise BadSource(f"the host {url.host!r} is not in ALLOWED_HOSTS") from None


def describe(response: HttpResponseBase) -> str:
    target = response.get("Location")
    return f"HTTP {response.status_code}" + (f", a redirect to {target}" if target else "")


def _warm(
    url: Url, language: str, headers: Mapping[str, str], outdater: _Outdater | None, run: WarmRun
) -> WarmResult:
    name = f"{url} [{language}]" if language else str(url)
    try:
        check_host(url)
    except BadSource as problem:
        return WarmResult(name, "skipped" if url.is_counted else "failed", str(problem))
    if run.dry_run:
        return WarmResult(name, "due")

    def send(meta: Mapping[str, str], replay: Replay) -> tuple[WarmResult, Outcome | None]:
        run.throttle()
        result, outcome = _send(name, url.environ(language, meta), replay, url.is_counted)
        # A first render may only have made thumbnails, or have found the page's holes.
        for reason in ("write", "learning"):
            if outcome and outcome.kind == "rendered" and outcome.reason == reason:
                run.throttle()
                result, outcome = _send(name, url.environ(language, meta), replay, url.is_counted)
        return result, outcome

    on_arrival = partial(outdater, url) if outdater else None
    result, outcome = send(headers, Replay(None, run.force, run.jitter, on_arrival))
    vary = outcome.page.vary if outcome and outcome.page else ()
    # A browser may be refused where the plain request was not, as by an API. That is no failure.
    for meta in browsers(url.scheme, vary, headers):
        other, _ = send(meta, Replay(jitter=run.jitter))
        if other.outcome == "warmed" and result.outcome == "skipped":
            result = other
    return result


def _send(
    name: str, environ: Mapping[str, object], replay: Replay, may_be_gone: bool
) -> tuple[WarmResult, Outcome | None]:
    began = clock()
    try:
        response, outcome, view_error = send_replay(environ, replay, lambda response: response)
    except Exception as error:
        return WarmResult.of_error(name, error), None
    seconds = clock() - began
    if view_error:
        result = WarmResult.of_error(name, view_error, seconds)
    elif response.status_code >= 300:
        is_gone = may_be_gone and response.status_code < 500
        result = WarmResult(name, "skipped" if is_gone else "failed", describe(response), seconds)
    elif outcome is None:
        result = WarmResult(name, "skipped", _NOT_CACHED)
    elif outcome.kind in ("rendered", "replayed") and outcome.entry:
        result = WarmResult(name, "warmed", "", seconds, outcome.entry.fresh_until)
    elif outcome.kind in ("rendered", "bypass"):
        result = WarmResult(name, "skipped", f"not cacheable ({outcome.reason})")
    else:
        result = WarmResult(name, "skipped")
    return result, outcome
