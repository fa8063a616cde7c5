"""Reading entries, each checked against its tags, the ledger and the keys that it read."""

import logging
from collections.abc import Sequence
from typing import Any, Final

from django_stampede.core.entry import Entry
from django_stampede.core.handle import Handle, Runtime
from django_stampede.core.key_checks import KeyCheck, keys_are_unchanged
from django_stampede.core.ledger import CLOCK
from django_stampede.core.store import Source
from django_stampede.runtime.executors import NeedsSyncThread

logger = logging.getLogger("django_stampede")
UNDECODABLE: Final[Any] = object()


async def read_entry(
    handle: Handle,
    key: str,
    tags: tuple[str, ...] = (),
    source: Source = "primary",
    tracked: bool = False,
) -> Entry | None:
    """`read_entries` for one key, in one round trip also where it has tags that are not named."""
    runtime = handle.runtime
    clock = None
    asked = tags if source == "replica" else tags + runtime.unnamed_tags.get(key, ())
    # The keys that this entry had read last time are most likely those that it has read now.
    expected = runtime.keys_behind.get(key) if tracked else None
    check = KeyCheck(expected, source) if expected else None
    if asked or check:
        names = (*asked, CLOCK) if tracked else asked
        if check:
            handle.store.check(check.expected.keys)
            found = await handle.store.together(
                lambda store: store.read((key,), names, source), *check.steps
            )
        else:
            found = await handle.store.read((key,), names, source)
        raw = found.pop(0)
        if tracked:
            clock = found.pop()
        current = dict(zip(asked, found))  # noqa: B905 - a keyword makes zip() four times slower
    elif tracked:
        raw, clock = await handle.store.get_with_clock(key, source)
        current = {}
    else:
        raw = await handle.store.get(key, source)
        current = {}
    if raw is None:
        return None
    entry = Entry(raw)
    if entry.tags != current:
        await _read_other_tags(handle, [entry], current, source)
        runtime.unnamed_tags.put(key, tuple(tag for tag in entry.tags if tag not in tags))
        entry = entry.checked(current, tags)
    if entry.keys_read or check:
        _expect_keys(runtime, key, entry)
        entry = await _check_keys(handle, entry, source, check)
    if not entry.tables_read or (
        runtime.tracker and runtime.tracker.is_current(entry.tables_read, clock)
    ):
        return entry
    return (await _judge(handle, [entry], {CLOCK: clock} if tracked else {}, source))[0]


async def read_entries(
    handle: Handle, keys: Sequence[str], tags: tuple[str, ...] = (), source: Source = "primary"
) -> list[Entry | None]:
    """An entry that lacks one of `tags` comes back invalid."""
    asked = (*tags, CLOCK) if handle.runtime.tracker and source != "replica" else tags
    found = await handle.store.read(keys, asked, source)
    entries = [None if raw is None else Entry(raw) for raw in found[: len(keys)]]
    current = dict(zip(asked, found[len(keys) :], strict=True))
    await _read_other_tags(handle, list(filter(None, entries)), current, source)
    entries = [entry and entry.checked(current, tags) for entry in entries]
    if any(entry and entry.keys_read for entry in entries):
        entries = await _check_keys_of_all(handle, entries, source)
    tracked = [entry for entry in entries if entry and entry.tables_read]
    if not tracked:
        return entries
    judged = iter(await _judge(handle, tracked, current, source))
    return [next(judged) if entry and entry.tables_read else entry for entry in entries]


async def judged(handle: Handle, entry: Entry) -> Entry:
    """For one that came some other way, and has been checked against its tags alone."""
    entry = await _check_keys(handle, entry, "primary")
    return (await _judge(handle, [entry], {}, "primary"))[0] if entry.tables_read else entry


def _expect_keys(runtime: Runtime, key: str, entry: Entry) -> None:
    caches = entry.keys_read.caches if entry.keys_read else ()
    own = next((cache for cache in caches if not cache.alias), None)
    if own is None:
        runtime.keys_behind.discard(key)
    elif runtime.keys_behind.get(key) is not own:
        runtime.keys_behind.put(key, own)


async def _check_keys(
    handle: Handle, entry: Entry, source: Source, sent_already: KeyCheck | None = None
) -> Entry:
    if entry.invalid or entry.keys_read is None:
        return entry
    source = _never_a_replica(source)
    is_current = await keys_are_unchanged(handle, entry.keys_read, source, sent_already)
    return entry if is_current else entry.ended()


async def _check_keys_of_all(
    handle: Handle, entries: list[Entry | None], source: Source
) -> list[Entry | None]:
    """The entries of one batch have read the same keys, and those are checked once."""
    is_current: dict[bytes, bool] = {}
    checked = []
    for entry in entries:
        if entry and entry.keys_read and not entry.invalid:
            packed = entry.keys_read.pack()
            if packed not in is_current:
                is_current[packed] = not (await _check_keys(handle, entry, source)).invalid
            if not is_current[packed]:
                entry = entry.ended()
        checked.append(entry)
    return checked


async def _judge(
    handle: Handle, tracked: list[Entry], current: dict[str, bytes | None], source: Source
) -> list[Entry]:
    tracker = handle.runtime.tracker
    if tracker is None:  # nothing tells this process of writes
        return [entry.marked(invalid=True) for entry in tracked]
    if CLOCK not in current:
        (current[CLOCK],) = await handle.store.read((), [CLOCK], _never_a_replica(source))
    return await tracker.judge(handle.store, tracked, current[CLOCK])


def _never_a_replica(source: Source) -> Source:
    return "local" if source == "local" else "primary"


async def _read_other_tags(
    handle: Handle, entries: list[Entry], current: dict[str, bytes | None], source: Source
) -> None:
    unread = list({tag for entry in entries for tag in entry.tags if tag not in current})
    if unread:
        found = await handle.store.read((), unread, _never_a_replica(source))
        current.update(zip(unread, found, strict=True))


def decode(handle: Handle, entry: Entry, name: str) -> Any:
    """The caller's own copy of the value, or UNDECODABLE."""
    try:
        return handle.runtime.codec.value(entry)
    except Exception as error:
        undecodable(name, error)
        return UNDECODABLE


def undecodable(name: str, error: Exception) -> None:
    if isinstance(error, NeedsSyncThread):
        raise error  # the bytes are fine, and would be rebuilt on every call
    logger.warning("Cache key %r no longer decodes and will be rebuilt: %r", name, error)
