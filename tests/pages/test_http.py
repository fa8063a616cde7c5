"""Lifetimes, 304s, URLs and replays, as HTTP and Django's deployments have them."""

import time
from types import ModuleType

import pytest
from csp.decorators import csp
from csp.middleware import CSPMiddleware
from django.conf.urls.i18n import i18n_patterns
from django.contrib.messages import get_messages
from django.http import Http404, HttpResponse, HttpResponseForbidden
from django.urls import path, set_script_prefix
from django.utils import translation
from django.utils.functional import lazy
from django.utils.http import http_date
from django.views.decorators.clickjacking import xframe_options_exempt

from django_stampede import cache_flexible, invalidate_url
from django_stampede.testing import capture_refreshes
from tests.support import site as urlconf
from tests.support.callers import eventually
from tests.support.layers import add_layer, sets, warnings_in
from tests.support.site import is_hit, status

decorator_only = pytest.mark.parametrize("through", ["decorator"])
async_only = pytest.mark.parametrize("flavour", ["async"])


def sends(**headers):
    return lambda r: HttpResponse(headers={k.replace("_", "-"): v for k, v in headers.items()})


@pytest.mark.parametrize(
    "headers",
    [
        {"Cache_Control": "max-age=0"},
        {"Cache_Control": "max-age=60, S-MaxAge=0"},
        {"Expires": http_date(1)},
        {"Expires": "0"},
    ],
)
def test_an_expired_response_is_stored_by_the_decorator_alone(site, headers):
    site.page(sends(**headers))
    site.get()
    expected = "hit" if site.through == "decorator" else "fwd=bypass; detail=expired"
    assert status(site.get()).startswith(expected)


@pytest.mark.parametrize("through", ["middleware"])
@pytest.mark.parametrize(
    ("headers", "later"),
    [
        (lambda: {"Cache_Control": "max-age=20"}, "fwd=uri-miss; stored"),
        (lambda: {"Cache_Control": "max-age=0, s-maxage=20"}, "fwd=uri-miss; stored"),
        (lambda: {"Expires": http_date(time.time() + 20)}, "fwd=uri-miss; stored"),
        (lambda: {"Cache_Control": "max-age=20, stale-while-revalidate=9"}, "hit; ttl=-1"),
    ],
)
def test_a_responses_own_lifetime_bounds_the_middlewares(site, stopped_clock, headers, later):
    site.page(lambda request: sends(**headers())(request))
    site.get()
    assert status(site.get()) == "hit; ttl=20"
    stopped_clock.tick(20.5 - time.time() % 1 * ("Expires" in headers()))
    with capture_refreshes(execute=False):
        assert status(site.get()) == later


@decorator_only
@pytest.mark.parametrize(
    ("options", "site_wide", "expected"),
    [
        ({"vary_on": lambda r: r.headers.get("X-Country")}, {}, "X-Country"),
        ({"vary_on": lambda r: r.COOKIES.get("country")}, {}, "Cookie"),
        ({"vary_on": lambda r: r.META["REMOTE_ADDR"]}, {}, "private"),
        ({"vary_on": lambda r: r.country}, {}, "private"),
        ({"vary_on": lambda r: "from a thread-local"}, {}, "private"),
        ({"value": lambda r: r.country}, {}, "private"),
        ({"value": lambda r: r.headers.get("HX-Request", "")}, {}, "Hx-Request"),
        ({"value": lambda r: r.headers.get("X-Key", "")}, {}, "X-Key"),
        ({"value": lambda r: str(list(get_messages(r)))}, {}, "Cookie"),
        ({}, {"BYPASS_COOKIES": ["member"]}, "Cookie"),
        ({}, {"BYPASS_HEADERS": ["X-Member"]}, "X-Member"),
        ({}, {"BYPASS_IF": ["tests.support.visitors.wants_draft"]}, "private"),
        ({"vary_on": ["a constant"]}, {}, ""),
    ],
)
def test_browser_ttl_says_whom_the_page_is_for(site, settings, options, site_wide, expected):
    settings.STAMPEDE_PAGES = site_wide
    add_layer(site, sets("country", lambda request: "de"))
    site.page(browser_ttl=60, **options)
    for answer in (site.get(), site.get()):
        said = {*answer["Vary"].split(", "), *answer["Cache-Control"].split(", ")}
        assert said - {"Accept-Language", "max-age=60"} == {expected} - {""}
    assert is_hit(answer)


@decorator_only
def test_browser_ttl_counts_from_now(site, stopped_clock):
    site.route(cache_flexible(600, browser_ttl=60)(sends()))
    site.get()
    stopped_clock.tick(300)
    hit = site.get()
    assert (status(hit), hit["Cache-Control"], hit["Age"]) == ("hit; ttl=300", "max-age=60", "0")


def test_a_304_has_the_views_own_policies(site, settings):
    settings.CONTENT_SECURITY_POLICY = {"DIRECTIVES": {"script-src": ["'none'"]}}
    site.outer(CSPMiddleware)
    view = sends(ETag='"1"', Referrer_Policy="origin")
    site.cached(xframe_options_exempt(csp({"script-src": ["'self'"]})(view)))
    for answer in [site.get(if_none_match='"1"') for _ in range(2)]:
        assert (answer.status_code, answer["Content-Security-Policy"]) == (304, "script-src 'self'")
        assert (answer.get("X-Frame-Options"), answer["Referrer-Policy"]) == (None, "origin")
        assert "Content-Type" not in answer


def test_a_response_from_fallback_middleware_has_a_status(site):
    add_layer(site, after=lambda r, response: response.status_code == 404 and HttpResponse("flat"))
    site.page(Http404())
    assert status(site.get()) == "fwd=bypass; detail=status"
    if site.through == "middleware":
        assert status(site.get("/about/")) == "fwd=bypass; detail=no-view"


def test_click_ids_are_ignored(site):
    page = site.page()
    for name in ("", "gbraid", "wbraid", "gad_source", "srsltid", "_gl", "_ga", "mc_eid"):
        site.get(f"/page/?{name and name + '=1'}")
    assert page.runs == 1


@decorator_only
def test_a_page_may_name_256_tags(site, cache):
    site.page(tags=[f"t{n}" for n in range(256)])
    assert [is_hit(site.get("/page/?a=1")) for _ in range(2)] == [False, True]
    cache.invalidate_tags("t255")
    assert not is_hit(site.get("/page/?a=1"))


@pytest.mark.parametrize("prefix_default", [True, False])
def test_invalidate_url_reaches_every_language(site, settings, prefix_default):
    word = lazy(lambda: {"de": "neues/"}.get(translation.get_language(), "news/"), str)()
    site.page()
    view = urlconf.urlpatterns[0].callback
    settings.ROOT_URLCONF = urls = ModuleType("urls")
    urls.urlpatterns = i18n_patterns(
        path("x/", view), path(word, view, name="news"), prefix_default_language=prefix_default
    )
    english = "/en" if prefix_default else ""
    pairs = [("/de/x/", f"{english}/x/"), ("/de/neues/", f"{english}/news/")]
    for named, other in pairs + [pair[::-1] for pair in pairs]:
        site.get(other)
        assert is_hit(site.get(other))
        invalidate_url(named)
        assert status(site.get(other)) == "fwd=uri-miss; stored"


def test_a_forced_script_name_is_part_of_the_url(site, settings):
    settings.FORCE_SCRIPT_NAME = "/shop"
    page = site.page(lambda request: request.path)
    try:
        own = site.get().content
        invalidate_url("/shop/page/", soft=True)
        with capture_refreshes():
            assert status(site.get()) == "hit; ttl=-1"
        hit = site.get()
    finally:
        set_script_prefix("/")
    assert (is_hit(hit), hit.content, page.runs) == (True, own, 2)


@async_only
def test_a_view_that_reads_the_scope_is_refreshed(site):
    page = site.page(lambda request: f"old {request.scope['type']}")
    site.get()
    invalidate_url("/page/", soft=True)
    page.value = lambda request: f"new {request.scope['type']} {request.scope['path']}"
    with capture_refreshes():
        site.get()
    assert (site.get().content, page.runs) == (b"new http /page/", 2)


@async_only
def test_one_that_reads_what_a_replay_lacks_is_refreshed_inline(site):
    add_layer(site, lambda r: None if hasattr(r, "stampede_replay") else r.scope.update(state="s"))
    site.page(lambda request: request.scope["state"])
    site.get()
    invalidate_url("/page/", soft=True)
    assert status(site.get()) == "fwd=stale; stored"


def turn_replays_away(site, answers):
    add_layer(site, lambda r: answers.pop() if hasattr(r, "stampede_replay") and answers else None)
    page = site.page("old")
    site.get()
    invalidate_url("/page/", soft=True)
    page.value = "new"
    return page


def visit(site):
    with capture_refreshes():
        return site.get()


@pytest.mark.parametrize(("failures", "is_replayed"), [(1, True), (2, False)])
@pytest.mark.parametrize("flavour", ["sync"])  # each waits out a real backoff
@decorator_only
def test_a_500_on_a_replays_way_in_backs_off(site, failures, is_replayed):
    page = turn_replays_away(site, [HttpResponse(status=500) for _ in range(failures)])
    assert [visit(site).content for _ in range(2)] == [b"old"] * 2
    eventually(lambda: time.sleep(0.1) or visit(site).content == b"new")
    assert hasattr(page.requests[-1], "stampede_replay") == is_replayed


def test_a_page_that_was_unreachable_is_replayed_again_later(site, stopped_clock):
    page = turn_replays_away(site, [HttpResponseForbidden()])
    assert [visit(site).content for _ in range(2)] == [b"old", b"new"]
    stopped_clock.tick(301)
    assert is_hit(visit(site))
    assert page.requests[-1].stampede_replay


@pytest.mark.parametrize(("age", "expected"), [("100", "105"), ("soon", "5")])
def test_the_views_own_age_is_added_to(site, stopped_clock, age, expected):
    site.page(sends(Age=age))
    assert site.get()["Age"] == age
    stopped_clock.tick(5.5)
    assert site.get()["Age"] == expected


@pytest.mark.parametrize("directive", ["must-revalidate", "proxy-revalidate"])
@pytest.mark.parametrize("soft", [False, True], ids=["expired", "invalidated softly"])
def test_a_page_that_must_be_revalidated_is_never_stale(
    site, settings, stopped_clock, caplog, directive, soft
):
    settings.STAMPEDE_PAGES = {"TTL": (60, 600)}
    site.page(sends(Cache_Control=directive))
    for _ in range(3):
        assert [status(site.get())[:3] for _ in range(2)] == ["fwd", "hit"]
        invalidate_url("/page/", soft=True) if soft else stopped_clock.tick(61)
    (warning,) = warnings_in(caplog)
    assert directive in warning


def test_the_language_that_the_view_activates_is_that_of_a_hit(site):
    def view(request):
        translation.activate("de")
        return HttpResponse(headers={"ETag": '"1"'})

    site.page(view)
    with translation.override("en"):
        answers = [site.get(), site.get(), site.get(if_none_match='"1"')]
    assert [answer["Content-Language"] for answer in answers] == ["de"] * 3
    assert is_hit(answers[1])


def test_a_304_says_nothing_untrue_of_the_page(site):
    site.page(lambda request: HttpResponse("ja", headers={"ETag": '"1"', "Content-Language": "de"}))
    for answer in [site.get(if_none_match='"1"') for _ in range(2)]:
        assert (answer.status_code, answer["Content-Language"]) == (304, "de")
        assert "Content-Length" not in answer
