"""Overwriting, invalidating and inspecting entries.

An invalidation has two hazards. Inside a transaction it comes too early, so `_invalidate` repeats
it after the commit. And Redis may be away, so `_now_or_later` makes it in the fallback store
and leaves it in the backlog.
"""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from django_stampede.backends.plain_keys import note_write
from django_stampede.backends.transactions import on_commit
from django_stampede.core.entry import LAGGING, MARKED_STALE, Entry, EntryInfo
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import ValueLoader
from django_stampede.core.options import OnOutage, Options
from django_stampede.core.reader import read_entry
from django_stampede.core.rebuild import rebuild
from django_stampede.core.store import TagFilter
from django_stampede.core.tags import Snapshot
from django_stampede.proxies.keys import ALL_PAGES, tag_key
from django_stampede.proxies.purging import purge
from django_stampede.runtime.executors import BLOCKING, Callback, drive

T = TypeVar("T")
Change = Callable[[Handle], Awaitable[T]]


async def put(handle: Handle, name: str, key: str, value: object, options: Options) -> None:
    """Store a value as a fresh entry, with the present generations of its tags."""
    runtime = handle.runtime
    compute = handle.executor.compute
    fresh, total = await compute(partial(options.lifetime_of, value))
    payload, flags = await compute(partial(runtime.codec.payload, value)) if total else (b"", 0)

    async def write(handle: Handle) -> None:
        store = handle.store
        tags = options.tags if total else ()  # a lifetime of 0 only removes the key
        snapshot = await Snapshot.take(store, tags, runtime.settings.max_rebuild)
        raw = Entry.build(payload, flags, fresh, snapshot.generations).raw
        await store.write({key: raw}, total)
        note_write(runtime, name, key, raw if total else None)
        await snapshot.settle(store, (), total)

    await _now_or_later(handle, write, [key], (), is_write=True)


async def overwrite(
    handle: Handle,
    name: str,
    version: int | None,
    options: Options,
    callback: Callback,
    make_loader: Callable[[str, str, Options, Callback], ValueLoader] = ValueLoader,
) -> Any:
    """`refresh()`: run the callback even if the entry is fresh, and return the new value."""
    if options.tracked and handle.runtime.tracker is None:
        raise handle.runtime.cannot_track()
    key = await handle.key(name, version)
    options = options._replace(force=True)
    if handle.runtime.backlog:
        options = options._replace(on_outage=OnOutage.FALL_BACK)
    try:
        handle.check([key], options)
        old = await read_entry(handle, key)
    except Exception as error:
        handle = handle.fall_back(error, options, [key])
        old = await read_entry(handle, key)
    return (await rebuild(handle, make_loader(key, name, options, callback), {key: old}))[key].value


async def mark_stale(handle: Handle, key: str) -> bool:
    return await _invalidate(handle, partial(_mark_stale, key), [key], ())


async def _mark_stale(key: str, handle: Handle) -> bool:
    # Revoke first, so that any value committed from here on was begun after this call. If such a
    # value beats the write below, it is new enough to stay fresh.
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
    async def change(handle: Handle) -> None:
        try:
            await handle.store.invalidate_tags(tags, soft)
        finally:
            purge(map(tag_key, tags))

    if tags:
        await _invalidate(handle, change, (), tags)


async def invalidate_tags_starting_with(
    handle: Handle,
    prefixes: tuple[str, ...],
    soft: bool,
    only: TagFilter = bool,
    surrogate_keys: Sequence[str] = (ALL_PAGES,),
) -> None:
    """Invalidate every tag with one of these prefixes, now and after an open transaction."""

    async def now_or_later(handle: Handle) -> None:
        backlog = handle.runtime.backlog
        try:
            await handle.store.invalidate_tags_starting_with(prefixes, soft, only)
        except Exception as error:
            if not (backlog and handle.store.is_unavailable(error)):
                raise
            backlog.begin(prefixes=prefixes)  # without `only`, so it may drop more than it must
            await handle.in_outage().store.invalidate_tags_starting_with(prefixes, soft, only)

    async def change(handle: Handle) -> None:
        try:
            await now_or_later(handle)
        finally:
            purge(surrogate_keys)

    await handle.executor.call(partial(on_commit, lambda: drive(change(handle.on(BLOCKING)))))
    await change(handle)


async def _invalidate(
    handle: Handle, change: Change[T], keys: Sequence[str], tags: Sequence[str]
) -> T:
    """Make the change now, and again when an open transaction commits.

    Until the commit, other processes still read the old rows and can rebuild from them.
    """

    def repeat() -> None:
        drive(_now_or_later(handle.on(BLOCKING), change, keys, tags))

    # An async caller's transaction can be seen only from the thread that has its connection.
    await handle.executor.call(partial(on_commit, repeat))
    return await _now_or_later(handle, change, keys, tags)


async def _now_or_later(
    handle: Handle,
    change: Change[T],
    keys: Sequence[str],
    tags: Sequence[str],
    *,
    is_write: bool = False,
) -> T:
    """Make the change. If Redis is away and there is a backlog, make it in the fallback store.

    Its keys and tags then wait in the backlog, to be removed from Redis when that is back.
    """
    backlog = handle.runtime.backlog
    if not backlog:
        return await change(handle)
    try:
        # If the server is known to be down, do not make a model's save wait for a timeout.
        backlog.check(keys, tags)
        return await change(handle)
    except Exception as error:
        if not handle.store.is_unavailable(error) or (is_write and handle.is_refused_write()):
            raise
    return await change(handle.in_outage(keys, tags))


async def inspect(handle: Handle, key: str) -> EntryInfo:
    """What the store knows about one key."""
    entry = await read_entry(handle, key)
    expires_in, held_for, error, _ = await handle.store.status(key, waiting=False)
    tables_read = entry and entry.tables_read
    tracker = handle.runtime.tracker
    tables = tuple(sorted(tables_read.tables)) if tables_read else ()
    outdated_by = tracker.outdated_by(tables_read) if tables_read and tracker else ()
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
