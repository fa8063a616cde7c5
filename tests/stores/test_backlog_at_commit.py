"""A build that began before an outage commits while removals still wait for the server."""

import pytest

from django_stampede import add_tags
from tests.support.callers import Loader, eventually, spawn
from tests.support.internals import knows_of_an_outage, pause_backlog_retries, wait_for_followers
from tests.support.topologies import config_for


@pytest.mark.parametrize("named", [("t",), ()])
def test_who_came_after_an_invalidation_does_not_take_its_result(
    configure, start_server, monkeypatch, named
):
    own = start_server("appendonly yes", "appendfsync no")
    cache = configure(config_for(own.url), ON_OUTAGE="memory", LEASE=60)
    pause_backlog_retries(monkeypatch)
    load = Loader(lambda: add_tags("t") or "old", held=True)
    building = spawn(cache.remember, "k", 60, load, tags=named)
    load.wait_until_running()
    own.kill()
    cache.put("another", 1, 60)
    cache.invalidate_tags("t")
    following = spawn(cache.remember, "k", 60, Loader("new"), tags=named)
    wait_for_followers(cache, "k", 1)
    own.start()
    eventually(lambda: not knows_of_an_outage(cache))
    load.finish()
    assert (building.result(), following.result()) == ("old", "new")
