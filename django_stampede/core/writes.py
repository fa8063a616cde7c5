"""Direct changes to entries, and what can be told about one."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from django.db import connections

from django_stampede.core.entry import INTEGER, MARKED_STALE, Entry, EntryInfo
from django_stampede.core.modes import Mode, drive
from django_stampede.core.plans import Plan
from django_stampede.core.runtime import Runtime

T = TypeVar("T")


async def put(runtime: Runtime, mode: Mode, key: str, value: Any, plan: Plan) -> None:
    store, (fresh, total) = mode.store, await mode.compute(partial(plan.lifetime_of, value))
    if not total:
        await store.write({key: b""}, 0)
        return
    payload, flags = await mode.compute(partial(runtime.codec.payload, value))
    pins: dict[str, bytes] = {}
    if plan.tags:
        generations = await store.pin_tags(plan.tags, runtime.settings.max_rebuild)
        pins = dict(zip(plan.tags, generations, strict=True))
    await store.write({key: Entry.build(payload, flags, fresh, pins).raw}, total)
    if pins:
        await store.settle_tags(pins, pins, total)


async def mark_stale(runtime: Runtime, key: str, mode: Mode) -> bool:
    # Revoked first, so whatever is written from here on was begun after this call. If such a
    # write beats the one below, it may stay fresh.
    await mode.store.revoke([key])
    entry = await runtime.reader.one(mode.store, key)
    if entry is None or entry.dead:
        return False
    payload, flags = entry.payload, entry.flags
    if entry.stored_at is None and payload.removeprefix(b"-").isdigit():
        payload, flag = runtime.codec.payload(int(payload))
        flags |= flag & INTEGER
    marked = entry.rewritten(payload, flags | MARKED_STALE)
    await mode.store.write({key: marked.raw}, None, entry.mark)
    return True


async def remove(key: str, mode: Mode) -> bool:
    return bool(await mode.store.write({key: b""}, 0))


async def invalidate_tags(runtime: Runtime, mode: Mode, tags: Sequence[str], soft: bool) -> None:
    if tags:
        await invalidate(runtime, mode, lambda mode: mode.store.invalidate_tags(tags, soft))


async def invalidate(runtime: Runtime, mode: Mode, change: Callable[[Mode], Awaitable[T]]) -> T:
    """Make the change now, and again when an open transaction commits.

    Until the commit, other processes still read the old rows and can rebuild from them.
    """

    async def repeat() -> None:
        await change(runtime.blocking)

    # From a task, the transaction can be seen only on the thread that has the connection.
    await mode.call(partial(_on_commit, lambda: drive(repeat())))
    return await change(mode)


def _on_commit(repeat: Callable[[], None]) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:
            connection.on_commit(repeat, robust=True)


async def inspect(runtime: Runtime, mode: Mode, key: str) -> EntryInfo:
    entry = await runtime.reader.one(mode.store, key)
    expires_in, held_for, error = await mode.store.status(key, waiting=False)
    if entry is None or entry.dead or expires_in is None:
        return EntryInfo("missing", None, None, None, held_for > 0, error)
    now = time.time()
    fresh = entry.is_fresh(now)
    fresh_for = min(entry.fresh_until - now, expires_in) if fresh else 0.0
    return EntryInfo(
        state="fresh" if fresh else "stale",
        age=entry.age,
        fresh_for=None if fresh_for == math.inf else fresh_for,
        expires_in=None if expires_in == math.inf else expires_in,
        rebuilding=held_for > 0,
        last_error=error,
    )
