"""Wrong pages that default settings must never give, each with others of its kind."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.db import connection
from django.http import HttpResponse

from django_stampede import cache_exempt, memoize
from django_stampede.testing import capture_refreshes
from testproject.servers import ROOT
from tests.support.layers import add_layer, sets, warnings_in
from tests.support.site import is_hit, status, template

pytestmark = pytest.mark.django_db


def test_an_object_on_the_request_is_not_shown_to_the_next_visitor(site):
    add_layer(site, sets("basket", lambda r: SimpleNamespace(owner=r.COOKIES["name"])))
    site.page(lambda request: request.basket.owner)
    names = ["ann", "bob", "cy"]
    assert [get_as(site, name).text for name in names] == names


def get_as(site, name):
    visitor = site.visitor()
    visitor.client.cookies["name"] = name
    return visitor.get()


def test_a_row_on_the_request_keeps_a_variant_for_each(site):
    add_layer(site, sets("tenant", lambda r: Group(pk=r.COOKIES["name"])))
    page = site.page(lambda request: str(request.tenant.pk))
    assert ([get_as(site, pk).text for pk in "1212"], page.runs) == (list("1212"), 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda: Group.objects.create(name=f"g{Group.objects.count()}").pk,
        lambda: connection.cursor().execute("CREATE TABLE IF NOT EXISTS visits (n)") and 0,
    ],
)
def test_a_view_that_writes_runs_for_each_visitor(site, write, caplog):
    page = site.page(lambda request: str(write()))
    assert [status(site.get()) for _ in range(3)] == ["fwd=bypass; detail=write"] * 3
    assert page.runs == 3
    (warning,) = warnings_in(caplog)
    assert __file__ in warning and "on_each_visit" in warning


def in_fragment(cache, request):
    source = "{% load stampede %}{% cache_flexible 60 600 hi %}{{ user }}{% endcache_flexible %}"
    return template(source).render({}, request)


def in_value(cache, request):
    return cache.remember("hi", 60, lambda: str(request.user))


def in_closure(cache, request):
    user = request.user
    assert user.pk or user.is_anonymous  # it is loaded before the callback runs
    return cache.get_or_set("hi", lambda: str(user))


def in_nested_value(cache, request):
    return cache.remember("outer", 60, lambda: in_value(cache, request))


def in_batch(cache, request):
    return cache.remember_many(["hi"], 60, lambda keys: {"hi": str(request.user)})["hi"]


def in_memoized(cache, request):
    return _name_of(request)


def in_async_value(cache, request):
    async def name():
        return str(await request.auser())

    return async_to_sync(cache.aremember)("hi", 60, name)


def on_another_thread(cache, request):
    assert request.user.pk or request.user.is_anonymous
    with ThreadPoolExecutor(1) as pool:
        return cache.remember("hi", 60, lambda: pool.submit(lambda: str(request.user)).result())


@memoize(60, key=lambda request: "hi")
def _name_of(request):
    return str(request.user)


PARTS = [
    in_fragment, in_value, in_closure, in_nested_value, in_batch, in_memoized, in_async_value,
    on_another_thread,
]  # fmt: skip


@pytest.mark.parametrize("built_at", ["/page/", "/uncached/"])
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(("through", "flavour"), [("decorator", "sync"), ("middleware", "async")])
def test_no_page_is_stored_from_a_part_that_read_another_visitor(site, cache, part, built_at):
    site.page(lambda request: part(cache, request))
    site.route(cache_exempt(lambda request: HttpResponse(part(cache, request))), "uncached/")
    with capture_refreshes():
        assert site.visitor("alice").get(built_at).text == "alice"
    site.get()
    # A value is shared by its key, whatever it read. Once it is gone, no page may still show it.
    cache.delete_many(["hi", "outer"])
    _name_of.invalidate(None)
    assert site.get().text == "AnonymousUser"


def test_a_page_takes_on_the_reads_of_a_value_that_it_found(site, cache):
    site.route(cache_exempt(lambda request: HttpResponse(in_value(cache, request))), "uncached/")
    site.get("/uncached/")
    site.page(lambda request: in_value(cache, request))
    site.get()
    assert is_hit(site.get())
    assert status(site.visitor("alice").get()) == "fwd=bypass; detail=credentials"


def test_a_value_that_is_refreshed_in_the_background_is_watched_too(site, cache, caplog):
    def theme(request):
        return cache.flexible("theme", (60, 600), lambda: request.COOKIES.get("theme", "plain"))

    site.route(cache_exempt(lambda request: HttpResponse(theme(request))), "uncached/")
    site.page(theme)
    cache.put("theme", "old", (0, 600))
    with capture_refreshes():
        site.visitor(theme="dark").get("/uncached/")
    assert cache.get("theme") == "dark"
    assert status(site.get()) == "fwd=bypass; detail=personal-part"
    assert "that value's key" in warnings_in(caplog)[0]


def test_a_value_that_reads_nothing_of_the_visitor_is_stored_as_it_is(site, cache, server):
    site.page(lambda request: str(cache.remember("n", 60, lambda: len(request.path))))
    site.get()
    assert server.get(cache.make_key("n")) == b"6"


# The package is first imported by the URLconf, so the first request has entered Django by then.
WITHOUT_THE_APP = """
import json, sys, django
from django.conf import settings
from django.http import HttpResponse
from django.urls import path

def tenants(get_response):
    def middleware(request):
        global tenant
        tenant = request.headers["X-Tenant"]
        response = get_response(request)
        response["Vary"] = "X-Tenant"
        return response
    return middleware

def __getattr__(name):
    if name != "urlpatterns":
        raise AttributeError(name)
    from django_stampede import cache_flexible
    return [path("", cache_flexible(60)(lambda request: HttpResponse(tenant)))]

settings.configure(
    CACHES={"default": json.loads(sys.argv[1])}, ROOT_URLCONF="__main__", ALLOWED_HOSTS=["*"],
    MIDDLEWARE=["__main__.tenants"], SECRET_KEY="k",
)
django.setup()
from django.test import Client
answers = [Client().get("/", headers={"X-Tenant": name}) for name in "ababa"]
print(json.dumps([[a.text, "hit" in a["Cache-Status"]] for a in answers]))
"""


def test_a_request_that_was_not_seen_entering_is_not_stored(cache, settings):
    command = [sys.executable, "-c", WITHOUT_THE_APP, json.dumps(settings.CACHES["default"])]
    answers = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert [text for text, _ in answers] == list("ababa")
    assert [is_hit for _, is_hit in answers] == [False, False, False, True, True]
