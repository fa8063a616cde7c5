"""Views that store nothing take no lease and no permit."""

import pytest
from django.http import Http404, HttpResponse
from django.views.decorators.cache import never_cache

from tests.support.callers import Loader, spawn
from tests.support.internals import forbid_commands, is_rebuilding
from tests.support.site import View, is_hit, status


def private(request):
    return HttpResponse("poll", headers={"Cache-Control": "no-store"})


def ask_for_five(visitor):
    return [visitor.get(f"/page/?room={room}") for room in range(5)]


def test_a_view_that_stores_nothing_does_not_wait_for_a_permit(site, configure, stopped_clock):
    cache = configure(MAX_CONCURRENT_REBUILDS=1, WAIT=0)
    site.page(private)
    ask_for_five(site)
    spawn(cache.remember, "busy", 60, busy := Loader(held=True))
    busy.wait_until_running()
    skipped = site.get("/page/?room=new")
    stopped_clock.tick(2)
    probe = site.get("/page/?room=newer")
    busy.finish()
    for response in (skipped, probe):
        assert (response.content, status(response)) == (b"poll", "fwd=bypass; detail=no-store")


def test_it_sends_nothing_to_redis(site, cache, stopped_clock, monkeypatch):
    site.page(private)
    for _ in range(6):
        site.get()
        stopped_clock.tick(11)  # past the marker
    site.get()
    forbid_commands(cache, monkeypatch)
    assert site.get().content == b"poll"


@pytest.mark.parametrize("through", ["middleware"])
def test_never_cache_is_known_from_the_first_request(site, cache):
    poll = View(held=True)
    site.route(never_cache(lambda request: poll(request)))
    waiting = spawn(site.get)
    poll.wait_until_running()
    assert not is_rebuilding(cache)
    poll.finish()
    assert status(waiting.result()) == "fwd=bypass; detail=private"


def test_a_probe_finds_that_the_view_has_become_cacheable(site, stopped_clock):
    page = site.page(private)
    ask_for_five(site)
    page.value = "public"
    assert status(site.get()) == "fwd=bypass; detail=no-store"
    stopped_clock.tick(2)
    assert [is_hit(site.get()) for _ in range(3)] == [False, False, True]


def test_one_private_url_says_nothing_of_the_others(site, stopped_clock):
    site.page(lambda request: private(request) if request.GET else "public")
    for _ in range(6):
        site.get("/page/?live=1")
        stopped_clock.tick(11)
    site.get("/page/?live=1")
    assert status(site.get()) == "fwd=uri-miss; stored"


@pytest.mark.parametrize("earlier", ["a page", "only 404s"])
def test_a_view_with_pages_is_not_skipped(site, stopped_clock, earlier):
    def view(request):
        if request.GET and earlier == "only 404s":
            raise Http404
        return private(request) if request.GET else "public"

    site.page(view)
    if earlier == "a page":
        site.get()
    ask_for_five(site)
    site.get()
    assert is_hit(site.get())


@pytest.mark.django_db(transaction=True)
def test_members_are_learned_apart_from_guests(site, cache, stopped_clock, monkeypatch):
    site.page(lambda request: f"hello {request.user}")
    member = site.visitor("ann")
    ask_for_five(member)
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]
    forbid_commands(cache, monkeypatch)
    assert member.get("/page/?room=new").content == b"hello ann"
