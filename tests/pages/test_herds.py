"""Pages and fragments that fail, that queue for a permit, or whose parts stay stale."""

import asyncio
import threading
import time
from collections import Counter

import pytest
from django.core.cache import caches
from django.http import HttpResponse
from django.utils.deprecation import MiddlewareMixin

from django_stampede import RebuildFailed, WaitTimeout, cache_flexible, get_cache, invalidate_url
from django_stampede.core.lease import Lease
from django_stampede.pages import pending
from django_stampede.testing import assert_cache_status, capture_refreshes
from tests.support.callers import Loader, eventually, never, results, spawn, together
from tests.support.internals import (
    held_back,
    is_rebuilding,
    wait_for_holder,
    wait_for_queue,
    wait_for_refreshes,
    wait_for_waiters,
)
from tests.support.site import View, is_hit, status, template
from tests.support.topologies import config_for

FRAGMENT = "{% load stampede %}{% cache_flexible 60 600 f %}{{ load }}{% endcache_flexible %}"


class FailingQuery:
    def __init__(self):
        self.inside, self.peak, self._lock = 0, 0, threading.Lock()

    def __call__(self, *args):
        with self._lock:
            self.inside += 1
            self.peak = max(self.peak, self.inside)
        time.sleep(0.02)
        with self._lock:
            self.inside -= 1
        raise LookupError("her own secret")


@pytest.fixture(params=["Redis", "locmem", "an outage"])
def anywhere(request, configure, deploy, start_server):
    if request.param == "an outage":
        (server := start_server()).kill()
        return configure(config_for(server.url))
    return configure(deploy("locmem").config) if request.param == "locmem" else configure()


def test_a_slow_failure_holds_its_waiters_for_only_one_more_render(site, anywhere, monkeypatch):
    monkeypatch.setattr("django_stampede.core.build.SLOW_FAILURE", 0)
    page = site.page(FailingQuery(), held=True)
    burst = together(5, site.get)
    wait_for_waiters(anywhere, 4)
    page.finish()
    assert Counter(answer.status_code for answer in results(burst)) == {500: 2, 503: 3}
    assert [hasattr(r, "stampede_replay") for r in page.requests] == [False, True, False]


def test_a_failing_page_is_no_herd(site, anywhere, monkeypatch):
    monkeypatch.setattr("django_stampede.core.build.SLOW_FAILURE", 60)
    page = site.page(query := FailingQuery(), held=True)
    burst = together(30, site.get)
    wait_for_waiters(anywhere, 29)
    page.finish()
    answers = results(burst)
    assert Counter(answer.status_code for answer in answers) == {500: 3, 503: 27}
    assert query.peak <= 3
    assert [hasattr(r, "stampede_replay") for r in page.requests] == [False, False, True, False]
    refused = next(answer for answer in answers if answer.status_code == 503)
    assert (refused["Retry-After"], status(refused)) == ("1", "fwd=uri-miss; detail=failing")
    assert "no-store" in refused["Cache-Control"]


def test_a_failing_fragment_is_no_herd(anywhere):
    load = Loader(query := FailingQuery(), held=True)
    burst = together(30, lambda: template(FRAGMENT).render({"load": load}))
    wait_for_waiters(anywhere, 29)
    load.finish()
    errors = [caller.exception() for caller in burst]
    assert Counter(map(type, errors)) == {LookupError: 3, RebuildFailed: 27}
    assert (query.peak, load.runs) == (1, 3)
    assert not any("secret" in str(error) for error in errors if type(error) is RebuildFailed)


def test_one_visitors_bad_requests_get_nobody_refused(site):
    site.page(lambda request: (request.COOKIES.get("broken") and FailingQuery()()) or "fine")
    assert [site.visitor(broken="1").get().status_code for _ in range(4)] == [500] * 4
    assert is_hit(site.get())


def test_a_page_that_has_recovered_is_served_once_the_refusal_ends(site):
    page = site.page(FailingQuery())
    assert [site.get().status_code for _ in range(4)] == [500, 500, 500, 503]
    page.value = "mended"
    invalidate_url("/page/")
    assert site.get().content == b"mended"


def test_a_page_whose_part_stays_stale_renders_a_handful_of_times(site, cache):
    cache.put("part", "old", (0, 600))
    page = site.page(lambda request: cache.flexible("part", (60, 600), Loader(KeyError())))
    for _ in range(40):
        assert site.get().content == b"old"
        wait_for_refreshes(cache)
    assert page.runs <= 5


def test_one_request_refreshes_a_page_its_fragment_and_their_value(site, cache):
    price = Loader("old")
    context = {"load": lambda: cache.flexible("price", (60, 600), price, tags="t")}
    site.page(lambda request: template(FRAGMENT).render(context))
    site.get()
    price.value = "new"
    cache.invalidate_tags("t", soft=True)
    with capture_refreshes() as refreshes:
        assert_cache_status(site.get(), "stale")
    assert_cache_status(answer := site.get(), "hit")
    assert (answer.content, len(refreshes)) == (b"new", 1)


@pytest.fixture
def capped(configure):
    return configure(MAX_CONCURRENT_REBUILDS=1, WAIT=5)


def take_the_permit(cache):
    spawn(cache.remember, "busy", 60, load := Loader(held=True))
    load.wait_until_running()
    return load


def test_pages_and_fragments_queue_for_a_permit(site, capped):
    page, busy = site.page(), take_the_permit(capped)
    waiting = [spawn(site.get), spawn(template(FRAGMENT).render, {"load": "text"})]
    wait_for_queue(capped, 2)
    assert page.runs == 0
    busy.finish()
    assert (waiting[0].result().content, waiting[1].result()) == (b"page", "text")


def test_after_the_wait_only_what_is_known_to_be_uncacheable_renders(site, configure):
    cache = configure(MAX_CONCURRENT_REBUILDS=1, WAIT=0.05)
    site.page(never)
    site.page(lambda request: HttpResponse(headers={"Cache-Control": "no-store"}), at="own/")
    site.get("/own/")
    busy = take_the_permit(cache)
    for answer in (site.get(), site.visitor(sessionid="hers").get(), site.get("/page/?utm_id=1")):
        assert (answer.status_code, answer["Retry-After"]) == (503, "1")
        assert status(answer) == "fwd=uri-miss; detail=overloaded"
    with pytest.raises(WaitTimeout):
        template(FRAGMENT).render({"load": never})
    assert site.get("/own/").status_code == 200
    busy.finish()
    assert site.visitor(sessionid="hers").get("/own/").status_code == 200


class ReadsAValue(MiddlewareMixin):
    def process_request(self, request):
        if hasattr(request, "stampede_replay"):
            get_cache().remember("menu", 0, str, wait=0)


@pytest.mark.parametrize("replay", ["awaited", "in the background"])
def test_builds_inside_a_replay_use_its_permit(site, capped, replay):
    site.outer(ReadsAValue)
    answers = iter(["first", "second"])
    site.page(lambda r: r.get_full_path() and capped.remember("part", 0, answers.__next__, wait=0))
    if replay == "awaited":
        with capture_refreshes(execute=False):
            site.get("/page/?utm_source=mail")
        assert status(site.get("/page/?utm_source=mail")) == "fwd=uri-miss; stored"
    else:
        site.get()
        invalidate_url("/page/", soft=True)
        site.get()
        wait_for_refreshes(capped)
        assert site.get().content == b"second"


@pytest.mark.parametrize("through", ["decorator"])
@pytest.mark.parametrize("cookies", [{}, {"theme": "dark"}])
def test_a_handed_page_is_only_for_its_audience(site, cache, settings, cookies):
    base = settings.CACHES["default"]
    settings.CACHES = {"default": base, "other": {**base, "STAMPEDE": {"MAX_QUEUE": 1}}}
    view = View(lambda request: request.COOKIES.get("theme", "plain"))

    def page(request):
        return view(request)

    twins = {alias: cache_flexible(60, cache=alias)(page) for alias in settings.CACHES}
    site.route(lambda request: twins[request.headers.get("X-Process", "default")](request))
    site.get()  # from now on its pages are public at once
    invalidate_url("/page/")
    view.gate.clear()
    view.started.clear()
    with held_back(caches["default"]) as arrived:
        waiter = spawn(site.visitor(**cookies).get)
        arrived()
        time.sleep(0.02)
        spawn(site.get, x_process="other")
        view.wait_until_running()
    wait_for_holder(caches["default"])
    invalidate_url("/page/")
    view.finish()
    expected = (
        (b"dark", "fwd=bypass; detail=cookie") if cookies else (b"plain", "fwd=uri-miss; collapsed")
    )
    assert (waiter.result().content, status(waiter.result())) == expected


@pytest.mark.parametrize("flavour", ["async"])
@pytest.mark.parametrize("cookies", [{}, {"_ga": "1"}])
def test_a_render_whose_client_hung_up_is_stored_only_for_a_plain_request(site, cache, cookies):
    load = Loader(held=True)

    async def view(request):
        return HttpResponse(await asyncio.to_thread(load))

    async def hang_up():
        request = asyncio.create_task(site.visitor(**cookies).client.get("/page/"))
        await asyncio.to_thread(load.wait_until_running)
        request.cancel()
        await asyncio.wait([request])
        load.finish()
        await asyncio.to_thread(eventually, lambda: not is_rebuilding(cache))

    site.cached(view)
    asyncio.run(hang_up())
    assert is_hit(site.get()) is not bool(cookies)


@pytest.mark.parametrize("flavour", ["async"])
@pytest.mark.parametrize("step", ["commit", "correction"])
def test_a_hang_up_at_the_last_moment_leaves_no_pending_page(site, cache, monkeypatch, step):
    owner, name = (Lease, "commit") if step == "commit" else (pending, "replace_entry")
    original, gate = getattr(owner, name), Loader(held=True)

    async def held(*args):
        await asyncio.to_thread(gate)
        return await original(*args)

    async def view(request):
        return HttpResponse()

    async def hang_up():
        request = asyncio.create_task(site.visitor().client.get("/page/"))
        await asyncio.to_thread(gate.wait_until_running)
        request.cancel()
        await asyncio.wait([request])
        gate.finish()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    monkeypatch.setattr(owner, name, held)
    site.cached(view)
    asyncio.run(hang_up())
    assert is_hit(site.get())
