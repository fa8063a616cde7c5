"""Living beside plain django-redis, and keeping all that it does."""

import pytest
import redis
from django_redis import get_redis_connection
from django_redis.cache import RedisCache
from django_redis.client import DefaultClient

from tests.support.callers import Loader, never, results, spawn, together
from tests.support.codecs import COMPRESSORS, SERIALIZERS
from tests.support.internals import location_and_params, wait_for_refreshes

VALUES = [49, -1, None, True, 1.5, "7", "long " * 50, {"a": [1, 2]}]


def encoding(serializer, compressor):
    return {
        "SERIALIZER": f"django_redis.serializers.{serializer}",
        "COMPRESSOR": f"django_redis.compressors.{compressor}",
    }


def plain_twin(cache):
    return RedisCache(*location_and_params(cache))


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_every_encoding(configure, serializer, compressor):
    cache = configure(options=encoding(serializer, compressor))
    old = plain_twin(cache)
    for n, value in enumerate(VALUES):
        cache.put("put", value, (60, 600), tags="t")
        old.set("theirs", value)
        cache.remember(f"ours{n}", 60, Loader(value))
        got = [
            cache.flexible("put", (60, 600), never),
            cache.client.get("put"),
            cache.remember("theirs", 60, never),
            old.get(f"ours{n}"),
        ]
        cache.mark_stale("theirs")
        assert list(map(repr, [*got, cache.get("theirs")])) == [repr(value)] * 5


@pytest.mark.parametrize("compressor", [COMPRESSORS[0], COMPRESSORS[1], COMPRESSORS[3]])
def test_old_workers_read_pickled_entries_with_a_trailer(configure, compressor):
    cache = configure(options=encoding(SERIALIZERS[0], compressor))
    for value in VALUES:
        cache.put("k", value, (60, 600), tags="t")
        assert plain_twin(cache).get("k", "absent") == value


def test_remember_stores_the_bytes_that_set_would(cache, server):
    cache.remember("ours", 60, lambda: {"a": 1})
    plain_twin(cache).set("theirs", {"a": 1})
    assert server.get(cache.make_key("ours")) == server.get(cache.make_key("theirs"))


@pytest.mark.parametrize("change", [lambda old: old.set("k", "v2"), lambda old: old.delete("k")])
def test_an_old_workers_write_fences_a_refresh(cache, change):
    cache.put("k", "v0", (0, 600))
    load = Loader("v1", held=True)
    cache.flexible("k", (60, 600), load)
    load.wait_until_running()
    change(plain_twin(cache))
    load.finish()
    wait_for_refreshes(cache)
    assert cache.get("k", "v2") == "v2"


def test_old_and_new_locks_exclude_each_other(cache):
    ours, theirs = cache.lock("x", 10), plain_twin(cache).lock("x", timeout=10)
    assert isinstance(ours, redis.lock.Lock)
    with theirs:
        assert not ours.get()
        waiter = spawn(cache.lock("x", 10).block, 20, lambda: theirs.locked())
    assert waiter.result()
    with ours:
        assert not theirs.acquire(blocking=False)


def bare_key(key, prefix, version):
    return key


@pytest.mark.parametrize(
    "params", [{}, {"KEY_PREFIX": "a*[b"}, {"KEY_FUNCTION": bare_key, "REVERSE_KEY_FUNCTION": str}]
)
def test_helper_keys_have_the_prefix_and_stay_out_of_sight(configure, server, params):
    cache, load = configure(params=params), Loader(held=True)
    server.flushdb()
    cache.put("value", 1, 60, tags="t")
    leader = spawn(cache.remember, "building", 60, load)
    load.wait_until_running()
    assert cache.keys("*") == list(cache.iter_keys("*")) == ["value"]
    helpers = set(server.keys("*")) - {cache.make_key("value").encode()}
    assert [
        key.decode().startswith(cache.key_prefix) and server.ttl(key) > 0 for key in helpers
    ] == [True] * 2
    assert cache.delete_pattern("*") == 1
    load.finish()
    leader.result()
    assert not cache.has_key("building")


def test_its_other_commands_and_the_raw_connection(cache):
    assert isinstance(cache, RedisCache)
    cache.sadd("set", 1, "two")
    assert (cache.smembers("set"), cache.has_key("set")) == ({1, "two"}, True)
    assert (cache.add("set", 1), cache.expire("set", 60), cache.delete("set")) == (
        False,
        True,
        True,
    )
    raw = get_redis_connection()
    pipeline = raw.pipeline()
    cache.set("k", "piped", client=pipeline)
    assert cache.get("k") is None
    pipeline.execute()
    assert cache.get("k", client=raw) == "piped"
    with cache.lock("x", 5, client=raw):
        assert raw.exists(cache.make_key("x"))


def test_a_large_value_fences_a_rebuild_too(cache):
    load, large = Loader(held=True), "x" * 200_000
    leader = spawn(cache.remember, "k", 60, load)
    load.wait_until_running()
    assert cache.set("k", large, 60)
    assert not cache.inspect("k").rebuilding
    load.finish()
    leader.result()
    assert (cache.get("k"), 40 < cache.ttl("k") <= 60) == (large, True)


class Auditing(DefaultClient):
    calls = []

    def set(self, key, *args, **kwargs):
        self.calls.append(key)
        return super().set(key, *args, **kwargs)


def test_a_custom_client_class_is_not_gone_around(configure, flavoured):
    cache = flavoured(configure(options={"CLIENT_CLASS": f"{__name__}.Auditing"}))
    Auditing.calls.clear()
    load = Loader(held=True)
    leader = spawn(cache.remember, "building", 60, load)
    load.wait_until_running()
    cache.delete("building")
    load.finish()
    leader.result()
    cache.set("k", 1)
    cache.put("tagged", 2, 60, tags="t")
    assert cache.get_many(["k", "tagged", "building"]) == {"k": 1, "tagged": 2}
    cache.invalidate_tags("t")
    assert (cache.get("tagged"), cache.incr("k"), Auditing.calls) == (None, 2, ["k"])


class WritesToTheSecond(DefaultClient):
    def get_next_client_index(self, write=True, tried=None):
        return 1


def test_a_client_class_may_choose_the_primary(configure, deployment, start_server):
    unused = start_server()
    cache = configure(
        options={"CLIENT_CLASS": f"{__name__}.WritesToTheSecond"},
        params={"LOCATION": [unused.url, deployment.primaries[0].url]},
    )
    cache.set("k", 1)
    assert (cache.get("k"), unused.client().dbsize()) == (1, 0)


def test_delete_pattern_removes_a_key_that_is_not_text(cache, server):
    server.set(cache.make_key("k").encode() + b"\xff", 1)
    assert (cache.delete_pattern("k*"), server.keys(cache.make_key("*"))) == (1, [])


def test_200_threads_on_default_options_get_no_connection_error(configure, start_server):
    own = start_server()  # django-redis' pool for a URL is made by whoever uses that first
    cache, server = configure(params={"LOCATION": own.url}), own.client()

    def work():
        cache.set("k", 1)
        return cache.flexible("f", (60, 600), lambda: 2), cache.get("k"), bool(cache.ttl("k"))

    server.execute_command("CLIENT", "PAUSE", 300)  # so that all of them need a connection at once
    assert set(results(together(200, work))) == {(2, 1, True)}
    server.execute_command("CLIENT", "PAUSE", 300)
    assert all(results(together(200, lambda: cache.ttl("k"))))


def commands_for(server, work):
    def total():
        stats = server.info("commandstats")
        return sum(stat["calls"] for name, stat in stats.items() if name != "cmdstat_info")

    before = total()
    work()
    return total() - before


@pytest.mark.parametrize("tags", [(), ("a", "b")])
def test_a_hit_is_one_command_and_so_is_a_stale_one_during_a_refresh(cache, server, tags):
    cache.put("fresh", 1, 60, tags=tags)
    cache.put("stale", 1, (0, 60), tags=tags)
    load = Loader(held=True)
    cache.flexible("stale", (60, 600), load, tags=tags)
    load.wait_until_running()
    for key in ("fresh", "stale"):
        assert (
            commands_for(server, lambda key=key: cache.flexible(key, (60, 600), never, tags=tags))
            == 1
        )
    load.finish()
