"""Which responses a proxy is told that it may keep."""

import pytest
from django.contrib.auth.models import Group
from django.core.cache import cache as default_cache
from django.http import HttpResponse, HttpResponseForbidden
from django.middleware.csrf import get_token

from django_stampede import add_tags, cache_flexible, invalidate_url
from django_stampede.pages.headers import names_in
from django_stampede.proxies.keys import table_key, tag_key
from tests.support.holes import page_from


@pytest.fixture
def site(site, settings, db):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if "Locale" not in each]
    proxy = {"BACKEND": "tests.support.varnish.Recording", "OPTIONS": {"purge": len}}
    settings.STAMPEDE_PAGES = {"PROXIES": [proxy]}
    return site


def is_offered(response):
    return response.has_header("Surrogate-Key") and response.has_header("Surrogate-Control")


def add_gate(site, lets_in):
    def gate(get_response):
        return lambda request: (
            get_response(request) if lets_in(request) else HttpResponseForbidden()
        )

    globals()["gate"] = gate
    site.outer(gate)


def test_a_page_for_everyone_is_offered_for_its_fresh_time_whatever_the_cookies(site):
    site.page(lambda request: add_tags("news") or "page")
    for response in (site.get(), site.visitor(_ga="1").get()):
        assert 50 < int(response["Surrogate-Control"].removeprefix("max-age=")) <= 60
        assert "cookie" not in names_in(response, "Vary")
        assert tag_key("news") in response["Surrogate-Key"].split()


def test_without_the_setting_nothing_is_offered(site, settings):
    settings.STAMPEDE_PAGES = {}
    site.page()
    assert not any(is_offered(site.get()) for _ in range(2))


@pytest.mark.parametrize(
    "view",
    [
        lambda request: HttpResponse(get_token(request)),
        lambda request: HttpResponse(headers={"Cache-Control": "private"}),
        lambda request: HttpResponse(status=404),
    ],
)
def test_a_page_with_something_of_the_visitors_is_not(site, view):
    site.cached(lambda request: view(request))
    assert not any(is_offered(site.get()) for _ in range(3))


def test_a_page_with_a_hole_is_not(site):
    page = page_from(site, "{% nocache %}{% now 'u' %}{% endnocache %}")
    assert not any(is_offered(site.get()) for _ in range(3))
    assert page.runs == 1


def test_a_page_for_guests_varies_on_cookies(site):
    site.page(lambda request: str(request.user))
    for response in (site.get(), site.get()):
        assert is_offered(response) and "cookie" in names_in(response, "Vary")


@pytest.mark.parametrize(
    ("setting", "value", "header"),
    [
        ("USE_X_FORWARDED_HOST", True, "x-forwarded-host"),
        ("USE_X_FORWARDED_PORT", True, "x-forwarded-port"),
        ("SECURE_PROXY_SSL_HEADER", ("HTTP_X_FORWARDED_SSL", "on"), "x-forwarded-ssl"),
    ],
)
def test_a_header_that_gives_the_address_goes_into_vary(site, settings, setting, value, header):
    setattr(settings, setting, value)
    site.page(lambda request: request.build_absolute_uri())
    for response in (site.get(), site.get()):
        assert is_offered(response) and header in names_in(response, "Vary")


def test_a_members_hit_is_not_offered(site):
    site.page()
    site.get()
    assert not is_offered(site.visitor("ann").get())


@pytest.mark.parametrize(
    ("lets_in", "header"),
    [
        (lambda request: request.headers.get("X-Door") != "shut", "x-door"),
        (lambda request: "banned" not in request.COOKIES, "cookie"),
        (lambda request: not request.user.is_staff, "cookie"),
    ],
)
def test_what_a_gate_in_middleware_reads_goes_into_vary(site, lets_in, header):
    add_gate(site, lets_in)
    site.page()
    for response in (site.get(), site.get()):
        assert is_offered(response) and header in names_in(response, "Vary")


@pytest.mark.parametrize("ignored", [[], ["REMOTE_ADDR"]])
def test_a_gate_by_address_keeps_the_page_from_the_proxy(site, settings, ignored):
    settings.STAMPEDE_PAGES = {**settings.STAMPEDE_PAGES, "IGNORE_HEADERS": ignored}
    add_gate(site, lambda request: request.META["REMOTE_ADDR"] == "127.0.0.1")
    site.page()
    responses = site.get(), site.get()
    assert [(each.status_code, is_offered(each)) for each in responses] == [(200, False)] * 2


def test_the_tables_of_a_gate_are_among_the_keys(site):
    add_gate(site, lambda request: not Group.objects.filter(name="maintenance").exists())
    site.page()
    site.get()
    assert table_key("auth_group") in site.get()["Surrogate-Key"].split()


def test_a_page_that_is_outdated_on_its_way_out_is_not_offered(site):
    def purging(get_response):
        return lambda request: (get_response(request), invalidate_url("/page/"))[0]

    globals()["purging"] = purging
    site.outer(purging)
    site.page()
    assert not is_offered(site.get())


@pytest.mark.parametrize("through", ["middleware"])
def test_a_page_that_read_a_plain_key_is_not_offered(site):
    site.page(lambda request: default_cache.get("banner", "none"))
    assert not any(is_offered(site.get()) for _ in range(2))


@pytest.mark.parametrize("through", ["middleware"])
@pytest.mark.parametrize(
    "is_closed",
    [
        lambda: default_cache.get("closed"),
        lambda: default_cache.remember("closed", 60, Group.objects.exists, track=True),
    ],
)
def test_nor_is_one_whose_gate_read_the_cache(site, is_closed):
    add_gate(site, lambda request: not is_closed())
    site.page()
    responses = site.get(), site.get()
    assert [(each.status_code, is_offered(each)) for each in responses] == [(200, False)] * 2


@pytest.mark.parametrize("through", ["middleware"])
def test_a_page_with_a_tracked_value_is_offered_with_that_values_tables(site, transactional_db):
    # Once another test has loaded the lab, its receiver reads this for each of a value's events.
    shared = {"SHARED_ATTRIBUTES": ["testproject.lab.strategies._events"]}
    site.settings.STAMPEDE_PAGES = site.settings.STAMPEDE_PAGES | shared
    site.page(lambda request: str(default_cache.remember("n", 60, Group.objects.count, track=True)))
    site.get()
    assert table_key("auth_group") in site.get()["Surrogate-Key"].split()


@pytest.mark.parametrize("through", ["decorator"])
def test_a_response_that_is_made_of_two_cached_views_is_not_offered(site):
    first = cache_flexible(60, key_prefix="1")(lambda request: HttpResponse("first"))
    second = cache_flexible(60, key_prefix="2", tags="news")(lambda request: HttpResponse("second"))

    def both(request):
        return HttpResponse(first(request).content + second(request).content)

    site.route(both)
    assert not any(is_offered(site.get()) for _ in range(2))
