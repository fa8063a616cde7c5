"""Reading in one round trip the entries that a render is likely to ask for one by one.

`Habits` remembers which fragments a template's earlier renders asked for. `Prefetch` stands in for
the store during one render, and reads all of those along with the first.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, cast

from django_stampede.core.handle import Handle
from django_stampede.core.store import Source, Store
from django_stampede.runtime.primitives import clock

MAX_KEYS = 128
# More than one, as renders overlap: the last to start may not have come to a key yet.
RENDERS_REMEMBERED = 16
# Each write discards what was read, so a render that rebuilds much goes on key by key.
MAX_READS = 3
LONGEST_USE = 1.0


class _Asked(NamedTuple):
    """What is known of one key."""

    tags: Sequence[str]
    render: int  # how many had started when it was last asked for
    is_regular: bool  # two renders in a row have asked for it, so it is not one visitor's own


class Habits:
    """What the renders of one template at one URL have asked for. A lost update costs one read."""

    def __init__(self) -> None:
        self._renders = 0
        self._asked: dict[str, _Asked] = {}

    def start_render(self) -> dict[str, Sequence[str]]:
        """The keys to expect, with their tags."""
        self._renders = now = self._renders + 1
        expected = {}
        for key, (tags, render, is_regular) in self._asked.copy().items():
            if now - render > (RENDERS_REMEMBERED if is_regular else 1):
                self._asked.pop(key, None)
            elif is_regular:
                expected[key] = tags
        return expected

    def note(self, key: str, tags: Sequence[str]) -> None:
        is_known = key in self._asked
        if is_known or len(self._asked) < MAX_KEYS:
            self._asked[key] = _Asked(tags, self._renders, is_known)


class Prefetch:
    """One render's view of a store, for `lookup`. It holds bytes, which are judged as any are."""

    def __init__(self, handle: Handle, habits: Habits) -> None:
        self._store = handle.store
        self._runtime = handle.runtime
        self._habits = habits
        self.check = handle.store.check
        self._expected = habits.start_render()
        self._asked: set[str] = set()
        self._values: dict[str, bytes | None] = {}
        self._generations: dict[str, bytes | None] = {}
        self._last_change: object = None
        self._good_until = 0.0
        self._reads_left = MAX_READS

    @classmethod
    def on(cls, handle: Handle, habits: Habits) -> Handle:
        reader = copy(handle)
        reader.store = cast(Store, cls(handle, habits))
        return reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def read(
        self, keys: Sequence[str], tags: Sequence[str], source: Source
    ) -> list[bytes | None]:
        if len(keys) != 1 or self._store.has_outage:
            return await self._store.read(keys, tags, source)
        key = keys[0]
        if key not in self._asked:
            self._asked.add(key)
            self._expected.pop(key, None)
            self._habits.note(key, tags)
        # Race: this render reads ahead, and a caller in this process then changes one of those
        # entries. So any change by this process discards what was read.
        # Test: test_a_change_in_the_middle_of_a_render_shows_in_it
        is_good = self._last_change is self._store.last_change and clock() < self._good_until
        if not is_good and self._expected and self._reads_left:
            is_good = await self._read_ahead(key, tags, source)
        if is_good:
            try:
                return [self._values[key], *map(self._generations.__getitem__, tags)]
            except KeyError:
                pass
        return await self._store.read(keys, tags, source)

    async def _read_ahead(self, key: str, tags: Sequence[str], source: Source) -> bool:
        wanted = {key: tags, **self._expected}
        unnamed = self._runtime.unnamed_tags
        all_tags = list({t for k, named in wanted.items() for t in (*named, *unnamed.get(k, ()))})
        last_change = self._store.last_change
        good_until = clock() + LONGEST_USE
        self._reads_left -= 1
        try:
            found = await self._store.read(list(wanted), all_tags, source)
        except Exception:  # it may be another key's server, or another key, that is at fault
            self._reads_left = 0
            self._store.check([key])
            return False
        self._values = dict(zip(wanted, found[: len(wanted)], strict=True))
        self._generations = dict(zip(all_tags, found[len(wanted) :], strict=True))
        self._last_change = last_change
        self._good_until = good_until
        return True
