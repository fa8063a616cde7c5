"""Which server has which key, worked out from django-redis' own client and options."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio
from django_redis.client import DefaultClient
from django_redis.pool import SentinelConnectionFactory
from redis.sentinel import SentinelConnectionPool

from django_stampede.hooks import private
from django_stampede.runtime.primitives import ForkSafeLock
from django_stampede.signals import Emitter
from django_stampede.stores.redis.breaker import Breaker
from django_stampede.stores.redis.connections import Limits, Node
from django_stampede.stores.redis.credentials import keep_authenticated
from django_stampede.stores.redis.options import (
    async_pool,
    closes_connections,
    for_own_use,
    for_resp2,
    is_plain,
    without_parameter,
)
from django_stampede.stores.redis.pools import (
    ClientPool,
    ClusterPool,
    PinnedPool,
    Pool,
    SentinelPool,
)

SOCKET_TIMEOUT = 5.0
CONNECTIONS = 50
POOL_TIMEOUT = 20.0
_creating_pool = ForkSafeLock()


def with_deadlines(options: Mapping[str, Any]) -> dict[str, Any]:
    """django-redis' OPTIONS for our own connections, which are bounded and always time out."""
    given = for_own_use(options.get("CONNECTION_POOL_KWARGS", {}))
    timeout = given.get("socket_timeout") or options.get("SOCKET_TIMEOUT") or SOCKET_TIMEOUT
    to_connect = given.get("socket_connect_timeout") or options.get("SOCKET_CONNECT_TIMEOUT")
    timeouts = {"socket_timeout": timeout, "socket_connect_timeout": to_connect or timeout}
    size = given.get("max_connections") or CONNECTIONS
    return {
        **options,
        "CONNECTION_POOL_KWARGS": {**given, **timeouts, "max_connections": size},
        "REDIS_CLIENT_KWARGS": for_own_use(options.get("REDIS_CLIENT_KWARGS", {})),
        "SENTINEL_KWARGS": {**timeouts, **(options.get("SENTINEL_KWARGS") or {})},
    }


def private_factory(factory_class: type, options: Mapping[str, Any]) -> Any:
    factory = factory_class(dict(options))
    private.stop_sharing_pools(factory)
    return factory


def create_sentinel_pools_once(client: Any) -> None:
    """Race: django-redis lets two threads each create a URL's pool, and keeps the later one.

    `SentinelPool` would then watch the other, and miss the news of a failover.
    """
    factory = getattr(client, "connection_factory", None)
    if isinstance(factory, SentinelConnectionFactory):
        get_or_create = factory.get_or_create_connection_pool

        def one_at_a_time(params: dict[str, Any]) -> Any:
            with _creating_pool.current:  # creating a pool opens no connection
                return get_or_create(params)

        factory.get_or_create_connection_pool = one_at_a_time


def with_own_pools(client: Any) -> Any:
    """A copy of a django-redis client whose connections are ours alone, and have deadlines."""
    options = with_deadlines(private.client_state(client).options)
    own = copy.copy(client)
    own.connection_factory = private_factory(type(client.connection_factory), options)
    return own


def subscriber(pool: redis.ConnectionPool) -> redis.Redis:
    return redis.Redis(connection_pool=pool, single_connection_client=True)


def address(url: str) -> str:
    """A server's name for the log, without its password."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] or parts.path


class Topology(ABC):
    """Which server has which key."""

    # Set where one server has every key, which spares a hit the routing.
    only: Node | None = None
    # CLOSE_CONNECTION: no connection is to stay open between requests.
    closes_connections = False

    def __init__(self, emit: Emitter) -> None:
        self.down: set[Breaker] = set()
        self._emit = emit

    @abstractmethod
    def primary(self, key: str) -> Node: ...

    def replica(self, key: str) -> Node:
        return self.primary(key)

    def group(self, key: str) -> Hashable:
        """Keys with the same answer can go in one script."""
        node = self.primary(key)
        return node if node.is_one_server else key

    def primaries(self) -> list[Node]:
        return [self.primary("")]

    def broadcaster(self, key: str) -> Hashable:
        """Keys with the same answer have their wake-ups on one connection."""
        return self.primary(key)

    def connector(self, node: Node) -> Callable[[], redis.Redis] | None:
        """Opens a connection that speaks RESP2, where a pushed message is a plain reply."""
        return None

    def untrackable(self) -> str | None:
        """Why CLIENT TRACKING cannot keep local copies right here, if it cannot."""
        return None

    def async_pool(self, node: Node) -> redis.asyncio.ConnectionPool | None:
        """The same set-up on redis.asyncio, or None where it cannot be mapped."""
        return None

    @abstractmethod
    def close_idle(self) -> None: ...

    def disconnect(self) -> None:
        for breaker in list(self.down):
            breaker.close(recovered=False)
        self.close_idle()


class LocationTopology(Topology):
    """The servers that LOCATION lists: a primary with any replicas, Sentinel, or shards."""

    def __init__(self, client: Any, inherited: Any, emit: Emitter) -> None:
        super().__init__(emit)
        state = private.client_state(client)
        self._urls = [without_parameter(url, "decode_responses") for url in state.urls]
        self._options = options = with_deadlines(state.options)
        self.closes_connections = closes_connections(options)
        self._client, self._factory = client, client.connection_factory
        resp2 = {
            **options,
            "CONNECTION_POOL_KWARGS": for_resp2(options["CONNECTION_POOL_KWARGS"])
            | {"protocol": 2},
            "REDIS_CLIENT_KWARGS": for_resp2(options["REDIS_CLIENT_KWARGS"]),
        }
        self._subscribers = cache(partial(private_factory, type(self._factory), resp2))
        self._sharded = hasattr(client, "get_server_name")
        self._nodes = [self._make_node(inherited, index) for index in range(len(self._urls))]
        self._by_url = dict(zip(state.urls, self._nodes, strict=True))
        self.only = None if self._sharded else self._nodes[client.get_next_client_index(write=True)]

    def _make_node(self, inherited: Any, index: int) -> Node:
        url = self._urls[index]
        direct = self._sharded or type(inherited).connect is DefaultClient.connect
        client = self._factory.connect(url) if direct else self._client.connect(index)
        keep_authenticated(client)
        theirs = client.connection_pool
        pool: Pool
        if is_plain(self._client, url):
            pool = PinnedPool(client)
        elif isinstance(theirs, SentinelConnectionPool) and theirs.is_master and not self._sharded:
            pool = SentinelPool(client, inherited.connect(index).connection_pool)
        else:
            pool = ClientPool(client)
        limits = Limits(theirs.max_connections, getattr(theirs, "timeout", None) or POOL_TIMEOUT)
        return Node(pool, limits, Breaker(address(url), self._emit, self.down))

    def primary(self, key: str) -> Node:
        return self.only or self._by_url[self._client.get_server_name(key)]

    def replica(self, key: str) -> Node:
        if len(self._nodes) == 1 or self._sharded:
            return self.primary(key)
        return self._nodes[self._client.get_next_client_index(write=False)]  # type: ignore[no-any-return]

    def primaries(self) -> list[Node]:
        return [self.only] if self.only else self._nodes

    def connector(self, node: Node) -> Callable[[], redis.Redis]:
        url = without_parameter(self._urls[self._nodes.index(node)], "protocol")
        return lambda: subscriber(self._subscribers().connect(url).connection_pool)

    def untrackable(self) -> str | None:
        if self._options.get("SENTINELS"):
            return "a failover can move the keys to a server that is not being tracked"
        return None

    def async_pool(self, node: Node) -> redis.asyncio.ConnectionPool | None:
        if not isinstance(node.pool, PinnedPool):
            return None
        return async_pool(self._factory, self._urls[self._nodes.index(node)])

    def close_idle(self) -> None:
        for node in self._nodes:
            node.pool.close_idle()


class GivenClient(Topology):
    """A redis-py client that the caller passed as `client=`."""

    def __init__(self, client: redis.Redis | redis.RedisCluster, emit: Emitter) -> None:
        super().__init__(emit)
        pool: Pool
        if isinstance(client, redis.RedisCluster):
            pool = ClusterPool(lambda: client)
        else:
            pool = ClientPool(client)
        breaker = Breaker("the given client", emit, self.down)
        self.only = self._node = Node(pool, Limits(CONNECTIONS, POOL_TIMEOUT), breaker)

    def primary(self, key: str) -> Node:
        return self._node

    def close_idle(self) -> None:
        """The connections are the caller's."""
