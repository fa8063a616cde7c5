import logging
from collections.abc import Sequence
from typing import Any, Final

from django.core.exceptions import SynchronousOnlyOperation

from django_stampede.core.codec import Codec
from django_stampede.core.entry import Entry
from django_stampede.core.hints import Hints
from django_stampede.core.store import Source, Store

logger = logging.getLogger("django_stampede")
MISS: Final[Any] = object()


class Reader:
    """Reads entries, and checks each against its tags."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        # Tags that an entry had beyond those its caller names, to ask for in the same trip.
        self._unnamed: Hints[tuple[str, ...]] = Hints()

    async def one(
        self, store: Store, key: str, tags: tuple[str, ...] = (), source: Source = "primary"
    ) -> Entry | None:
        if tags or self._unnamed.get(key):
            return (await self.many(store, (key,), tags, source))[0]
        if (raw := await store.get(key, source)) is None:
            return None
        entry = Entry(raw)
        if entry.tags:
            await self._check(store, {key: entry}, (), {}, source)
        return entry

    async def many(
        self,
        store: Store,
        keys: Sequence[str],
        tags: tuple[str, ...] = (),
        source: Source = "primary",
    ) -> list[Entry | None]:
        """An entry that lacks one of `tags` comes back dead."""
        asked = tags
        if len(keys) == 1 and source != "replica":
            asked += self._unnamed.get(keys[0], ())
        found = await store.read(keys, asked, source)
        entries = [None if raw is None else Entry(raw) for raw in found[: len(keys)]]
        present = {key: entry for key, entry in zip(keys, entries, strict=True) if entry}
        current = dict(zip(asked, found[len(keys) :], strict=True))
        await self._check(store, present, tags, current, source)
        return entries

    async def _check(
        self,
        store: Store,
        entries: dict[str, Entry],
        named: tuple[str, ...],
        current: dict[str, bytes | None],
        source: Source,
    ) -> None:
        unread = {tag for entry in entries.values() for tag in entry.tags if tag not in current}
        if unread:
            names = list(unread)
            tag_source: Source = "local" if source == "local" else "primary"
            current.update(zip(names, await store.read((), names, tag_source), strict=True))
        for key, entry in entries.items():
            entry.check_tags(current)
            for tag in named:
                if tag not in entry.tags:
                    entry.dead = True
            if len(entries) == 1 and (unread or len(current) > len(entry.tags)):
                self._unnamed.put(key, tuple(tag for tag in entry.tags if tag not in named))

    def decode(self, entry: Entry, name: str) -> Any:
        """The caller's own copy of the value, or MISS."""
        try:
            return self._codec.value(entry)
        except SynchronousOnlyOperation:
            raise  # the bytes are fine, and would be rebuilt on every call
        except Exception as error:
            logger.warning("Cache key %r no longer decodes and will be rebuilt: %r", name, error)
            return MISS
