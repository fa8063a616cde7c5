"""What fc12d01 stored with its default settings still opens.

tests/fixtures/format-2-released.json holds that release's bytes for the calls in this module.
"""

import json
from pathlib import Path

import pytest

from django_stampede import cache_flexible, invalidate_fragment, invalidate_url, memoize
from tests.support.callers import Loader, never
from tests.support.site import Site, View, is_hit, status, template

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-2-released.json"
FRAGMENT = (
    "{% load stampede %}{% cache_flexible None None side 7 %}{{ text }}{% endcache_flexible %}"
)
square_of = Loader(49)


def square(number):
    return square_of()


# The stored key names the module that the function was in when the release ran it.
square.__module__ = "tests.backend.test_released_format"
square = memoize(None)(square)


@pytest.fixture
def released(configure, server, settings):
    settings.STAMPEDE_PAGES = {"RELEASE": ""}
    cache = configure(params={"KEY_PREFIX": "fc12d01"})
    for key, raw in json.loads(FIXTURE.read_text()).items():
        server.set(key, bytes.fromhex(raw))
    return cache


@pytest.fixture
def shop(released, settings, db):
    site = Site(settings, "decorator", is_async=False)
    site.view = View(never)
    site.route(cache_flexible(None)(site.view))
    return site


def test_its_values_open(released):
    assert released.get("plain") == {"süß": [1, 2]}
    assert released.remember("remembered", None, never) == 7
    assert released.flexible("tagged", (None, None), never, tags=["a", "ü"]) == "fresh"
    assert (released.get("stale"), released.inspect("stale").state) == ("old", "stale")
    assert (square(7), square_of.runs) == (49, 0)
    released.invalidate_tags("ü")
    assert released.get("tagged") is None


def test_its_fragment_opens_and_can_be_invalidated(released):
    assert template(FRAGMENT).render({"text": "new"}) == "old"
    invalidate_fragment("side", 7)
    assert template(FRAGMENT).render({"text": "new"}) == "new"


def test_its_page_opens_for_the_same_visitors_and_can_be_invalidated(shop):
    hit = shop.get()
    assert (is_hit(hit), hit.text) == (True, "Hello, AnonymousUser")
    shop.view.value = "new"
    assert status(shop.visitor("ann").get()) == "fwd=bypass; detail=credentials"
    invalidate_url("/page/")
    assert shop.get().text == "new"
