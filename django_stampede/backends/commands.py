"""Django's own cache methods, such as get(), set() and incr().

They cannot simply be inherited from django-redis. A value that `remember` stored ends in a trailer
with its times and tags, and must read as missing once one of those tags is invalidated. And each
write must revoke the key's lease, or a slow build could commit over it.

`Commands` does all that on the store. `DelegatedCommands` adds it around django-redis' client, for
calls that have to go through that.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.cache.backends.base import DEFAULT_TIMEOUT
from django_redis.exceptions import ConnectionInterrupted
from redis import Redis

from django_stampede.backends.base import Backend
from django_stampede.backends.plain_keys import (
    as_written_back,
    entry_read,
    note_add,
    note_count,
    note_default,
    note_read,
    note_write,
)
from django_stampede.backends.transactions import delete_again_on_commit, may_be_in_transaction
from django_stampede.core.capture import current_capture, note_hit
from django_stampede.core.entry import INTEGER, Entry
from django_stampede.core.handle import Handle
from django_stampede.core.keys_read import PRESENT
from django_stampede.core.reader import judged, read_entries, read_entry
from django_stampede.core.store import Condition, NotAnInteger, Source
from django_stampede.proxies.keys import ALL_PAGES
from django_stampede.proxies.purging import purge
from django_stampede.runtime.primitives import clock

Version = int | None
Client = Redis | None
# The client methods that `Commands` goes around. A class that overrides one must be called instead.
_OVERRIDABLE = (
    "add", "clear", "decr", "delete", "delete_many", "delete_pattern", "get", "get_client",
    "get_client_with_index", "get_many", "has_key", "incr", "make_key", "set", "set_many", "touch",
)  # fmt: skip


class Commands:
    """Each command as one coroutine, for sync and async callers. Keys are as the caller wrote."""

    def __init__(self, backend: Backend, handle: Handle) -> None:
        self.backend = backend
        self.handle = handle

    def ttl(self, timeout: Any) -> float:
        """Django's `timeout` as the stores take it: seconds, cut to milliseconds, or infinity."""
        if timeout is DEFAULT_TIMEOUT:
            timeout = self.backend.default_timeout
        return math.inf if timeout is None else max(0, int(timeout * 1000)) / 1000

    async def _valid_entry(self, key: str, source: Source = "primary") -> Entry | None:
        """The key's entry, unless there is none or it has been invalidated."""
        entry = await read_entry(self.handle, key, (), source)
        return None if entry is None or entry.invalid else entry

    def _value(self, entry: Entry) -> Any:
        """Decode an entry. Whatever is being built around this call now depends on it."""
        note_hit(self.handle.runtime, entry)
        return self.handle.runtime.codec.value(entry)

    async def get(self, key: object, default: object, version: Version) -> Any:
        stored_as = await self.handle.key(key, version)
        entry = None
        try:
            entry = await self._valid_entry(stored_as, "replica")
        finally:  # with IGNORE_EXCEPTIONS, the caller takes an error for a missing key
            note_read(self.handle.runtime, key, stored_as, entry)
        if entry is None:
            note_default(self.handle.runtime, stored_as, default)
            return default
        return await self.handle.executor.compute(partial(self._value, entry))

    async def get_many(self, keys: Iterable[Any], version: Version) -> dict[Any, Any]:
        names = await self.handle.keys(keys, version)
        entries = await self._read_and_note(names)
        found = {n: e for n, e in zip(names.values(), entries, strict=True) if e and not e.invalid}
        return await self.handle.executor.compute(
            lambda: {name: self._value(e) for name, e in found.items()}
        )

    async def _read_and_note(self, names: Mapping[str, object]) -> list[Entry | None]:
        entries: list[Entry | None] = [None] * len(names)
        try:
            entries = await read_entries(self.handle, list(names), (), "replica")
        finally:
            if current_capture():
                for (key, name), entry in zip(names.items(), entries, strict=True):
                    note_read(self.handle.runtime, name, key, entry)
        return entries

    async def _invalid_entry(self, key: str, source: Source) -> tuple[bool, Entry | None]:
        """Whether the store has the key, and its entry if that has been invalidated.

        An invalidated entry stays in the store until it expires, but must count as missing.
        """
        exists, entry = await self._probe(key, source)
        return exists, entry if entry and entry.invalid else None

    async def _probe(self, key: str, source: Source) -> tuple[bool, Entry | None]:
        """Whether the store has the key, and its entry if that is one which can be invalidated."""
        expires_in, raw = await self.handle.store.probe(key, source)
        if raw is None:
            return expires_in is not None, None
        entry = Entry(raw)
        current = await self.handle.store.read((), list(entry.tags), "primary")
        entry = entry.checked(dict(zip(entry.tags, current, strict=True)))
        return True, await judged(self.handle, entry)

    async def has_key(self, key: object, version: Version) -> bool:
        stored_as = await self.handle.key(key, version)
        found: Entry | bytes | None = None
        try:
            exists, entry = await self._probe(stored_as, "replica")
            if entry and entry.invalid:
                exists = False
            elif entry and (entry.tags or entry.tables_read or entry.keys_read):
                found = entry  # it can end while its bytes stay
                note_hit(self.handle.runtime, entry, stale=False, with_visitor_reads=False)
            elif exists:
                found = PRESENT
        finally:
            note_read(self.handle.runtime, key, stored_as, found)
        return exists

    async def set(
        self, key: object, value: object, timeout: Any, version: Version, when: Condition
    ) -> bool:
        handle = self.handle
        ttl = self.ttl(timeout)
        if handle.executor.blocks:  # the same as below, without the cost of the awaits
            stored_as = handle.make_key(key, version, None)
            raw = handle.runtime.codec.plain(value)
        else:
            stored_as = await handle.key(key, version)
            raw = await handle.executor.compute(partial(handle.runtime.codec.plain, value))
        read = entry_read(handle.runtime, stored_as)
        if read:
            compare = partial(as_written_back, handle.runtime, read, value, raw)
            raw = await handle.executor.compute(compare)
        if when == "absent":
            is_written = await self._add(stored_as, raw, ttl)
        else:
            when = when if ttl else "always"
            is_written = bool(await handle.store.write({stored_as: raw}, ttl, when))
        if is_written:
            note_write(handle.runtime, key, stored_as, raw if ttl else None)
        if when == "absent":
            note_add(handle.runtime, key, stored_as, was_absent=is_written)
        return is_written

    async def _add(self, key: str, raw: bytes, ttl: float) -> bool:
        values = {key: raw}
        if ttl and await self.handle.store.write(values, ttl, "absent"):
            return True
        # add() must also succeed where the entry that is in its way has been invalidated. With a
        # timeout of 0 it stores nothing, and only says whether it would have.
        exists, invalid = await self._invalid_entry(key, "primary")
        if not ttl:
            return not exists or bool(invalid)
        return invalid is not None and bool(
            await self.handle.store.write(values, ttl, invalid.fingerprint)
        )

    async def set_many(self, data: Mapping[Any, Any], timeout: Any, version: Version) -> None:
        runtime = self.handle.runtime

        def encode(key: str, value: object) -> bytes:
            raw = runtime.codec.plain(value)
            read = entry_read(runtime, key)
            return as_written_back(runtime, read, value, raw) if read else raw

        names = await self.handle.keys(data, version)
        values = await self.handle.executor.compute(
            lambda: {key: encode(key, data[name]) for key, name in names.items()}
        )
        ttl = self.ttl(timeout)
        await self.handle.store.write(values, ttl)
        if current_capture():
            for key, raw in values.items():
                note_write(self.handle.runtime, names[key], key, raw if ttl else None)

    async def delete(self, key: object, version: Version, prefix: str | None) -> bool:
        stored_as = await self.handle.key(key, version, prefix)
        await self._before_delete({stored_as: key})
        return bool(await self.handle.store.write({stored_as: b""}, 0))

    async def delete_many(self, keys: Iterable[Any], version: Version) -> int:
        names = await self.handle.keys(keys, version)
        await self._before_delete(names)
        return await self.handle.store.write(dict.fromkeys(names, b""), 0)

    async def _before_delete(self, names: Mapping[str, object]) -> None:
        for key, name in names.items():
            note_write(self.handle.runtime, name, key, None)
        if may_be_in_transaction(self.handle):
            await delete_again_on_commit(self.handle, list(names), self.backend.ignores)

    async def delete_pattern(
        self, pattern: str, version: Version, prefix: str | None, batch: int | None
    ) -> int:
        pattern = await self.handle.naming(
            partial(self.backend.key_pattern, pattern, version, prefix)
        )
        return await self.handle.store.remove_matching(pattern, batch or self.backend.scan_batch)

    async def clear(self) -> None:
        await self.handle.store.clear()
        purge([ALL_PAGES])
        # The ledger went with the rest. Start a new one, before a build needs it.
        if tracker := self.handle.runtime.tracker:
            await tracker.start_ledger(self.handle.store)

    async def touch(self, key: object, timeout: Any, version: Version) -> bool:
        key = await self.handle.key(key, version)
        ttl = self.ttl(timeout)
        if not ttl:
            return bool(await self.handle.store.write({key: b""}, 0))
        changed = await self.handle.store.expire(key, ttl)
        # PERSIST says no to a key that had no expiry, but touch() asks whether the key exists.
        return (changed or ttl == math.inf) and await self.follow_expiry(key)

    async def follow_expiry(self, key: str) -> bool:
        """Make an entry's tags last as long as its new expiry. False if it is gone or invalid."""
        expires_in, raw = await self.handle.store.probe(key, "primary")
        if expires_in is None or raw is None:
            return expires_in is not None
        entry = Entry(raw)
        current = await self.handle.store.settle_tags(entry.tags, (), expires_in)
        entry = entry.checked(dict(zip(entry.tags, current, strict=True)))
        return not (await judged(self.handle, entry)).invalid

    async def incr(self, key: object, delta: int, version: Version, create: bool) -> Any:
        name = key
        note_count(name)
        key = await self.handle.key(name, version)
        runtime = self.handle.runtime
        deadline = clock() + runtime.settings.wait
        while True:
            with suppress(NotAnInteger):
                total = await self.handle.store.increment(key, delta, create)
                if total is None:
                    raise _not_found(name)
                return total
            # The store cannot add to a value that has a trailer, or is no 64-bit integer. So add
            # here, write the sum only if the value is unchanged, and otherwise try again.
            entry = await read_entry(self.handle, key)
            if entry is None or entry.invalid:
                if not create:
                    raise _not_found(name)
                if await self.set(name, delta, None, version, "absent"):
                    return delta
            else:
                total = runtime.codec.value(entry) + delta
                if entry.stored_at is None:
                    raw = runtime.codec.plain(total)
                else:
                    payload, flag = runtime.codec.payload(total)
                    raw = entry.rewritten(payload, entry.flags & ~INTEGER | flag).raw
                if await self.handle.store.write({key: raw}, None, entry.fingerprint):
                    return total
            if clock() > deadline:
                raise TimeoutError(f"Cache key {name!r} kept changing while it was incremented.")

    async def incr_version(self, key: object, delta: int, version: Version) -> int:
        version = self.backend.version if version is None else version
        name = key.original_key() if hasattr(key, "original_key") else key
        old = await self.handle.key(key, version)
        new = await self.handle.key(name, version + delta)
        entry = await self._valid_entry(old)
        expires_in = (await self.handle.store.probe(old, "primary")).expires_in
        if entry is None or expires_in is None:
            raise _not_found(key)
        if new != old:
            await self.handle.store.write({new: entry.raw}, expires_in)
            await self.handle.store.write({old: b""}, 0)
        return version + delta


def _not_found(key: object) -> ValueError:
    return ValueError(f"Key '{key}' not found")


def is_stock(client_class: type) -> bool:
    """Whether this CLIENT_CLASS overrides none of the methods that `Commands` goes around."""
    modules = (getattr(client_class, name).__module__ for name in _OVERRIDABLE)
    return all(module.startswith(("django_redis.", "django_stampede.")) for module in modules)


class DelegatedCommands(Commands):
    """Commands that django-redis' client carries out.

    That is needed for a `client=` argument, a custom CLIENT_CLASS, and replicas that take writes.
    This class only revokes leases before a write, and hides invalidated entries from a read.
    """

    def __init__(
        self, backend: Backend, handle: Handle, django_redis_client: Any, redis_client: Client
    ) -> None:
        super().__init__(backend, handle)
        self._client = django_redis_client
        self._given = {} if redis_client is None else {"client": redis_client}

    async def _call(self, method: str, *args: object, **kwargs: object) -> Any:
        """Call a method of the client. It raises redis-py's error, not django-redis' wrapper."""
        try:
            call = partial(getattr(self._client, method), *args, **kwargs, **self._given)
            return await self.handle.executor.call(call)
        except ConnectionInterrupted as error:
            raise (error.__cause__ or error) from None

    async def _write(
        self, keys: Iterable[object], method: str, *args: object, **kwargs: Any
    ) -> Any:
        """Revoke the keys' leases, have the client write, and drop the keys' LOCAL copies."""
        make = self.handle.make_key
        store = self.handle.store
        where = kwargs["version"], kwargs.get("prefix")
        stored_as = await self.handle.naming(lambda: [make(key, *where) for key in keys])
        try:
            await store.revoke(stored_as)
        except Exception as error:
            # If the server is away, go on: the client may know another that takes the write.
            if not store.is_unavailable(error):
                raise
        try:
            return await self._call(method, *args, **kwargs)
        finally:
            store.forget(stored_as)

    async def _is_invalid(self, key: object, version: Version) -> bool:
        """Whether the key holds an invalidated entry. False if the server cannot be asked."""
        try:
            _, invalid = await self._invalid_entry(await self.handle.key(key, version), "replica")
        except Exception as error:
            if not self.handle.store.is_unavailable(error):
                raise
            return False
        return invalid is not None

    async def _note_reads(
        self, keys: Iterable[object], version: Version, default: object = None
    ) -> None:
        """The client gives no bytes, so for a tracked build read them first."""
        capture = current_capture()
        if capture is None or not capture.is_tracked:
            return
        names = await self.handle.keys(keys, version)
        try:
            for entry in await self._read_and_note(names):
                if entry and not entry.invalid:
                    note_hit(self.handle.runtime, entry)
        except Exception as error:
            if not self.handle.store.is_unavailable(error):
                raise
        for key in names:
            note_default(self.handle.runtime, key, default)

    async def _note_writes(self, data: Mapping[Any, Any], timeout: Any, version: Version) -> None:
        capture = current_capture()
        if capture is None or not capture.is_tracked:
            return
        runtime = self.handle.runtime
        for key, name in (await self.handle.keys(data, version)).items():
            raw = await self.handle.executor.compute(partial(runtime.codec.plain, data[name]))
            note_write(runtime, name, key, raw if self.ttl(timeout) else None)

    async def get(self, key: object, default: object, version: Version) -> Any:
        await self._note_reads([key], version, default)
        if await self._is_invalid(key, version):
            return default
        return await self._call("get", key, default=default, version=version)

    async def get_many(self, keys: Iterable[Any], version: Version) -> dict[Any, Any]:
        keys = list(keys)
        await self._note_reads(keys, version)
        valid = [key for key in keys if not await self._is_invalid(key, version)]
        return dict(await self._call("get_many", valid, version=version))

    async def has_key(self, key: object, version: Version) -> bool:
        await self._note_reads([key], version)
        if await self._is_invalid(key, version):
            return False
        return bool(await self._call("has_key", key, version=version))

    async def set(
        self, key: object, value: object, timeout: Any, version: Version, when: Condition
    ) -> bool:
        if when != "absent":
            flags = {"xx": True} if when == "present" else {}
            written = await self._write([key], "set", key, value, timeout, version=version, **flags)
        elif await self._is_invalid(key, version):
            return await super().set(key, value, timeout, version, when)
        else:
            written = await self._call("add", key, value, timeout, version=version)
        if written:
            await self._note_writes({key: value}, timeout, version)
        if when == "absent":
            stored_as = await self.handle.key(key, version)
            note_add(self.handle.runtime, key, stored_as, was_absent=bool(written))
        return bool(written)

    async def set_many(self, data: Mapping[Any, Any], timeout: Any, version: Version) -> None:
        await self._write(data, "set_many", data, timeout, version=version)
        await self._note_writes(data, timeout, version)

    async def delete(self, key: object, version: Version, prefix: str | None) -> bool:
        await self._before_delete({await self.handle.key(key, version, prefix): key})
        extra = {} if prefix is None else {"prefix": prefix}
        return bool(await self._write([key], "delete", key, version=version, **extra))

    async def delete_many(self, keys: Iterable[Any], version: Version) -> int:
        keys = list(keys)
        await self._before_delete(await self.handle.keys(keys, version))
        return await self._write(keys, "delete_many", keys, version=version) or 0

    async def delete_pattern(
        self, pattern: str, version: Version, prefix: str | None, batch: int | None
    ) -> int:
        removed = await super().delete_pattern(pattern, version, prefix, batch)
        more = await self._call(
            "delete_pattern", pattern, version=version, prefix=prefix, itersize=batch
        )
        return removed + int(more)

    async def clear(self) -> None:
        # A custom clear() may remove only some keys, and leave our leases. So revoke those too.
        await self._call("clear")
        await super().delete_pattern("*", None, None, None)
        purge([ALL_PAGES])

    async def touch(self, key: object, timeout: Any, version: Version) -> bool:
        touched = await self._call("touch", key, timeout, version=version)
        await self.follow_expiry(await self.handle.key(key, version))
        return bool(touched)

    async def incr(self, key: object, delta: int, version: Version, create: bool) -> Any:
        note_count(key)
        extra = {"ignore_key_check": True} if create else {}
        return await self._write([key], "incr", key, delta, version=version, **extra)
