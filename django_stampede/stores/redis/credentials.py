"""Passing a streaming credential provider's new tokens to every connection."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakSet

from redis import ConnectionPool, credentials

from django_stampede.runtime.primitives import ForkSafeLock

logger = logging.getLogger("django_stampede")
_STREAMING = getattr(credentials, "StreamingCredentialProvider", ())  # from redis-py 5.3
_ARGUMENTS = ("CONNECTION_POOL_KWARGS", "REDIS_CLIENT_KWARGS")
_relays: dict[int, "Relay"] = {}
_making = ForkSafeLock()


class Relay(credentials.CredentialProvider):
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


def _new_relay(provider: object) -> Relay:
    with _making.current:  # a second relay would replace the first as the provider's listener
        return _relays.get(id(provider)) or _relays.setdefault(id(provider), Relay(provider))


def relay_in(arguments: Mapping[str, Any]) -> Relay | None:
    provider = arguments.get("credential_provider")
    return provider if isinstance(provider, Relay) else None


def keep_authenticated(client: object) -> None:
    pool = getattr(client, "connection_pool", None)
    if pool and (relay := relay_in(pool.connection_kwargs)):
        relay.add(pool)
