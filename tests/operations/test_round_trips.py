"""What a miss costs on a network."""

import pytest

from tests.support.callers import Loader, spawn
from tests.support.internals import location_and_params, wait_for_holder
from tests.support.round_trips import Link
from tests.support.tracking import name
from tests.tracking.library.models import Author


@pytest.fixture
def link(deployment):
    with Link(deployment.primaries[0].port, delay=0.001) as link:
        yield link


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
    location, params = location_and_params(holder)
    other = type(holder)(location, {**params, "STAMPEDE": {"WAIT": 30}})  # as another process
    waiting = spawn(other.remember, "k", 60, load, tags="t")
    wait_for_holder(other)
    load.finish()
    assert building.result() == waiting.result() == "new"
    assert 0 < server.ttl(f"{holder.key_prefix}:stampede:tag:t") <= 60
