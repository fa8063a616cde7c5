"""The same seeded calls through django-redis and through us must give the same results."""

import itertools
import random
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from inspect import signature
from pathlib import Path

import pytest
from django.core.cache.backends.base import DEFAULT_TIMEOUT
from django_redis.cache import RedisCache
from django_redis.client import DefaultClient
from django_redis.pool import ConnectionFactory
from redis import Redis, ResponseError

from tests.support.callers import Awaited
from tests.support.codecs import COMPRESSORS, SERIALIZERS
from tests.support.internals import location_and_params
from tests.support.topologies import start_with_tls

KEYS = ["a", "b", "c", "{a}b", "ключ", 7]
VALUES = [
    0, 1, -5, 2**53 + 1, 2**70, 1.5, True, None, "", "12", "long " * 50, "x" * 60_000, b"\xf5Stp",
    [1, "a"], {"a": {"b": None}}, Decimal("1.5"),
]  # fmt: skip
# Far apart, so that a TTL can be compared however long the test takes.
TIMEOUTS = [DEFAULT_TIMEOUT, None, 0, -1, 0.0001, 5000, 9000.5]
LATER = datetime(2099, 1, 1, tzinfo=UTC)


class OwnClient(DefaultClient):
    def set(self, *args, **kwargs):
        return super().set(*args, **kwargs)


class OwnRedis(Redis):
    pass


class OwnFactory(ConnectionFactory):
    pass


def backwards(key, prefix, version):
    return f"{prefix}|{key}|{version}"


def middle(key):
    return key.split("|")[1]


def calls(seed, count):
    rng = random.Random(seed)
    pick = rng.choice
    for _ in range(count):
        key, value, timeout = pick(KEYS), pick(VALUES), pick(TIMEOUTS)
        keys, members = rng.sample(KEYS, rng.randint(0, 4)), rng.sample(["x", "y", 3], 2)
        name, *args = pick([
            ("get", key), ("get", key, "default"), ("get_many", keys), ("has_key", key),
            *[("set", key, value, timeout)] * 3, ("add", key, value, timeout),
            ("set_many", {each: pick(VALUES) for each in keys}, timeout),
            ("get_or_set", key, value, timeout), ("get_or_set", key, lambda v=value: v, timeout),
            ("delete", key), ("delete_many", keys), ("delete_pattern", pick(["a*", "?", "none"])),
            ("incr", key), ("incr", key, pick([0, -3, 2**62, 0.5])), ("decr", key, 2),
            ("touch", key, timeout), ("ttl", key), ("pttl", key), ("persist", key),
            ("expire", key, pick([0, 7000, timedelta(hours=3)])), ("pexpire", key, 8_000_000),
            ("expire_at", key, pick([1, LATER])), ("pexpire_at", key, LATER),
            ("incr_version", key), ("decr_version", key), ("keys", "*"), ("iter_keys", "*b"),
            ("sadd", "set", *members), ("srem", "set", members[0]), ("smembers", "set"),
            ("sismember", "set", "x"), ("scard", "set"),
            (pick(["has_key", "delete", "get", "ttl", "persist"]), "set"),
            ("get_many", ["set", "a"]),
        ])  # fmt: skip
        kwargs = pick([{}, {}, {"version": 2}])
        if name == "set":
            kwargs |= pick([{}, {}, {"nx": True}, {"xx": True}])
        if name == "incr":
            kwargs |= pick([{}, {"ignore_key_check": True}])
        yield name, args, kwargs


def outcome(cache, name, args, kwargs):
    try:
        result = getattr(cache, name)(*args, **kwargs)
        if name in ("keys", "iter_keys", "smembers"):
            return sorted(map(repr, result))
    except Exception as error:
        return type(error)
    if name == "set_many":
        return bool(result)  # None, or from its async twin an empty list
    if name in ("ttl", "pttl") and result:
        return Seconds(result / (1000 if name == "pttl" else 1))
    return repr(dict(result) if name == "get_many" else result)  # ordered, in django-redis 6


class Seconds(float):
    def __eq__(self, other):
        return isinstance(other, Seconds) and abs(self - other) < 100


def is_listed(theirs, name, args, kwargs):
    """Whether this call is a case of the manual's table of corrected results."""
    version = {"version": kwargs.get("version")}
    if name == "get_many":
        values = [outcome(theirs, "get", [key, "absent"], version) for key in args[0]]
        return hasattr(theirs.client, "get_server") and bool({"None", ResponseError} & {*values})
    if name == "incr" and not kwargs.keys() <= signature(theirs.client.incr).parameters.keys():
        return True
    if name not in ("incr", "decr", "incr_version", "decr_version", "touch"):
        return False
    value, ttl = theirs.get(args[0], "absent", **version), theirs.ttl(args[0], **version)
    if name == "touch":
        return args[1] is None and ttl is None
    if name.endswith("version"):
        return value is None
    delta = args[1] if args[1:] else 1
    is_large = any(isinstance(n, int) and 2**53 <= abs(n) < 2**64 for n in (value, delta))
    return is_large or (value == "absent" and isinstance(delta, float))


def twin(ours):
    location, params = location_and_params(ours)
    own = {"KEY_PREFIX": uuid.uuid4().hex[:8], "OPTIONS": dict(params["OPTIONS"])}
    return RedisCache(location, params | own)


def compare(ours, seed, count, wrap=lambda cache: cache):
    theirs, ours = twin(ours), wrap(ours)
    for step, (name, args, kwargs) in enumerate(calls(seed, count)):
        if not is_listed(theirs, name, args, kwargs):
            expected, got = outcome(theirs, name, args, kwargs), outcome(ours, name, args, kwargs)
            assert expected == got, f"step {step}: {name}{args!r:.200} {kwargs}"
    for key, version, name in itertools.product(KEYS, (1, 2, 3), ("get", "ttl")):
        call = name, [key], {"version": version}
        assert outcome(theirs, *call) == outcome(ours, *call), call


def slow(*values, **kwargs):
    return pytest.param(*values, marks=pytest.mark.slow, **kwargs)


@pytest.mark.parametrize("compressor", [COMPRESSORS[0], *map(slow, COMPRESSORS[1:])])
@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_each_encoding(configure, serializer, compressor):
    options = {
        "SERIALIZER": f"django_redis.serializers.{serializer}",
        "COMPRESSOR": f"django_redis.compressors.{compressor}",
    }
    compare(configure(options=options), serializer + compressor, 300)


def test_the_async_twins(configure, loop):
    compare(configure(), "async", 300, lambda cache: Awaited(cache, loop))


@pytest.mark.parametrize("name", ["shards", "local_tier", *map(slow, ["sentinel", "cluster"])])
def test_each_client(configure, deploy, name):
    compare(configure(deploy(name).config), name, 300)


OPTIONS = {
    "a client class": {"CLIENT_CLASS": f"{__name__}.OwnClient"},
    "a pickle version": {"PICKLE_VERSION": 2},
    "timeouts": {"SOCKET_TIMEOUT": 9, "SOCKET_CONNECT_TIMEOUT": 9},
    "ignored exceptions": {"IGNORE_EXCEPTIONS": True},
    "closing": {"CLOSE_CONNECTION": True},
    "writable replicas": {"REPLICA_READ_ONLY": False},
    "retries": {"CONNECTION_POOL_KWARGS": {"max_connections": 2, "retry_on_timeout": True}},
    "RESP2": {"CONNECTION_POOL_KWARGS": {"protocol": 2}},
    "RESP3": {"CONNECTION_POOL_KWARGS": {"protocol": 3}},
    "a blocking pool": {"CONNECTION_POOL_CLASS": "redis.BlockingConnectionPool"},
    "a parser": {"PARSER_CLASS": "redis.connection.DefaultParser"},
    "a Redis class": {
        "REDIS_CLIENT_CLASS": f"{__name__}.OwnRedis",
        "REDIS_CLIENT_KWARGS": {"single_connection_client": True},
    },
    "a factory": {"CONNECTION_FACTORY": f"{__name__}.OwnFactory"},
    "a password": {"PASSWORD": "secret"},
    "key functions": {},
    "a replica": {},
}


@pytest.mark.parametrize(
    "name", ["retries", *(slow(name) for name in OPTIONS if name != "retries")]
)
def test_each_option(configure, start_server, name):
    # A server of its own, as django-redis shares pools by URL, whatever their options.
    url = start_server(*["requirepass secret"] * (name == "a password")).url
    params = {"LOCATION": [url, f"{url}?client_name=reader"] if name == "a replica" else url}
    if name == "key functions":
        params |= {"KEY_FUNCTION": backwards, "REVERSE_KEY_FUNCTION": middle, "VERSION": 3}
    compare(configure(options=OPTIONS[name], params=params), name, 300)


@pytest.mark.slow
def test_tls_and_a_unix_socket(configure, start_server, tmp_path):
    url, ca = start_with_tls(start_server, tmp_path)
    compare(configure(params={"LOCATION": f"{url}?ssl_ca_certs={ca}"}), "tls", 300)
    server = start_server("unixsocket {dir}/socket", "user shop on >secret ~* +@all")
    server.client().ping()  # it listens on the socket a moment after the port
    url = f"unix://shop:secret@{server.dir}/socket?db=1"
    compare(configure(params={"LOCATION": url}), "unix", 300)


@pytest.mark.parametrize(
    ("row", "value", "call", "results"),
    [
        ("`incr` past 2^53", 2**53, ("incr", ["k"], {}), (2**53, 2**53 + 1)),
        ("`incr` of a missing", 0, ("incr", ["n", 0.5], {"ignore_key_check": 1}), (TypeError, 0.5)),
        ("`incr_version` of", None, ("incr_version", ["k"], {}), (ValueError, 2)),
        ("`touch(key, None)`", 0, ("touch", ["k", None], {}), (False, True)),
        ("`get_many` with `Shard", None, ("get_many", [["k"]], {}), ({}, {"k": None})),
    ],
)
def test_each_corrected_result_is_in_the_manual(configure, deploy, row, value, call, results):
    ours = configure(deploy("shards" if "Shard" in row else "standalone").config)
    assert f"| {row}" in (Path(__file__).parents[2] / "docs/switching.md").read_text()
    theirs = twin(ours)
    for cache in (theirs, ours):
        cache.set("k", value, None)
    assert is_listed(theirs, *call)
    expected = [each if isinstance(each, type) else repr(each) for each in results]
    assert [outcome(theirs, *call), outcome(ours, *call)] == expected
