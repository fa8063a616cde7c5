"""The one read path. A key is `Fresh`, `Stale` or `Missing`; `fetch.py` says what follows."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django_stampede.core.capture import note_hit, note_part, open_captures
from django_stampede.core.entry import LAGGING, Entry
from django_stampede.core.expiry import expiry_in
from django_stampede.core.handle import Handle
from django_stampede.core.options import TRY_ANYWAY, Options
from django_stampede.core.reader import read_entries, read_entry, undecodable
from django_stampede.core.store import Source
from django_stampede.runtime.primitives import clock
from django_stampede.signals import cache_event


@dataclass(slots=True)
class Hit:
    """A value that may be served."""

    value: Any
    entry: Entry
    began: float  # 0 if nobody listens for events
    key: str
    options: Options  # of the lookup


class Fresh(Hit):
    """It is served, and that is all."""

    __slots__ = ()


class Stale(Hit):
    """It is served while one caller refreshes it."""

    __slots__ = ()


@dataclass(slots=True)
class Missing:
    """The caller must wait for a rebuild, which replaces the unusable entry, if there is one."""

    entry: Entry | None


Found = Fresh | Stale | Missing


async def lookup(
    handle: Handle, key: str, name: str, options: Options, source: Source = "local"
) -> Found:
    if options.tracked and handle.runtime.tracker is None:
        raise handle.runtime.cannot_track()
    began = clock() if cache_event.receivers else 0.0
    try:
        if options.on_outage is not TRY_ANYWAY:  # Handle.check, inlined for the hit
            handle.store.check((key,))
        entry = await read_entry(handle, key, options.tags, source, options.tracked)
    except Exception as error:
        entry = await read_entry(handle.fall_back(error, options), key, options.tags)
    return _classify(handle, entry, key, name, options, began)


async def lookup_many(
    handle: Handle, names: Mapping[str, str], options: Options
) -> dict[str, Found]:
    if options.tracked and handle.runtime.tracker is None:
        raise handle.runtime.cannot_track()
    began = clock() if cache_event.receivers else 0.0
    keys = list(names)
    try:
        handle.check(keys, options)
        entries = await read_entries(handle, keys, options.tags, "local")
    except Exception as error:
        entries = await read_entries(handle.fall_back(error, options), keys, options.tags)
    pairs = zip(keys, entries, strict=True)
    return {key: _classify(handle, entry, key, names[key], options, began) for key, entry in pairs}


def _classify(
    handle: Handle, entry: Entry | None, key: str, name: str, options: Options, began: float
) -> Found:
    if entry is None or entry.invalid:
        return Missing(entry)
    fresh = entry.is_fresh(time.time(), options.stale_flags)
    if not fresh:
        may_be_stale = options.serves_stale or entry.is_backing_off()
        if not may_be_stale or (entry.tags and expiry_in(entry.tags) <= time.time()):
            return Missing(entry)
    try:
        value = handle.runtime.codec.value(entry)
    except Exception as error:
        undecodable(name, error)
        return Missing(entry)
    if fresh and not entry.flags & LAGGING:
        return Fresh(value, entry, began, key, options)
    return Stale(value, entry, began, key, options)


def serve_hit(handle: Handle, name: str, hit: Hit) -> Any:
    """The value, once the enclosing build and the listeners have heard of it."""
    if open_captures.get():
        note_hit(handle.runtime, hit.entry, type(hit) is Stale)
        note_part(handle.runtime, hit.key, hit.options, hit.entry)
    if hit.began:
        duration = clock() - hit.began
        age = hit.entry.age
        handle.runtime.emit("stale" if type(hit) is Stale else "hit", name, duration, age=age)
    return hit.value
