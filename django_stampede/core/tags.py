"""Tag names, and their generations: random tokens that an invalidation replaces.

An entry stores the generation of each of its tags. A generation has two halves. If the hard half
has changed, the entry is invalid. If only the soft half has, it is stale.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence

from django_stampede.core.entry import GENERATION_SIZE, HARD, NO_TAGS, SOFT
from django_stampede.core.store import TagStore

Tags = str | Iterable[str]
MAX_TAGS = 256
MAX_TAGS_WITH_INHERITED = 512
MAX_TAG_LENGTH = 256
# Stands in where the true generation is not known. It never matches one.
UNKNOWN = b"-" * GENERATION_SIZE


def parse_tags(tags: object, limit: float = MAX_TAGS) -> tuple[str, ...]:
    if isinstance(tags, str):
        tags = (tags,)
    if not isinstance(tags, Iterable) or isinstance(tags, bytes):
        raise TypeError(f"tags must be a string or strings, not {tags!r}.")
    unique: dict[str, None] = {}
    for tag in tags:
        if not isinstance(tag, str):
            raise TypeError(f"A tag must be a string, not {tag!r}.")
        if not 0 < len(tag) <= MAX_TAG_LENGTH:
            raise ValueError(f"A tag has 1 to {MAX_TAG_LENGTH} characters; {tag[:40]!r} does not.")
        unique[tag] = None
        if len(unique) > limit:
            raise ValueError(f"An entry can have at most {limit} tags. Use fewer, broader ones.")
    return tuple(unique)


def new_generation() -> bytes:
    return os.urandom(GENERATION_SIZE // 2).hex().encode()


def merge(into: dict[str, bytes], more: Mapping[str, bytes]) -> None:
    """Add tags. Of two generations of one tag, one is over, so the result matches neither."""
    for tag, generation in dict(more).items():  # a copy, as another thread may be adding to it
        known = into.setdefault(tag, generation)
        if known != generation:
            same_hard = known[HARD] == generation[HARD]
            into[tag] = known[HARD] + UNKNOWN[HARD] if same_hard else UNKNOWN


def basis_of(generations: Iterable[bytes | None]) -> bytes:
    """A short name for the state of some tags."""
    joined = b"".join(sorted(generation or b"" for generation in generations))
    return hashlib.blake2b(joined, digest_size=8).digest()


class Snapshot:
    """Some tags' generations at one moment. The store keeps them pinned until it is settled."""

    def __init__(self, generations: Mapping[str, bytes] = NO_TAGS) -> None:
        self.generations = generations
        self._pinned = list(generations)
        # For added tags that were invalidated during the run: generations that cannot match.
        self._overtaken: dict[str, bytes] = {}

    @classmethod
    async def take(cls, store: TagStore, tags: Sequence[str], ttl: float) -> "Snapshot":
        return cls(dict(zip(tags, await store.pin_tags(tags, ttl), strict=True)) if tags else {})

    async def add(self, store: TagStore, tags: Iterable[str], ttl: float, as_of: float) -> None:
        """Take more tags, as they were at an earlier moment."""
        new = [tag for tag in tags if tag not in self.generations]
        if not new:
            return
        pinned = await store.pin_tags(new, ttl)
        self._pinned += new
        self._overtaken |= dict.fromkeys(new, UNKNOWN)  # until the store shows otherwise
        self.generations = {**self.generations, **dict(zip(new, pinned, strict=True))}
        # Race: the callback reads a row, a writer invalidates its tag, and only then does the
        # callback add that tag. The new generation would vouch for the old row.
        # Test: test_an_invalidation_before_the_tag_is_added_counts
        for tag, last in zip(new, await store.last_invalidated(new), strict=True):
            if max(last) < as_of:
                del self._overtaken[tag]
            elif last.hard < as_of:
                self._overtaken[tag] = self.generations[tag][HARD] + UNKNOWN[SOFT]

    @property
    def for_entries(self) -> dict[str, bytes]:
        return {**self.generations, **self._overtaken}

    @property
    def basis(self) -> bytes:
        return basis_of(self.generations.values())

    async def settle(
        self, store: TagStore, written: Iterable[Mapping[str, bytes]], ttl: float
    ) -> dict[str, bytes | None]:
        """Keep these tags, and those of the written entries, for `ttl`. Gives their state now."""
        pinned = self._pinned
        self._pinned = []
        tags = {tag: g for each in (*written, self.generations) for tag, g in each.items()}
        current = await store.settle_tags(tags, pinned, ttl) if tags else []
        return dict(zip(tags, current, strict=True))
