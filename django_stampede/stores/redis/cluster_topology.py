import itertools
import math
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from redis import ConnectionPool, Redis, RedisCluster
from redis.cluster import ClusterNode
from redis.crc import key_slot

from django_stampede.hooks import private
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.signals import Emitter
from django_stampede.stores.redis.breaker import Breaker
from django_stampede.stores.redis.connections import Limits, Node
from django_stampede.stores.redis.options import closes_connections, for_resp2
from django_stampede.stores.redis.pools import ClientPool, ClusterPool, close_idle
from django_stampede.stores.redis.topology import (
    POOL_TIMEOUT,
    Topology,
    address,
    subscriber,
    with_deadlines,
)


@lru_cache(maxsize=4096)
def _slot_of(key: str) -> int:
    return key_slot(key.encode())


def pools_of(cluster: RedisCluster) -> list[ConnectionPool]:
    nodes = *cluster.get_nodes(), *cluster.nodes_manager.startup_nodes.copy().values()
    return list({node.redis_connection.connection_pool for node in nodes if node.redis_connection})


class ClusterTopology(Topology):
    """redis-py routes the commands. A node for each primary keeps one's outage from the rest."""

    def __init__(self, client: Any, connect: Callable[[], RedisCluster], emit: Emitter) -> None:
        super().__init__(emit)
        state = private.client_state(client)
        options = with_deadlines(state.options)
        self.closes_connections = closes_connections(options)
        self._discover = connect
        self._cluster: Any = None
        self._startup_nodes: dict[str, ClusterNode] = {}
        self._limits = Limits(options["CONNECTION_POOL_KWARGS"]["max_connections"], POOL_TIMEOUT)
        self._by_name: BoundedDict[Node] = BoundedDict()
        self._lock = threading.Lock()
        self._attempts = itertools.count()
        # Stands for a slot's primary until that is known.
        self._seed = self._node(address(state.urls[0]))

    def _connect(self) -> Any:
        if self._cluster is None:
            cluster = self._discover()
            self._startup_nodes = cluster.nodes_manager.startup_nodes.copy()
            self._cluster = cluster
        # redis-py 5 forgets a startup node for good at its first timeout, even the only one.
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
        if (node := self._by_name.get(name)) is None:
            with self._lock:
                node = self._by_name.get(name) or self._node(name)
                self._by_name.put(name, node)
        return node

    def group(self, key: str) -> Hashable:
        return _slot_of(key)

    def primaries(self) -> list[Node]:
        cluster = self._connect()
        cluster.nodes_manager.initialize()  # a keyless command is never redirected, so look again
        slots = cluster.nodes_manager.slots_cache.values()
        owners = {nodes[0].name: nodes[0] for nodes in slots}
        pools = [ClientPool(cluster.get_redis_connection(owner)) for owner in owners.values()]
        return [_Unguarded(pool, self._limits, self._seed.breaker) for pool in pools]

    def broadcaster(self, key: str) -> Hashable:
        return None  # PUBLISH reaches every node

    def connector(self, node: Node) -> Callable[[], Redis]:
        return self._subscribe_anywhere

    def _subscribe_anywhere(self) -> Redis:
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


class _Unguarded(_ClusterNode):
    """One primary, addressed directly. It may be gone for good, so it is never probed."""

    def failed(self, key: str, error: BaseException) -> None:
        pass
