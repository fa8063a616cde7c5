"""What outer middleware adds to a response, and responses that never leave."""

import asyncio
import itertools
import threading

import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse
from django.test import AsyncClient
from django.utils.cache import patch_cache_control, patch_vary_headers
from django.utils.decorators import async_only_middleware

from django_stampede import invalidate_url
from django_stampede.testing import capture_refreshes, stampede
from tests.support.callers import PATIENCE, eventually, results, spawn
from tests.support.departures import as_another_process, waiting_for_departures
from tests.support.layers import add_layer, sets, warnings_in
from tests.support.site import is_hit, status

device_by_thread = {}


def varies_by_device(site, gate=None, at_gate=None):
    """The view learns the device in a way that cannot be watched. Only the Vary tells."""

    def after(request, response):
        if at_gate is not None:
            at_gate.append(request)
        assert gate is None or gate.wait(PATIENCE)
        patch_vary_headers(response, ["X-Device"])

    def before(request):
        device_by_thread[threading.get_ident()] = request.headers.get("X-Device", "")

    add_layer(site, before, after)
    return site.page(lambda request: device_by_thread[threading.get_ident()])


def test_an_attribute_with_a_later_vary_gives_a_page_per_device(site):
    add_layer(
        site,
        sets("device", lambda request: request.headers["X-Device"]),
        lambda request, response: patch_vary_headers(response, ["X-Device"]),
    )
    page = site.page(lambda request: request.device)
    assert [site.get(x_device=d).content for d in "abab"] == [b"a", b"b"] * 2
    assert page.runs == 2


def test_a_gained_vary_corrects_the_page_and_its_refresh(site, caplog):
    page = varies_by_device(site)
    assert [site.get(x_device=d).content for d in "abab"] == [b"a", b"b"] * 2
    assert sum("'X-Device'" in text for text in warnings_in(caplog)) == 1
    invalidate_url("/page/", soft=True)
    with capture_refreshes():
        site.get(x_device="a")
    assert ([site.get(x_device=d).content for d in "ac"], page.runs) == ([b"a", b"c"], 4)


def test_a_header_that_the_view_reads_becomes_a_variant_by_an_outer_vary(site):
    add_layer(site, after=lambda request, response: patch_vary_headers(response, ["X-Device"]))
    site.page(lambda request: request.headers["X-Device"])
    assert [is_hit(site.get(x_device="a")) for _ in range(3)] == [False, False, True]


def test_nobody_gets_the_first_page_before_its_response_has_left(site, cache):
    page = varies_by_device(site, gate := threading.Event())
    first = spawn(site.get, x_device="a")
    eventually(lambda: cache.keys("stampede.page.*"))
    others = [spawn(site.get, x_device=device) for device in "aba"]
    eventually(lambda: waiting_for_departures() == 3)
    gate.set()
    assert [answer.content for answer in results([first, *others])] == [b"a", b"a", b"b", b"a"]
    assert page.runs == 2


@pytest.mark.parametrize("leaves", [True, False])
def test_another_process_waits_for_it_too_but_not_for_ever(site, cache, monkeypatch, leaves):
    varies_by_device(site, gate := threading.Event(), at_gate := [])
    first = spawn(site.get, x_device="a")
    eventually(lambda: cache.keys("stampede.page.*"))
    looks = as_another_process(monkeypatch, patience=PATIENCE if leaves else 0)
    other = spawn(site.get, x_device="a")
    # The first page's correction would fence off a second one that is still being rendered.
    eventually(lambda: len(looks) > 1 if leaves else len(at_gate) == 2)
    gate.set()
    assert status(other.result()) == f"fwd=uri-miss; {'collapsed' if leaves else 'stored'}"
    assert first.result().content == b"a"


def replace(request, response):
    return HttpResponse(response.content, headers={"Cache-Control": "private"})


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda request, response: patch_cache_control(response, private=True), "private"),
        (lambda request, response: patch_cache_control(response, no_store=True), "no-store"),
        (lambda request, response: patch_vary_headers(response, ["*"]), "vary"),
        (replace, "private"),
    ],
)
def test_a_page_that_gains_a_refusal_is_withdrawn(site, after, reason):
    add_layer(site, after=lambda r, response: "X-Vip" in r.headers and after(r, response), index=0)
    page = site.page()
    site.get("/page/?seen-before")
    assert {status(site.get(x_vip="1")) for _ in range(2)} == {f"fwd=bypass; detail={reason}"}
    assert ([is_hit(site.get()) for _ in range(2)], page.runs) == ([False, True], 4)


@pytest.mark.parametrize("how", ["asks for the cookie", "tells the request", "tells the response"])
def test_a_cookie_for_what_the_view_decided_stops_sharing(site, how):
    groups = itertools.count()

    def view(request):
        response = HttpResponse(group := str(next(groups)))
        if how == "asks for the cookie":
            request.COOKIES.get("group")
        (request if how == "tells the request" else response).group = f"g{group}"
        return response

    def after(request, response):
        group = getattr(request, "group", None) or getattr(response, "group", "")
        response.set_cookie("group", group.upper() if how != "tells the response" else group)

    add_layer(site, after=after)
    site.page(view)
    assert [site.get().content for _ in range(3)] == [b"0", b"1", b"2"]


def test_an_unrelated_cookie_does_not(site):
    add_layer(site, after=lambda request, response: response.set_cookie("visitor", "7"))
    site.page(lambda request: setattr(request, "title", "News") or "page")
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]


@async_only_middleware
def hangs_up(get_response):
    async def middleware(request):
        response = await get_response(request)
        if "X-Hang-Up" in request.headers:
            asyncio.current_task().cancel()
            await asyncio.sleep(PATIENCE)
        return response

    return middleware


@pytest.mark.parametrize("flavour", ["async"])
@pytest.mark.parametrize("cookies", [{}, {"theme": "dark"}])
def test_a_response_that_never_leaves_is_kept_only_without_cookies(site, cookies):
    async def hang_up():
        (client := AsyncClient()).cookies.load(cookies)
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(client.get("/page/", headers={"X-Hang-Up": "1"}))

    site.outer(hangs_up, 0)
    site.page()
    async_to_sync(hang_up)()
    assert status(site.get()).split(";")[0] == ("fwd=uri-miss" if cookies else "hit")


@pytest.mark.parametrize("flavour", ["async"])
def test_requests_that_share_one_thread_do_not_wait_for_each_other(site):
    devices = iter("aaab")

    async def get():
        return await AsyncClient().get("/page/", headers={"X-Device": next(devices)})

    add_layer(site, after=lambda request, response: patch_vary_headers(response, ["X-Device"]))
    page = site.page(lambda request: dict.get(request.META, "HTTP_X_DEVICE"))  # past the watch
    assert [answer.content for answer in stampede(get, 4)] == [b"a", b"a", b"a", b"b"]
    assert page.runs == 2


def test_a_page_that_is_replaced_on_its_way_out_is_not_corrected(site, cache):
    def replace_it(request, response):
        (key,) = cache.keys("stampede.page.*")
        cache.set(key, "newer")

    add_layer(site, after=replace_it)
    site.page()
    site.get()
    assert list(cache.get_many(cache.keys("stampede.page.*")).values()) == ["newer"]
