"""`expires_at()` ends an entry, and those around it, at one time."""

from datetime import UTC, date, datetime, timedelta

import pytest
from django.core.cache import caches

from django_stampede import expires_at
from django_stampede.testing import assert_cache_status
from tests.support.callers import Loader, results, spawn
from tests.support.fragments import fragment, source
from tests.support.internals import wait_for_waiters
from tests.support.site import template


def in_seconds(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def sale_until(end):
    def banner():
        if datetime.now(UTC) >= end:
            return "over"
        expires_at(end)
        return "sale"

    return banner


@pytest.mark.parametrize("ttl", [600, None, (600, 3600), (10, 3600)])
def test_a_value_ends_then_with_no_stale_window(cache, flavoured, stopped_clock, ttl):
    banner = Loader(sale_until(in_seconds(30)))
    method = "flexible" if isinstance(ttl, tuple) else "remember"

    def read():
        return getattr(flavoured(cache), method)("banner", ttl, banner, jitter=100)

    assert (read(), read(), banner.runs, cache.ttl("banner")) == ("sale", "sale", 1, 30)
    stopped_clock.tick(31)
    assert read() == "over"


def test_the_earliest_time_counts_and_none_lengthens_a_life(cache):
    cache.remember("many", 600, lambda: [expires_at(in_seconds(s)) for s in range(400, 49, -1)])
    cache.remember("late", 60, lambda: expires_at(in_seconds(600)))
    assert (cache.ttl("many"), cache.ttl("late")) == pytest.approx((50, 60), abs=5)


@pytest.mark.parametrize("is_found", [False, True])
@pytest.mark.parametrize("alias", ["default", "other"])
def test_it_ends_all_that_is_built_around_it(site, settings, stopped_clock, alias, is_found):
    other = {"BACKEND": "django_stampede.locmem.LocMemStampedeCache", "LOCATION": str(id(site))}
    settings.CACHES = {**settings.CACHES, "other": other}
    caches["other"].clear()
    banner = sale_until(in_seconds(30))

    def inner():
        return caches[alias].remember("inner", 600, banner)

    def outer():
        return caches["default"].remember("outer", 600, inner)

    if is_found:  # then each hears of the time from a hit
        inner()
        outer()
    side = template(source(fragment("side")))
    site.page(lambda request: side.render({"text": outer}))
    site.get()
    stopped_clock.tick(29)
    assert_cache_status(site.get(), "hit")
    stopped_clock.tick(2)
    assert site.get().text == "over"


@pytest.mark.parametrize("through", ["decorator"])
def test_browsers_keep_a_page_no_longer(site, stopped_clock):
    banner = sale_until(in_seconds(30.5))
    site.page(lambda request: banner(), browser_ttl=300)
    assert site.get()["Cache-Control"] == "max-age=30"
    stopped_clock.tick(20)
    assert site.get()["Cache-Control"] == "max-age=10"


def test_a_run_that_outlasts_its_time_is_not_given_to_later_callers(cache, stopped_clock):
    banner = sale_until(in_seconds(30))
    gate = Loader("", held=True)
    first = spawn(cache.remember, "banner", 600, lambda: banner() + gate())
    gate.wait_until_running()
    stopped_clock.tick(31)
    second = spawn(cache.remember, "banner", 600, banner)
    wait_for_waiters(cache, 1)
    gate.finish()
    assert results([first, second]) == ["sale", "over"]


def test_outside_a_build_it_only_checks_its_argument():
    assert expires_at(in_seconds(1)) is None
    for wrong in (60, None, date(2030, 1, 1)):
        with pytest.raises(TypeError, match="takes a datetime"):
            expires_at(wrong)
