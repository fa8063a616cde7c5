"""The way into the algorithm: read, and on anything but a fresh hit refresh or rebuild."""

import time
from collections.abc import Callable
from typing import Any

from django_stampede.core.entry import Entry
from django_stampede.core.modes import Mode
from django_stampede.core.orders import Order, ValueOrder
from django_stampede.core.plans import Plan
from django_stampede.core.reader import MISS
from django_stampede.core.rebuild import Rebuild
from django_stampede.core.refresh import refresh_stale
from django_stampede.core.runtime import Runtime
from django_stampede.core.store import Source
from django_stampede.core.tags import current_parts
from django_stampede.core.turn import enclosing_turns
from django_stampede.core.waiting import clock
from django_stampede.signals import cache_event


def start_timing() -> float:
    return clock() if cache_event.receivers else 0.0


async def look_up(
    runtime: Runtime, mode: Mode, key: str, plan: Plan, source: Source = "local"
) -> Entry | None:
    try:
        mode.store.check((key,))
        return await runtime.reader.one(mode.store, key, plan.tags, source)
    except Exception as error:
        if plan.survives_outage and mode.store.is_unavailable(error):
            return None
        raise


def report_served(runtime: Runtime, name: str, entry: Entry, fresh: bool, began: float) -> None:
    if (parts := current_parts.get()) is not None:
        parts.add(runtime, entry.tags, not fresh)
    if began:
        runtime.emit("hit" if fresh else "stale", name, clock() - began, age=entry.age)


async def fetch_value(
    runtime: Runtime,
    mode: Mode,
    key: str,
    name: str,
    plan: Plan,
    callback: Callable[[], Any],
    fallback: Any,
) -> Any:
    began = start_timing()
    entry = await look_up(runtime, mode, key, plan)
    if entry is not None and not entry.dead:
        fresh = entry.is_fresh(time.time(), plan.stale_flags)
        if (fresh or plan.serves_stale) and (
            value := runtime.reader.decode(entry, name)
        ) is not MISS:
            if not fresh and (
                plan.patience or runtime.background.is_due(key, entry) or enclosing_turns.get()
            ):
                order = ValueOrder(key, name, plan, callback)
                if newer := await refresh_stale(runtime, mode, order, {key: entry}):
                    runtime.note_part(newer[key][1])
                    return newer[key][0]
            report_served(runtime, name, entry, fresh, began)
            return value
    order = ValueOrder(key, name, plan, callback, fallback)
    return (await Rebuild(runtime, mode, order, {key: entry}).run())[key]


async def fetch_batch(runtime: Runtime, mode: Mode, order: Order) -> dict[Any, Any]:
    began, plan, keys = start_timing(), order.plan, list(order.names)
    try:
        mode.store.check(keys)
        entries = await runtime.reader.many(mode.store, keys, plan.tags, "local")
    except Exception as error:
        if not (plan.survives_outage and mode.store.is_unavailable(error)):
            raise
        entries = [None] * len(keys)
    values, stale, missing, now = {}, {}, {}, time.time()
    for key, entry in zip(keys, entries, strict=True):
        if entry is not None and not entry.dead:
            name, fresh = order.names[key], entry.is_fresh(now, plan.stale_flags)
            if (fresh or plan.serves_stale) and (
                value := runtime.reader.decode(entry, name)
            ) is not MISS:
                values[key] = value
                report_served(runtime, name, entry, fresh, began)
                if not fresh:
                    stale[key] = entry
                continue
        missing[key] = entry
    if stale:
        for key, (value, entry) in (await refresh_stale(runtime, mode, order, stale)).items():
            values[key] = value
            runtime.note_part(entry)
    if missing:
        values |= await Rebuild(runtime, mode, order, missing).run()
    return {order.names[key]: values[key] for key in keys if key in values}
