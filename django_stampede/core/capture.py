"""One record of all that a build did: its tags, tables, keys, writes, visitor and holes.

Captures nest as builds do, and the open ones are a stack in a context variable:

    a request > its page > a fragment in the page > a value in the fragment

Whatever happens is noted in the innermost capture, which passes it outwards when it closes. The
entry that the build stores keeps a summary: its tags, tables and keys, and what it read of the
visitor. A hit on that entry hands the summary to the captures around it (`note_hit`). So a page
learns the same of a cached part whether it built the part itself or found it.

The core owns the stack, and the layers above fill it in: `tracking/` the tables and writes,
`backends/` the cache keys, `visitor/` the reads of the visitor, and `holes/` the holes.
`explain_cache` reads the same record.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, Literal, Protocol

from django_stampede.core.database import DatabaseUse, Write
from django_stampede.core.entry import STALE_PART, Entry
from django_stampede.core.expiry import with_expiry
from django_stampede.core.handle import Runtime
from django_stampede.core.key_use import Content, KeyUse
from django_stampede.core.keys_read import CacheKey, KeysRead
from django_stampede.core.options import Options
from django_stampede.core.tags import merge, parse_tags
from django_stampede.runtime.primitives import ForkSafeLock, restore

# A "block" is any other stretch of code whose reads are kept apart, such as `untracked()`.
CaptureKind = Literal["request", "build", "block"]


class RunningBuild(Protocol):
    """What a nested call needs to know of a build that it is in."""

    runtime: Runtime
    keys: Sequence[str]
    in_background: bool
    is_running: bool


class VisitorReads(Protocol):
    """What one build has read of the visitor."""

    def summarize(self) -> bytes:
        """For the entry's trailer. Empty if nothing was read that can differ between visitors."""


class VisitorWatch(Protocol):
    """Sees what is read of one request."""

    @property
    def request(self) -> object: ...

    def watching(self, capture: "Capture") -> AbstractContextManager[VisitorReads]:
        """Within the block, note each read in `capture.visitor`."""

    def add_part(self, summary: bytes) -> None:
        """A cached part was used. Its reads count as if they had been made now."""

    def needs_own_thread(self, summary: bytes) -> bool:
        """Whether the build of this summary read a thread-local that the request has set."""

    def keep_open(self) -> None:
        """Call it before a build on another thread watches the request."""


class Tracer(Protocol):
    """Is told of things as they happen, so that `explain_cache` can name their lines."""

    @property
    def queries(self) -> Sequence[object]:
        """One for each statement so far."""

    def note(self, kind: str, name: str = "") -> None: ...

    def note_statement(self, reads: frozenset[str], writes: frozenset[Write]) -> None: ...

    def note_fragment(self, name: str, capture: "Capture", findings: Sequence[Any]) -> None:
        """A fragment was rendered, with these `visitor.reasons.Finding`s against storing it."""


class Capture:
    """What one build, request or block did."""

    __slots__ = (
        "added_tags", "any_stale", "around", "build", "database", "has_converters_reads", "holes",
        "is_in_build", "is_tracked", "keys", "kind", "outdated_tags", "passes_on_tables",
        "random_order", "read_cache_before_view", "tags", "tracer", "untracked", "visitor", "watch",
        "writes",
    )  # fmt: skip

    def __init__(self, kind: CaptureKind, build: RunningBuild | None = None) -> None:
        self.kind = kind
        self.build = build

        # The tags of the cached parts that it used. They are kept by cache, because a tag's
        # generation means nothing in any other.
        self.tags: dict[object, dict[str, bytes]] = {}
        self.added_tags: tuple[str, ...] = ()  # by `add_tags()`
        self.any_stale = False
        # The tags that were invalidated softly, and whose parts have not caught up yet.
        self.outdated_tags: set[tuple[object, str]] = set()

        self.database = DatabaseUse()
        self.keys: KeyUse | None = None  # made when first needed, as most requests read none
        self.passes_on_tables = True  # and keys. False where tracking is switched off.
        self.has_converters_reads = False  # a request for which a URL converter has read data
        self.read_cache_before_view = False  # a request whose middleware did
        self.untracked: DatabaseUse | None = None  # what was read inside it in such places
        self.writes: dict[str, str] = {}  # by table, the line that first wrote to it
        # The line of its first query for random rows. A part with its own lifetime keeps that.
        self.random_order = ""
        # A page or fragment may show rows that were loaded before it began, in these.
        self.around: list[Capture] = []

        self.visitor: VisitorReads | None = None
        self.holes: object = None  # a `holes.collector.HoleCollector`

        captures = open_captures.get()
        outer = captures[-1] if captures else None
        self.watch: VisitorWatch | None = outer.watch if outer else None
        self.tracer: Tracer | None = outer.tracer if outer else None
        self.is_in_build: bool = kind == "build" or bool(outer and outer.is_in_build)
        self.is_tracked: bool = bool(outer and outer.is_tracked)  # or a build around it is

    def open(self) -> tuple["Capture", ...]:
        """Make this the innermost capture. Pass the result to `close`."""
        outer = open_captures.get()
        if self.kind == "build":
            self.around += [c for c in within_request(outer) if c not in (self, *self.around)]
        stack = (*outer, self)
        open_captures.set(stack)
        return stack

    def close(self, stack: tuple["Capture", ...]) -> None:
        outer = stack[:-1]
        restore(open_captures, stack, outer)
        if outer:
            outer[-1].absorb(self)

    def absorb(self, inner: "Capture") -> None:
        """What a part of a build did, the build did."""
        if inner.passes_on_tables:
            self.database.add(inner.database)
            if inner.keys:
                self.key_use().add(inner.keys)
        if not self.is_in_build:
            return
        if not inner.passes_on_tables:
            self._add_untracked(inner.database)
        if inner.untracked:
            self._add_untracked(inner.untracked)
        for table, line in inner.writes.copy().items():
            self.writes.setdefault(table, line)
        if inner.any_stale:
            self.any_stale = True
        self.outdated_tags |= inner.outdated_tags
        # Race: the callback has left a thread running, which uses another cached part while this
        # one closes the capture. So go through copies, which cannot change size meanwhile.
        # Test: test_a_thread_that_a_callback_leaves_behind_does_not_fail_its_build
        for cache, tags in inner.tags.copy().items():
            merge(self.tags.setdefault(cache, {}), tags)

    def _add_untracked(self, use: DatabaseUse) -> None:
        if self.untracked is None:
            self.untracked = DatabaseUse()
        self.untracked.add(use)

    def key_use(self) -> KeyUse:
        if self.keys is None:
            with _making_key_use.current:
                self.keys = self.keys or KeyUse()
        return self.keys

    @property
    def has_read_cache(self) -> bool:
        """Whether it used a cache key or a cached value, if only in middleware."""
        return bool(self.read_cache_before_view or self.keys or self.database.parts)

    def start_view(self) -> None:
        """What middleware has read is not handed down to pages and fragments."""
        if not self.has_converters_reads:
            self.read_cache_before_view = self.has_read_cache
            self.database.start_view()
            self.keys = None

    def keep_reads_of_converters(self) -> None:
        """Call it once the URL is resolved. The view is given what they loaded, and may show it."""
        self.has_converters_reads = bool(self.database.queries or self.database.parts or self.keys)

    def add_tags_of(self, cache: Runtime, entry: Entry, stale: bool) -> None:
        """Take on the tags of an entry that was used, and its staleness."""
        if entry.outdated or entry.flags & STALE_PART:
            stale = True
            behind = entry.tags if entry.flags & STALE_PART else entry.outdated
            self.outdated_tags.update((cache, tag) for tag in behind)
        if stale:
            self.any_stale = True
        if entry.tags:
            # The newer generations, so that it takes one more invalidation to outdate the whole.
            merge(self.tags.setdefault(cache, {}), {**entry.tags, **entry.outdated})

    def has_outdated_part(self, cache: Runtime, tags: Iterable[str]) -> bool:
        """Whether a part has yet to catch up with a soft invalidation of one of these tags."""
        return any((cache, tag) in self.outdated_tags for tag in tags)


class capturing:  # not a generator, as each build pays for it twice
    """Within the block, this capture is the innermost."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    def __enter__(self) -> Capture:
        self._stack = self._capture.open()
        return self._capture

    def __exit__(self, *exc_info: object) -> None:
        self._capture.close(self._stack)


# The outermost comes first.
open_captures: ContextVar[tuple[Capture, ...]] = ContextVar("stampede.captures", default=())
_adding_tags = ForkSafeLock()
_making_key_use = ForkSafeLock()


def current_capture() -> Capture | None:
    captures = open_captures.get()
    return captures[-1] if captures else None


def current_request() -> object:
    """The request that is being served, or None."""
    capture = current_capture()
    return capture.watch.request if capture and capture.watch else None


def current_tracer() -> Tracer | None:
    """None unless a page is being explained."""
    captures = open_captures.get()
    return captures[-1].tracer if captures else None


def innermost_build() -> Capture | None:
    for capture in reversed(open_captures.get()):
        if capture.kind == "build":
            return capture
    return None


def running_builds() -> list[RunningBuild]:
    """Those whose callback the caller is in. A task that one left behind is in none."""
    return [c.build for c in open_captures.get() if c.build and c.build.is_running]


def is_in_request() -> bool:
    return any(capture.kind == "request" for capture in open_captures.get())


def within_request(captures: Sequence[Capture]) -> Sequence[Capture]:
    """The end of a stack, from its last request on."""
    for index in reversed(range(len(captures))):
        if captures[index].kind == "request":
            return captures[index:]
    return captures


def note_hit(
    cache: Runtime, entry: Entry, stale: bool | None = None, *, with_visitor_reads: bool = True
) -> None:
    """Hand the summary of an entry that the caller was given to whatever is being built."""
    captures = open_captures.get()
    if not captures:
        return
    capture = captures[-1]
    tables_read = entry.tables_read
    if tables_read and cache.tracker and (capture.is_in_build or not tables_read.is_output):
        cache.tracker.depend_on(tables_read)
    if entry.keys_read:
        note_keys_of(cache, entry.keys_read)
    if capture.is_in_build:
        if stale is None:
            stale = not entry.is_fresh(time.time())
        capture.add_tags_of(cache, entry, stale)
    if entry.visitor_reads and with_visitor_reads and capture.watch:
        capture.watch.add_part(entry.visitor_reads)


def note_keys_of(cache: Runtime, keys_read: KeysRead) -> None:
    """Hand on the keys that a part was built from."""
    capture = current_capture()
    if capture and (capture.is_in_build or not keys_read.is_output):
        for key, digest in keys_read.digests(cache.alias).items():
            capture.key_use().note_read(key, digest, is_output=keys_read.is_output)


def note_part(cache: Runtime, key: str, options: Options, content: Content) -> None:
    """The caller got a value or a fragment, or failed to. It may have to be followed by its key.

    A tracked part hands on what it was built from, and that is enough. Any other part ends by its
    own lifetime or by hand, and so must what is built around it.
    """
    captures = open_captures.get()
    if not captures or (options.is_output and not captures[-1].is_in_build):
        return
    has_tables = isinstance(content, Entry) and content.tables_read
    if not (options.tracked and (options.is_output or has_tables)):
        note_key_read(cache, key, content, is_output=options.is_output)


def note_key_read(cache: Runtime, key: str, content: Content, *, is_output: bool = False) -> None:
    """Call it only where a capture is open."""
    use = open_captures.get()[-1].key_use()
    use.note_read(CacheKey(cache.alias, key), content, is_output=is_output)
    if isinstance(content, Entry) and content.tags:
        # To invalidate a tag ends the entry, but leaves its bytes as they are.
        for tag, generation in {**content.tags, **content.outdated}.items():
            use.note_read(CacheKey(cache.alias, tag, is_tag=True), generation, is_output=is_output)


def note_key_written(cache: Runtime, key: str, content: Content) -> bool:
    """True if this changes a key that a tracked build has read."""
    written = CacheKey(cache.alias, key)
    is_change = False
    for capture in open_captures.get():
        if capture.keys and capture.keys.note_write(written, content) and capture.is_tracked:
            is_change = True
    return is_change


def note_commit(writes: frozenset[Write]) -> None:
    """Rows that were read after these writes are now everybody's."""
    for capture in open_captures.get():
        capture.database.uncommitted -= writes
        if capture.untracked:
            capture.untracked.uncommitted -= writes


def add_tags(*tags: str) -> None:
    """Tag the value, fragment or page that is being built. Outside a build it does nothing."""
    checked = parse_tags(tags)
    capture = innermost_build()
    if capture is not None:
        with _adding_tags.current:
            capture.added_tags = parse_tags(capture.added_tags + checked)


def expires_at(when: datetime) -> None:
    """End what is being built, and all that is built around it, at this time at the latest.

    It is not served stale after that. Outside a build it does nothing.
    """
    if not isinstance(when, datetime):
        raise TypeError(f"expires_at() takes a datetime, not {when!r}.")
    capture = innermost_build()
    if capture is not None:
        with _adding_tags.current:
            capture.added_tags = with_expiry(capture.added_tags, when.timestamp())
