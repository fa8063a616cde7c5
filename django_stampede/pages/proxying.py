"""Which responses a proxy in `PROXIES` may keep, for whom, and under which surrogate keys.

A proxy's hit skips all of Django: not only the view, but also each middleware and outer decorator,
any of which may be a gate. So with a proxy the whole request is watched. A response is offered
only if all that was read of the request can be put into `Vary`.
"""

import logging
import time
from contextlib import ExitStack
from functools import partial

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import patch_vary_headers

from django_stampede.conf.pages import site_settings
from django_stampede.core.entry import Entry
from django_stampede.core.lookup import Fresh, lookup
from django_stampede.hooks import events, private
from django_stampede.hooks.objects import unwatched
from django_stampede.hooks.request import header_name
from django_stampede.hooks.stack import reading_module
from django_stampede.pages.browsers import selecting_headers
from django_stampede.pages.headers import cookies_set, names_in
from django_stampede.pages.outcome import Outcome
from django_stampede.pages.stored import Page
from django_stampede.pages.visit import Visit
from django_stampede.proxies import keys
from django_stampede.proxies.purging import REPEAT_AFTER
from django_stampede.runtime.executors import Executor
from django_stampede.runtime.primitives import clock
from django_stampede.visitor.audience import can_differ
from django_stampede.visitor.inputs import ABSENT, Inputs
from django_stampede.visitor.reads import Reads
from django_stampede.visitor.transit import Transit, transit_of
from django_stampede.visitor.watch import REPLAY, watch_of

logger = logging.getLogger("django_stampede")
# With more, the header could be too long for a server on the way.
MAX_KEYS = 300
# On a request: all that has been read of it since it entered Django.
_READS = "_stampede_all_reads"
# On a request: how many cached pages it has been given.
_PAGE_COUNT = "_stampede_page_count"
_NOT_FOR_PROXIES = frozenset({"private", "no-store", "no-cache"})
_COOKIE_KINDS = frozenset({"cookie", "user", "session", "session-key", "messages"})
# What these read of a GET request neither turns it away nor shows in its page.
_NO_GATES = (
    "django_stampede.", "django.core.handlers.base.", "django.middleware.csrf.",
    "django.contrib.sessions.middleware.", "django.contrib.messages.middleware.",
)  # fmt: skip


def _watch_whole_request(request: HttpRequest) -> None:
    try:
        if not site_settings().proxies:
            return
    except ImproperlyConfigured:  # it is raised again where a page needs the settings
        return
    transit = transit_of(request)
    if not transit or request.method not in ("GET", "HEAD") or REPLAY in vars(request):
        return
    watching = ExitStack()
    reads = watching.enter_context(watch_of(request).listening(_reader))
    vars(request)[_READS] = reads

    async def stop(executor: Executor, response: HttpResponseBase | None) -> None:
        watching.close()

    transit.on_leave.append(stop)


def _reader() -> str | None:
    """The module that is reading the request. None if a proxy's hit can do without that read."""
    module = reading_module()
    if module == "django.middleware.common" and not settings.DISALLOWED_USER_AGENTS:
        return None
    return None if f"{module}.".startswith(_NO_GATES) else module


events.request_started.append(_watch_whole_request)


def offer_on_leaving(visit: Visit, outcome: Outcome) -> None:
    transit = transit_of(visit.request)
    reads: Reads | None = vars(visit.request).pop(_READS, None)
    vars(visit.request)[_PAGE_COUNT] = vars(visit.request).get(_PAGE_COUNT, 0) + 1
    # A member may have passed a gate that a guest would not, and no Vary tells the two apart.
    if transit and reads and not visit.visitor.has_credentials:
        transit.on_leave.append(partial(_offer, visit, outcome, transit, reads))


async def _offer(
    visit: Visit,
    outcome: Outcome,
    transit: Transit,
    reads: Reads,
    executor: Executor,
    response: HttpResponseBase | None,
) -> None:
    outcome = outcome.as_it_left()
    page = outcome.page
    if not (page and outcome.entry and response and _is_plain(page, response)):
        return
    # The response may also rest on a cached value or a second page, whose end sends no purge.
    if transit.capture.has_read_cache or vars(visit.request)[_PAGE_COUNT] > 1:
        return
    vary = _vary_for(visit, page, reads.inputs)
    if vary is None:
        return
    try:
        entry = await _still_current(visit, outcome, executor)
    except Exception:
        logger.exception("Could not check the page %r for a proxy.", visit.request.path)
        return
    # What middleware has read from the database may be part of a gate, or of the response.
    database = transit.capture.database
    queries = database.before_view | database.queries
    if entry is None or min(queries.values(), default=clock()) < clock() - REPEAT_AFTER / 2:
        return

    tables = {table for _, read in queries for table in read}
    until = entry.fresh_until
    if entry.tables_read:
        tables |= entry.tables_read.tables
        until = min(until, entry.tables_read.refresh_at)
    seconds = int(min(until - time.time(), 365 * 86400))
    labels = {
        *keys.folder_keys(visit.address.path),
        *map(keys.tag_key, entry.tags),
        *map(keys.table_key, tables),
    }
    if seconds < 1 or len(labels) > MAX_KEYS:
        return
    if vary:
        patch_vary_headers(response, sorted(map(str.title, vary)))
    for proxy in site_settings().proxies:
        proxy.allow(response, sorted(labels), seconds)


def _is_plain(page: Page, response: HttpResponseBase) -> bool:
    """Whether the response is the stored page, with nothing of this visitor's in it."""
    return (
        response.status_code == 200
        and not page.holes
        and not cookies_set(response)
        and _NOT_FOR_PROXIES.isdisjoint(names_in(response, "Cache-Control"))
    )


def _vary_for(visit: Visit, page: Page, inputs: Inputs) -> set[str] | None:
    """The request headers that the response may depend on. None if something else took part."""
    request = visit.request
    with unwatched():
        headers = selecting_headers(visit, page)
    if headers is None or private.used_nonce(request):
        return None
    for each, read in inputs.items():
        # IGNORE_HEADERS speaks for views. A gate that reads one of those must still be asked.
        is_ignored = each.kind == "header" and each.name in site_settings().ignore_headers
        if not (is_ignored or can_differ(each)):
            continue
        if each.kind in _COOKIE_KINDS:
            headers.add("cookie")
        elif each.kind == "header" and each.name.startswith("HTTP_"):
            headers.add(header_name(each.name))
        elif each.kind == "header" or (each.kind == "attribute" and read.value != ABSENT):
            return None  # the client's address, or something that the server has put there
    # A copy for each visitor's cookies would fill the proxy, and never be asked for by another.
    return None if "cookie" in headers and request.COOKIES else headers


async def _still_current(visit: Visit, outcome: Outcome, executor: Executor) -> Entry | None:
    """The page's entry, if a purge will be sent for whatever ends it from now on."""
    # Race: a write is purged while the page is rendered, or on its way out. The proxy would then
    # keep the old page with no purge to come. So look once more, at the last moment.
    # Test: test_a_page_that_is_outdated_on_its_way_out_is_not_offered
    handle = visit.handle.on(executor)
    found = await lookup(handle, outcome.key, visit.request.path, visit.options, "primary")
    assert outcome.entry
    if type(found) is not Fresh or found.entry.stored_at != outcome.entry.stored_at:
        return None
    entry = found.entry
    tracker = handle.runtime.tracker
    is_lagging = entry.tables_read and tracker and tracker.outdated_by(entry.tables_read)
    # A plain key can change or expire with no purge.
    return None if is_lagging or entry.keys_read else entry
