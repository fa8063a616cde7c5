"""The cap is shared out between views, and between processes in an outage."""

import pytest
from django.core.cache import caches

from tests.support.callers import Loader, eventually, results, spawn
from tests.support.internals import wait_for_queue, wait_until_counted
from tests.support.topologies import config_for


@pytest.fixture(params=["standalone", "locmem"])
def deployment(request, deploy):
    return deploy(request.param)


def ask_for(site, path, count):
    return [spawn(site.get, f"{path}?n={n}") for n in range(count)]


def test_one_view_never_takes_the_last_permit(site, configure):
    cache = configure(MAX_CONCURRENT_REBUILDS=3, WAIT=10)
    slow = site.page(held=True, at="slow/")
    site.page()
    crawl = ask_for(site, "/slow/", 4)
    wait_for_queue(cache, 2)
    eventually(lambda: slow.runs == 2)
    assert (site.get().content, slow.runs) == (b"page", 2)
    slow.finish()
    assert {response.status_code for response in results(crawl)} == {200}


def test_a_free_permit_goes_to_the_view_that_holds_fewest(site, configure):
    cache = configure(MAX_CONCURRENT_REBUILDS=2, WAIT=10)
    values = [Loader(held=True) for _ in range(3)]
    page = site.page(held=True)
    callers = []
    for n, load in enumerate(values):
        callers.append(spawn(cache.remember, f"k{n}", 60, load))
        load.wait_until_running() if n < 2 else wait_for_queue(cache, 1)
    callers.append(spawn(site.get))
    wait_for_queue(cache, 2)
    values[0].finish()
    eventually(lambda: page.runs or values[2].runs)
    assert (page.runs, values[2].runs) == (1, 0)
    for load in (page, *values):
        load.finish()
    results(callers)


@pytest.mark.parametrize("deployment", ["standalone"], indirect=True)
def test_in_an_outage_each_process_keeps_its_share(settings, own, monkeypatch, deployment):
    monkeypatch.setattr("django_stampede.core.census.FIRST_COUNT", 0.01)
    monkeypatch.setattr("django_stampede.core.census.COUNT_INTERVAL", 0.01)
    config = config_for(own.url)
    settings.CACHES = {
        alias: {**config, "STAMPEDE": {"MAX_CONCURRENT_REBUILDS": 6, "MAX_QUEUE": queue}}
        for queue, alias in enumerate(["default", "only hits"])
    }
    cache = caches["default"]
    for each in caches.all():
        each.get("k")
    wait_until_counted(cache, 2)
    own.kill()
    load = Loader(held=True)
    callers = [spawn(cache.remember, f"k{n}", 60, load) for n in range(5)]
    eventually(lambda: load.runs == 3)
    wait_for_queue(cache, 2)
    assert load.runs == 3
    load.finish()
    assert results(callers) == ["new"] * 5
