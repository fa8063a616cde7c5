"""Bursts, replays and hit-for-miss."""

import contextvars
import threading

import pytest
from django.contrib.auth.models import Group
from django.db import connection
from django.http import Http404, HttpResponse, HttpResponseForbidden
from django.middleware.csrf import get_token
from django.utils import translation
from django.utils.deprecation import MiddlewareMixin

from django_stampede import invalidate_url
from django_stampede.testing import assert_cache_status, capture_refreshes
from tests.support.callers import results, spawn, together
from tests.support.internals import lengthen_backoff, wait_for_refreshes, wait_for_waiters
from tests.support.site import is_hit, status, template

NO_STORE = {"Cache-Control": "no-store"}


def test_a_cold_burst_renders_once(site, cache):
    page = site.page(held=True)
    burst = together(10, site.get)
    wait_for_waiters(cache, 9)
    page.finish()
    assert sorted(map(status, results(burst))) == ["fwd=uri-miss; collapsed"] * 9 + [
        "fwd=uri-miss; stored"
    ]
    assert page.runs == 1


def test_a_waiter_checks_that_the_page_is_its_variant(site, cache):
    page = site.page(
        lambda r: HttpResponse(r.headers["X-Shape"], headers={"Vary": "X-Shape"}), held=True
    )
    shapes = ["round", "square"] * 4
    burst = [spawn(site.get, x_shape=shape) for shape in shapes]
    wait_for_waiters(cache, 7)
    page.finish()
    assert [answer.content.decode() for answer in results(burst)] == shapes
    assert page.runs == 2


def test_an_uncacheable_page_does_not_queue(site, cache):
    page = site.page(lambda request: HttpResponse(headers=NO_STORE), held=True)
    burst = together(6, site.get)
    page.wait_until_running()
    wait_for_waiters(cache, 5)
    all_inside = threading.Barrier(5, timeout=20)
    page.value = lambda request: HttpResponse(str(all_inside.wait()), headers=NO_STORE)
    page.finish()
    assert {answer.status_code for answer in results(burst)} == {200}
    assert {answer.status_code for answer in results(together(5, site.get))} == {200}
    page.value = "cacheable again"
    site.get()
    assert is_hit(site.get())


@pytest.mark.parametrize("failure", [KeyError("hers"), lambda request: HttpResponse(status=503)])
def test_a_server_error_is_not_passed_on_and_waiters_still_collapse(site, cache, failure):
    page = site.page(failure, held=True)
    first = spawn(site.get)
    page.wait_until_running()
    page.value = "fine"
    burst = together(6, site.get)
    wait_for_waiters(cache, 6)
    page.finish()
    assert first.result().status_code >= 500
    assert {answer.content for answer in results(burst)} == {b"fine"}
    assert page.runs == 2


@pytest.mark.parametrize("cookie", ["sessionid", "theme"])
def test_a_personal_render_does_not_stop_others_collapsing(site, cache, cookie):
    page = site.page(lambda r: f"{r.session.session_key} {r.COOKIES.get('theme')}")
    site.visitor(**{cookie: "something"}).get()
    page.gate.clear()
    burst = together(6, site.get)
    wait_for_waiters(cache, 5)
    page.finish()
    assert {answer.content for answer in results(burst)} == {b"None None"}
    assert page.runs == 2


def stale_page(site, value, **headers):
    page = site.page("old")
    site.get(**headers)
    invalidate_url("/page/", soft=True)
    page.value = value
    return page


current_visitor = contextvars.ContextVar("current_visitor", default=None)


def test_a_refresh_is_a_new_anonymous_request_that_nobody_waits_for(site, cache, settings):
    settings.STAMPEDE_PAGES = {"SHARED_ATTRIBUTES": [f"{__name__}.current_visitor"]}
    page = stale_page(
        site,
        lambda r: f"{translation.get_language()} {current_visitor.get()}",
        accept_language="de",
    )
    page.gate.clear()
    token = current_visitor.set("alice")
    try:
        visitor = site.visitor(sessionid="hers-alone", django_language="de")
        stale = [visitor.get("/page/?utm_source=x", user_agent="hers") for _ in range(3)]
    finally:
        current_visitor.reset(token)
    assert {answer.content for answer in stale} == {b"old"}
    page.finish()
    wait_for_refreshes(cache)
    assert site.get(accept_language="de").content == b"de None"
    _, replayed = page.requests
    assert (replayed.COOKIES, replayed.GET.dict()) == ({}, {})
    assert "hers" not in str(replayed.META)
    assert replayed.stampede_replay


@pytest.mark.parametrize(
    "outcome",
    [
        Http404(),
        lambda request: HttpResponse(status=302),
        lambda request: HttpResponse("own", headers=NO_STORE),
    ],
)
@pytest.mark.parametrize("refresh", ["background", "inline"])
def test_a_page_that_is_gone_or_uncacheable_now_is_dropped(site, configure, outcome, refresh):
    configure(REFRESH=refresh)
    stale_page(site, outcome)
    with capture_refreshes():
        site.get()
    assert site.get().content != b"old"


@pytest.mark.parametrize("outcome", [KeyError(), lambda request: HttpResponse(status=500)])
@pytest.mark.parametrize("refresh", ["background", "inline"])
def test_a_server_error_keeps_stale_and_backs_off(site, configure, outcome, refresh, monkeypatch):
    lengthen_backoff(monkeypatch)
    configure(REFRESH=refresh)
    page = stale_page(site, outcome)
    for _ in range(3):
        with capture_refreshes():
            assert site.get().content == b"old"
    assert page.runs == 2


class Allowlist(MiddlewareMixin):
    def process_request(self, request):
        return None if request.META["REMOTE_ADDR"] == "127.0.0.1" else HttpResponseForbidden()


def test_a_page_that_a_replay_cannot_reach_refreshes_inline(site):
    site.outer(Allowlist)
    stale_page(site, "new")
    with capture_refreshes():
        assert site.get().content == b"old"
    refreshed = site.get()
    assert (refreshed.content, status(refreshed)) == (b"new", "fwd=stale; stored")


def test_a_replay_passes_an_ssl_redirect_behind_a_proxy(site, settings):
    settings.SECURE_SSL_REDIRECT = True
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    stale_page(site, "new", x_forwarded_proto="https")
    with capture_refreshes():
        site.get(x_forwarded_proto="https")
    hit = site.get(x_forwarded_proto="https")
    assert (hit.content, is_hit(hit)) == (b"new", True)


@pytest.mark.django_db(transaction=True)
def test_atomic_requests_wrap_the_render_and_its_replay(site, settings, monkeypatch):
    monkeypatch.setitem(settings.DATABASES["default"], "ATOMIC_REQUESTS", True)
    page = site.page(lambda request: str(connection.in_atomic_block))
    assert site.get().content == b"True"
    invalidate_url("/page/", soft=True)
    with capture_refreshes():
        site.get()
    assert (site.get().content, page.runs) == (b"True", 2)


def test_invalidation_beats_a_render_in_flight(site):
    page = site.page("old", held=True)
    first = spawn(site.get)
    page.wait_until_running()
    page.value = "new"
    invalidate_url("/page/")
    page.finish()
    assert (first.result().content, site.get().content) == (b"old", b"new")


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.usefixtures("stopped_clock")
def test_one_tag_reaches_a_value_its_fragment_and_their_page(site, cache, soft):
    price = ["old"]
    fragment = template(
        "{% load stampede %}{% cache_flexible 60 600 f %}{{ price }}{% endcache_flexible %}"
    )

    def read_price():
        return cache.flexible("price", (60, 600), lambda: price[0], tags="product")

    site.page(lambda request: fragment.render({"price": read_price}))
    fragment.render({"price": read_price})  # so the page sees only a fragment hit
    site.get()
    price[0] = "new"
    cache.invalidate_tags("product", soft=soft)
    for _ in range(4):
        with capture_refreshes():
            answer = site.get()
        assert answer.content == b"new" or (soft and status(answer).startswith("hit; ttl=-"))
    assert (answer.content, status(answer)) == (b"new", "hit; ttl=60")


@pytest.mark.parametrize("through", ["decorator"])
def test_tags_may_be_a_function_of_the_views_arguments(site, cache):
    site.cached(
        lambda request, pk: HttpResponse(), "p/<int:pk>/", tags=lambda request, pk: f"p{pk}"
    )
    for _ in range(2):
        cache.invalidate_tags("p1")
        answers = [site.get("/p/1/"), site.get("/p/2/")]
    assert list(map(is_hit, answers)) == [False, True]


def test_a_page_with_too_many_inherited_tags_is_served_but_not_stored(site, cache):
    def view(request):
        for n in range(3):
            cache.remember(f"k{n}", 60, int, tags=[f"{n}.{i}" for i in range(200)])
        return "page"

    site.page(view)
    assert status(site.get()) == "fwd=bypass; detail=tags"


def test_one_anonymous_personal_render_does_not_stop_others_collapsing(site, cache):
    def view(request):
        if "Referer" in request.headers:
            request.session["came_from"] = request.headers["Referer"]
        return "page"

    page = site.page(view)
    site.get(referer="an advert")
    page.gate.clear()
    burst = together(6, site.get)
    wait_for_waiters(cache, 5)
    page.finish()
    results(burst)
    assert page.runs == 2


def test_a_form_page_does_not_queue(site, cache):
    page = site.page(get_token, held=True)
    burst = together(6, site.get)
    page.wait_until_running()
    wait_for_waiters(cache, 5)
    all_inside = threading.Barrier(5, timeout=20)
    page.value = lambda request: f"{all_inside.wait()} {get_token(request)}"
    page.finish()
    assert {answer.status_code for answer in results(burst)} == {200}
    page.value, gated = get_token, page.value
    site.get()
    page.value = gated
    assert {answer.status_code for answer in results(together(5, site.get))} == {200}


def test_a_visitor_whom_a_note_excludes_can_replace_it(site):
    site.page("<!DOCTYPE html>")
    assert status(site.visitor(_ga="DOCTYPE html").get()) == "fwd=bypass; detail=cookie"
    site.visitor(_ga="GA1.2.3").get()
    assert is_hit(site.visitor(_ga="GA1.2.4").get())


@pytest.mark.parametrize("through", ["middleware"])
def test_a_tracked_one_time_link_is_not_used_up_by_a_replay(site):
    page = site.page(lambda request: HttpResponse(status=302))
    site.get("/page/?token=9f86d081884c7d659a2f&utm_source=mail")
    assert [request.GET["utm_source"] for request in page.requests] == ["mail"]


@pytest.mark.django_db
@pytest.mark.parametrize("through", ["decorator"])
def test_a_failed_inline_refresh_is_rolled_back(site, configure, settings, monkeypatch):
    def write_then_fail(request):
        Group.objects.create(name="half done")
        raise KeyError

    configure(REFRESH="inline")
    monkeypatch.setitem(settings.DATABASES["default"], "ATOMIC_REQUESTS", True)
    stale_page(site, write_then_fail)
    assert (site.get().content, Group.objects.count()) == (b"old", 0)


def test_a_waiter_checks_that_the_page_is_for_her(site, cache):
    page = site.page(lambda request: request.COOKIES.get("theme", "plain"), held=True)
    first = spawn(site.get)
    page.wait_until_running()
    waiter = spawn(site.visitor(theme="dark").get)
    wait_for_waiters(cache, 1)
    page.finish()
    assert (first.result().content, waiter.result().content) == (b"plain", b"dark")


@pytest.mark.parametrize("older_first", [True, False])
def test_a_page_that_read_two_generations_of_one_tag_is_no_hit(site, cache, older_first):
    def read_newer():
        cache.invalidate_tags("t")
        return cache.remember("newer", 60, str, tags="t")

    def view(request):
        # A nested call ends first, so the page hears of its generation first.
        cache.remember("older", 60, str if older_first else read_newer, tags="t")
        return read_newer() if older_first else ""

    site.page(view)
    site.get()
    assert not is_hit(site.get())


def test_a_page_built_from_a_stale_part_is_stale(site, cache):
    cache.put("part", "old", (0, 600))
    site.page(lambda request: cache.flexible("part", (60, 600), lambda: "new"))
    with capture_refreshes(execute=False):
        site.get()
        assert_cache_status(site.get(), "stale")
