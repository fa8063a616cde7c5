"""The Redis backend: django-redis' `RedisCache`, with stampede protection.

`StampedeBackend` comes first among the bases, so Django's methods and ours go through the stores,
on connections of their own. The rest of django-redis' API, such as `ttl()`, sets and
`get_redis_connection()`, is inherited, and uses django-redis' client as it always did.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
from typing import Any, cast

from django.conf import settings as django_settings
from django.core.cache.backends.base import default_key_func
from django.core.exceptions import ImproperlyConfigured
from django.utils.functional import SimpleLazyObject
from django_redis.cache import RedisCache
from django_redis.client import DefaultClient, HerdClient
from django_redis.compressors.identity import IdentityCompressor
from django_redis.serializers.pickle import PickleSerializer
from django_redis.util import CacheKey
from redis import Redis, RedisCluster, exceptions

from django_stampede import conf
from django_stampede.backends.api import StampedeBackend
from django_stampede.backends.commands import Commands, DelegatedCommands, is_stock
from django_stampede.cluster import ClusterClient
from django_stampede.core.codec import Codec
from django_stampede.core.entry import MAGIC, Entry
from django_stampede.core.handle import Handle, Storage, Stores
from django_stampede.hooks import private
from django_stampede.runtime.primitives import Wakeups
from django_stampede.signals import Emitter
from django_stampede.stores.redis.errors import UnsupportedServer, is_outage, is_refusal
from django_stampede.stores.redis.names import KeyNames
from django_stampede.stores.redis.options import (
    closes_connections,
    keep_authenticated,
    relay_in,
    with_relay,
)
from django_stampede.stores.redis.servers import Servers
from django_stampede.stores.redis.store import RedisStore
from django_stampede.stores.redis.topology import (
    ClusterTopology,
    GivenClient,
    LocationTopology,
    Topology,
    create_sentinel_pools_once,
    with_own_pools,
)
from django_stampede.stores.redis.transport import AsyncTransport, Transport

HERD_CLIENT_PROBLEM = (
    "HerdClient wraps values and fakes misses, which would start rebuilds. Remove CLIENT_CLASS "
    "and use cache.flexible(), which replaces it: it serves stale while one caller refreshes."
)
# The default size of django-redis' own pool. With redis-py 8's default, the 101st thread would
# fail, where older versions have no limit.
INHERITED_CONNECTIONS = 1000
_is_stock = cache(is_stock)


class StampedeCache(StampedeBackend, RedisCache):  # type: ignore[misc]
    """The BACKEND for Redis. It takes django-redis' settings, and ours under "STAMPEDE"."""

    def __init__(self, server: Any, params: dict[str, Any]) -> None:
        RedisCache.__init__(self, server, params)
        self._server = server
        self._params = params
        self._inherited = private.backend_state(self)
        self._stock = _is_stock(self._inherited.client_class)
        self.scan_batch = getattr(django_settings, "DJANGO_REDIS_SCAN_ITERSIZE", self.scan_batch)
        self._writes_to_replicas = not params.get("OPTIONS", {}).get("REPLICA_READ_ONLY", True)

    @property
    def client(self) -> Any:
        """django-redis' client, taught to read entries and to keep helper keys out of sight."""
        client = private.kept_client(self)
        if client is None:
            client = self._new_client(max_connections=INHERITED_CONNECTIONS)
            private.wrap_client(client, self._decode, self._reverse_key)
            private.keep_client(self, client)
        return client

    def _new_client(self, **pool_defaults: object) -> Any:
        """A new django-redis client. `pool_defaults` fill in what CONNECTION_POOL_KWARGS lacks."""
        # This is a copy. django-redis changes the options, and the settings must stay as they are.
        options = with_relay(self._params.get("OPTIONS", {}))
        if "Blocking" not in options.get("CONNECTION_POOL_CLASS", ""):
            given = options.get("CONNECTION_POOL_KWARGS", {})
            options["CONNECTION_POOL_KWARGS"] = {**pool_defaults, **given}
        params = {**self._params, "OPTIONS": options}
        client = self._inherited.client_class(self._server, params, self)
        create_sentinel_pools_once(client)
        is_relayed = relay_in(options.get("CONNECTION_POOL_KWARGS", {}))
        if is_relayed and not isinstance(client, ClusterClient):
            for url in private.client_state(client).urls:
                keep_authenticated(client.connection_factory.connect(url))
        return client

    def _decode(self, decode: Callable[[Any], Any], raw: Any) -> Any:
        """Decode a value for django-redis' client, which knows nothing of an entry's trailer."""
        if isinstance(raw, bytes) and raw.endswith(MAGIC):
            return self.handle().runtime.codec.value(Entry(raw))
        return decode(raw)

    def _reverse_key(self, reverse: Callable[[str], str], key: str) -> str | None:
        """The caller's name for a stored key, or None for a helper key, which `keys` leaves out."""
        return None if key.startswith(KeyNames(self.key_prefix).helpers) else reverse(key)

    def _storage(self, settings: conf.Settings, emit: Emitter) -> Storage:
        if issubclass(self._inherited.client_class, HerdClient):
            raise ImproperlyConfigured(HERD_CLIENT_PROBLEM)
        # django-redis shares pools by URL, and the first client to connect sets their size. So this
        # one must have the same default as `self.client`.
        inherited = self._new_client(max_connections=INHERITED_CONNECTIONS)
        client = self._new_client()
        wakeups = Wakeups()
        topology = _topology(client, inherited, emit)
        servers = Servers(topology, KeyNames(self.key_prefix), wakeups, settings.max_rebuild)
        if settings.local:
            # Keys that the project's own code makes need not start with the prefix, so track them
            # all.
            tracked = "" if self._has_own_keys() else self.key_prefix
            servers.keep_local_copies(settings.local, tracked)
        _, _, serializer, compressor = private.client_state(client)
        plain_pickle = (
            type(serializer) is PickleSerializer
            and type(compressor) is IdentityCompressor
            and type(client).encode is DefaultClient.encode
            and type(client).decode is DefaultClient.decode
        )
        codec = Codec(client.encode, client.decode, serializer, plain_pickle=plain_pickle)
        stores = Stores(
            RedisStore(servers, Transport()),
            RedisStore(servers, AsyncTransport(topology.async_pool)),
        )
        return Storage(codec, wakeups, stores, servers.disconnect)

    def _key(self, key: Any, version: int | None, prefix: str | None = None) -> str:
        if not self._stock or isinstance(key, CacheKey):
            return str(self.client.make_key(key, version, prefix))
        # The same as `Backend._key`, spelled out to spare each hit a call.
        prefix = self.key_prefix if prefix is None else prefix
        return str(self.key_func(key, prefix, self.version if version is None else version))

    def _has_own_keys(self) -> bool:
        return not self._stock or self.key_func is not default_key_func

    def key_pattern(self, pattern: str, version: int | None, prefix: str | None = None) -> str:
        return str(self.client.make_pattern(pattern, version, prefix))

    def _commands(self, client: Redis | None = None, awaiting: bool = False) -> Commands:
        if client is None and self._stock and not self._writes_to_replicas:
            return Commands(self, self.handle(awaiting))
        return DelegatedCommands(self, self.handle(awaiting), self.client, client)

    def ignores(self, error: Exception) -> bool:
        if isinstance(error, UnsupportedServer):
            return False
        ignored = self._inherited.ignores_exceptions and (
            is_outage(error)
            or is_refusal(error)
            or isinstance(error, exceptions.ConnectionError | exceptions.ResponseError)
        )
        if ignored and self._inherited.logs_ignored:
            self.logger.exception("Exception ignored")
        return bool(ignored)

    def _lock_connection(self, key: str, client: Redis | None) -> tuple[Handle | None, object]:
        if client is None:
            return None, SimpleLazyObject(partial(self._redis_for, key))
        handle = self.handle()
        topology = GivenClient(client, handle.runtime.emit)
        runtime = handle.runtime
        names = KeyNames(self.key_prefix)
        servers = Servers(topology, names, runtime.wakeups, runtime.settings.max_rebuild)
        store = RedisStore(servers, Transport())
        return replace(handle, stores=Stores(store, store)), client

    def _redis_for(self, key: str) -> Any:
        """django-redis' redis-py client for the server that has this key."""
        client = self.client
        return client.get_server(key) if hasattr(client, "get_server") else client.get_client()

    def keys(self, search: str, version: int | None = None, client: Redis | None = None) -> Any:
        found = RedisCache.keys(self, search, version=version, **_given(client))
        return found and [key for key in found if key is not None]

    def iter_keys(
        self,
        search: str,
        itersize: int | None = None,
        client: Redis | None = None,
        version: int | None = None,
    ) -> Iterator[str]:
        size = {} if itersize is None else {"itersize": itersize}
        found = RedisCache.iter_keys(self, search, version=version, **size, **_given(client))
        return (key for key in found or () if key is not None)

    def persist(self, key: str, version: int | None = None, client: Redis | None = None) -> Any:
        return self._change_expiry(RedisCache.persist, key, version, client)

    def expire(
        self,
        key: str,
        timeout: int | timedelta,
        version: int | None = None,
        client: Redis | None = None,
    ) -> Any:
        return self._change_expiry(RedisCache.expire, key, version, client, timeout)

    def pexpire(
        self,
        key: str,
        timeout: int | timedelta,
        version: int | None = None,
        client: Redis | None = None,
    ) -> Any:
        return self._change_expiry(RedisCache.pexpire, key, version, client, timeout)

    def expire_at(
        self,
        key: str,
        when: int | datetime,
        version: int | None = None,
        client: Redis | None = None,
    ) -> Any:
        return self._change_expiry(RedisCache.expire_at, key, version, client, when)

    def pexpire_at(
        self,
        key: str,
        when: int | datetime,
        version: int | None = None,
        client: Redis | None = None,
    ) -> Any:
        return self._change_expiry(RedisCache.pexpire_at, key, version, client, when)

    def _change_expiry(
        self,
        method: Callable[..., Any],
        key: str,
        version: int | None,
        client: Redis | None,
        *when: Any,
    ) -> Any:
        """Call one of django-redis' expiry methods, and bring the entry's tags into line."""
        changed = method(self, key, *when, version=version, **_given(client))
        if changed:
            self._run_command(self._after_expiry_change(self._key(key, version)))
        return changed

    async def _after_expiry_change(self, key: str) -> None:
        handle = self.handle()
        handle.store.forget([key])
        if not await Commands(self, handle).follow_expiry(key):
            # An expiry in the past has removed the key, and every removal revokes the lease.
            await handle.store.revoke([key])

    def close(self, **kwargs: object) -> None:
        # Django calls this after each request, so it must not make a client only to close it.
        if private.kept_client(self) is not None:
            RedisCache.close(self, **kwargs)
        if self._pid and closes_connections(self._params.get("OPTIONS", {})):
            cast(RedisStore, self.handle().store).close_idle()

    async def aclose(self, **kwargs: object) -> None:
        self.close(**kwargs)


def _topology(client: Any, inherited: Any, emit: Emitter) -> Topology:
    """Work out from django-redis' client what kind of deployment it leads to."""
    if isinstance(client, ClusterClient):
        return ClusterTopology(client, client.connect, emit)
    own = with_own_pools(client)
    first = None if hasattr(own, "get_server_name") else own.connect(0)
    if isinstance(first, RedisCluster):  # a custom CONNECTION_FACTORY can make one
        return ClusterTopology(client, lambda: first, emit)
    return LocationTopology(own, inherited, emit)


def _given(client: Redis | None) -> dict[str, Any]:
    """`client=` as keyword arguments. It is left out if None, as a custom class may not take it."""
    return {} if client is None else {"client": client}
