"""What an invalidation leaves for builds that call `add_tags` later."""

import pytest
import redis

from django_stampede import add_tags
from tests.support.callers import Loader, spawn
from tests.support.commands import before_command
from tests.support.topologies import config_for, shards


def start_build(cache, tag="t"):
    """Gives a function that lets the build add the tag and end, and says what it left."""
    load = Loader(lambda: add_tags(tag) or "old", held=True)
    building = spawn(cache.flexible, f"of {tag}", (60, 600), load)
    load.wait_until_running()

    def finish():
        load.finish()
        assert building.result() == "old"
        return cache.inspect(f"of {tag}").state

    return finish


@pytest.mark.parametrize(("soft", "state"), [(False, "missing"), (True, "stale")])
def test_it_counts_though_the_server_was_full(configure, start_server, soft, state):
    server = start_server("maxmemory-policy noeviction")
    cache = configure(config_for(server.url))
    finish = start_build(cache)
    server.client().config_set("maxmemory", 1)
    cache.invalidate_tags("t", soft=soft)
    server.client().config_set("maxmemory", 0)
    assert finish() == state


@pytest.mark.parametrize("on_outage", ["compute", "memory"])
def test_an_invalidation_needs_only_its_tags_shard(configure, on_outage):
    with shards() as deployment:
        cache, (up, down) = configure(deployment.config, ON_OUTAGE=on_outage), deployment.primaries
        for n in range(60):
            cache.put(f"k{n}", "old", 60, tags=f"t{n}")
        client, head = up.client(), f"{cache.key_prefix}:stampede:tag:"
        tags = [key.decode().removeprefix(head) for key in client.keys(f"{head}*")]
        down.kill()
        for tag in tags:
            cache.invalidate_tags(tag)
        assert tags
        assert client.keys(f"{head}*") == []


@pytest.mark.parametrize("topology", ["standalone", "shards"])
def test_a_build_that_ends_in_the_middle_of_one_is_not_kept(
    configure, deploy, topology, monkeypatch
):
    cache = configure(deploy(topology).config)
    cache.invalidate_tags("connected")
    finish = start_build(cache)
    has_stepped_in = before_command(monkeypatch, lambda c: ":invalidated:" in str(c), finish)
    cache.invalidate_tags("t")
    assert (has_stepped_in(), cache.inspect("of t").state) == (True, "missing")


def test_a_build_that_cannot_read_them_is_not_kept(cache, monkeypatch):
    def fail():
        raise redis.ConnectionError

    finish = start_build(cache)
    cache.invalidate_tags("t")
    has_failed = before_command(monkeypatch, lambda command: command[0] == "PTTL", fail)
    assert (finish(), has_failed()) == ("missing", True)


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["cluster", "one_endpoint", "twemproxy"])
def test_they_are_found_whatever_the_tag_is_called(configure, deploy, topology):
    cache = configure(deploy(topology).config)
    tags = ["a", "b", "c", "{d}", "e}", "{}", "{f"]
    builds = [start_build(cache, tag) for tag in (*tags, "other")]
    cache.invalidate_tags(*tags)
    assert [finish() for finish in builds] == ["missing"] * len(tags) + ["fresh"]
