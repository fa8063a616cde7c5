"""A key's own server is up, but another that it needs is down."""

import pytest
from django.http import HttpResponse
from django.test import Client

from django_stampede import add_tags
from tests.support import topologies
from tests.support.commands import sent_to_servers_known_down
from tests.support.site import Site
from tests.support.tracking import name
from tests.tracking.library.models import Author

KEYS = [f"k{n}" for n in range(30)]


def named(cache, key, load):
    return cache.remember(key, 60, load, tags=f"t{key}")


def added(cache, key, load):
    return cache.remember(key, 60, lambda: add_tags(f"t{key}") or load())


def inherited(cache, key, load):
    return cache.remember(key, 60, lambda: named(cache, f"part of {key}", load))


@pytest.fixture
def shards():
    with topologies.shards() as deployment:
        yield deployment


@pytest.mark.parametrize("on_outage", ["compute", "memory"])
@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("ask", [named, added, inherited])
def test_a_tags_shard_is_not_waited_for_again(
    configure, shards, monkeypatch, ask, is_warm, on_outage
):
    cache = configure(shards.config, ON_OUTAGE=on_outage)
    for key in KEYS if is_warm else ():
        ask(cache, key, lambda: 1)
    shards.primaries[0].kill()
    sent = sent_to_servers_known_down(monkeypatch)
    assert [ask(cache, key, lambda: 1) for key in KEYS * 2] == [1] * 60
    assert sent == []


@pytest.mark.parametrize("cap", [{}, {"MAX_CONCURRENT_REBUILDS": 2}])
@pytest.mark.parametrize("how", ["decorator", "middleware"])
def test_nor_is_it_by_a_page(configure, shards, settings, monkeypatch, how, cap):
    configure(shards.config, **cap)
    Site(settings, how, False).route(lambda request, page: HttpResponse(page), "<page>/")
    for key in KEYS[:15]:
        Client().get(f"/{key}/")
    shards.primaries[0].kill()
    sent = sent_to_servers_known_down(monkeypatch)
    assert [Client().get(f"/{key}/").content.decode() for key in KEYS * 2] == KEYS * 2
    assert sent == []


def test_the_memory_keeps_a_cold_key_whose_tags_shard_is_down(configure, shards):
    cache = configure(shards.config, ON_OUTAGE="memory")
    shards.primaries[0].kill()
    for key in KEYS:
        named(cache, f"noticing {key}", str)
        assert [named(cache, key, lambda n=n: n) for n in (1, 2)] == [1, 1]


@pytest.mark.parametrize("is_warm", [True, False])
def test_the_ledgers_shard_is_not_waited_for_again(
    configure, shards, monkeypatch, transactional_db, is_warm
):
    cache = configure(shards.config, TRACK={}, ON_OUTAGE="memory")
    Author.objects.create(name="Al")
    (ledgers,) = (shard for shard in shards.primaries if shard.client().dbsize())
    for key in KEYS if is_warm else ():
        cache.remember(key, 60, name)
    ledgers.kill()
    sent = sent_to_servers_known_down(monkeypatch)
    cache.remember("noticing", 60, name)
    assert [cache.remember(key, 60, name) for key in KEYS] == ["Al"] * 30
    assert [cache.remember(key, 60, str) for key in KEYS] == ["Al"] * 30
    assert sent == []
