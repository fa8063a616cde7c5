"""Warming pages by replaying a first visit to each."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponseBase

from django_stampede.core.entry import Entry
from django_stampede.core.handle import Handle
from django_stampede.ops.warm.clients import browsers
from django_stampede.ops.warm.report import Result
from django_stampede.ops.warm.runner import Run, Task
from django_stampede.ops.warm.urls import BadSource, Url
from django_stampede.pages.keys import Address, url_tag
from django_stampede.pages.outcome import Awaited, Bypassed, Outcome, Rendered, Served
from django_stampede.pages.replay import Warming, replay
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
    urls: Iterable[Url | Result], languages: Sequence[str], headers: Mapping[str, str], run: Run
) -> Iterator[Task | Result]:
    seen, outdater = set(), None
    if run.force:
        urls = list(urls)
        outdater = _Outdater(url for url in urls if isinstance(url, Url))
    for url in urls:
        if isinstance(url, Result):
            yield url
            continue
        for language in languages or [url.language]:
            if (page := url._replace(language=language, is_counted=False)) not in seen:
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
    url: Url, language: str, headers: Mapping[str, str], outdater: _Outdater | None, run: Run
) -> Result:
    name = f"{url} [{language}]" if language else str(url)
    try:
        check_host(url)
    except BadSource as problem:
        return Result(name, "skipped" if url.is_counted else "failed", str(problem))
    if run.dry_run:
        return Result(name, "due")

    def send(meta: Mapping[str, str], warming: Warming) -> Result:
        run.throttle()
        result = _send(name, url.environ(language, meta), warming, url.is_counted)
        if isinstance(warming.outcome, Rendered) and warming.outcome.reason == "write":
            run.throttle()
            warming.outcome = None  # a first render may only have made thumbnails
            result = _send(name, url.environ(language, meta), warming, url.is_counted)
        return result

    warming = Warming(run.force, run.jitter, partial(outdater, url) if outdater else None)
    result = send(headers, warming)
    # A browser may be refused where the plain request was not, as by an API. That is no failure.
    for meta in browsers(url.scheme, _vary_of(warming.outcome), headers):
        other = send(meta, Warming(jitter=run.jitter))
        if other.outcome == "warmed" and result.outcome == "skipped":
            result = other
    return result


def _vary_of(outcome: Outcome | None) -> Sequence[str]:
    page = outcome.page if isinstance(outcome, Served | Awaited | Rendered) else None
    return page.vary if page else ()


def _send(name: str, environ: Mapping[str, object], warming: Warming, may_be_gone: bool) -> Result:
    began = clock()
    try:
        response = replay(environ, warming, lambda response: response)
    except Exception as error:
        return Result.of_error(name, error)
    seconds = clock() - began
    if warming.error:
        return Result.of_error(name, warming.error, seconds)
    if response.status_code >= 300:
        is_gone = may_be_gone and response.status_code < 500
        return Result(name, "skipped" if is_gone else "failed", describe(response), seconds)
    match warming.outcome:
        case Rendered(stored=Entry() as entry, reason=""):
            return Result(name, "warmed", "", seconds, entry.fresh_until)
        case Rendered(reason=reason) | Bypassed(reason):
            return Result(name, "skipped", f"not cacheable ({reason})")
    return Result(name, "skipped", "" if warming.outcome else _NOT_CACHED)
