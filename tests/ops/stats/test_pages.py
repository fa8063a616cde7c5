"""What is counted of requests for pages, and the bypass event."""

import pytest
from django.http import Http404, HttpResponse
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from django_stampede import cache_exempt, cache_flexible
from django_stampede.contrib import opentelemetry
from django_stampede.ops.stats.summary import Counts, summarize
from django_stampede.testing import capture_refreshes
from tests.support.internals import wait_for_refreshes
from tests.support.site import status


def reasons():
    (view,) = summarize().views
    return view.reasons


def bypasses(events):
    return [(event.key, event.reason) for event in events if event.kind == "bypass"]


def test_each_request_is_counted_once(site, cache, stopped_clock, events):
    site.page()
    site.get(), site.get(), site.get()
    stopped_clock.tick(61)
    site.get()
    wait_for_refreshes(cache)
    site.get(authorization="Basic x")
    summary = summarize()
    assert summary.counts == summary.by_kind["pages"] == Counts(hit=2, stale=1, miss=1, bypass=1)
    assert reasons() == {"uri-miss": 1, "authorization": 1}
    assert bypasses(events) == [("/page/", "authorization")]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("stats", [True, False])
def test_a_logged_in_request_sends_a_bypass_event(site, configure, events, stats):
    configure(STATS=stats)
    site.page(lambda request: str(request.user))
    site.get()
    assert status(site.visitor("ann").get()) == "fwd=bypass; detail=credentials"
    assert bypasses(events) == [("/page/", "credentials")]


@pytest.mark.parametrize("error", [Http404, KeyError])
def test_a_view_that_raises_is_counted(site, error):
    site.page(error())
    site.get()
    assert (summarize().counts, reasons()) == (Counts(bypass=1), {"status": 1})


def personal_cookie(get_response):
    def middleware(request):
        response = get_response(request)
        response["Cache-Control"] = "private"
        response.set_cookie("id", "1")
        return response

    return middleware


def test_the_reason_is_the_one_in_cache_status_also_if_an_outer_layer_gave_it(site, events):
    site.outer(personal_cookie)
    site.page()
    before, _, reason = status(site.get()).partition("; detail=")
    assert (before, reasons()) == ("fwd=bypass", {reason: 1})
    assert bypasses(events) == [("/page/", reason)]


def test_layers_within_layers_count_once(site, through, events):
    cached = cache_flexible(60)(lambda request: HttpResponse("page"))
    exempt = cache_exempt(lambda request: HttpResponse("page"))
    site.cached(lambda request: cached(request))
    site.cached(lambda request: exempt(request), "exempt/")
    site.get(), site.get(), site.get("/exempt/"), site.get("/nowhere/")
    assert summarize().counts == Counts(hit=1, miss=1, bypass=int(through == "middleware"))
    assert [reason for path, reason in bypasses(events) if path == "/exempt/"] == ["exempt"]


@pytest.mark.parametrize("through", ["middleware"])
def test_an_excluded_path_is_left_out_of_the_hit_rate(site, settings, events):
    settings.STAMPEDE_PAGES = {"EXCLUDE_PATHS": ["^/page/"]}
    site.page()
    site.get()
    assert (summarize().counts, bypasses(events)) == (Counts(), [("/page/", "excluded")])


@pytest.mark.parametrize(("through", "flavour"), [("decorator", "sync")])
def test_metrics_label_a_bypass_with_its_reason(site):
    reader = InMemoryMetricReader()
    site.page()
    opentelemetry.instrument(MeterProvider([reader]))
    site.get(authorization="Basic x")
    opentelemetry.uninstrument()
    (counter,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert [dict(point.attributes) for point in counter.data.data_points] == [
        {"kind": "bypass", "alias": "default", "reason": "authorization"}
    ]


def test_a_member_who_finds_no_page_is_a_miss(site, cache, db):
    site.page()
    with capture_refreshes(execute=False):
        site.visitor("ann").get()
    counts = summarize().by_kind["pages"]
    assert (counts.miss, counts.bypass) == (1, 0)
