"""`StampedeBackend`: every public method of a cache, with its async twin.

The methods only check their arguments and pass them on. A twin has the same arguments and the same
meaning, so only the sync method has a docstring.
"""

import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from django.core.cache.backends.base import DEFAULT_TIMEOUT

from django_stampede.backends import writes
from django_stampede.backends.base import Backend
from django_stampede.backends.commands import Client, Commands, Version
from django_stampede.backends.get_or_set import get_or_set
from django_stampede.backends.locks import AsyncLock, Lock, LockWaiting
from django_stampede.conf.lifetimes import Seconds, Ttl, TtlOrWindows, Windows
from django_stampede.core.entry import EntryInfo
from django_stampede.core.fetch import fetch_batch, fetch_value
from django_stampede.core.handle import Handle
from django_stampede.core.options import UNSET, JitterArg, RefreshArg, TrackArg, WaitArg
from django_stampede.core.store import Condition
from django_stampede.core.tags import Tags, parse_tags
from django_stampede.runtime.executors import drive, is_async

T = TypeVar("T")
P = ParamSpec("P")
L = TypeVar("L")
L_contra = TypeVar("L_contra", contravariant=True)
K = TypeVar("K")
# What `remember` and `flexible` take as a ttl: a time, or a function that gets it from the value.
OneTtl = Ttl | Callable[[Any], Ttl]
TwoTtls = Windows | Callable[[Any], Windows | Ttl]
CommandSteps = Coroutine[Any, Any, Any]


class _AwaitsCallback(Protocol[L_contra, P]):
    """The type of an async method that returns its callback's result, awaited if need be."""

    @overload
    async def __call__(
        self,
        key: str,
        ttl: L_contra,
        callback: Callable[[], Awaitable[T]],
        *a: P.args,
        **k: P.kwargs,
    ) -> T: ...
    @overload
    async def __call__(
        self, key: str, ttl: L_contra, callback: Callable[[], T], *a: P.args, **k: P.kwargs
    ) -> T: ...


def returns_callbacks_result(
    method: Callable[Concatenate[Any, str, L, Any, P], Any],
) -> _AwaitsCallback[L, P]:
    """Only for type checkers: it saves writing two overloads for each async method."""
    return method  # type: ignore[return-value]


def check_callable(callback: object) -> None:
    if not callable(callback):
        if isinstance(callback, Coroutine):
            # Spare the caller a second warning, that the coroutine was never awaited.
            callback.close()
        raise TypeError(
            f"The callback must be callable, but is a {type(callback).__name__}. "
            "Pass the function itself, or a lambda, and not its result."
        )


def check_sync(method: str, callback: object) -> None:
    """Raise TypeError unless the sync method of this name can run the callback."""
    if not callable(callback) or is_async(callback):
        check_callable(callback)
        raise TypeError(f"{method}() cannot run an async callback. Use a{method}().")


def _required(owner: str | None) -> str:
    """Turn a missing owner into an empty one, which the lock refuses with a clear error."""
    return "" if owner is None else owner


def _condition(nx: bool, xx: bool) -> Condition:
    """django-redis' `nx` and `xx` as the condition of a write."""
    return "absent" if nx else "present" if xx else "always"


class StampedeBackend(Backend):
    """The whole API, whatever the store."""

    # Reading a value, and building it on a miss

    def remember(
        self,
        key: str,
        ttl: OneTtl,
        callback: Callable[[], T],
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        fallback: object = UNSET,
        error_ttl: Seconds = 0,
        track: TrackArg = UNSET,
        max_lag: Seconds | None = None,
    ) -> T:
        """The cached value. On a miss one caller runs the callback, and the rest wait for it."""
        check_sync("remember", callback)
        handle = self.handle()
        options = handle.options(
            "remember", ttl, jitter, tags, wait, error_ttl, UNSET, 0, track, max_lag
        )
        stored_as = self._key(key, version)
        value: T = drive(fetch_value(handle, stored_as, key, options, callback, fallback))
        return value

    @returns_callbacks_result
    async def aremember(
        self,
        key: str,
        ttl: OneTtl,
        callback: Callable[[], Any],
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        fallback: object = UNSET,
        error_ttl: Seconds = 0,
        track: TrackArg = UNSET,
        max_lag: Seconds | None = None,
    ) -> Any:
        check_callable(callback)
        handle = self.handle(awaiting=True)
        options = handle.options(
            "remember", ttl, jitter, tags, wait, error_ttl, UNSET, 0, track, max_lag
        )
        stored_as = await handle.key(key, version)
        return await fetch_value(handle, stored_as, key, options, callback, fallback)

    def flexible(
        self,
        key: str,
        ttl: TwoTtls,
        callback: Callable[[], T],
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        fallback: object = UNSET,
        error_ttl: Seconds = 0,
        refresh: RefreshArg = UNSET,
        patience: Seconds = 0,
        track: TrackArg = UNSET,
        max_lag: Seconds | None = None,
    ) -> T:
        """Like `remember`, with `ttl=(fresh, total)`.

        A value that is no longer fresh is served at once, while one caller refreshes it.
        """
        check_sync("flexible", callback)
        handle = self.handle()
        options = handle.options(
            "flexible", ttl, jitter, tags, wait, error_ttl, refresh, patience, track, max_lag
        )
        stored_as = self._key(key, version)
        value: T = drive(fetch_value(handle, stored_as, key, options, callback, fallback))
        return value

    @returns_callbacks_result
    async def aflexible(
        self,
        key: str,
        ttl: TwoTtls,
        callback: Callable[[], Any],
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        fallback: object = UNSET,
        error_ttl: Seconds = 0,
        refresh: RefreshArg = UNSET,
        patience: Seconds = 0,
        track: TrackArg = UNSET,
        max_lag: Seconds | None = None,
    ) -> Any:
        check_callable(callback)
        handle = self.handle(awaiting=True)
        options = handle.options(
            "flexible", ttl, jitter, tags, wait, error_ttl, refresh, patience, track, max_lag
        )
        stored_as = await handle.key(key, version)
        return await fetch_value(handle, stored_as, key, options, callback, fallback)

    def remember_many(
        self,
        keys: Iterable[K],
        ttl: TtlOrWindows,
        callback: Callable[[list[K]], Mapping[K, T]],
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        track: TrackArg = UNSET,
        max_lag: Seconds | None = None,
    ) -> dict[K, T]:
        """Many values in one read. The callback gets the missing keys that nobody else builds."""
        check_sync("remember_many", callback)
        handle = self.handle()
        options = handle.options("either", ttl, jitter, tags, wait, track=track, max_lag=max_lag)
        return drive(fetch_batch(handle, keys, version, options, callback))

    async def aremember_many(
        self,
        keys: Iterable[K],
        ttl: TtlOrWindows,
        callback: Callable[[list[K]], Awaitable[Mapping[K, T]] | Mapping[K, T]],
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        track: TrackArg = UNSET,
        max_lag: Seconds | None = None,
    ) -> dict[K, T]:
        check_callable(callback)
        handle = self.handle(awaiting=True)
        options = handle.options("either", ttl, jitter, tags, wait, track=track, max_lag=max_lag)
        return await fetch_batch(handle, keys, version, options, callback)

    # Overwriting, invalidating and inspecting entries

    def put(
        self,
        key: str,
        value: object,
        ttl: TtlOrWindows,
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
    ) -> None:
        """Store a value that both `remember` and `flexible` take as fresh."""
        handle = self.handle()
        options = handle.options("write", ttl, jitter, tags)
        drive(writes.put(handle, key, self._key(key, version), value, options))

    async def aput(
        self,
        key: str,
        value: object,
        ttl: TtlOrWindows,
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
    ) -> None:
        handle = self.handle(awaiting=True)
        options = handle.options("write", ttl, jitter, tags)
        await writes.put(handle, key, await handle.key(key, version), value, options)

    def refresh(
        self,
        key: str,
        ttl: TtlOrWindows,
        callback: Callable[[], T],
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        track: TrackArg = UNSET,
        max_lag: Seconds | None = None,
    ) -> T:
        """Rebuild now and return the new value. Readers keep the old one until the swap."""
        check_sync("refresh", callback)
        handle = self.handle()
        options = handle.options("write", ttl, jitter, tags, wait, track=track, max_lag=max_lag)
        value: T = drive(writes.overwrite(handle, key, version, options, callback))
        return value

    @returns_callbacks_result
    async def arefresh(
        self,
        key: str,
        ttl: TtlOrWindows,
        callback: Callable[[], Any],
        *,
        version: Version = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        track: TrackArg = UNSET,
        max_lag: Seconds | None = None,
    ) -> Any:
        check_callable(callback)
        handle = self.handle(awaiting=True)
        options = handle.options("write", ttl, jitter, tags, wait, track=track, max_lag=max_lag)
        return await writes.overwrite(handle, key, version, options, callback)

    def mark_stale(self, key: str, version: Version = None) -> bool:
        """Keep serving the value, and rebuild it on the next `flexible`. False if there is none."""
        return drive(writes.mark_stale(self.handle(), self._key(key, version)))

    async def amark_stale(self, key: str, version: Version = None) -> bool:
        handle = self.handle(awaiting=True)
        return await writes.mark_stale(handle, await handle.key(key, version))

    def invalidate_tags(self, *tags: str, soft: bool = False) -> None:
        """Drop every entry that has one of these tags, or with `soft` mark them stale."""
        drive(writes.invalidate_tags(self.handle(), parse_tags(tags, math.inf), soft))

    async def ainvalidate_tags(self, *tags: str, soft: bool = False) -> None:
        await writes.invalidate_tags(self.handle(awaiting=True), parse_tags(tags, math.inf), soft)

    def inspect(self, key: str, version: Version = None) -> EntryInfo:
        """The entry's state and times, and whether it is being rebuilt. It changes nothing."""
        return drive(writes.inspect(self.handle(), self._key(key, version)))

    async def ainspect(self, key: str, version: Version = None) -> EntryInfo:
        handle = self.handle(awaiting=True)
        return await writes.inspect(handle, await handle.key(key, version))

    # Locks

    def _lock_connection(self, key: str, client: Client) -> tuple[Handle | None, object]:
        """A handle that uses the caller's `client`, if any, and the value for `Lock.redis`."""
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
        waiting = LockWaiting(sleep, blocking, blocking_timeout)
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
        handle = partial(self.handle, awaiting=True)
        waiting = LockWaiting(sleep, blocking, blocking_timeout)
        return AsyncLock(handle, (key, version), timeout, renew, owner, waiting, thread_local)

    def restore_lock(self, key: str, owner: str, *, version: Version = None) -> Lock:
        """A lock that was taken elsewhere, such as in another process, given its `owner`."""
        lock = self.lock(key, owner=_required(owner), version=version, thread_local=False)
        lock.local.token = owner.encode()
        return lock

    def arestore_lock(self, key: str, owner: str, *, version: Version = None) -> AsyncLock:
        lock = self.alock(key, owner=_required(owner), version=version)
        lock.local.token = owner.encode()
        return lock

    # Django's cache API, with django-redis' extra arguments

    def _commands(self, client: Client = None, awaiting: bool = False) -> Commands:
        """What carries out Django's methods. `StampedeCache` may leave them to django-redis."""
        return Commands(self, self.handle(awaiting))

    @property
    def _async_commands(self) -> Commands:
        return self._commands(awaiting=True)

    def _run_command(self, steps: CommandSteps, otherwise: object = None) -> Any:
        """Run a command. After an error that IGNORE_EXCEPTIONS covers, return `otherwise`."""
        try:
            return drive(steps)
        except Exception as error:
            if self.ignores(error):
                return otherwise
            raise

    async def _await_command(self, steps: CommandSteps, otherwise: object = None) -> Any:
        try:
            return await steps
        except Exception as error:
            if self.ignores(error):
                return otherwise
            raise

    def get(
        self, key: Any, default: Any = None, version: Version = None, client: Client = None
    ) -> Any:
        return self._run_command(self._commands(client).get(key, default, version), default)

    async def aget(self, key: Any, default: Any = None, version: Version = None) -> Any:
        return await self._await_command(self._async_commands.get(key, default, version), default)

    def get_many(self, keys: Iterable[Any], version: Version = None, client: Client = None) -> Any:
        return self._run_command(self._commands(client).get_many(keys, version), {})

    async def aget_many(self, keys: Iterable[Any], version: Version = None) -> Any:
        return await self._await_command(self._async_commands.get_many(keys, version), {})

    def has_key(self, key: Any, version: Version = None, client: Client = None) -> Any:
        return self._run_command(self._commands(client).has_key(key, version))

    async def ahas_key(self, key: Any, version: Version = None) -> Any:
        return await self._await_command(self._async_commands.has_key(key, version))

    def set(
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        client: Client = None,
        nx: bool = False,
        xx: bool = False,
    ) -> Any:
        when = _condition(nx, xx)
        return self._run_command(self._commands(client).set(key, value, timeout, version, when))

    async def aset(
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        nx: bool = False,
        xx: bool = False,
    ) -> Any:
        when = _condition(nx, xx)
        return await self._await_command(
            self._async_commands.set(key, value, timeout, version, when)
        )

    def add(
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        client: Client = None,
    ) -> Any:
        return self._run_command(self._commands(client).set(key, value, timeout, version, "absent"))

    async def aadd(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        return await self._await_command(
            self._async_commands.set(key, value, timeout, version, "absent")
        )

    def set_many(
        self,
        data: Mapping[Any, Any],
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        client: Client = None,
    ) -> Any:
        return self._run_command(self._commands(client).set_many(data, timeout, version))

    async def aset_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        await self._await_command(self._async_commands.set_many(data, timeout, version))
        # Django's own aset_many() returns the keys that failed.
        return []

    def delete(
        self, key: Any, version: Version = None, prefix: str | None = None, client: Client = None
    ) -> Any:
        return self._run_command(self._commands(client).delete(key, version, prefix))

    async def adelete(self, key: Any, version: Version = None) -> Any:
        return await self._await_command(self._async_commands.delete(key, version, None))

    def delete_many(
        self, keys: Iterable[Any], version: Version = None, client: Client = None
    ) -> Any:
        return self._run_command(self._commands(client).delete_many(keys, version))

    async def adelete_many(self, keys: Iterable[Any], version: Version = None) -> Any:
        return await self._await_command(self._async_commands.delete_many(keys, version))

    def delete_pattern(
        self,
        pattern: str,
        version: Version = None,
        prefix: str | None = None,
        client: Client = None,
        itersize: int | None = None,
    ) -> Any:
        return self._run_command(
            self._commands(client).delete_pattern(pattern, version, prefix, itersize)
        )

    async def adelete_pattern(
        self,
        pattern: str,
        version: Version = None,
        prefix: str | None = None,
        itersize: int | None = None,
    ) -> Any:
        return await self._await_command(
            self._async_commands.delete_pattern(pattern, version, prefix, itersize)
        )

    def clear(self) -> None:
        self._run_command(self._commands().clear())

    async def aclear(self) -> None:
        await self._await_command(self._async_commands.clear())

    def touch(
        self,
        key: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        client: Client = None,
    ) -> Any:
        return self._run_command(self._commands(client).touch(key, timeout, version))

    async def atouch(
        self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        return await self._await_command(self._async_commands.touch(key, timeout, version))

    def incr(
        self,
        key: Any,
        delta: int = 1,
        version: Version = None,
        client: Client = None,
        ignore_key_check: bool = False,
    ) -> Any:
        return self._run_command(self._commands(client).incr(key, delta, version, ignore_key_check))

    async def aincr(
        self, key: Any, delta: int = 1, version: Version = None, ignore_key_check: bool = False
    ) -> Any:
        return await self._await_command(
            self._async_commands.incr(key, delta, version, ignore_key_check)
        )

    def decr(self, key: Any, delta: int = 1, version: Version = None, client: Client = None) -> Any:
        return self._run_command(self._commands(client).incr(key, -delta, version, False))

    def incr_version(
        self, key: Any, delta: int = 1, version: Version = None, client: Client = None
    ) -> Any:
        return self._run_command(self._commands(client).incr_version(key, delta, version))

    async def aincr_version(self, key: Any, delta: int = 1, version: Version = None) -> Any:
        return await self._await_command(self._async_commands.incr_version(key, delta, version))

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        if callable(default) and is_async(default):
            raise TypeError("get_or_set() cannot run an async callback. Use aget_or_set().")
        return drive(get_or_set(self._commands(), key, default, timeout, version))

    async def aget_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        return await get_or_set(self._async_commands, key, default, timeout, version)
