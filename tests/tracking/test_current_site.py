"""A page follows the current `Site`, though Django loads that only once in each process."""

import asyncio
import uuid

import pytest
from django.apps import apps
from django.core.cache import cache
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import Client
from django.test.utils import CaptureQueriesContext

from django_stampede import cache_flexible
from tests import settings as test_settings
from tests.support import databases, site
from tests.support.databases import Worker, create_tables

FRAGMENT = "{% load stampede %}{% cache_flexible 60 600 f %}{{ name }}{% endcache_flexible %}"


def sites():
    return apps.get_model("sites.Site").objects


def add_urls():
    def own(request):
        return HttpResponse(sites().get_current().name)

    def from_middleware(request):
        return HttpResponse(request.site.name)

    def in_a_fragment(request):
        context = {"name": sites().get_current().name}
        return HttpResponse(site.template(FRAGMENT).render(context, request))

    def sitemap(request, sections):
        return HttpResponse(request.site.name)

    site.urlpatterns[:] = [
        site.path("sitemap/", cache_flexible(60, 600)(sitemap), {"sections": {"a": object()}}),
        site.path("own/", cache_flexible(60, 600)(own)),
        site.path("middleware/", cache_flexible(60, 600)(from_middleware)),
        site.path("fragment/", in_a_fragment),
    ]
    site.clear_url_caches()


@pytest.fixture(scope="module")
def workers(deploy):
    config = {**deploy("standalone").config, "KEY_PREFIX": uuid.uuid4().hex[:8]}
    config["STAMPEDE"] = {"TRACK": {}}
    overrides = {
        "SITE_ID": 1,
        "INSTALLED_APPS": [*test_settings.INSTALLED_APPS, "django.contrib.sites"],
        "MIDDLEWARE": ["django.contrib.sites.middleware.CurrentSiteMiddleware"],
    }
    with (
        databases.sqlite() as database,
        Worker(database, config, **overrides) as writer,
        Worker(database, config, **overrides) as reader,
    ):
        writer(create_tables)
        writer(add_urls)
        reader(add_urls)
        yield writer, reader


def rename(to):
    sites().update(name=to)


def get(url):
    """The text, and how many queries it took."""
    with CaptureQueriesContext(connection) as queries:
        return Client().get(url).content.decode(), len(queries)


def is_hit(url):
    return site.is_hit(Client().get(url))


def test_a_page_shows_another_process_write_at_once(workers):
    writer, reader = workers
    for name in ("First", "Second"):
        writer(rename, name)
        assert reader(get, "/own/")[0] == name
        reader(get, "/own/")  # the first may also have depended on what its middleware had loaded
        assert reader(is_hit, "/own/")
        assert reader(get, "/own/") == (name, 0)


@pytest.mark.parametrize("url", ["/middleware/", "/fragment/"])
def test_one_that_was_loaded_before_the_build_is_not_stored_old(workers, url):
    writer, reader = workers
    for name in ("First", "Second"):
        writer(rename, name)
        reader(get, url)  # it learns of the write only after it has used its old row
        assert writer(get, url)[0] == reader(get, url)[0] == name
        assert reader(get, url) == (name, 0)


def test_middleware_that_loads_it_is_not_taken_for_a_url_converter(workers):
    _, reader = workers
    assert [reader(is_hit, "/sitemap/") for _ in range(3)][-1]


def cached_name():
    return cache.remember("name", 60, lambda: sites().get_current().name)


def load_it_in_a_transaction_that_is_rolled_back():
    with transaction.atomic():
        rename("Never")
        sites().clear_cache()
        assert sites().get_current().name == "Never"
        transaction.set_rollback(True)


def test_one_that_was_never_committed_is_not_shown(workers):
    writer, reader = workers
    writer(rename, "Real")
    reader(get, "/own/")
    reader(load_it_in_a_transaction_that_is_rolled_back)
    assert reader(cached_name) == "Real"


def name_in_an_event_loop():
    async def load():
        return sites().get_current().name

    return asyncio.run(cache.aremember("async", 60, load)), cache.get("async")


def test_where_it_cannot_be_loaded_again_the_old_one_is_not_stored(workers):
    writer, reader = workers
    writer(rename, "Old")
    reader(get, "/own/")
    writer(rename, "New")
    assert reader(name_in_an_event_loop) == ("Old", None)
