"""What a callback read while it ran. Every build collects it in the same way."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from django_stampede.core.entry import STALE_PART, Entry
from django_stampede.core.handle import Runtime
from django_stampede.core.tags import merge, parse_tags
from django_stampede.core.tracked import TrackedRun
from django_stampede.runtime.primitives import ForkSafeLock, restore

_adding = ForkSafeLock()


class Dependencies:
    """The tags of a build's parts, which parts were stale, and what it read from the database."""

    def __init__(self) -> None:
        self.any_stale = False
        self.database = TrackedRun()
        # By cache, because a generation means nothing in any store but its own.
        self.tags: dict[object, dict[str, bytes]] = {}
        self.added_tags: tuple[str, ...] = ()  # by the callback itself
        self._outdated: set[tuple[object, str]] = set()

    def add(self, cache: object, entry: Entry, stale: bool) -> None:
        if entry.outdated or entry.flags & STALE_PART:
            stale = True
            behind = entry.tags if entry.flags & STALE_PART else entry.outdated
            self._outdated.update((cache, tag) for tag in behind)
        self.any_stale |= stale
        if entry.tags:
            # The newer generations, so that it takes one more invalidation to outdate the whole.
            merge(self.tags.setdefault(cache, {}), {**entry.tags, **entry.outdated})

    def update(self, inner: "Dependencies") -> None:
        self.any_stale |= inner.any_stale
        self._outdated |= inner._outdated
        for cache, tags in inner.tags.items():
            merge(self.tags.setdefault(cache, {}), tags)

    def is_outdated_by(self, cache: object, tags: Iterable[str]) -> bool:
        """Whether a part has yet to catch up with a soft invalidation of one of these tags."""
        return any((cache, tag) in self._outdated for tag in tags)


current_dependencies: ContextVar[Dependencies | None] = ContextVar(
    "stampede.dependencies", default=None
)


def depend_on(cache: Runtime, entry: Entry, stale: bool | None = None) -> None:
    """Tell the enclosing build, if any, that it has read this entry."""
    if entry.footprint and cache.tracker:
        cache.tracker.depend_on(entry.footprint)
    if (dependencies := current_dependencies.get()) is not None:
        dependencies.add(cache, entry, not entry.is_fresh(time.time()) if stale is None else stale)


def add_tags(*tags: str) -> None:
    """Tag the value, fragment or page that is being built. Outside a build it does nothing."""
    checked = parse_tags(tags)
    if (dependencies := current_dependencies.get()) is not None:
        with _adding.current:
            dependencies.added_tags = parse_tags(dependencies.added_tags + checked)


@contextmanager
def collecting(dependencies: Dependencies) -> Iterator[None]:
    """What is read inside also counts for the build around it."""
    outer = current_dependencies.get()
    current_dependencies.set(dependencies)
    try:
        with dependencies.database.recording():
            yield
    finally:
        restore(current_dependencies, dependencies, outer)
        if outer is not None:
            outer.update(dependencies)
