"""django-redis' and redis-py's connection options, each with the effect that it has there."""

import asyncio

import pytest
import redis
from django_redis import get_redis_connection
from redis import credentials
from redis.backoff import NoBackoff
from redis.cache import CacheConfig
from redis.retry import Retry

from django_stampede.stores.redis import scripts
from tests.support.callers import Awaited, eventually, results, together
from tests.support.exercise import exercise
from tests.support.internals import is_listening
from tests.support.proxy import Proxy
from tests.support.topologies import config_for

CLUSTER = {"CLIENT_CLASS": "django_stampede.cluster.ClusterClient"}
needs_streaming = pytest.mark.skipif(redis.VERSION < (5, 3), reason="no streaming providers yet")


@pytest.fixture
def connect(configure, flavoured):
    return lambda url, pool={}, **options: flavoured(
        configure(config_for(url), {"CONNECTION_POOL_KWARGS": pool, **options})
    )


@pytest.fixture(params=["one server", "cluster"])
def either(request, deploy, start_server):
    """A server, and the options that choose its client."""
    if request.param == "cluster":
        return deploy("one_endpoint").primaries[0], CLUSTER
    return start_server(), {}


def connections(server, name):
    return [each for each in server.client().client_list() if each["name"] == name]


@pytest.mark.parametrize("how", ["retry_on_timeout", "retry", "url", "cluster"])
@pytest.mark.slow
def test_a_stalled_incr_or_add_is_sent_once(connect, deploy, how):
    server = deploy("one_endpoint").primaries[0]
    with Proxy(server.port) as proxy:
        remap = {"address_remap": lambda address: ("127.0.0.1", proxy.port)}
        cache = connect(
            proxy.url + "?retry_on_timeout=true" * (how == "url"),
            {"retry_on_timeout": {how: True}, "retry": {how: Retry(NoBackoff(), 3)}}.get(how, {}),
            SOCKET_TIMEOUT=1,
            **({**CLUSTER, "REDIS_CLIENT_KWARGS": remap} if how == "cluster" else {}),
        )
        assert (cache.add("n", 0), cache.incr("n")) == (True, 1)
        for script, call in (scripts.INCREMENT, cache.incr), (scripts.WRITE_ONCE, cache.add):
            proxy.drop_replies, proxy.cut_after = 1, script.sha.encode()
            with pytest.raises((redis.TimeoutError, redis.exceptions.RedisClusterException)):
                call("n" if script is scripts.INCREMENT else "new", 1)
        assert cache.get_many(["n", "new"]) == {"n": 2, "new": 1}
        assert cache.delete_pattern("*") == 2  # for which a Cluster client must find its nodes


def test_a_handshake_may_take_longer_than_one_reply(connect, start_server):
    server = start_server("requirepass secret")
    with Proxy(server.port) as proxy:
        proxy.latency = 0.25  # the handshake and the command take at least three of these
        url = proxy.url.replace("/0", "/1")
        cache = connect(url, PASSWORD="secret", SOCKET_TIMEOUT=0.7, SOCKET_CONNECT_TIMEOUT=5)
        assert cache.get("k", "absent") == "absent"


def maintenance():
    module = pytest.importorskip("redis.maint_notifications")
    return {"protocol": 3, "maint_notifications_config": module.MaintNotificationsConfig()}


OPTIONS = {
    "client-side cache": lambda: {"protocol": 3, "cache_config": CacheConfig()},
    "maintenance notifications": maintenance,
    "an option that we do not list": lambda: {"socket_read_size": 100},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_leaves_reads_and_wake_ups_working(connect, either, option):
    server, client = either
    cache = connect(server.url, OPTIONS[option](), **client)
    exercise(cache)
    assert (cache.set("k", 1), cache.get("k"), cache.set("k", 2), cache.get("k")) == (1, 1, 1, 2)
    assert eventually(lambda: is_listening(cache))


def test_a_listener_does_not_ask_for_maintenance_notifications(connect, start_server):
    options = maintenance()
    options["maint_notifications_config"].enabled = True
    cache = connect(start_server().url, options)
    assert eventually(lambda: is_listening(cache))


@pytest.mark.parametrize("where", ["CONNECTION_POOL_KWARGS", "REDIS_CLIENT_KWARGS"])
def test_an_option_of_the_cluster_client_leaves_wake_ups_working(configure, deploy, where):
    options = {**CLUSTER, where: {"reinitialize_steps": 2}}
    cache = configure(deploy("one_endpoint").config, options)
    exercise(cache)
    assert eventually(lambda: is_listening(cache))


@pytest.mark.parametrize("pool", ["redis.ConnectionPool", "redis.BlockingConnectionPool"])
def test_close_connection(connect, either, pool):
    (server, client), name = either, {"client_name": "closing"}
    cache = connect(server.url, name, CLOSE_CONNECTION=True, CONNECTION_POOL_CLASS=pool, **client)
    exercise(cache)
    assert (cache.ttl("k"), bool(connections(server, "closing"))) == (0, True)
    cache.close()
    assert eventually(lambda: not connections(server, "closing"))
    assert cache.set("k", 1)


def test_close_connection_as_a_setting(connect, start_server, settings):
    settings.DJANGO_REDIS_CLOSE_CONNECTION, server = True, start_server()
    cache = connect(server.url, {"client_name": "closing"})
    cache.set("k", 1)
    cache.close()
    assert eventually(lambda: not connections(server, "closing"))


class Tokens(getattr(credentials, "StreamingCredentialProvider", credentials.CredentialProvider)):
    """Like the providers that redis-py's makers publish, it has one listener at a time."""

    user = "first"

    def get_credentials(self):
        return self.user, "secret"

    def on_next(self, callback):
        self.listener = callback

    def on_error(self, callback):
        pass

    def is_streaming(self):
        return True

    def renew(self, user):
        from redis.auth.token import SimpleToken

        self.user = user
        self.listener(SimpleToken("secret", -1, 0, {"oid": user}))


def add_users(server):
    for user in ("first", "second"):
        server.client().execute_command(
            "ACL", "SETUSER", user, "on", ">secret", "~*", "&*", "+@all"
        )


@needs_streaming
@pytest.mark.parametrize("also_for_the_client", [False, True])
@pytest.mark.slow
def test_a_renewed_token_reaches_every_connection(connect, either, also_for_the_client, flavour):
    (server, client), tokens = either, Tokens()
    add_users(server)
    name, given = f"tokens{id(tokens)}", {"credential_provider": tokens}
    extra = {"REDIS_CLIENT_KWARGS": given} if also_for_the_client else {}
    cache = connect(server.url, {**given, "client_name": name}, **extra, **client)
    cache.set("k", 1)
    server.client().execute_command("CLIENT", "PAUSE", 200)  # so that each opens a connection
    results(together(4, lambda: cache.get("k")))
    assert get_redis_connection().exists(cache.make_key("k"))
    eventually(lambda: is_listening(cache))
    before = len(connections(server, name))
    tokens.renew("second")
    assert eventually(lambda: [c["user"] for c in connections(server, name)] == ["second"] * before)
    assert eventually(lambda: is_listening(cache))
    exercise(cache)


def test_a_provider_that_blocks_is_not_called_on_the_loop(configure, start_server, loop):
    class Blocking(credentials.CredentialProvider):
        def get_credentials(self):
            with pytest.raises(RuntimeError, match="no running event loop"):
                asyncio.get_running_loop()
            return "first", "secret"

    server = start_server()
    add_users(server)
    config = config_for(server.url, CONNECTION_POOL_KWARGS={"credential_provider": Blocking()})
    assert Awaited(configure(config), loop).set("k", 1)
