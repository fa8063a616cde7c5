"""A django-redis CLIENT_CLASS for Redis Cluster."""

import os
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import redis
from django.core.exceptions import ImproperlyConfigured
from django_redis.client import DefaultClient
from redis.backoff import ConstantBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.connection import parse_url
from redis.retry import Retry

from django_stampede.hooks import private
from django_stampede.stores.redis.options import relay_in
from django_stampede.stores.redis.pools import close_idle
from django_stampede.stores.redis.topology import pools_of, with_deadlines

# The size of each node's pool, which fails a command when it is full. The stores have a lower limit
# of their own, at which callers queue instead.
NODE_CONNECTIONS = 1000
# Discovering the nodes is slow, so a process has one Cluster client for each configuration.
_clusters: dict[tuple[int, str], RedisCluster] = {}
_connecting: dict[tuple[int, str], threading.Lock] = {}


class ClusterClient(DefaultClient):  # type: ignore[misc]
    """LOCATION names one or more nodes; the rest are discovered. Reads go to the primaries."""

    _cluster: RedisCluster | None = None

    def get_next_client_index(self, write: bool = True, tried: list[int] | None = None) -> int:
        return 0

    def connect(self, index: int = 0) -> RedisCluster:
        kwargs = self._cluster_arguments()
        identity = os.getpid(), repr((private.client_state(self).urls, sorted(kwargs.items())))
        if identity not in _clusters:
            # One thread discovers the nodes while the others wait. If it hangs, they stop waiting
            # after the connect timeout, and try for themselves.
            lock = _connecting.setdefault(identity, threading.Lock())
            locked = lock.acquire(timeout=kwargs["socket_connect_timeout"])
            try:
                if identity not in _clusters:
                    _clusters.setdefault(identity, self._discover(kwargs))
            finally:
                if locked:
                    lock.release()
        self._cluster = _clusters[identity]
        return self._cluster

    def _cluster_arguments(self) -> dict[str, Any]:
        """django-redis' OPTIONS as arguments for `RedisCluster`."""
        options = with_deadlines(private.client_state(self).options)
        credentials = {"username": options.get("USERNAME"), "password": options.get("PASSWORD")}
        return {
            **{name: value for name, value in credentials.items() if value},
            **options["CONNECTION_POOL_KWARGS"],
            "max_connections": NODE_CONNECTIONS,
            **options["REDIS_CLIENT_KWARGS"],
        }

    def _discover(self, kwargs: dict[str, Any]) -> RedisCluster:
        """Connect to the nodes in LOCATION, and learn the rest of the Cluster from them."""
        urls = private.client_state(self).urls
        addresses = [parse_url(url) for url in urls]
        if any(address.get("db") or "path" in address for address in addresses):
            raise ImproperlyConfigured(
                "Redis Cluster has only database 0, over TCP. Write each LOCATION as "
                "redis://host:port, and keep caches apart with KEY_PREFIX."
            )
        defaults = {
            "retry": Retry(ConstantBackoff(0.05), 1),
            "require_full_coverage": False,  # the other slots go on while one primary is down
            "dynamic_startup_nodes": False,
        }
        if redis.VERSION < (6,):
            del defaults["retry"]
            defaults["cluster_error_retry_attempts"] = 1
        nodes = [ClusterNode(a["host"], a.get("port", 6379)) for a in addresses[1:]]
        cluster = RedisCluster(url=urls[0], startup_nodes=nodes, **defaults | kwargs)  # type: ignore[arg-type]
        if relay := relay_in(kwargs):
            relay.add_source(partial(pools_of, cluster))
        return cluster

    def disconnect(self, index: int = 0, client: Any = None) -> None:
        """Closes only idle connections: the whole process shares one cluster client."""
        for pool in pools_of(self._cluster) if self._cluster else ():
            close_idle(pool)

    def get_many(
        self, keys: Iterable[Any], version: int | None = None, client: Any = None
    ) -> dict[Any, Any]:
        names = {self.make_key(key, version=version): key for key in keys}
        found = (client or self.get_client()).mget_nonatomic(list(names)) if names else []
        pairs = zip(names.values(), found, strict=True)
        return {key: self.decode(raw) for key, raw in pairs if raw is not None}

    def keys(self, search: str, version: int | None = None, client: Any = None) -> list[Any]:
        pattern = self.make_pattern(search, version=version)
        found = (client or self.get_client()).keys(pattern, target_nodes=RedisCluster.PRIMARIES)
        return [self.reverse_key(key.decode()) for key in found]
