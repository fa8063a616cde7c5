"""Replicas, failovers and slot migrations."""

import itertools
import threading
import time
from contextlib import contextmanager, suppress

import pytest
import redis
from django.core.cache import caches
from django_redis import get_redis_connection
from django_redis.pool import SentinelConnectionFactory
from redis.crc import key_slot

from tests.support import topologies
from tests.support.callers import eventually, never, results, spawn, together
from tests.support.internals import is_listening, knows_of_an_outage
from tests.support.proxy import Proxy
from tests.support.topologies import config_for

PAIR = (60, 600)
ERRORS = (redis.RedisError, redis.exceptions.RedisClusterException)


def test_our_reads_do_not_see_a_lagging_replica(configure, flavoured):
    with topologies.replicated() as servers:
        cache = flavoured(configure(servers.config))
        cache.put("k", "old", 60)
        eventually(lambda: cache.get("k") == "old")
        servers.replicas[0].client().replicaof("NO", "ONE")
        cache.delete("k")
        assert cache.get("k") == "old"  # inherited reads go to the replica, as in django-redis
        assert cache.remember("k", 60, lambda: "new") == cache.flexible("k", PAIR, str) == "new"


def test_one_shards_outage_leaves_the_others_keys_cached(configure, flavoured):
    with topologies.shards() as servers:
        cache, keys = flavoured(configure(servers.config)), [f"k{n}" for n in range(40)]
        cache.remember_many(keys, 60, lambda missing: dict.fromkeys(missing, "cached"))
        surviving = servers.primaries[1].client().dbsize()
        assert {cache.client.get(key) for key in keys} == {"cached"}
        servers.primaries[0].kill()
        got = [cache.remember(key, 60, lambda: "computed") for key in keys]
        assert 0 < got.count("cached") == surviving < 40


@contextmanager
def load_on(cache, keys):
    """Readers and deleters. A reader must never fail or get another key's value."""
    stop = []

    def work(offset):
        for n in itertools.count(offset):
            key = keys[n % len(keys)]
            assert cache.flexible(key, (0.05, 60), key.upper, tags=key) == key.upper()
            if n % 7 == 0:
                with suppress(*ERRORS):
                    cache.delete(key)
            if stop:
                break
            time.sleep(0.002)

    workers = [spawn(work, offset) for offset in range(4)]
    try:
        yield
    finally:
        stop.append(True)
    results(workers)


def is_primary(client):
    with suppress(redis.ConnectionError):  # a promotion closes its connections
        return client.info()["role"] == "master"


def is_caching(cache, keys):
    with suppress(*ERRORS):
        cache.delete_many(keys)
        cache.remember_many(keys, 60, lambda missing: dict.fromkeys(missing, 1))
        return all(cache.remember(key, 60, lambda: 2) == 1 for key in keys)


@pytest.mark.slow
def test_a_sentinel_failover_under_load(configure, flavoured):
    with topologies.sentinel(with_replica=True) as servers:
        cache, keys = flavoured(configure(servers.config)), [f"k{n}" for n in range(10)]
        promoted = servers.replicas[0].client()
        with load_on(cache, keys):
            time.sleep(0.5)
            servers.primaries[0].kill()
            eventually(lambda: is_primary(promoted), 60)
            assert eventually(lambda: is_caching(cache, ["after"]), 30)
        assert promoted.exists(cache.make_key("after"))
        assert eventually(lambda: is_listening(cache))


@pytest.mark.slow
@pytest.mark.parametrize("finder", ["ours", "django-redis'"])
def test_once_a_connection_finds_the_new_primary_all_writes_go_there(configure, flavoured, finder):
    with topologies.sentinel(with_replica=True) as servers:
        cache, watcher = flavoured(configure(servers.config)), servers.sentinels[0].client()
        old, new = servers.primaries[0].client(), servers.replicas[0].client()
        old.execute_command("CLIENT", "PAUSE", 300)  # so that each call opens a connection
        results(together(4, lambda: cache.set("before", 1)))
        eventually(lambda: starts_failover(watcher), 30)
        eventually(lambda: watcher.sentinel_master("shop")["port"] == servers.replicas[0].port, 30)
        if finder == "ours":
            old.execute_command("CLIENT", "PAUSE", 300)
            results(together(6, lambda: cache.set("more than are idle", 1)))
        else:
            cache.sadd("set", 1)
        for n in range(10):
            cache.set(f"after{n}", n)
        assert len(new.keys("*after*")) == 10


def test_threads_that_start_together_share_one_sentinel_pool(configure, monkeypatch):
    """It is the one that is watched for news of a failover."""
    create, overlap = SentinelConnectionFactory.get_connection_pool, threading.Barrier(2)

    def create_together(factory, params):
        with suppress(threading.BrokenBarrierError):
            overlap.wait(0.3)
        return create(factory, params)

    def pool_of_a_new_thread():
        return caches.create_connection("default").client.get_client().connection_pool

    with topologies.sentinel() as servers:
        configure(servers.config)
        monkeypatch.setattr(SentinelConnectionFactory, "get_connection_pool", create_together)
        one, another = results(together(2, pool_of_a_new_thread))
    assert one is another


def starts_failover(watcher):
    with suppress(redis.ResponseError):  # until it has heard from the replica
        return watcher.execute_command("SENTINEL", "FAILOVER", "shop")


@pytest.mark.parametrize("options", [{}, {"retry_on_timeout": True}])
def test_writes_follow_an_address_to_its_new_primary(configure, flavoured, start_server, options):
    old, new = start_server(), start_server()
    with Proxy(old.port) as address:
        cache = flavoured(configure(config_for(address.url, CONNECTION_POOL_KWARGS=options)))
        cache.set("before", 1)
        address.upstream = new.port
        old.client().replicaof("127.0.0.1", new.port)
        cache.set_many({"a": 1, "b": 2})
    assert new.client().dbsize() == 2


@pytest.mark.slow
def test_a_cluster_failover_under_load(configure, flavoured):
    with topologies.cluster(with_replica=True) as servers:
        cache, keys = flavoured(configure(servers.config)), [f"k{n}" for n in range(30)]
        after = [f"after{n}" for n in range(30)]
        elsewhere = next(key for key in after if key_slot(cache.make_key(key).encode()) > 5460)
        cache.set(elsewhere, "cached")
        promoted = servers.replicas[0].client()
        with load_on(cache, keys):
            time.sleep(0.5)
            servers.primaries[0].kill()
            eventually(lambda: knows_of_an_outage(cache))
            assert cache.remember(elsewhere, 60, never) == "cached"
            eventually(lambda: is_primary(promoted), 60)
            assert eventually(lambda: is_caching(cache, after), 30)
        assert cache.delete_pattern("after*") == 30
        cache.clear()


@pytest.mark.slow
def test_a_slot_migration(configure, flavoured):
    with topologies.cluster() as servers:
        cache, keys = flavoured(configure(servers.config)), ["{b}1", "{b}2", "{b}3"]
        slot, (source, target, other) = key_slot(b"b"), (s.client() for s in servers.primaries)
        source_id, target_id, _ = map(topologies.node_id, servers.primaries)

        def move(*names):
            source.migrate("127.0.0.1", servers.primaries[1].port, list(names), 0, 5000)

        cache.set_many(dict.fromkeys(keys, "before"))
        target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        move(cache.make_key(keys[0]))
        assert cache.get_many(keys) == dict.fromkeys(keys, "before")
        assert (cache.set(keys[0], "during"), cache.delete(keys[1])) == (True, True)
        assert cache.remember(keys[1], 60, lambda: "computed") == "computed"
        with load_on(cache, ["{b}4", "{b}5"]):
            time.sleep(0.2)
            while left := source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 100):
                move(*left)
            for node in (target, source, other):
                node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        assert cache.get_many(keys) == {keys[0]: "during", keys[2]: "before"}
        assert is_caching(cache, keys)


@pytest.mark.slow
def test_django_redis_own_commands_on_a_cluster(configure, deploy):
    cache, keys = configure(deploy("cluster").config), [f"k{n}" for n in range(20)]
    cache.client.set_many(dict.fromkeys(keys, 1))
    assert sorted(cache.iter_keys("k*")) == sorted(cache.client.get_many(keys)) == sorted(keys)
    assert cache.sadd("set", 1) == cache.scard("set") == 1
    assert get_redis_connection().exists(cache.make_key("k1"))


@pytest.mark.slow
def test_a_cluster_that_is_down_from_the_start(configure, flavoured):
    with topologies.cluster() as servers:
        for node in servers.primaries:
            node.kill()
        cache = flavoured(configure(servers.config))
        assert cache.remember("k", 60, lambda: 1) == 1
        with pytest.raises(ERRORS):
            cache.delete("k")
        for node in servers.primaries:
            node.start()
        assert eventually(lambda: is_caching(cache, ["a", "b", "c"]), 30)
