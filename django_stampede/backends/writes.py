"""Direct changes to entries, and what can be told about one."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from django.db import connections

from django_stampede.core.entry import LAGGING, MARKED_STALE, Entry, EntryInfo
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import ValueLoader
from django_stampede.core.options import OnOutage, Options
from django_stampede.core.reader import read_entry
from django_stampede.core.rebuild import rebuild
from django_stampede.core.tags import Snapshot
from django_stampede.runtime.executors import BLOCKING, Callback, drive

T = TypeVar("T")
Change = Callable[[Handle], Awaitable[T]]


async def put(handle: Handle, key: str, value: object, options: Options) -> None:
    runtime, compute = handle.runtime, handle.executor.compute
    fresh, total = await compute(partial(options.lifetime_of, value))
    payload, flags = await compute(partial(runtime.codec.payload, value)) if total else (b"", 0)

    async def write(handle: Handle) -> None:
        store, tags = handle.store, options.tags if total else ()
        snapshot = await Snapshot.take(store, tags, runtime.settings.max_rebuild)
        raw = Entry.build(payload, flags, fresh, snapshot.generations).raw
        await store.write({key: raw}, total)
        await snapshot.settle(store, (), total)

    await _now_or_later(handle, write, [key], ())


async def overwrite(
    handle: Handle, name: str, version: int | None, options: Options, callback: Callback
) -> Any:
    key, options = await handle.key(name, version), options._replace(force=True)
    if handle.runtime.backlog:
        options = options._replace(on_outage=OnOutage.FALL_BACK)
    try:
        handle.check([key], options)
        old = await read_entry(handle, key)
    except Exception as error:
        old = await read_entry(handle := handle.fall_back(error, options, [key]), key)
    return (await rebuild(handle, ValueLoader(key, name, options, callback), {key: old}))[key].value


async def mark_stale(handle: Handle, key: str) -> bool:
    return await _invalidate(handle, partial(_mark_stale, key), [key], ())


async def _mark_stale(key: str, handle: Handle) -> bool:
    # Revoked first, so whatever is written from here on was begun after this call. If such a
    # write beats the one below, it may stay fresh.
    await handle.store.revoke([key])
    entry = await read_entry(handle, key)
    if entry is None or entry.invalid:
        return False
    marked = handle.runtime.codec.rewritten(entry, MARKED_STALE)
    await handle.store.write({key: marked.raw}, None, entry.fingerprint)
    return True


async def remove(handle: Handle, key: str) -> None:
    await _invalidate(handle, lambda handle: handle.store.write({key: b""}, 0), [key], ())


async def invalidate_tags(handle: Handle, tags: Sequence[str], soft: bool) -> None:
    if tags:
        await _invalidate(handle, lambda handle: handle.store.invalidate_tags(tags, soft), (), tags)


async def invalidate_tags_starting_with(
    handle: Handle, prefixes: tuple[str, ...], soft: bool
) -> None:
    """A backlog holds only names, so this raises if the server is away."""

    def repeat() -> None:
        drive(handle.on(BLOCKING).store.invalidate_tags_starting_with(prefixes, soft))

    await handle.executor.call(partial(_on_commit, repeat))
    await handle.store.invalidate_tags_starting_with(prefixes, soft)


async def _invalidate(
    handle: Handle, change: Change[T], keys: Sequence[str], tags: Sequence[str]
) -> T:
    """Make the change now, and again when an open transaction commits.

    Until the commit, other processes still read the old rows and can rebuild from them.
    """

    def repeat() -> None:
        drive(_now_or_later(handle.on(BLOCKING), change, keys, tags))

    # From a task, the transaction can be seen only on the thread that has the connection.
    await handle.executor.call(partial(_on_commit, repeat))
    return await _now_or_later(handle, change, keys, tags)


async def _now_or_later(
    handle: Handle, change: Change[T], keys: Sequence[str], tags: Sequence[str]
) -> T:
    """With a backlog, a change that the server cannot take is made in memory and sent later."""
    if not (backlog := handle.runtime.backlog):
        return await change(handle)
    try:
        backlog.check(keys, tags)  # a save must not wait for a timeout of its own
        return await change(handle)
    except Exception as error:
        if not handle.store.is_unavailable(error):
            raise
    return await change(handle.in_outage(keys, tags))


def _on_commit(repeat: Callable[[], None]) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:
            connection.on_commit(repeat, robust=True)


async def inspect(handle: Handle, key: str) -> EntryInfo:
    entry = await read_entry(handle, key)
    expires_in, held_for, error = await handle.store.status(key, waiting=False)
    footprint, tracker = entry and entry.footprint, handle.runtime.tracker
    tables = tuple(sorted(footprint.tables)) if footprint else ()
    outdated_by = tracker.outdated_by(footprint) if footprint and tracker else ()
    if entry is None or entry.invalid or expires_in is None:
        return EntryInfo("missing", None, None, None, held_for > 0, error, tables, outdated_by)
    now = time.time()
    fresh = entry.is_fresh(now, MARKED_STALE | LAGGING)
    fresh_for = min(entry.fresh_until - now, expires_in) if fresh else 0.0
    return EntryInfo(
        state="fresh" if fresh else "stale",
        age=entry.age,
        fresh_for=None if fresh_for == math.inf else fresh_for,
        expires_in=None if expires_in == math.inf else expires_in,
        rebuilding=held_for > 0,
        last_error=error,
        tables=tables,
        outdated_by=outdated_by,
    )
