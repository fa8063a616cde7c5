"""Headers, META and attributes that a render reads."""

import itertools
import logging

import pytest
import sentry_sdk
from corsheaders.middleware import CorsMiddleware
from django.contrib.auth.models import Group
from django.http import HttpResponse
from django.template import Context, RequestContext, Template, context_processors
from django.utils.functional import SimpleLazyObject
from django_htmx.middleware import HtmxMiddleware
from log_request_id.middleware import RequestIDMiddleware
from rest_framework.decorators import api_view, throttle_classes
from rest_framework.response import Response
from rest_framework.throttling import AnonRateThrottle

from django_stampede import cache_flexible, invalidate_url
from django_stampede.testing import capture_refreshes
from tests.support.layers import add_layer, sets, warnings_in
from tests.support.site import from_template, is_hit, status
from tests.support.visitors import wants_draft

decorator_only = pytest.mark.parametrize("through", ["decorator"])


def texts(site, *requests):
    return [site.get(**headers).content.decode() for headers in requests]


def test_a_ninja_route_answers_each_partner_and_nobody(site):
    from ninja import NinjaAPI
    from ninja.security import APIKeyHeader

    class PartnerKey(APIKeyHeader):
        param_name = "X-Partner-Key"

        def authenticate(self, request, key):
            return key

    api = NinjaAPI(urls_namespace=f"{site.through}{site.is_async}")
    api.get("/page/", auth=PartnerKey())(lambda request: request.auth)
    site.cached(next(p.callback for p in api.urls[0] if str(p.pattern) == "page/"))
    first, second, nobody = site.get(x_partner_key="A"), site.get(x_partner_key="B"), site.get()
    assert (first.json(), second.json(), nobody.status_code) == ("A", "B", 401)
    assert status(first) == status(second) == "fwd=bypass; detail=header"


@pytest.mark.parametrize(
    "read",
    [
        lambda r: r.headers.get("x-key", ""),
        lambda r: r.META.get("HTTP_X_KEY", ""),
        lambda r: "k" if "X_Key" in r.headers else "",
        lambda r: getattr(r, "environ", r.META).pop("HTTP_X_KEY", ""),
        from_template("{{ request.headers.x_key }}"),
    ],
)
def test_a_page_that_reads_a_header_is_for_requests_without_it(site, read):
    add_layer(site, lambda request: request.headers and None)
    page = site.page(read)
    assert texts(site, {"x_key": "k"}, {}, {"x_key": "k"}, {"x_other": "1"}) == ["k", "", "k", ""]
    assert page.runs == 3


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda r: r.META["REMOTE_ADDR"], "client-address"),
        (
            lambda r: str(getattr(r, "scope", {}).get("client") or r.META["REMOTE_ADDR"]),
            "client-address",
        ),
        (lambda r: str(getattr(r, "scope", {}).get("headers") or dict(r.headers)), "header"),
        (lambda r: str(len({**r.META})), "header"),
    ],
)
def test_the_address_or_all_headers_make_a_page_personal(site, read, reason):
    site.page(read)
    assert {status(site.get()) for _ in range(2)} == {f"fwd=bypass; detail={reason}"}


def test_a_throttled_drf_view_is_not_cached_and_the_log_says_why(site, caplog):
    class Throttle(AnonRateThrottle):
        rate = "2/min"

    site.cached(api_view()(throttle_classes([Throttle])(lambda request: Response())))
    assert [site.get().status_code for _ in range(3)] == [200, 200, 429]
    (warning,) = (text for text in warnings_in(caplog) if "REMOTE_ADDR" in text)
    assert "throttling.py:" in warning and "IGNORE_HEADERS" in warning


def test_htmx_partials_and_the_page_are_all_cached(site, caplog):
    def view(request):
        return f"part {request.htmx.target}" if request.htmx else "page"

    site.outer(HtmxMiddleware)
    add_layer(site, lambda request: request.htmx.target and None)  # so it is remembered
    page = site.page(view)
    requests = [{}, *({"hx_request": "true", "hx_target": target} for target in "ab")]
    for order in (1, -1):
        invalidate_url("/page/")
        assert texts(site, *requests[::order] * 2) == ["page", "part a", "part b"][::order] * 2
    assert page.runs == 6
    assert sum("'Hx-Request'" in text for text in warnings_in(caplog)) == 1


def test_accepted_types_that_were_worked_out_earlier_still_count(site):
    add_layer(site, lambda request: request.accepts("text/html") and None)
    page = site.page(lambda request: str(request.accepts("text/html")))
    assert texts(site, *[{"accept": "text/html"}, {"accept": "a/b"}] * 2) == ["True", "False"] * 2
    assert page.runs == 2


def test_a_forwarded_host_that_the_key_lacks_does_not_reach_others(site):
    site.page(lambda request: request.headers.get("X-Forwarded-Host", ""))
    assert texts(site, {"x_forwarded_host": "other.example"}, {}) == ["other.example", ""]


def test_the_settings_allow_a_header_or_vary_on_it(site, settings, caplog):
    settings.STAMPEDE_PAGES = {
        "IGNORE_HEADERS": ["user-agent", "REMOTE_ADDR"],
        "VARY_HEADERS": ["X-Country"],
    }
    page = site.page(
        lambda r: r.META["REMOTE_ADDR"] and r.headers["User-Agent"] and r.headers["X-Country"]
    )
    requests = ({"user_agent": str(n), "x_country": c} for n, c in enumerate("abab"))
    assert (texts(site, *requests), page.runs, warnings_in(caplog)) == (list("abab"), 2, [])


@decorator_only
def test_what_vary_on_read_is_in_the_key_already(site):
    add_layer(site, sets("shop", lambda request: request.headers["X-Shop"]))

    def read(request):
        return f"{request.META['REMOTE_ADDR']} {request.headers['X-A'][0]}{request.shop[0]}"

    page = site.page(read, vary_on=read)
    texts(site, {"x_a": "a1", "x_shop": "s1"}, {"x_a": "a2", "x_shop": "s2"})
    assert page.runs == 1


def test_a_warning_comes_once_and_names_the_templates_line(site, caplog):
    site.page(from_template("\n\n{{ request.META.HTTP_REFERER }}"))
    texts(site, {"referer": "a"}, {"referer": "b"}, {})
    (warning,) = warnings_in(caplog)
    assert "'Referer'" in warning and "<unknown source>:3" in warning


def test_a_stock_site_keeps_its_hits_and_hears_no_warning(site, settings, caplog):
    class Tagging(logging.Filter):
        def filter(self, record):
            record.tags = record.request.id, dict(record.request.META)
            return True

    def view(request):
        logger.error("seen", extra={"request": request})
        with sentry_sdk.new_scope() as scope:
            scope.set_client(sentry_sdk.Client(default_integrations=False, transport=Nowhere))
            scope.add_event_processor(lambda event, hint: reported.append({**request.META}))
            sentry_sdk.capture_message("seen")
        context = RequestContext(request, processors=[context_processors.debug])
        request.build_absolute_uri()
        return Response(Template("{{ user }} {{ request.LANGUAGE_CODE }}").render(context) * 50)

    class Nowhere(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            pass

    logger, reported = logging.Logger("view"), []
    logger.addFilter(Tagging())
    logger.addHandler(logging.NullHandler())
    settings.DEBUG = settings.CORS_ALLOW_ALL_ORIGINS = True
    site.outer(RequestIDMiddleware, 0)
    site.outer(CorsMiddleware, 0)
    site.cached(api_view()(view))
    site.get()
    hit = site.visitor(_ga="1").get(
        origin="https://a.example", user_agent="x", accept_encoding="gzip", accept_language="en-GB"
    )
    assert (is_hit(hit), len(reported), warnings_in(caplog)) == (True, 1, [])


def test_what_a_render_writes_into_meta_reaches_the_outer_layers(site):
    add_layer(site, after=lambda r, response: response.headers.setdefault("X-N", r.META["note"]))
    site.page(lambda request: request.META.update(note="kept") or "page")
    assert site.get()["X-N"] == "kept"


@pytest.mark.parametrize(
    "wrap",
    [
        int,
        lambda pk: {"ids": [pk]},
        lambda pk: Group(pk=pk, name=pk),
        lambda pk: (lazy := SimpleLazyObject(lambda: int(pk))) and lazy,
    ],
)
def test_an_attribute_from_outer_middleware_is_part_of_the_variant(site, wrap, caplog):
    add_layer(site, sets("tenant", lambda request: wrap(request.headers["X-Tenant"])))
    page = site.page(lambda request: str(request.tenant))
    got = texts(site, *({"x_tenant": pk} for pk in "1212"))
    assert (got, page.runs) == ([str(wrap(pk)) for pk in "1212"], 2)
    (warning,) = warnings_in(caplog)
    assert "request.tenant" in warning and __file__ in warning and "SHARED_ATTRIBUTES" in warning


def test_an_attribute_that_only_some_requests_have_counts(site):
    add_layer(site, lambda r: setattr(r, "vip", True) if "X-Vip" in r.headers else None)
    site.page(lambda request: str(hasattr(request, "vip")))
    assert texts(site, {}, {"x_vip": "1"}, {}) == ["False", "True", "False"]


def test_an_attribute_counts_as_it_was_before_the_view_changed_it(site):
    add_layer(site, sets("trail", lambda request: list(request.headers["X-Trail"])))
    site.page(lambda request: request.trail.append("b") or "".join(request.trail))
    assert texts(site, {"x_trail": "a"}, {"x_trail": "ab"}) == ["ab", "abb"]


def test_a_lazy_attribute_counts_by_what_it_reads(site):
    add_layer(site, sets("key", lambda r: SimpleLazyObject(lambda: r.headers.get("X-Key", ""))))
    page = site.page(lambda request: str(request.key))
    assert (texts(site, {}, {"x_key": "k"}, {}), page.runs) == (["", "k", ""], 2)


def test_an_attribute_that_never_repeats_stops_filling_the_cache(site, settings, cache):
    ids = itertools.count()
    add_layer(site, sets("id", lambda request: next(ids)))
    site.page(lambda request: str(request.id))
    got = [status(site.get()) for _ in range(34)]
    assert got == ["fwd=uri-miss; stored"] * 32 + ["fwd=bypass; detail=variants"] * 2
    ids = itertools.count(5)  # one hit, and there is room again
    assert is_hit(site.get())
    ids = itertools.count(100)
    assert status(site.get()) == "fwd=uri-miss; stored"
    settings.STAMPEDE_PAGES = {"SHARED_ATTRIBUTES": ["id"]}
    assert [is_hit(site.get("/page/?new")) for _ in range(2)] == [False, True]


def test_a_replay_that_is_another_variant_does_not_replace_the_page(site):
    add_layer(site, sets("device", lambda request: request.headers.get("X-Device", "desk")))
    page = site.page(lambda request: f"old {request.device}")
    site.get(x_device="phone")
    invalidate_url("/page/", soft=True)
    page.value = lambda request: f"new {request.device}"
    with capture_refreshes():
        site.get(x_device="phone")
    refreshed = site.get(x_device="phone")
    assert (refreshed.content, status(refreshed)) == (b"new phone", "fwd=stale; stored")


@pytest.mark.parametrize("reason", ["preview", "bypass-if"])
def test_a_preview_neither_reads_nor_stores(site, settings, reason):
    if reason == "preview":
        add_layer(site, sets("is_preview", wants_draft))
    else:
        settings.STAMPEDE_PAGES = {"BYPASS_IF": ["tests.support.visitors.wants_draft"]}
    page = site.page()
    # Without the request, as Wagtail's blocks may be.
    source = "{% load stampede %}{% cache_flexible 60 600 f %}{{ text }}{% endcache_flexible %}"
    for text, headers in [("draft", {"x_draft": "1"}), ("live", {}), ("draft", {"x_draft": "1"})]:
        page.value = lambda request, text=text: Template(source).render(Context({"text": text}))
        answer = site.get(**headers)
        assert answer.content.decode() == text
    assert status(answer) == f"fwd=bypass; detail={reason}"
    assert is_hit(site.get())


def test_a_view_that_makes_its_request_a_preview_is_not_stored(site):
    site.page(lambda request: setattr(request, "is_preview", True) or "draft")
    assert {status(site.get()) for _ in range(2)} == {"fwd=bypass; detail=preview"}


def test_a_view_that_is_called_without_a_handler_is_stored_at_once(cache, rf):
    view = cache_flexible(60)(lambda request: HttpResponse())
    assert [is_hit(view(rf.get("/", headers={"Cookie": "a=b"}))) for _ in range(2)] == [False, True]
