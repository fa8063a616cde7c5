"""Views that store nothing, such as a long poll or a page for members only.

Their requests gain nothing from the cache, and would hold leases and permits that other pages need.
A marker says so for one URL. This module learns it for a whole view, in each process, and its
requests then go past the cache without a word to Redis. Now and then one of them is a *probe*: it
is watched and judged as usual, but takes no lease and no permit, and is not stored.

Visitors with a session and without one are learned apart. A view that has once given either kind a
page is never skipped for that kind: it may serve a whole site, as a CMS's view does.
"""

import time
from dataclasses import dataclass, field

from django.core.signals import setting_changed
from django.http import HttpRequest
from django.views.decorators.cache import never_cache

from django_stampede.conf.pages import session_cookie
from django_stampede.pages.rules import Judgement
from django_stampede.pages.stored import NEED_REPLAY, HitForMiss, HitForMissOutside, Page
from django_stampede.pages.visit import Visit
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.watch import REPLAY

# After this many renders that stored nothing, the URLs that they had are skipped.
RENDERS_TO_LEARN = 5
# If they had this many different URLs, so is every other URL of the view.
URLS_TO_LEARN = 4
PROBE_INTERVAL = 1.0
# All the views that @never_cache has wrapped share this code.
_NEVER_CACHE = never_cache(lambda request: None).__code__


async def _async_view(request: HttpRequest) -> None:
    pass


_ASYNC_NEVER_CACHE = never_cache(_async_view).__code__


@dataclass(slots=True)
class _ViewHistory:
    """What one view has given one kind of visitor."""

    has_page: bool = False
    renders: int = 0  # that stored nothing
    urls: set[int] = field(default_factory=set)  # hashes, of the first few
    reason: str = ""
    next_probe: float = 0.0

    def covers(self, request: HttpRequest) -> bool:
        if self.has_page or self.renders < RENDERS_TO_LEARN or REPLAY in vars(request):
            return False
        return len(self.urls) >= URLS_TO_LEARN or _url_of(request) in self.urls


_histories: BoundedDict[_ViewHistory] = BoundedDict()
setting_changed.connect(lambda **kwargs: _histories.clear(), weak=False)


def is_never_cached(view: object) -> bool:
    """Whether its outermost decorator is @never_cache, so that there is nothing to learn."""
    code = getattr(view, "__code__", None)
    return code is _NEVER_CACHE or code is _ASYNC_NEVER_CACHE


def reason_to_skip(request: HttpRequest, view: str) -> str | None:
    """None if the request is to go through the cache. `view` is the policy's."""
    history = _histories.get(_name_of(request, view))
    if history is None or not history.covers(request):
        return None
    now = time.time()
    if now < history.next_probe:
        return history.reason
    history.next_probe = now + PROBE_INTERVAL
    return None


def is_probe(visit: Visit) -> bool:
    """For a visit that was not skipped."""
    history = _histories.get(_name_of(visit.request, visit.policy.view))
    return history is not None and history.covers(visit.request)


def note_page(visit: Visit) -> None:
    """The view has a page for this kind of visitor."""
    _history_of(visit.request, visit.policy.view).has_page = True


def learn(visit: Visit, request: HttpRequest, judgement: Judgement) -> None:
    """`request` is the visit's as it was before the render, which may have changed it."""
    # A page that is kept per user needs its visit even when it is not stored.
    if visit.replay or visit.policy.per_user:
        return
    record = judgement.record
    history = _history_of(request, visit.policy.view)
    if isinstance(record, Page) or record in NEED_REPLAY:
        history.has_page = True
        return
    is_for_guests = isinstance(record, HitForMissOutside) and record.audience.anonymous_only
    is_refused = isinstance(record, HitForMiss) or (is_for_guests and visit.visitor.has_credentials)
    # A redirect or a 404 says something about its URL, and nothing about the view's others.
    if not is_refused or judgement.evidence.status != 200:
        return
    history.reason = judgement.reasons[0]
    history.next_probe = time.time() + PROBE_INTERVAL
    if len(history.urls) < URLS_TO_LEARN:
        history.urls.add(_url_of(request))
    history.renders += 1


def _history_of(request: HttpRequest, view: str) -> _ViewHistory:
    name = _name_of(request, view)
    history = _histories.get(name)
    if history is None:
        history = _ViewHistory()
        _histories.put(name, history)
    return history


def _name_of(request: HttpRequest, view: str) -> str:
    match = request.resolver_match
    route = f"{id(match.func)} {match.route}" if match else ""  # its `view_name` is slow
    return f"{view} {route} {session_cookie() in request.COOKIES}"


def _url_of(request: HttpRequest) -> int:
    meta = request.META
    return hash((meta.get("HTTP_HOST"), request.path, meta.get("QUERY_STRING")))
