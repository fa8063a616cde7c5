"""`invalidate_url` with a trailing star, and without a trailing slash."""

import pytest
from asgiref.sync import async_to_sync
from django.conf.urls.i18n import i18n_patterns
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from django_stampede import ainvalidate_url, cache_flexible, invalidate_url
from django_stampede.testing import assert_cache_status, capture_refreshes
from tests.support import site as site_module
from tests.support.callers import spawn
from tests.support.params import EVERY_TOPOLOGY
from tests.support.site import Site, View, is_hit

LONG = "/" + "long-" * 60
URLS = [
    "/blog/",
    "/blog/a/?page=2",
    "/blog/ü{}*/",
    "/blogs/",
    "/",
    f"{LONG}/a",
    "/pay/Ab3dEf6hIj9k/",
]


@pytest.fixture
def site(settings, cache):
    return Site(settings, "middleware", is_async=False)


def serve_everything(site, held=False):
    view = View("old", held)
    site.route(lambda request: view(request), "")
    site.route(lambda request, rest: view(request), "<path:rest>")
    return view


@pytest.mark.parametrize("name", ["locmem", *EVERY_TOPOLOGY])
@pytest.mark.parametrize(
    ("pattern", "gone"),
    [
        ("/blog/*", URLS[:3]),
        ("/blog*", URLS[:4]),
        ("/blog/%C3%BC*", URLS[2:3]),
        ("/*", URLS),
        ("http://testserver/blog/a*", URLS[1:2]),
        ("http://other.example/*", []),
        (f"{LONG}/*", URLS[5:6]),
        ("/pay/Ab3dEf6hIj9k/*", URLS[6:]),
        ("/blog/a/?page=*", []),
    ],
)
def test_a_star_drops_the_pages_that_start_so(site, configure, deploy, name, pattern, gone):
    configure(deploy(name).config)
    serve_everything(site)
    for url in URLS:
        site.get(url)
    invalidate_url(pattern)
    assert [url for url in URLS if not is_hit(site.get(url))] == gone


def test_a_token_in_a_path_is_in_no_key(site, server):
    serve_everything(site)
    site.get("/pay/Ab3dEf6hIj9k/")
    assert (bool(server.keys("*/pay/*")), server.keys("*Ab3d*")) == (True, [])


def test_softly_and_from_async_code(site):
    serve_everything(site)
    site.get("/blog/a/")
    async_to_sync(ainvalidate_url)("/blog/*", soft=True)
    with capture_refreshes():
        assert_cache_status(site.get("/blog/a/"), "stale")


def test_a_render_that_is_under_way_is_not_kept(site):
    view = serve_everything(site, held=True)
    rendering = spawn(site.get, "/blog/a/")
    view.wait_until_running()
    invalidate_url("/blog/*")
    view.finish()
    rendering.result(20)
    assert not is_hit(site.get("/blog/a/"))


def test_it_is_repeated_on_commit(site, transactional_db):
    serve_everything(site)
    with transaction.atomic():
        invalidate_url("/blog/*")
        site.get("/blog/a/")
    assert not is_hit(site.get("/blog/a/"))


def test_it_follows_language_prefixes(site):
    view = cache_flexible(60)(lambda request: HttpResponse())
    site_module.urlpatterns += i18n_patterns(path("blog/a/", view))
    site.route(view, "other/")
    site.get("/de/blog/a/")
    invalidate_url("/en/blog/*")
    assert not is_hit(site.get("/de/blog/a/"))


def test_a_first_hit_is_still_one_round_trip(site, configure, link):
    cache = configure(params={"LOCATION": link.url})
    serve_everything(site)
    site.get("/blog/a/b/c/")
    cache.handle().runtime.unnamed_tags.clear()
    assert link.trips_of(lambda: assert_cache_status(site.get("/blog/a/b/c/"), "hit")) == 1


def test_a_star_in_the_host_is_refused():
    with pytest.raises(ValueError, match="only end a path"):
        invalidate_url("https://shop.example*")


@pytest.mark.parametrize(
    ("appends", "is_a_route", "is_gone"),
    [(True, False, True), (False, False, False), (True, True, False)],
)
def test_a_missing_slash_is_added_where_django_would(site, appends, is_a_route, is_gone):
    site.settings.APPEND_SLASH = appends
    site.page()
    if is_a_route:
        site.page(at="page")
    site.get()
    invalidate_url("/page")
    assert is_hit(site.get()) != is_gone
