from functools import partial

from django_stampede.backends.base import Backend
from django_stampede.backends.locks import AsyncLock, Lock
from django_stampede.backends.locks.base import Waiting
from django_stampede.backends.signatures import Client, Version
from django_stampede.core.handle import Handle
from django_stampede.core.lifetimes import Ttl


class LockMethods(Backend):
    """`lock` and `restore_lock`."""

    def _lock_connection(self, key: str, client: Client) -> tuple[Handle | None, object]:
        """A handle for the caller's own `client`, and the redis-py client that the lock shows."""
        return None, None

    def lock(
        self,
        key: str,
        timeout: Ttl = None,
        *,
        renew: bool = False,
        owner: str | None = None,
        version: Version = None,
        sleep: float = 0.1,
        blocking: bool = True,
        blocking_timeout: Ttl = None,
        client: Client = None,
        thread_local: bool = True,
    ) -> Lock:
        """A lock that runs out after `timeout` seconds, unless `renew` keeps extending it."""
        name = self._key(key, version)
        given, redis = self._lock_connection(name, client)
        waiting = Waiting(sleep, blocking, blocking_timeout)
        handle = (lambda: given) if given else self.handle
        lock = Lock(handle, (key, version), timeout, renew, owner, waiting, thread_local)
        lock.name, lock.redis = name, redis
        return lock

    def alock(
        self,
        key: str,
        timeout: Ttl = None,
        *,
        renew: bool = False,
        owner: str | None = None,
        version: Version = None,
        sleep: float = 0.1,
        blocking: bool = True,
        blocking_timeout: Ttl = None,
        thread_local: bool = False,
    ) -> AsyncLock:
        handle, waiting = partial(self.handle, True), Waiting(sleep, blocking, blocking_timeout)
        return AsyncLock(handle, (key, version), timeout, renew, owner, waiting, thread_local)

    def restore_lock(self, key: str, owner: str, *, version: Version = None) -> Lock:
        """A handle on a lock that was taken elsewhere, given its `owner`."""
        lock = self.lock(key, owner=_required(owner), version=version, thread_local=False)
        lock.local.token = owner.encode()
        return lock

    def arestore_lock(self, key: str, owner: str, *, version: Version = None) -> AsyncLock:
        lock = self.alock(key, owner=_required(owner), version=version)
        lock.local.token = owner.encode()
        return lock


def _required(owner: str | None) -> str:
    return "" if owner is None else owner  # which the lock refuses, naming the argument
