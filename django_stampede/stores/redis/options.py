"""What django-redis' connection options mean for our own connections."""

import logging
import os
import re
import ssl
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakSet

import redis
import redis.asyncio
from django.conf import settings
from django_redis.pool import ConnectionFactory
from redis import ConnectionPool, credentials
from redis.connection import parse_url

from django_stampede.runtime.primitives import ForkSafeLock

# Pool arguments that need nothing from the pool once a connection is open, and that mean the same
# to redis.asyncio. With any other, commands go through redis-py's own pool.
_PLAIN = frozenset({
    "client_name", "db", "driver_info", "health_check_interval", "host", "lib_name", "lib_version",
    "max_connections", "password", "path", "port", "protocol", "timeout", "username",
    "socket_connect_timeout", "socket_keepalive", "socket_keepalive_options", "socket_timeout",
    "ssl_ca_certs", "ssl_ca_data", "ssl_cert_reqs", "ssl_certfile", "ssl_check_hostname",
    "ssl_keyfile",
})  # fmt: skip
# We need bytes, as the server has them now, on a client that threads can share.
_INHERITED_ONLY = frozenset(
    {"cache", "cache_config", "cache_factory", "decode_responses", "single_connection_client"}
)
# The starts of the names of the arguments that need RESP3.
_RESP3_ONLY = ("maint", "orig_", "oss_cluster_maint")
# Older versions of redis.asyncio know these by name only.
_CERT_REQS = {ssl.CERT_NONE: "none", ssl.CERT_OPTIONAL: "optional", ssl.CERT_REQUIRED: "required"}
logger = logging.getLogger("django_stampede")
_STREAMING = getattr(credentials, "StreamingCredentialProvider", ())  # from redis-py 5.3
_ARGUMENTS = ("CONNECTION_POOL_KWARGS", "REDIS_CLIENT_KWARGS")
_relays: dict[int, "TokenRelay"] = {}
_making = ForkSafeLock()


def for_own_use(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _INHERITED_ONLY}


def for_resp2(arguments: Mapping[str, Any]) -> dict[str, Any]:
    usable = for_own_use(arguments).items()
    return {name: value for name, value in usable if not name.startswith(_RESP3_ONLY)}


def without_parameter(url: str, name: str) -> str:
    return re.sub(rf"(?<=[?&]){name}=[^&]*&?", "", url)


def closes_connections(options: Mapping[str, Any]) -> bool:
    default = getattr(settings, "DJANGO_REDIS_CLOSE_CONNECTION", False)
    return bool(options.get("CLOSE_CONNECTION", default))


def is_plain(client: Any, url: str) -> bool:
    """Whether this django-redis client reaches the server with nothing but known options."""
    factory = client.connection_factory
    return (
        type(factory) is ConnectionFactory
        and type(client).connect.__module__.startswith("django_redis.")
        and factory.pool_cls in (redis.ConnectionPool, redis.BlockingConnectionPool)
        and factory.get_parser_cls().__module__.startswith("redis.")
        and factory.redis_client_cls is redis.Redis
        and not factory.redis_client_cls_kwargs
        and not closes_connections(factory.options)
        and factory.pool_cls_kwargs.keys() <= _PLAIN
        and parse_url(url).keys() <= {*_PLAIN, "connection_class"}  # which its scheme gives
    )


def async_pool(factory: Any, url: str) -> redis.asyncio.ConnectionPool:
    """A plain server's options, on redis.asyncio."""
    params = factory.make_connection_params(url) | factory.pool_cls_kwargs
    params.pop("parser_class")
    if (required := params.get("ssl_cert_reqs")) in _CERT_REQS:
        params["ssl_cert_reqs"] = _CERT_REQS[required]
    pool = redis.asyncio.ConnectionPool.from_url(**params)
    pool.connection_kwargs.pop("timeout", None)  # a blocking pool's, which the node's limits have
    return pool


class TokenRelay(credentials.CredentialProvider):
    """Stands in for a streaming provider, which tells only its latest listener of a new token."""

    def __init__(self, provider: Any) -> None:
        self.renewals = 0
        self._provider = provider
        self._pools: WeakSet[ConnectionPool] = WeakSet()
        self._sources: list[Callable[[], Iterable[ConnectionPool]]] = []
        self._lock = ForkSafeLock()
        provider.on_next(self._renew)
        provider.on_error(lambda error: logger.error("A Redis token was not renewed: %r", error))

    def get_credentials(self) -> Any:
        return self._provider.get_credentials()

    def add(self, pool: ConnectionPool) -> None:
        with self._lock.current:
            self._pools.add(pool)

    def add_source(self, pools: Callable[[], Iterable[ConnectionPool]]) -> None:
        """For pools that come and go, as a Cluster's do."""
        self._sources.append(pools)

    def _renew(self, token: Any) -> None:
        self.renewals += 1
        with self._lock.current:
            pools = list(self._pools)
        for pool in (*pools, *(pool for source in self._sources for pool in source())):
            if pool.pid == os.getpid():  # else its sockets are still the parent's
                try:
                    pool.re_auth_callback(token)
                except Exception as error:
                    logger.warning("A Redis connection did not take its new token: %r", error)


def with_relay(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of django-redis' OPTIONS, with a relay in place of each streaming provider."""
    relayed = dict(options)
    for name in _ARGUMENTS:
        provider = options.get(name, {}).get("credential_provider")
        if isinstance(provider, _STREAMING):
            relay = _relays.get(id(provider)) or _new_relay(provider)
            relayed[name] = {**options[name], "credential_provider": relay}
    return relayed


def _new_relay(provider: object) -> TokenRelay:
    with _making.current:  # a second relay would replace the first as the provider's listener
        return _relays.get(id(provider)) or _relays.setdefault(id(provider), TokenRelay(provider))


def relay_in(arguments: Mapping[str, Any]) -> TokenRelay | None:
    provider = arguments.get("credential_provider")
    return provider if isinstance(provider, TokenRelay) else None


def keep_authenticated(client: object) -> None:
    pool = getattr(client, "connection_pool", None)
    if pool and (relay := relay_in(pool.connection_kwargs)):
        relay.add(pool)
