"""What django-redis' connection options mean for our own connections.

The stores open connections of their own, from the same OPTIONS. Most options carry over. Some must
be left out, some rule out the quick pool, and a credential provider that streams tokens needs a
relay to reach every pool.
"""

import logging
import os
import re
import ssl
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any
from weakref import WeakSet

import redis
import redis.asyncio
from django.conf import settings
from django.core.signals import setting_changed
from django_redis.pool import ConnectionFactory
from redis import ConnectionPool, credentials
from redis.connection import parse_url

from django_stampede.runtime.primitives import ForkSafeLock

logger = logging.getLogger("django_stampede")
# Pool arguments that need nothing from the pool once a connection is open, and that mean the same
# to redis.asyncio. With any other, commands go through redis-py's own pool.
_PLAIN = frozenset({
    "client_name", "db", "driver_info", "health_check_interval", "host", "lib_name", "lib_version",
    "max_connections", "password", "path", "port", "protocol", "timeout", "username",
    "socket_connect_timeout", "socket_keepalive", "socket_keepalive_options", "socket_timeout",
    "ssl_ca_certs", "ssl_ca_data", "ssl_cert_reqs", "ssl_certfile", "ssl_check_hostname",
    "ssl_keyfile",
})  # fmt: skip
# Arguments that apply only to django-redis' connections. Ours need bytes rather than text, no
# client-side cache, and a client that threads can share.
_INHERITED_ONLY = frozenset(
    {"cache", "cache_config", "cache_factory", "decode_responses", "single_connection_client"}
)
# The starts of the names of the arguments that need RESP3.
_RESP3_ONLY = ("maint", "orig_", "oss_cluster_maint")
# Older versions of redis.asyncio know these by name only.
_CERT_REQS = {ssl.CERT_NONE: "none", ssl.CERT_OPTIONAL: "optional", ssl.CERT_REQUIRED: "required"}
# redis-py has had streaming providers since 5.3.
_STREAMING = getattr(credentials, "StreamingCredentialProvider", ())
# The OPTIONS in which a credential provider can stand.
_MAY_HAVE_PROVIDER = ("CONNECTION_POOL_KWARGS", "REDIS_CLIENT_KWARGS")
# The one relay of each streaming provider, by the provider's id.
_relays: dict[int, "TokenRelay"] = {}
_making_relay = ForkSafeLock()


def for_own_use(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The connection arguments, without those that would break the stores."""
    return {name: value for name, value in arguments.items() if name not in _INHERITED_ONLY}


def for_resp2(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for a listening connection, which always speaks RESP2."""
    usable = for_own_use(arguments).items()
    return {name: value for name, value in usable if not name.startswith(_RESP3_ONLY)}


def without_parameter(url: str, name: str) -> str:
    return re.sub(rf"(?<=[?&]){name}=[^&]*&?", "", url)


def closes_connections(options: Mapping[str, Any]) -> bool:
    """Whether django-redis is set to close its connections after each request."""
    return bool(options.get("CLOSE_CONNECTION", _closes_by_default()))


@cache  # each request asks, and Django is slow to find that a setting is absent
def _closes_by_default() -> object:
    return getattr(settings, "DJANGO_REDIS_CLOSE_CONNECTION", False)


setting_changed.connect(lambda **kwargs: _closes_by_default.cache_clear(), weak=False)


def is_plain(client: Any, url: str) -> bool:
    """Whether this client uses only stock classes and known options.

    Such a server can be reached through `PinnedPool` and `redis.asyncio`. Anything else may depend
    on what redis-py's own pool does for each command.
    """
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
        and parse_url(url).keys() <= {*_PLAIN, "connection_class"}  # set by the URL's scheme
    )


def async_pool(factory: Any, url: str) -> redis.asyncio.ConnectionPool:
    """A `redis.asyncio` pool with the options of a server for which `is_plain` holds."""
    params = factory.make_connection_params(url) | factory.pool_cls_kwargs
    params.pop("parser_class")
    required = params.get("ssl_cert_reqs")
    if required in _CERT_REQS:
        params["ssl_cert_reqs"] = _CERT_REQS[required]
    pool = redis.asyncio.ConnectionPool.from_url(**params)
    # This is a blocking pool's wait for a connection. The node's limits see to that.
    pool.connection_kwargs.pop("timeout", None)
    return pool


class TokenRelay(credentials.CredentialProvider):
    """Passes a streaming credential provider's new tokens on to every pool.

    Such a provider tells only its latest listener, and each redis-py pool signs up as one. With
    several pools, all but the last would keep a token that expires. So the relay is the provider's
    only listener, and the pools are given the relay.
    """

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
        """Add a function that lists pools which come and go, as a Cluster's do."""
        self._sources.append(pools)

    def _renew(self, token: Any) -> None:
        self.renewals += 1
        with self._lock.current:
            pools = list(self._pools)
        for pool in (*pools, *(pool for source in self._sources for pool in source())):
            # After a fork, the sockets of a pool that the child has not used are the parent's.
            if pool.pid == os.getpid():
                try:
                    pool.re_auth_callback(token)
                except Exception as error:
                    logger.warning("A Redis connection did not take its new token: %r", error)


def with_relay(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of django-redis' OPTIONS, with a relay in place of each streaming provider."""
    relayed = dict(options)
    for name in _MAY_HAVE_PROVIDER:
        provider = options.get(name, {}).get("credential_provider")
        if isinstance(provider, _STREAMING):
            relay = _relays.get(id(provider)) or _new_relay(provider)
            relayed[name] = {**options[name], "credential_provider": relay}
    return relayed


def _new_relay(provider: object) -> TokenRelay:
    # A second relay would replace the first as the provider's listener.
    with _making_relay.current:
        return _relays.get(id(provider)) or _relays.setdefault(id(provider), TokenRelay(provider))


def relay_in(arguments: Mapping[str, Any]) -> TokenRelay | None:
    """The relay among these connection arguments, if there is one."""
    provider = arguments.get("credential_provider")
    return provider if isinstance(provider, TokenRelay) else None


def keep_authenticated(client: object) -> None:
    """Have this redis-py client's pool told of new tokens, if it uses a relay."""
    pool = getattr(client, "connection_pool", None)
    if pool and (relay := relay_in(pool.connection_kwargs)):
        relay.add(pool)
