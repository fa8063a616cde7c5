"""Keys, headers and kinds of view."""

import gzip
import json

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.template.response import TemplateResponse
from django.utils import timezone, translation
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from django.views.decorators.clickjacking import xframe_options_exempt
from django.views.decorators.gzip import gzip_page
from django.views.decorators.http import etag
from freezegun import freeze_time
from rest_framework.response import Response
from rest_framework.views import APIView

from django_stampede import cache_flexible, invalidate_url
from django_stampede.testing import capture_refreshes
from tests.support.site import is_hit, status, template

decorator_only = pytest.mark.parametrize("through", ["decorator"])


class Plain(View):
    def get(self, request):
        return HttpResponse(bytes(range(150, 256)), content_type="image/x", headers={"X-Own": "1"})


class Lazy(View):
    def get(self, request):
        return TemplateResponse(request, template("{{ word }}{{ added }}"), {"word": "süß"})


class Async(View):
    async def get(self, request):
        return TemplateResponse(request, template("async"))


class Api(APIView):
    def get(self, request):
        return Response({"a": 1})


class AddsContext(MiddlewareMixin):
    def process_template_response(self, request, response):
        response.context_data = {**(response.context_data or {}), "added": "!"}
        return response


@pytest.mark.parametrize("on_dispatch", [False, True])
@pytest.mark.parametrize("kind", [Plain, Lazy, Async, Api])
@pytest.mark.usefixtures("stopped_clock")
def test_miss_hit_and_refresh_look_like_the_uncached_view(site, kind, on_dispatch):
    site.outer(AddsContext)
    site.route(xframe_options_exempt(kind.as_view()), "uncached/")
    if on_dispatch:
        decorators = [cache_flexible(60, 600)]
        view = method_decorator(decorators, name="dispatch")(type("Cached", (kind,), {}))
        site.route(xframe_options_exempt(view.as_view()))
    else:
        site.cached(xframe_options_exempt(kind.as_view()))
    answers = [site.get(), site.get()]
    invalidate_url("/page/", soft=True)
    with capture_refreshes():
        answers.append(site.get())
    answers.append(site.get())
    assert [status(a) for a in answers] == [
        "fwd=uri-miss; stored",
        "hit; ttl=60",
        "hit; ttl=-1",
        "hit; ttl=60",
    ]

    def essence(response):
        headers = {k: v for k, v in response.items() if k not in ("Age", "Cache-Status")}
        return response.status_code, headers, response.content

    assert [essence(a) for a in answers] == [essence(site.get("/uncached/", authorization=""))] * 4


@pytest.mark.parametrize("serializer", ["json.JSONSerializer", "msgpack.MSGPackSerializer"])
def test_any_serializer_takes_a_binary_page(site, configure, serializer):
    configure(options={"SERIALIZER": f"django_redis.serializers.{serializer}"})
    site.cached(Plain.as_view())
    miss, hit = site.get(), site.get()
    assert (is_hit(hit), hit.content, hit["X-Own"]) == (True, miss.content, "1")


def test_visitors_who_differ_in_nothing_that_matters_share_one_render(site):
    page = site.page(gzip_page(lambda request: HttpResponse(json.dumps(request.GET) * 50)))
    answers = [
        site.get("/page/?b=2&utm_source=mail&a=1", accept_encoding="gzip, br"),
        site.get("/page/?a=1&b=2", accept_encoding="br,GZIP".lower()),
        site.get("/page/?b=2&a=1", accept_encoding="gzip,br"),
        site.get("/page/?a=1&b=2&gclid=7", accept_encoding="gzip ,  br"),
        site.visitor(_ga="GA1.2").get("/page/?a=%31&b=2", accept_encoding="gzip, br"),
    ]
    assert page.runs == 2  # the first visitor's own, which shows the parameter, and a clean one
    assert all(map(is_hit, answers[2:]))
    assert not any(b"mail" in gzip.decompress(answer.content) for answer in answers[1:])


def test_a_request_with_ignored_parameters_reaches_an_uncacheable_view_intact(site):
    site.page(lambda r: HttpResponse(r.get_full_path(), headers={"Cache-Control": "no-store"}))
    assert site.get("/page/?utm_source=mail").content == b"/page/?utm_source=mail"


class TimeZones(MiddlewareMixin):
    def process_request(self, request):
        timezone.activate(request.headers.get("X-Zone", "UTC"))

    def process_response(self, request, response):
        timezone.deactivate()
        return response


def test_what_matters_gets_its_own_entry(site):
    site.outer(TimeZones)

    def describe(request):
        parts = (
            request.build_absolute_uri(),
            translation.get_language(),
            timezone.get_current_timezone(),
        )
        return HttpResponse(
            f"{parts} {request.headers.get('X-Shape')}", headers={"Vary": "X-Shape"}
        )

    page = site.page(describe)
    requests = [
        {},
        {"secure": True},
        {"url": "/page/?a=1&a=2"},
        {"url": "/page/?a=2&a=1"},
        {"url": "/page/?a=1%26a%3D2"},
        {"accept_language": "de"},
        {"x_zone": "Asia/Tokyo"},
        {"x_shape": "round"},
        {"x_shape": ""},
        *([] if site.is_async else [{"host": "shop.example"}]),
    ]
    first, second = ([site.get(**r).content for r in requests] for _ in range(2))
    assert first == second
    assert len(set(first)) == page.runs == len(requests)
    invalidate_url("/page/")
    assert not any(is_hit(site.get(**r)) for r in requests)


@decorator_only
def test_vary_on_is_unambiguous(site):
    page = site.page(lambda r: r.headers["X-Parts"], vary_on=lambda r: r.headers["X-Parts"].split())
    assert [site.get(x_parts=p).content for p in ("a:b c", "a b:c", "a:b c")] == [
        b"a:b c",
        b"a b:c",
        b"a:b c",
    ]
    assert page.runs == 2


@pytest.mark.parametrize(
    ("url", "dropped"),
    [
        ("/p%C3%A4ge/", [True, True]),
        ("HTTP://TestServer:80/päge/#top", [True, True]),
        ("/päge/?utm_source=x&n=2", [False, True]),
        ("https://other.example/päge/", [False, False]),
    ],
)
@pytest.mark.parametrize("flavour", ["sync"])  # AsyncClient garbles a non-ASCII path
def test_invalidate_url(site, url, dropped):
    site.page(at="päge/")
    for _ in range(2):
        invalidate_url(url)
        answers = [site.get("/päge/"), site.get("/päge/?n=2")]
    assert [not is_hit(answer) for answer in answers] == dropped


def test_invalidate_url_refuses_what_is_no_url():
    with pytest.raises(ValueError, match="neither a URL"):
        invalidate_url("news/")


def test_head_and_conditional_requests_fill_the_cache(site):
    view = etag(lambda request: "v1")(lambda r: HttpResponse("body" if r.method == "GET" else ""))
    page, other = site.page(view), site.page(view, at="other/")
    assert site.visitor().request("head").status_code == 200
    assert site.get("/other/", if_none_match='"v1"').status_code == 304
    assert site.get().content == site.get("/other/").content == b"body"
    assert site.get(if_none_match='"v1"').status_code == 304
    assert is_hit(site.visitor().request("head"))
    assert (page.runs, other.runs) == (1 + (site.through == "middleware"), 1)


def test_age_and_ttl_and_nothing_a_client_sends_forces_a_render(site):
    page = site.page()
    with (
        freeze_time(real_asyncio=True, ignore=["_pytest"]) as clock,
        capture_refreshes(False) as jobs,
    ):
        site.get()
        clock.tick(18)
        hit = site.get(cache_control="no-cache", pragma="no-cache", stampede_replay="1")
        assert (hit["Age"], status(hit), hit.get("Cache-Control")) == ("18", "hit; ttl=42", None)
        clock.tick(45)
        assert status(site.get()) == "hit; ttl=-3"
    assert (page.runs, len(jobs)) == (1, 1)


@decorator_only
def test_browser_ttl(site):
    site.page(browser_ttl=30)
    assert site.get()["Cache-Control"] == site.get()["Cache-Control"] == "max-age=30"


@decorator_only
def test_without_a_total_there_is_no_stale_window(site, cache):
    site.route(cache_flexible(60)(lambda request: HttpResponse()))
    site.get()
    assert [40 < cache.ttl(key) <= 60 for key in cache.keys("*")] == [True]


@pytest.mark.parametrize("through", ["middleware"])
@pytest.mark.usefixtures("stopped_clock")
def test_the_middleware_stands_aside_and_reports_on_every_response(site, settings):
    settings.STAMPEDE_PAGES = {"EXCLUDE_PATHS": [r"^/admin/"], "TTL": ("5", "10")}
    site.page()
    site.page(at="admin/")
    own = cache_flexible(99)(lambda request: HttpResponse())
    site.route(own, "own/")
    site.route(lambda request: own(request), "hidden/")
    for _ in range(2):
        got = [
            status(site.get(url)) for url in ("/page/", "/own/", "/hidden/", "/admin/", "/none/")
        ]
    assert got == [
        "hit; ttl=5",
        "hit; ttl=99",
        "hit; ttl=99",
        "fwd=bypass; detail=excluded",
        "fwd=bypass; detail=no-view",
    ]


def test_a_dummy_cache_just_renders_and_another_backend_is_named(site, settings):
    page = site.page()
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    assert [site.get().content, site.get().content, page.runs] == [b"page", b"page", 2]
    invalidate_url("/page/")
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    assert "django_stampede.cache.StampedeCache" in str(site.get().exc_info[1])


@decorator_only
def test_a_placement_that_cannot_work_is_explained(site):
    class OnMethod(View):
        @cache_flexible(60)
        def get(self, request):
            return HttpResponse()

    class OnDrfHandler(APIView):
        @method_decorator(cache_flexible(60))
        def get(self, request):
            return Response()

    site.route(OnMethod.as_view(), "method/")
    site.route(OnDrfHandler.as_view(), "drf/")
    assert "not a request" in str(site.get("/method/").exc_info[1])
    assert "DRF" in str(site.get("/drf/").exc_info[1])
    with pytest.raises(ImproperlyConfigured, match="as_view"):
        cache_flexible(60)(OnMethod)
    with pytest.raises(TypeError, match="needs its times"):
        cache_flexible(lambda request: None)
    with pytest.raises(ValueError, match="total"):
        cache_flexible(600, 60)


def test_an_unstored_page_still_answers_its_conditions(site):
    site.page(etag(lambda r: "v1")(lambda r: HttpResponse(headers={"Cache-Control": "private"})))
    assert site.get(if_none_match='"v1"').status_code == 304
    assert site.get(if_match='"v0"').status_code == 412


class AddsBanner(MiddlewareMixin):
    def process_template_response(self, request, response):
        response.add_post_render_callback(lambda rendered: rendered.write("+banner"))
        return response


def test_template_response_hooks_run_once(site):
    site.outer(AddsBanner)
    site.cached(Async.as_view())
    assert site.get().content == site.get().content == b"async+banner"


@decorator_only
def test_an_argument_that_cannot_be_keyed_bypasses(site):
    view = cache_flexible(60)(lambda request, helper: HttpResponse())
    site.route(lambda request: view(request, object()))
    assert status(site.get()) == "fwd=bypass; detail=arguments"
