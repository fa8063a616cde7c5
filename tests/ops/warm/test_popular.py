"""`warm_cache --popular`."""

import pytest
from django.http import Http404, HttpResponse
from django.utils import translation

from django_stampede import cache_flexible, invalidate_url
from tests.support.site import is_hit

HOST = "http://testserver"


@pytest.fixture
def cache(configure):
    return configure(STATS=True)


@pytest.fixture
def listed(run_command):
    def listed(limit=100):
        lines = run_command("--popular", limit, "--dry-run", "--concurrency=1")[0].splitlines()
        return [line.split(maxsplit=1)[1] for line in lines if line.startswith("due")]

    return listed


@pytest.fixture
def any_path(site):
    site.cached(lambda request, rest: HttpResponse(translation.get_language()), "<path:rest>")
    return site


def test_the_most_requested_are_warmed_as_they_were_asked_for(any_path, warm, listed):
    site = any_path
    visits = [
        lambda: site.get("/rare/"),
        lambda: site.get("/shop/", secure=True, host="shop.example:8443"),
        lambda: site.get("/caf%C3%A9%3F/?b=%26+x&a=2&a=1&e=", accept_language="de"),
    ]
    for times, visit in enumerate(visits, start=1):
        for _ in range(times):
            visit()
    assert listed(2) == [
        f"{HOST}/café?/?a=2&a=1&b=%26+x&e= [de]",
        "https://shop.example:8443/shop/",
    ]
    for path in ("/rare/", "/shop/", "/caf%C3%A9%3F/"):
        invalidate_url(path)
    assert warm("--popular", 2, "--url=https://shop.example:8443/shop/")["counts"] == (2, 0, 0)
    assert [is_hit(visit()) for visit in visits] == [False, True, True]


def test_ignored_parameters_are_left_out(any_path, listed):
    any_path.get("/a/"), any_path.get("/a/?utm_source=mail&gclid=Cj0KCQjw5ZSWBhCVARIsAL")
    assert listed() == [f"{HOST}/a/"]


@pytest.mark.parametrize("site", ["decorator"], indirect=True)
def test_one_time_links_are_not_listed_but_products_are(any_path, listed):
    links = [
        "/reset/MQ/c3k9ab-5f4dcc3b5aa765d61d8327deb882cf99/",
        "/order/123e4567-e89b-12d3-a456-426614174000/",
        "/confirm/xk3j9qpz7mw2/", "/confirm/deadbeef1234/", "/confirm/qwrtzp4kjhgf/",
        "/confirm/AbCdEfGhIjKl/", "/confirm/483920174653/", "/playstation5Xy7/",
        "/in/?t=playstation5", "/in/?token=abc", "/in/?api_key=1", "/" + "long/" * 100,
        "/unsubscribe/ann@example.com/", "/leave/?email=ann%40example.com",
    ]  # fmt: skip
    products = [
        "/catalogue/the-shellcoders-handbook_209/", "/internationalization/", "/playstation5/",
        "/apple-iphone15promax-256gb/", "/isbn/9780321125217/", "/Photographers/",
        "/search/?keyword=tea&page=2", "/2030/01/31/news/", "/@ann.lee/",
    ]  # fmt: skip
    for path in (*links, *products):
        any_path.get(path)
        assert is_hit(any_path.get(path))
    assert sorted(listed()) == sorted(HOST + path for path in products)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("site", ["decorator"], indirect=True)
def test_only_what_was_stored_for_everyone_is_listed(site, settings, listed):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    site.page(at="own/", per_user=True)
    site.page(at="keyed/", vary_on=lambda request: request.user.pk)
    site.page(lambda request: HttpResponse(headers={"Cache-Control": "private"}), at="private/")
    site.page(Http404(), at="absent/")
    site.page(at="shared/"), site.page(at="bypassed/")
    ann = site.visitor("ann")
    for path in ("/own/", "/keyed/", "/private/", "/absent/", "/shared/") * 2:
        ann.get(path)
    site.get("/bypassed/", authorization="Basic x")
    assert listed() == [f"{HOST}/shared/"]


def test_a_page_that_has_gone_fails_nothing_but_a_broken_one_does(site, settings, warm):
    view = site.page()
    site.get(), site.get(host="old.example")
    invalidate_url("/page/")
    settings.ALLOWED_HOSTS, view.value = ["testserver"], Http404()
    assert warm("--popular", 5)["counts"] == (0, 2, 0)
    view.value = KeyError()
    assert warm("--popular", 5)["counts"] == (0, 1, 1)


@pytest.mark.parametrize("site", ["decorator"], indirect=True)
def test_pages_of_every_cache_count(site, settings, listed):
    plain = {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}
    settings.CACHES = {"default": plain, "pages": settings.CACHES["default"]}
    site.route(cache_flexible(60, cache="pages")(lambda request: HttpResponse()))
    site.get()
    assert listed() == [f"{HOST}/page/"]


def test_without_statistics_it_says_so(configure, warm, run_command):
    (warning,) = warm("--popular", 5)["warnings"]
    assert "no shared page was counted" in warning["reason"]
    assert run_command("--popular", 0) == ("--popular must be from 1 to 2000.", 1)
    configure()
    output, status = run_command("--popular", 5)
    assert status == 1 and 'Set STAMPEDE["STATS"] to True' in output
