"""Many script calls in one round trip."""

import pytest
import redis
from redis.crc import key_slot

from tests.support import topologies
from tests.support.scripting import expiries_together

KEYS = [f"k{n}" for n in range(200)]
EXPIRIES = [-1, -2] * 100


@pytest.fixture
def expiries(flavour, loop):
    return lambda cache, keys: expiries_together(cache, keys, loop if flavour == "async" else None)


@pytest.mark.parametrize(
    "name",
    [
        "standalone",
        "shards",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("sentinel", "cluster")),
    ],
)
def test_calls_travel_together_even_if_the_script_is_unknown(configure, deploy, expiries, name):
    servers = deploy(name)
    cache, clients = configure(servers.config), [node.client() for node in servers.primaries]
    cache.set_many(dict.fromkeys(KEYS[::2], 1), None)
    for client in clients:
        client.script_flush()
        client.config_resetstat()
    assert expiries(cache, KEYS) == expiries(cache, KEYS) == EXPIRIES
    assert sum(client.info()["total_reads_processed"] for client in clients) < 80
    assert (expiries(cache, []), expiries(cache, KEYS[:1])) == ([], [-1])


def test_a_dead_shard_does_not_hold_back_the_other(configure, expiries):
    with topologies.shards() as servers:
        cache = configure(servers.config)
        keys = sorted(KEYS, key=lambda key: cache.client.get_server_name(cache.make_key(key)))
        dead, live = sorted(servers.primaries, key=lambda server: server.url)
        dead.kill()
        with pytest.raises(redis.ConnectionError):
            expiries(cache, keys)
        assert live.client().info("commandstats")["cmdstat_pttl"]["calls"] > 1


@pytest.mark.slow
def test_a_call_follows_its_slot(configure, expiries):
    with topologies.cluster() as servers:
        # Redis gives away only an empty slot. Under this prefix, no key falls into that of "b".
        cache = configure(servers.config, params={"KEY_PREFIX": "fixed"})
        cache.set_many(dict.fromkeys(KEYS[::2], 1), None)
        owner = topologies.node_id(servers.primaries[1])
        for node in (1, 0, 2):
            servers.primaries[node].client().execute_command(
                "CLUSTER", "SETSLOT", key_slot(b"b"), "NODE", owner
            )
        assert expiries(cache, ["{b}", *KEYS]) == [-2, *EXPIRIES]
