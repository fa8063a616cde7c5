"""What ties a backend instance to its process's runtime.

Django makes a backend instance for each thread or request. Stampede protection needs what they
share: the builds under way, the threads and the connections. That is the runtime. A process has one
for each distinct cache configuration, and every instance finds it through `handle()`.
"""

import atexit
import glob
import os
import threading
from collections.abc import Collection
from typing import Any, Self
from weakref import WeakValueDictionary

from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.base import BaseCache, default_key_func
from django.core.signals import setting_changed

from django_stampede import conf
from django_stampede.backends.transactions import shows_uncommitted_rows
from django_stampede.conf.tracking import is_tracked, tracked_aliases
from django_stampede.core.handle import Handle, Runtime, Storage, Stores
from django_stampede.runtime.executors import AWAITING, BLOCKING
from django_stampede.signals import Emitter
from django_stampede.stores.memory.store import MemoryStore
from django_stampede.stores.outage import LeaseOnlyStore, Outage, OutageMemory
from django_stampede.tracking.tracker import tracker_for

# The runtimes, by process id and configuration. The id also catches servers that fork without
# telling Python, as uWSGI does. A child leaves its parent's runtimes alone: closing or collecting
# them would disturb the sockets that the two share.
_runtimes: dict[tuple[int, str], Runtime] = {}
# Every live backend instance, for `switch_to`.
_instances: "WeakValueDictionary[int, Backend]" = WeakValueDictionary()


class Backend(BaseCache):
    """A cache backend that has a runtime. A subclass supplies the stores, in `_storage`."""

    # The cache's LOCATION, and the rest of its settings.
    _server: Any
    _params: dict[str, Any]
    # How many keys each SCAN of `delete_pattern` asks for.
    scan_batch = 1000
    # The process in which `_handles`, the sync one and the async one, were made.
    _pid = 0
    _handles: tuple[Handle, Handle]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        backend = super().__new__(cls)
        _instances[id(backend)] = backend
        return backend

    def switch_to(self, server: object, params: dict[str, Any]) -> None:
        """For tests: give this cache other settings and a new runtime. Not public API.

        All its instances follow, even one that a module has kept since it was imported.
        """
        own = self._identity()
        _discard(own)
        for reference in _instances.valuerefs():
            other = reference()
            # An instance has no settings yet while another thread is still making it.
            if other is not None and "_params" in vars(other) and other._identity() == own:
                other.__init__(server, params)  # type: ignore[misc]
                other._pid = 0

    def _identity(self) -> tuple[int, str]:
        """Instances with the same identity share a runtime."""
        return os.getpid(), repr((type(self), self._server, self._params))

    def handle(self, awaiting: bool = False) -> Handle:
        """The way into the algorithm for the rest of this package. It is not public API."""
        if self._pid != os.getpid():
            identity = self._identity()
            # Two threads may each make a runtime here. A new one has no threads or connections yet,
            # so the spare is simply dropped, and both use the one that was stored first.
            runtime = _runtimes.get(identity) or _runtimes.setdefault(identity, self._new_runtime())
            if runtime.settings.max_concurrent_rebuilds and runtime.backlog:
                runtime.census.start()
            shared = runtime.stores, self._key, self._has_own_keys()
            self._handles = Handle(runtime, BLOCKING, *shared), Handle(runtime, AWAITING, *shared)
            self._pid = identity[0]
        return self._handles[awaiting]

    def _new_runtime(self) -> Runtime:
        settings = conf.load(conf.Settings, self._params.get("STAMPEDE", {}), "STAMPEDE")
        runtime = self._runtime_for(settings)
        runtime.tracker = tracker_for(runtime)
        runtime.find_cache = runtime_of
        runtime.shows_uncommitted_rows = shows_uncommitted_rows
        return runtime

    def _runtime_for(self, settings: conf.Settings) -> Runtime:
        """A runtime with this backend's stores, and the fallback store that ON_OUTAGE asks for."""
        emit = Emitter(type(self), self._alias())
        storage = self._storage(settings, emit)
        if settings.on_outage == "raise" or isinstance(storage.stores.blocking, MemoryStore):
            return Runtime(settings, emit, storage, LeaseOnlyStore(storage.wakeups))
        memory = None
        if settings.on_outage == "memory":
            size = (settings.local or conf.LocalSettings()).max_bytes
            memory = OutageMemory(storage.wakeups, size, settings.outage_ttl)
        fallback = memory or LeaseOnlyStore(storage.wakeups)
        outage = Outage(storage.stores.blocking, memory)
        stores = Stores(*map(outage.guard, storage.stores))
        return Runtime(settings, emit, storage._replace(stores=stores), fallback, outage)

    def _storage(self, settings: conf.Settings, emit: Emitter) -> Storage:
        """Make the stores and the codec. It is called once for each runtime."""
        raise NotImplementedError

    def _key(self, key: Any, version: int | None, prefix: str | None = None) -> str:
        """The key under which the store keeps the caller's `key`."""
        prefix = self.key_prefix if prefix is None else prefix
        return str(self.key_func(key, prefix, self.version if version is None else version))

    def ignores(self, error: Exception) -> bool:
        """Whether IGNORE_EXCEPTIONS covers this error."""
        return False

    def _has_own_keys(self) -> bool:
        """Whether the project's code makes the keys. They may then depend on a tenant, say."""
        return self.key_func is not default_key_func

    def key_pattern(self, pattern: str, version: int | None, prefix: str | None = None) -> str:
        """Like `_key`, for a glob pattern. The prefix is escaped, so it matches only itself."""
        return self._key(
            pattern, version, glob.escape(self.key_prefix if prefix is None else prefix)
        )

    def _alias(self) -> str:
        """This cache's name in CACHES, or "". Django does not tell a backend, so look it up."""
        for alias, given in settings.CACHES.items():
            params = {k: v for k, v in given.items() if k not in ("BACKEND", "LOCATION")}
            if params == self._params and given.get("LOCATION", "") == self._server:
                return str(alias)
        return ""


def runtime_of(alias: str) -> Runtime | None:
    """The cache's runtime, or None if there is no such cache or it has another backend."""
    backend = caches[alias] if alias in caches.settings else None
    return backend.handle().runtime if isinstance(backend, Backend) else None


def _own_runtimes() -> dict[tuple[int, str], Runtime]:
    """This process's runtimes, without those that it inherited through a fork."""
    return {key: runtime for key, runtime in _runtimes.copy().items() if key[0] == os.getpid()}


def abandon_leases(held_by: Collection[threading.Thread]) -> None:
    """Give up the leases and permits of these threads, so that nobody waits for them to lapse."""
    for runtime in _own_runtimes().values():
        runtime.renewer.abandon(held_by)


@atexit.register
def _shut_down() -> None:
    for runtime in _own_runtimes().values():
        runtime.shut_down()


def _discard(identity: tuple[int, str]) -> None:
    """Stop a runtime's threads and close its connections. The next call makes a new one."""
    if runtime := _runtimes.pop(identity, None):
        runtime.census.close()
        if runtime.tracker:
            runtime.tracker.shut_down()
        if runtime.counter:
            runtime.counter.close()
        if runtime.backlog:
            runtime.backlog.close()
        runtime.disconnect()


def update_trackers() -> None:
    """Work out again which caches are tracked, for the runtimes that exist already."""
    tracked_aliases.cache_clear()
    for runtime in _own_runtimes().values():
        if runtime.tracker is None:
            runtime.tracker = tracker_for(runtime)
        elif runtime.settings.track is None and not is_tracked(runtime.emit.alias):
            runtime.tracker.shut_down()
            runtime.tracker = None


def _follow_settings(*, setting: str, **kwargs: object) -> None:
    """For tests that override settings."""
    if setting == "CACHES":
        for identity in _own_runtimes():
            _discard(identity)
    if setting in ("CACHES", "MIDDLEWARE", "STAMPEDE_PAGES"):
        update_trackers()


setting_changed.connect(_follow_settings)
