"""`invalidate_pages`, `add_tags` in a render, and RELEASE."""

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_stampede import (
    add_tags,
    ainvalidate_pages,
    invalidate_fragment,
    invalidate_pages,
    invalidate_url,
)
from tests.support.callers import Loader, spawn
from tests.support.internals import wait_for_refreshes
from tests.support.site import is_hit, template

pytestmark = pytest.mark.parametrize(
    ("through", "flavour"), [("decorator", "sync"), ("middleware", "async")]
)
SIDE = "{% load stampede %}{% cache_flexible 60 600 side %}{{ load }}{% endcache_flexible %}"


def side(load):
    return template(SIDE).render({"load": load})


@pytest.mark.parametrize(
    "name",
    [
        "standalone",
        "locmem",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("shards", "cluster")),
    ],
)
def test_all_pages_and_fragments_go_and_values_stay(site, configure, deploy, name, flavour, loop):
    cache = configure(deploy(name).config)
    page, urls = site.page("old"), [f"/page/?n={n}" for n in range(5)]
    cache.put("k", 1, 60, tags="stampede.mine")
    side("old"), [site.get(url) for url in urls]
    page.value = "new"
    invalidate_pages() if flavour == "sync" else async_to_sync(ainvalidate_pages)()
    assert {site.get(url).content for url in urls} == {b"new"}
    assert (side("new"), cache.get("k")) == ("new", 1)
    assert is_hit(site.get(urls[0]))


def test_softly_they_are_served_while_they_refresh(site, cache):
    page = site.page("old")
    site.get()
    page.value = "new"
    invalidate_pages(soft=True)
    assert site.get().content == b"old"
    wait_for_refreshes(cache)
    assert site.get().content == b"new"


def test_a_render_that_is_under_way_is_not_kept(site):
    page = site.page("old", held=True)
    rendering = spawn(site.get)
    page.wait_until_running()
    invalidate_pages()
    page.finish()
    rendering.result()
    page.value = "new"
    assert site.get().content == b"new"


@pytest.mark.django_db(transaction=True)
def test_it_is_repeated_when_the_transaction_commits(site):
    with transaction.atomic():
        invalidate_pages()
        side("old")
    assert side("new") == "new"


def test_a_page_has_the_tags_that_it_and_its_fragments_add(site, cache):
    load = Loader(lambda: add_tags("part") or "side")
    page = site.page(lambda request: add_tags("whole") or side(load))
    for tag, runs in [("other", (1, 1)), ("whole", (2, 1)), ("part", (3, 2))]:
        site.get()
        cache.invalidate_tags(tag)
        site.get()
        assert (page.runs, load.runs) == runs


def test_a_refresh_keeps_the_added_tags(site, cache):
    page = site.page(lambda request: add_tags("t") or "page")
    site.get()
    cache.invalidate_tags("t", soft=True)
    site.get()
    wait_for_refreshes(cache)
    assert (is_hit(site.get()), page.runs) == (True, 2)
    cache.invalidate_tags("t")
    assert not is_hit(site.get())


@pytest.mark.parametrize(
    "invalidate",
    [invalidate_pages, lambda: (invalidate_url("/page/"), invalidate_fragment("side"))],
)
def test_releases_keep_their_own_and_invalidations_reach_all(site, settings, invalidate):
    page, releases = site.page(), [None, "", "a1", "b2"]

    def seen(text):
        for release in releases:
            settings.STAMPEDE_PAGES = {"RELEASE": release}
            page.value = f"{text} {release}"
            yield site.get().content.decode(), side(page.value)

    assert list(seen("old")) == list(seen("new")) == [(f"old {r}",) * 2 for r in releases]
    invalidate()
    assert list(seen("new")) == [(f"new {r}",) * 2 for r in releases]
