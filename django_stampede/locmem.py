"""The whole API with no server, for tests and development. It protects one process only."""

import math
import os
import pickle
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.core.cache.backends.base import DEFAULT_TIMEOUT

from django_stampede import conf
from django_stampede.backends.api import StampedeBackend
from django_stampede.core.codec import Codec
from django_stampede.core.handle import Storage, Stores
from django_stampede.runtime.executors import drive
from django_stampede.signals import Emitter
from django_stampede.stores.memory.store import MemoryStore

MAX_ENTRIES = 100_000
# The stores, by process id and LOCATION. Caches with the same LOCATION share one, as they do with
# Django's LocMemCache. A forked child starts empty.
_stores: dict[tuple[int, str], MemoryStore] = {}


def discard_stores(suffix: str) -> None:
    """Free the memory of each cache whose LOCATION ends with `suffix`."""
    for identity in list(_stores):
        if identity[1].endswith(suffix):
            del _stores[identity]


def _encode(value: object) -> bytes | int:
    """Like django-redis, keep an integer as its digits, so that incr() can add to it."""
    return value if type(value) is int else pickle.dumps(value)


def _decode(raw: bytes) -> int:
    return int(raw)  # the codec has already dealt with pickles


class LocMemStampedeCache(StampedeBackend):
    """The BACKEND for a cache in this process's memory."""

    def __init__(self, server: Any, params: dict[str, Any]) -> None:
        super().__init__(params)
        self._server = server
        self._params = params

    @property
    def _memory(self) -> MemoryStore:
        identity = os.getpid(), str(self._server)
        limit = int(self._params.get("OPTIONS", {}).get("MAX_ENTRIES", MAX_ENTRIES))
        return _stores.get(identity) or _stores.setdefault(identity, MemoryStore(limit))

    def _storage(self, settings: conf.Settings, emit: Emitter) -> Storage:
        store = self._memory
        codec = Codec(_encode, _decode, pickle, plain_pickle=True)
        return Storage(codec, store.wakeups, Stores(store, store))

    # What django-redis adds to Django's API for plain keys

    def keys(self, search: str, version: int | None = None) -> list[str]:
        start = len(self._key("", version))
        return [key[start:] for key in self._memory.keys(self.key_pattern(search, version))]

    def iter_keys(
        self, search: str, itersize: int | None = None, version: int | None = None
    ) -> Iterator[str]:
        return iter(self.keys(search, version))

    def pttl(self, key: str, version: int | None = None) -> int | None:
        left = drive(self._memory.probe(self._key(key, version), "primary")).expires_in
        return None if left == math.inf else round((left or 0) * 1000)

    def ttl(self, key: str, version: int | None = None) -> int | None:
        left = self.pttl(key, version)
        return left and round(left / 1000)

    def persist(self, key: str, version: int | None = None) -> bool:
        return self.pttl(key, version) is not None and self._expire_in(key, None, version)

    def expire(self, key: str, timeout: float | timedelta, version: int | None = None) -> bool:
        return self._expire_in(key, self._duration(timeout, 1), version)

    def pexpire(self, key: str, timeout: int | timedelta, version: int | None = None) -> bool:
        return self._expire_in(key, self._duration(timeout, 1000), version)

    def expire_at(self, key: str, when: int | datetime, version: int | None = None) -> bool:
        return self._expire_in(key, _time_until(when, 1), version)

    def pexpire_at(self, key: str, when: int | datetime, version: int | None = None) -> bool:
        return self._expire_in(key, _time_until(when, 1000), version)

    def _duration(self, timeout: object, per_second: int) -> float:
        """A timeout in seconds. `per_second` is 1 if a number counts seconds, and 1000 for ms."""
        if isinstance(timeout, timedelta):
            return int(timeout.total_seconds() * per_second) / per_second  # as redis-py rounds
        count = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return _number(count, "timeout", "timedelta") / per_second

    def _expire_in(self, key: str, seconds: float | None, version: int | None) -> bool:
        """Set the expiry. As on Redis, True if the key exists, even if it has been invalidated."""
        existed = drive(self._memory.probe(self._key(key, version), "primary")).expires_in
        self.touch(key, seconds, version)
        return existed is not None


def _time_until(when: object, per_second: int) -> float:
    """The seconds until a datetime or a Unix time, which counts `per_second` to the second."""
    count = int(when.timestamp() * per_second) if isinstance(when, datetime) else when
    return _number(count, "when", "datetime") / per_second - time.time()


def _number(value: object, name: str, other_type: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number or a {other_type}, not {value!r}.")
    return value
