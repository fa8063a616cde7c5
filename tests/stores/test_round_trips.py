"""What a miss costs on a network."""

import pytest

from tests.support.callers import Loader, eventually, never, spawn
from tests.support.internals import (
    is_listening,
    location_and_params,
    never_recheck,
    wait_for_holder,
)
from tests.support.tracking import name
from tests.tracking.library.models import Author


def as_another_process(cache):
    location, params = location_and_params(cache)
    return type(cache)(location, {**params, "STAMPEDE": {"WAIT": 30}})


@pytest.mark.parametrize("extra", [{}, {"TRACK": {}}, {"MAX_CONCURRENT_REBUILDS": 2}])
@pytest.mark.parametrize("tags", [(), ("a",), ("a", "b", "c")])
def test_a_miss_takes_three(configure, flavoured, link, tags, extra, transactional_db):
    cache = flavoured(configure(params={"LOCATION": link.url}, LEASE=60, **extra))
    Author.objects.create(name="Ann")
    cache.remember("connected", 60, name, tags=tags)
    misses = (lambda key=key: cache.remember(key, 60, name, tags=tags) for key in "xyz")
    assert min(map(link.trips_of, misses)) == 3  # a permit's heartbeat may come in between
    assert link.trips_of(lambda: cache.remember("x", 60, name, tags=tags)) == 1


@pytest.mark.parametrize("soft", [False, True])
def test_an_invalidation_takes_one(configure, link, soft):
    cache = configure(params={"LOCATION": link.url})
    cache.invalidate_tags("connected", soft=soft)
    assert link.trips_of(lambda: cache.invalidate_tags("a", "b", soft=soft)) == 1


def test_a_claim_that_loses_leaves_no_pin(configure, server):
    holder, load = configure(), Loader(held=True)
    building = spawn(holder.remember, "k", 60, load, tags="t")
    load.wait_until_running()
    other = as_another_process(holder)
    waiting = spawn(other.remember, "k", 60, load, tags="t")
    wait_for_holder(other)
    load.finish()
    assert building.result() == waiting.result() == "new"
    assert 0 < server.ttl(f"{holder.key_prefix}:stampede:tag:t") <= 60


def test_a_set_takes_one_and_wakes_those_who_wait(configure, flavoured, link, monkeypatch):
    never_recheck(monkeypatch)
    holder, load = configure(params={"LOCATION": link.url}, LEASE=60), Loader(held=True)
    flavoured(holder).set("connected", value := "x" * 10_000)
    assert link.trips_of(lambda: flavoured(holder).set("free", value)) == 1
    building = spawn(holder.remember, "k", 60, load)
    load.wait_until_running()
    other = as_another_process(holder)
    eventually(lambda: is_listening(other))
    waiting = spawn(other.remember, "k", 60, never)
    wait_for_holder(other)
    flavoured(holder).set("k", value)
    assert waiting.result(10) == value
    load.finish()
    assert (building.result(), holder.get("k")) == ("new", value)
