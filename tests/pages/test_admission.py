"""Made-up query strings and header variants must not fill Redis."""

import io

import pytest
from django.core.cache import caches
from django.core.management import call_command
from django.http import HttpResponse

from django_stampede import cache_flexible, invalidate_url
from tests.support.callers import results, spawn, together
from tests.support.internals import wait_for_holder, wait_for_refreshes, wait_for_waiters
from tests.support.site import View, is_hit, status
from tests.support.topologies import config_for

STORED, FIRST = "fwd=uri-miss; stored", "fwd=bypass; detail=first-request"


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr("django_stampede.pages.admission.ALLOWANCE", 2)


def spend_allowance(site):
    assert [status(site.get(f"/page/?junk={n}")) for n in range(3)] == [STORED, STORED, FIRST]


@pytest.mark.parametrize(("through", "flavour"), [("middleware", "sync")])
@pytest.mark.parametrize("junk", ["query", "header"])
def test_500_junk_requests_for_a_50_kb_page_take_under_4_mb(site, configure, own, junk):
    configure(config_for(own.url))
    site.page(lambda request: HttpResponse("x" * 50_000, headers={"Vary": "Accept"}))
    visitor = site.visitor()
    with own.client() as client:
        before = client.info("memory")["used_memory"]
        for n in range(500):
            visitor.get(f"/page/?{n}") if junk == "query" else visitor.get(accept=f"a/{n}")
        assert client.info("memory")["used_memory"] - before < 4_000_000


@pytest.mark.usefixtures("small_allowance")
class TestWithoutAllowance:
    def test_a_variant_is_stored_when_it_comes_back(self, site):
        site.page()
        spend_allowance(site)
        assert status(site.get("/page/?junk=2")) == STORED
        assert is_hit(site.get("/page/?junk=2"))
        assert status(site.get()) == STORED

    def test_an_outdated_variant_is_stored_again_at_once(self, site):
        site.page()
        spend_allowance(site)
        invalidate_url("/page/")
        assert status(site.get("/page/?junk=0")) == STORED

    def test_hits_earn_it_back(self, site):
        site.page()
        spend_allowance(site)
        assert is_hit(site.get("/page/?junk=0"))
        assert status(site.get("/page/?new=1")) == STORED

    def test_a_session_cookie_is_no_way_round(self, site, cache):
        site.page()
        spend_allowance(site)
        site.visitor(sessionid="made-up").get("/page/?more=junk")
        wait_for_refreshes(cache)
        assert not is_hit(site.get("/page/?more=junk"))

    def test_concurrent_first_requests_share_one_render(self, site, cache):
        page = site.page()
        spend_allowance(site)
        page.gate.clear()
        burst = together(5, lambda: site.get("/page/?new=1"))
        wait_for_waiters(cache, 4)
        page.finish()
        assert {response.content for response in results(burst)} == {b"page"}
        assert page.runs == 3 + 1

    @pytest.mark.parametrize("through", ["decorator"])
    def test_so_do_those_of_two_processes(self, site, settings):
        base = settings.CACHES["default"]
        settings.CACHES = {"default": base, "other": {**base, "STAMPEDE": {"MAX_QUEUE": 1}}}
        view = View()

        def page(request):
            return view(request)

        twins = {alias: cache_flexible(60, cache=alias)(page) for alias in settings.CACHES}
        site.route(lambda request: twins[request.headers.get("X-Process", "default")](request))
        spend_allowance(site)
        view.gate.clear()
        view.started.clear()
        first = spawn(site.get, "/page/?new=1", x_process="other")
        view.wait_until_running()
        second = spawn(site.get, "/page/?new=1")
        wait_for_holder(caches["default"])
        view.finish()
        assert (status(first.result()), second.result().content) == (STORED, b"new")
        assert view.runs == 3 + 1

    def test_warming_always_stores(self, site):
        site.page()
        spend_allowance(site)
        call_command("warm_cache", "--url", "http://testserver/page/?new=1", stdout=io.StringIO())
        assert is_hit(site.get("/page/?new=1"))


def test_one_paths_variants_are_bounded(site, settings):
    settings.STAMPEDE_PAGES = {"MAX_VARIANTS": 2}
    site.page()
    site.page(at="other/")
    for _ in range(2):
        seen = [status(site.get(f"/page/?n={n}")) for n in range(3)]
        assert seen[2] == "fwd=bypass; detail=variants"
    assert all(each.startswith("hit") for each in seen[:2])
    assert status(site.get("/other/?n=2")) == STORED
