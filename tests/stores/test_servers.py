"""Servers and connection settings that are awkward in one way each."""

import os
import re
import ssl
import time
from pathlib import Path

import pytest
import redis
from django.core.exceptions import ImproperlyConfigured

from tests.support.callers import Loader, eventually, never, results, together
from tests.support.exercise import exercise
from tests.support.internals import (
    count_thread_hops,
    is_listening,
)
from tests.support.topologies import config_for, start_with_tls

OTHER_SERVERS = [path for path in os.environ.get("STAMPEDE_OTHER_SERVERS", "").split(":") if path]


@pytest.fixture
def connect(configure, flavoured):
    return lambda url, stampede={}, **options: flavoured(
        configure(config_for(url, **options), **stampede)
    )


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize(
    "binary", [None, *(pytest.param(path, marks=pytest.mark.slow) for path in OTHER_SERVERS)]
)
@pytest.mark.parametrize("local", [None, {}])
def test_each_server_and_protocol(connect, start_server, binary, protocol, local):
    cache = connect(f"{start_server(binary=binary).url}?protocol={protocol}", {"LOCAL": local})
    exercise(cache)
    assert eventually(lambda: is_listening(cache))


def test_a_password(connect, start_server):
    url = start_server("requirepass hunter2").url
    exercise(connect(url, PASSWORD="hunter2"))
    exercise(connect(url.replace("//", "//:hunter2@")))
    with pytest.raises(redis.AuthenticationError):
        connect(url, PASSWORD="wrong").remember("k", 60, never)
    assert connect(url, PASSWORD="wrong", IGNORE_EXCEPTIONS=True).get_or_set("k", lambda: 1) == 1


def test_an_acl_without_channels(connect, start_server, caplog):
    url = start_server("user app on >secret ~* +@all resetchannels").url.replace(
        "//", "//app:secret@"
    )
    cache = connect(url, {"LOCAL": {}})
    exercise(cache)
    assert not is_listening(cache)
    assert eventually(lambda: caplog.text.count("LOCAL is off")) == 1


def as_user(start_server, rules):
    server = start_server(f"user shop on >secret {rules}")
    return server, server.url.replace("//", "//shop:secret@")


def test_an_acl_with_only_data_commands(connect, start_server):
    _, url = as_user(start_server, "~* +@read +@write +@scripting")
    exercise(connect(url))


def test_the_manuals_acl_line_denies_nothing(configure, flavoured, start_server, caplog):
    manual = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    server, url = as_user(start_server, re.search(r"ACL SETUSER shop on >secret (.*)", manual)[1])
    config = config_for(url.replace("/0", "/1"))
    cache = flavoured(
        configure(config, params={"KEY_PREFIX": "shop"}, LOCAL={}, MAX_CONCURRENT_REBUILDS=4)
    )
    exercise(cache)
    cache.client.set_many({"a": 1})
    cache.clear()
    assert eventually(lambda: is_listening(cache))
    assert (server.client().acl_log(), "LOCAL is off" in caplog.text) == ([], False)


@pytest.mark.parametrize(
    "rules",
    [
        "~* +@read +@write",
        "~????????:1:* +@all",
        "~* +@all -hmget",
        "~* +@all -eval",
    ],
)
def test_an_acl_that_stops_a_write_is_never_ignored(connect, start_server, rules):
    cache = connect(as_user(start_server, rules)[1], IGNORE_EXCEPTIONS=True)
    writes = [lambda: cache.delete_many(["a", "b"]), lambda: cache.set_many({"a": 1, "b": 2})]
    if "-hmget" not in rules:  # one key needs no script
        writes.append(lambda: cache.delete("k"))
    for write in writes:
        with pytest.raises(ImproperlyConfigured, match="The ACL must allow"):
            write()


def test_a_unix_socket(connect, start_server):
    server = start_server("unixsocket {dir}/socket")
    server.client().ping()  # it listens on the socket a moment after the port
    exercise(connect(f"unix://{server.dir}/socket?db=1", {"LOCAL": {}}))


@pytest.mark.parametrize("unverified", [False, ssl.CERT_NONE, None, "none"])
def test_tls(connect, start_server, tmp_path, unverified):
    url, ca = start_with_tls(start_server, tmp_path)
    trust = {"ssl_ca_certs": str(ca)} if unverified is False else {"ssl_cert_reqs": unverified}
    exercise(connect(url, {"LOCAL": {}}, CONNECTION_POOL_KWARGS=trust))


def test_script_flush_in_the_middle_of_a_rebuild(connect, start_server):
    server = start_server()
    cache = connect(server.url)
    assert cache.remember("k", 60, lambda: server.client().script_flush()) == cache.get("k")


class OwnPool(redis.ConnectionPool):
    pass


def test_a_set_up_that_redis_asyncio_lacks_falls_back_to_threads(
    connect, start_server, flavour, monkeypatch
):
    thread_hops = count_thread_hops(monkeypatch)
    cache = connect(start_server().url, CONNECTION_POOL_CLASS=f"{__name__}.OwnPool")
    assert cache.set("first", 1)
    assert bool(thread_hops) == (flavour == "async")
    assert cache.delete("first")
    exercise(cache)


@pytest.mark.parametrize("pool", ["redis.ConnectionPool", "redis.BlockingConnectionPool"])
@pytest.mark.slow
def test_200_waiters_on_a_pool_of_5(connect, start_server, pool):
    server = start_server()
    cache = connect(
        server.url, CONNECTION_POOL_CLASS=pool, CONNECTION_POOL_KWARGS={"max_connections": 5}
    )
    load = Loader(lambda: time.sleep(2) or "new")
    assert results(together(200, lambda: cache.remember("k", 60, load))) == ["new"] * 200
    info = server.client().info()
    assert load.runs == 1
    assert info["total_commands_processed"] < 280
    assert info["connected_clients"] <= 5 + 2  # the renewer's, under async, and this one


def test_a_full_server_still_serves_and_invalidates(connect, start_server):
    server = start_server("maxmemory-policy noeviction")
    cache = connect(server.url)
    for key in ("soft", "hard"):
        cache.put(key, "old", (60, 600), tags=key)
    server.client().config_set("maxmemory", 1)
    load = Loader(lambda: time.sleep(0.05) or "new")
    assert set(results(together(10, lambda: cache.remember("k", 60, load)))) == {"new"}
    assert (cache.get("k"), cache.inspect("k").rebuilding) == (None, False)
    assert cache.remember("tagged", 60, load, tags="t") == "new"
    cache.invalidate_tags("soft", soft=True)
    cache.invalidate_tags("hard")
    assert [cache.inspect(key).state for key in ("soft", "hard")] == ["stale", "missing"]
    assert cache.delete("soft")
    for write in (cache.set, cache.put):
        with pytest.raises(redis.ResponseError, match="memory"):
            write("k", 1, 60)


def test_the_tag_of_an_endless_entry_stays_until_it_is_invalidated(connect, start_server):
    server = start_server()
    cache, client = connect(server.url), server.client()
    cache.put("k", 1, None, tags="t")
    cache.delete("k")
    assert [client.ttl(key) for key in client.scan_iter()] == [-1]
    cache.invalidate_tags("t")
    assert -1 not in map(client.ttl, client.scan_iter())


def test_eviction_never_brings_back_an_old_value(connect, start_server):
    server = start_server("maxmemory 3mb", "maxmemory-policy allkeys-lru")
    cache, filler = connect(server.url), server.client()
    for version in range(30):
        cache.invalidate_tags("t")
        for n in range(6):
            assert cache.remember(f"k{n}", 60, lambda v=version: v, tags="t") == version
            filler.set(f"filler:{version}:{n}", "x" * 100_000)
    assert filler.info()["evicted_keys"] > 100
