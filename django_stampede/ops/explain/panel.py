"""Explaining the page that a debug toolbar stands on."""

from functools import partial
from typing import NamedTuple

from django.core.exceptions import DisallowedHost
from django.http import HttpRequest
from django.utils import translation

from django_stampede.conf.pages import site_settings, without_ignored
from django_stampede.ops.explain.explanation import Explanation
from django_stampede.ops.explain.pages import explain
from django_stampede.ops.explain.summary import Summary, page_data
from django_stampede.ops.explain.text import HEADINGS
from django_stampede.ops.sandbox import BadUser, login_of
from django_stampede.ops.warm.urls import Url
from django_stampede.pages.flags import EXEMPT, STATUS
from django_stampede.pages.keys import Address, has_token, public_path
from django_stampede.pages.replay import on_own_thread
from django_stampede.runtime.executors import running_loop
from django_stampede.visitor.audience import PRESENTATION
from django_stampede.visitor.watch import REPLAY, current_request

LONGEST_RENDER = 60
# No cache takes part in these, so their views need not be safe to repeat.
_LEFT_ALONE = "detail=excluded", "detail=exempt", "detail=no-view"


class Asked(NamedTuple):
    """What it takes to ask for a page again. The toolbar stores it, so it holds no secret."""

    url: tuple[str, str, str, str, str]  # the first fields of a `Url`
    language: str
    meta: dict[str, str]


def asked_by(request: HttpRequest) -> Asked | None:
    """None for a request that must not be repeated."""
    if request.method not in ("GET", "HEAD") or hasattr(request, REPLAY):
        return None
    said = getattr(request, STATUS, "")
    if not said or said.endswith(_LEFT_ALONE) or hasattr(request, EXEMPT):
        return None
    try:
        host, path = request.get_host(), public_path(request)
    except DisallowedHost:
        return None
    query = without_ignored(request.META.get("QUERY_STRING", ""))
    if "fwd=bypass" in said and has_token(Address("", "", path, query)):
        return None  # it may be a one-time link
    url = request.scheme or "http", host, path, query, path.removesuffix(request.path_info)
    meta = {key: value for key, value in request.META.items() if key.startswith(PRESENTATION)}
    meta.pop("HTTP_ACCEPT_LANGUAGE", None)
    chosen = (name for name in site_settings().vary_cookies if name in request.COOKIES)
    cookies = "; ".join(f"{name}={request.COOKIES[name]}" for name in chosen)
    if cookies:
        meta["HTTP_COOKIE"] = cookies
    return Asked(url, translation.get_language() or "", meta)


def panel_context(asked: Asked) -> dict[str, object]:
    """As whoever has opened the panel, who need not be the one that made the request."""
    work = partial(_explain, asked, current_request())
    page = on_own_thread(work, LONGEST_RENDER) if running_loop() else work()
    causes = [(HEADINGS[each["effect"]], each) for each in Summary([page]).as_data()["causes"]]
    return {"page": page_data(page), "causes": causes}


def _explain(asked: Asked, viewer: HttpRequest | None) -> Explanation:
    url, user = Url(*asked.url), getattr(viewer, "user", None)
    try:
        login = login_of(user) if user is not None and user.is_authenticated else None
    except BadUser as problem:
        return Explanation(str(url), error=str(problem))
    return explain(str(url), url.environ(asked.language, asked.meta), login)
