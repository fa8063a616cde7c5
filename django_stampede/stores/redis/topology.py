"""Which server has which key.

That follows from django-redis' own client and options, so both always agree on where a key is.
`LocationTopology` covers one server, replicas, Sentinel and client-side shards. `ClusterTopology`
covers Redis Cluster, and `GivenClient` a client that the caller passed in.
"""

import copy
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio
from django_redis.client import DefaultClient
from django_redis.pool import SentinelConnectionFactory
from redis import ConnectionPool, Redis, RedisCluster
from redis.cluster import ClusterNode
from redis.crc import key_slot
from redis.sentinel import SentinelConnectionPool

from django_stampede.hooks import private
from django_stampede.runtime.primitives import BoundedDict, ForkSafeLock
from django_stampede.signals import Emitter
from django_stampede.stores.redis.node import Breaker, ConnectionLimits, Node, OpenBreakers
from django_stampede.stores.redis.options import (
    async_pool,
    closes_connections,
    for_own_use,
    for_resp2,
    is_plain,
    keep_authenticated,
    without_parameter,
)
from django_stampede.stores.redis.pools import (
    ClientPool,
    ClusterPool,
    PinnedPool,
    Pool,
    SentinelPool,
    close_idle,
)

# The defaults for our own connections, where OPTIONS gives none.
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
    """A connection factory that shares no pool with django-redis' factories."""
    factory = factory_class(dict(options))
    private.stop_sharing_pools(factory)
    return factory


def create_sentinel_pools_once(client: Any) -> None:
    """Make sure that django-redis has one pool for each Sentinel URL, for `SentinelPool`."""
    factory = getattr(client, "connection_factory", None)
    if isinstance(factory, SentinelConnectionFactory):
        # Race: two threads make their first calls together, and each creates the pool. django-redis
        # keeps only the later one, and the pool that is not watched misses the news of a failover.
        # So they take turns, which is quick, as creating a pool opens no connection.
        # Test: test_threads_that_start_together_share_one_sentinel_pool
        private.create_pools_under(factory, lambda: _creating_pool.current)


def with_own_pools(client: Any) -> Any:
    """A copy of a django-redis client whose connections are ours alone, and have deadlines."""
    options = with_deadlines(private.client_state(client).options)
    own = copy.copy(client)
    own.connection_factory = private_factory(type(client.connection_factory), options)
    return own


def subscriber(pool: redis.ConnectionPool) -> redis.Redis:
    """A client that holds on to one connection, for listening."""
    return redis.Redis(connection_pool=pool, single_connection_client=True)


def address(url: str) -> str:
    """A server's name for the log, without its password."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] or parts.path


class Topology(ABC):
    """A cache's nodes, and the way from a key to its node."""

    # The node that has every key, if there is one. A hit then skips the routing.
    only: Node | None = None
    # CLOSE_CONNECTION: no connection is to stay open between requests.
    closes_connections = False

    def __init__(self, emit: Emitter) -> None:
        # The breakers of the nodes that are down.
        self.down = OpenBreakers()
        self._emit = emit

    @abstractmethod
    def primary(self, key: str) -> Node: ...

    def replica(self, key: str) -> Node:
        """A node that may answer a plain read. Without replicas, it is the primary."""
        return self.primary(key)

    def group(self, key: str) -> Hashable:
        """Keys for which this gives the same answer can go in one script."""
        node = self.primary(key)
        return node if node.is_one_server else key

    def primaries(self) -> list[Node]:
        """Every primary, for commands that have no key. It may block to find them."""
        return [self.primary("")]

    def broadcaster(self, key: str) -> Hashable:
        """Keys for which this gives the same answer get their wake-ups on one connection."""
        return self.primary(key)

    def connector(self, node: Node) -> Callable[[], redis.Redis] | None:
        """A function that opens a listening connection to the node, or None if none can be.

        The connection speaks RESP2, in which a pushed message is read like any other reply.
        """
        return None

    def untrackable(self) -> str | None:
        """Why CLIENT TRACKING could miss a change here, which rules out LOCAL, or None."""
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
        """`client` is our copy of django-redis' client, and `inherited` one with its own pools."""
        super().__init__(emit)
        state = private.client_state(client)
        self._urls = [without_parameter(url, "decode_responses") for url in state.urls]
        self._options = options = with_deadlines(state.options)
        self.closes_connections = closes_connections(options)
        self._client = client
        self._factory = client.connection_factory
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
        """The node for one URL of LOCATION, with the quickest pool that its options allow."""
        url = self._urls[index]
        # A custom client class may have its own way to connect, which must not be skipped.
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
        limits = ConnectionLimits(
            theirs.max_connections, getattr(theirs, "timeout", None) or POOL_TIMEOUT
        )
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
        self.only = self._node = Node(pool, ConnectionLimits(CONNECTIONS, POOL_TIMEOUT), breaker)

    def primary(self, key: str) -> Node:
        return self._node

    def close_idle(self) -> None:
        """The connections are the caller's."""


@lru_cache(maxsize=4096)
def _slot_of(key: str) -> int:
    return key_slot(key.encode())


def pools_of(cluster: RedisCluster) -> list[ConnectionPool]:
    """The connection pools of all the nodes that a Cluster client knows."""
    nodes = *cluster.get_nodes(), *cluster.nodes_manager.startup_nodes.copy().values()
    return list({node.redis_connection.connection_pool for node in nodes if node.redis_connection})


class ClusterTopology(Topology):
    """Redis Cluster, where redis-py routes the commands.

    Each primary still has a node of its own, so that one's outage does not stop the keys of the
    rest.
    """

    def __init__(self, client: Any, connect: Callable[[], RedisCluster], emit: Emitter) -> None:
        super().__init__(emit)
        state = private.client_state(client)
        options = with_deadlines(state.options)
        self.closes_connections = closes_connections(options)
        self._discover = connect
        self._cluster: Any = None
        self._startup_nodes: dict[str, ClusterNode] = {}
        self._limits = ConnectionLimits(
            options["CONNECTION_POOL_KWARGS"]["max_connections"], POOL_TIMEOUT
        )
        self._by_name: BoundedDict[Node] = BoundedDict()
        self._lock = threading.Lock()
        self._attempts = itertools.count()
        # Stands in for a key's primary until the Cluster's slots are known.
        self._seed = self._node(address(state.urls[0]))

    def _connect(self) -> Any:
        """The Cluster client. It is made at the first command, as making it needs a server."""
        if self._cluster is None:
            cluster = self._discover()
            self._startup_nodes = cluster.nodes_manager.startup_nodes.copy()
            self._cluster = cluster
        # redis-py 5 forgets a startup node for good at its first timeout, even the only one. Put
        # them back, or it could never find the Cluster again.
        manager = self._cluster.nodes_manager
        if len(manager.startup_nodes) < len(self._startup_nodes):
            manager.startup_nodes = manager.startup_nodes | self._startup_nodes
        return self._cluster

    def _node(self, name: str) -> Node:
        breaker = Breaker(name, self._emit, self.down)
        return _ClusterNode(ClusterPool(self._connect), self._limits, breaker)

    def primary(self, key: str) -> Node:
        try:
            name = self._cluster.nodes_manager.slots_cache[_slot_of(key)][0].name
        except (AttributeError, LookupError, TypeError):
            return self._seed
        node = self._by_name.get(name)
        if node is None:
            with self._lock:
                node = self._by_name.get(name) or self._node(name)
                self._by_name.put(name, node)
        return node

    def group(self, key: str) -> Hashable:
        return _slot_of(key)

    def primaries(self) -> list[Node]:
        cluster = self._connect()
        # A command without a key is never redirected, so the list of nodes must be current.
        cluster.nodes_manager.initialize()
        slots = cluster.nodes_manager.slots_cache.values()
        owners = {nodes[0].name: nodes[0] for nodes in slots}
        pools = [ClientPool(cluster.get_redis_connection(owner)) for owner in owners.values()]
        return [_DirectClusterNode(pool, self._limits, self._seed.breaker) for pool in pools]

    def broadcaster(self, key: str) -> Hashable:
        return None  # PUBLISH reaches every node, so one connection hears it all

    def connector(self, node: Node) -> Callable[[], Redis]:
        return self._subscribe_anywhere

    def _subscribe_anywhere(self) -> Redis:
        """Open a listening connection. Each attempt tries the next node, as one may be down."""
        cluster = self._connect()
        nodes = cluster.get_nodes()
        node = nodes[next(self._attempts) % len(nodes)]
        pool = cluster.get_redis_connection(node).connection_pool
        arguments: dict[str, Any] = for_resp2(pool.connection_kwargs) | {"protocol": 2}
        return subscriber(ConnectionPool(connection_class=pool.connection_class, **arguments))

    def untrackable(self) -> str:
        return "slots can move to a Cluster node that is not being tracked"

    def close_idle(self) -> None:
        for pool in pools_of(self._cluster) if self._cluster else ():
            close_idle(pool)


class _ClusterNode(Node):
    """A primary that is known to be part of a Cluster."""

    enforces_slots = True
    probe_due = math.inf


class _DirectClusterNode(_ClusterNode):
    """A primary that is addressed directly, for SCAN and FLUSHDB.

    It may have left the Cluster for good. So its errors open no breaker, which would never close.
    """

    def failed(self, key: str, error: BaseException) -> None:
        pass
