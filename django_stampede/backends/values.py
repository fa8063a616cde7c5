"""`remember`, `flexible` and their kin."""

import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from django_stampede.backends.base import Backend
from django_stampede.core import writes
from django_stampede.core.entry import EntryInfo
from django_stampede.core.fetch import fetch_batch, fetch_value
from django_stampede.core.lifetimes import Seconds, Ttl, TtlOrWindows, Windows
from django_stampede.core.modes import Mode, drive, is_async
from django_stampede.core.orders import BatchOrder, OverwriteOrder
from django_stampede.core.plans import UNSET, JitterArg, Plan, RefreshArg, WaitArg, make_plan
from django_stampede.core.rebuild import Rebuild
from django_stampede.core.tags import Tags, parse_tags

T = TypeVar("T")
K = TypeVar("K")
OneTtl = Ttl | Callable[[Any], Ttl]
TwoTtls = Windows | Callable[[Any], Windows | Ttl]


def _check_callable(callback: object) -> None:
    if not callable(callback):
        if isinstance(callback, Coroutine):
            callback.close()
        raise TypeError(
            f"The callback must be callable, but is a {type(callback).__name__}. "
            "Pass the function itself, or a lambda, and not its result."
        )


def _check_sync(method: str, callback: object) -> None:
    _check_callable(callback)
    if is_async(callback):
        raise TypeError(f"{method}() cannot run an async callback. Use a{method}().")


class ValueMethods(Backend):
    def remember(
        self,
        key: str,
        ttl: OneTtl,
        callback: Callable[[], T],
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        fallback: Any = UNSET,
        error_ttl: Seconds = 0,
    ) -> T:
        """The cached value. On a miss one caller runs the callback, and the rest wait for it."""
        _check_sync("remember", callback)
        runtime = self._runtime
        plan = make_plan(runtime.settings, "remember", ttl, jitter, tags, wait, error_ttl)
        mode, stored_as = runtime.blocking, self._key(key, version)
        value: T = drive(fetch_value(runtime, mode, stored_as, key, plan, callback, fallback))
        return value

    async def aremember(
        self,
        key: str,
        ttl: OneTtl,
        callback: Callable[[], Awaitable[T]] | Callable[[], T],
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        fallback: Any = UNSET,
        error_ttl: Seconds = 0,
    ) -> T:
        _check_callable(callback)
        runtime = self._runtime
        plan = make_plan(runtime.settings, "remember", ttl, jitter, tags, wait, error_ttl)
        mode, stored_as = runtime.awaiting, await self._key_in(runtime.awaiting, key, version)
        value: T = await fetch_value(runtime, mode, stored_as, key, plan, callback, fallback)
        return value

    def flexible(
        self,
        key: str,
        ttl: TwoTtls,
        callback: Callable[[], T],
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        fallback: Any = UNSET,
        error_ttl: Seconds = 0,
        refresh: RefreshArg = UNSET,
        patience: Seconds = 0,
    ) -> T:
        """Like `remember`, but with `ttl=(fresh, total)`: a stale value is served at once while
        one caller refreshes it."""
        _check_sync("flexible", callback)
        runtime = self._runtime
        plan = make_plan(
            runtime.settings, "flexible", ttl, jitter, tags, wait, error_ttl, refresh, patience
        )
        mode, stored_as = runtime.blocking, self._key(key, version)
        value: T = drive(fetch_value(runtime, mode, stored_as, key, plan, callback, fallback))
        return value

    async def aflexible(
        self,
        key: str,
        ttl: TwoTtls,
        callback: Callable[[], Awaitable[T]] | Callable[[], T],
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
        fallback: Any = UNSET,
        error_ttl: Seconds = 0,
        refresh: RefreshArg = UNSET,
        patience: Seconds = 0,
    ) -> T:
        _check_callable(callback)
        runtime = self._runtime
        plan = make_plan(
            runtime.settings, "flexible", ttl, jitter, tags, wait, error_ttl, refresh, patience
        )
        mode, stored_as = runtime.awaiting, await self._key_in(runtime.awaiting, key, version)
        value: T = await fetch_value(runtime, mode, stored_as, key, plan, callback, fallback)
        return value

    def remember_many(
        self,
        keys: Iterable[K],
        ttl: TtlOrWindows,
        callback: Callable[[list[K]], Mapping[K, T]],
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
    ) -> dict[K, T]:
        """Many values in one read. The callback gets the missing keys that nobody else builds."""
        _check_sync("remember_many", callback)
        mode = self._runtime.blocking
        return drive(self._batch(mode, keys, ttl, callback, version, jitter, tags, wait))

    async def aremember_many(
        self,
        keys: Iterable[K],
        ttl: TtlOrWindows,
        callback: Callable[[list[K]], Awaitable[Mapping[K, T]] | Mapping[K, T]],
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
    ) -> dict[K, T]:
        _check_callable(callback)
        mode = self._runtime.awaiting
        return await self._batch(mode, keys, ttl, callback, version, jitter, tags, wait)

    async def _batch(
        self,
        mode: Mode,
        keys: Iterable[Any],
        ttl: TtlOrWindows,
        callback: Callable[[list[Any]], Any],
        version: int | None,
        jitter: JitterArg,
        tags: Tags,
        wait: WaitArg,
    ) -> dict[Any, Any]:
        if isinstance(keys, str | bytes):
            raise TypeError(f"remember_many() takes a list of keys, not the one key {keys!r}.")
        plan = make_plan(self._runtime.settings, "either", ttl, jitter, tags, wait)
        order = BatchOrder(await self._keys_in(mode, keys, version), plan, callback)
        return await fetch_batch(self._runtime, mode, order)

    def put(
        self,
        key: str,
        value: Any,
        ttl: TtlOrWindows,
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
    ) -> None:
        """Store a value that both `remember` and `flexible` take as fresh."""
        runtime = self._runtime
        plan = make_plan(runtime.settings, "write", ttl, jitter, tags)
        drive(writes.put(runtime, runtime.blocking, self._key(key, version), value, plan))

    async def aput(
        self,
        key: str,
        value: Any,
        ttl: TtlOrWindows,
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
    ) -> None:
        runtime = self._runtime
        plan = make_plan(runtime.settings, "write", ttl, jitter, tags)
        stored_as = await self._key_in(runtime.awaiting, key, version)
        await writes.put(runtime, runtime.awaiting, stored_as, value, plan)

    def refresh(
        self,
        key: str,
        ttl: TtlOrWindows,
        callback: Callable[[], T],
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
    ) -> T:
        """Rebuild now and return the new value. Readers keep the old one until the swap."""
        _check_sync("refresh", callback)
        plan = make_plan(self._runtime.settings, "write", ttl, jitter, tags, wait)
        value: T = drive(self._overwrite(self._runtime.blocking, key, version, plan, callback))
        return value

    async def arefresh(
        self,
        key: str,
        ttl: TtlOrWindows,
        callback: Callable[[], Awaitable[T]] | Callable[[], T],
        *,
        version: int | None = None,
        jitter: JitterArg = UNSET,
        tags: Tags = (),
        wait: WaitArg = UNSET,
    ) -> T:
        _check_callable(callback)
        plan = make_plan(self._runtime.settings, "write", ttl, jitter, tags, wait)
        value: T = await self._overwrite(self._runtime.awaiting, key, version, plan, callback)
        return value

    async def _overwrite(
        self, mode: Mode, name: str, version: int | None, plan: Plan, callback: Callable[[], Any]
    ) -> Any:
        runtime, key = self._runtime, await self._key_in(mode, name, version)
        seen = {key: await runtime.reader.one(mode.store, key)}
        rebuild = Rebuild(runtime, mode, OverwriteOrder(key, name, plan, callback), seen)
        return (await rebuild.run())[key]

    def mark_stale(self, key: str, version: int | None = None) -> bool:
        """Keep serving the value, and rebuild it on the next `flexible`. False if there is none."""
        return drive(self._mark_stale(self._runtime.blocking, key, version))

    async def amark_stale(self, key: str, version: int | None = None) -> bool:
        return await self._mark_stale(self._runtime.awaiting, key, version)

    async def _mark_stale(self, mode: Mode, key: str, version: int | None) -> bool:
        change = partial(writes.mark_stale, self._runtime, await self._key_in(mode, key, version))
        return await writes.invalidate(self._runtime, mode, change)

    def invalidate_tags(self, *tags: str, soft: bool = False) -> None:
        """Drop every entry that has one of these tags, or with `soft` mark them stale."""
        runtime = self._runtime
        drive(writes.invalidate_tags(runtime, runtime.blocking, parse_tags(tags, math.inf), soft))

    async def ainvalidate_tags(self, *tags: str, soft: bool = False) -> None:
        runtime = self._runtime
        await writes.invalidate_tags(runtime, runtime.awaiting, parse_tags(tags, math.inf), soft)

    def inspect(self, key: str, version: int | None = None) -> EntryInfo:
        runtime = self._runtime
        return drive(writes.inspect(runtime, runtime.blocking, self._key(key, version)))

    async def ainspect(self, key: str, version: int | None = None) -> EntryInfo:
        runtime, mode = self._runtime, self._runtime.awaiting
        return await writes.inspect(runtime, mode, await self._key_in(mode, key, version))
