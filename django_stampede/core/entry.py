"""The stored format: the value as django-redis encodes it, and then a trailer of ours.

The trailer has the entry's times, and a summary of what it was built from. A value that needs none
of that has no trailer. docs/stored-format.md describes the bytes.
"""

import hashlib
import math
import os
import struct
import time
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal
from zlib import crc32

from django_stampede.core.keys_read import KeysRead
from django_stampede.core.store import FIRST_BACKOFF, LONGEST_BACKOFF
from django_stampede.core.tables_read import TablesRead, unpack

MAGIC = b"\xf5Stp"
# Stamp, stored-at, fresh-until, flags, tag count; then the footer that all versions share:
# trailer length, version, checksum, magic. The Lua scripts know these offsets too.
_TAIL = struct.Struct(">8sddBHIBI4s")
_TAIL_SIZE = _TAIL.size
_FOOTER_SIZE = 13
_unpack_footer = struct.Struct(">IBI4x").unpack_from
_unpack_times_and_flags = struct.Struct(">8xddBH").unpack_from
_UNCHECKED = 8  # the checksum and the magic
GENERATION_SIZE = 32  # a hard and a soft token
HARD = slice(0, 16)
SOFT = slice(16, 32)

UNTIMED = 1  # stored by set() or remember(), so flexible() takes it as stale
MARKED_STALE = 2
INTEGER = 4  # the payload is an int that went through the serializer alone
STALE_PART = 8  # built from a stale part, and so stale since its fresh-until
NOT_PLAIN = 16  # the payload wraps the value, so earlier releases must take it as a miss
TRACKED = 32  # the tables that it was built from follow the tags
READ_VISITOR = 64  # and then what the build read of its visitor
READ_KEYS = 128  # and then the cache keys that it read
LAGGING = 256  # never stored: its tables have changed, and half of its lag is over
SUSPECT = 512  # never stored: it is invalid, but would be fresh if its queries gave the same rows

_SECTIONS = TRACKED | READ_VISITOR | READ_KEYS

NO_TAGS: Mapping[str, bytes] = {}
# A page is good without the tag of its path, which earlier releases did not give it.
PATH_TAG_PREFIX = "stampede.url.path."


class Entry:
    """Stored bytes, parsed. It never changes: `checked` gives a new one."""

    __slots__ = (
        "flags",
        "fresh_until",
        "invalid",
        "keys_read",
        "outdated",
        "raw",
        "size",
        "stored_at",
        "tables_read",
        "tags",
        "visitor_reads",
    )  # fmt: skip
    tables_read: TablesRead | None
    keys_read: KeysRead | None
    stored_at: float | None
    fresh_until: float
    flags: int
    size: int
    tags: Mapping[str, bytes]
    visitor_reads: bytes  # only `visitor/` can read them

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.invalid = False  # by a hard invalidation, or as a later format
        self.outdated = NO_TAGS  # after a soft invalidation, the newer generations
        self.tags = NO_TAGS
        self.tables_read = None
        self.keys_read = None
        self.visitor_reads = b""
        if raw[-4:] == MAGIC and len(raw) >= _FOOTER_SIZE:
            length, version, checksum = _unpack_footer(raw, -_FOOTER_SIZE)
            self.size = size = len(raw) - length
            # Seeded with the payload's size, so a trailer copied into another value does not pass.
            if size >= 0 and crc32(raw[size:-_UNCHECKED], size) == checksum:
                if 1 <= version <= 3 and length >= _TAIL_SIZE:
                    times_and_flags = _unpack_times_and_flags(raw, -_TAIL_SIZE)
                    self.stored_at, self.fresh_until, self.flags, count = times_and_flags
                    if self.flags & _SECTIONS:
                        summary = _read_summary(raw[size:-_TAIL_SIZE], self.flags)
                        self.tags, self.tables_read, self.visitor_reads, self.keys_read = summary
                    elif count:
                        self.tags = _read_tags(raw[size:-_TAIL_SIZE])
                    return
                self.invalid = True
        self.size = len(raw)
        self.flags = UNTIMED
        self.stored_at = None
        self.fresh_until = math.inf

    @classmethod
    def build(
        cls,
        payload: bytes,
        flags: int,
        fresh_for: float = math.inf,
        tags: Mapping[str, bytes] = NO_TAGS,
    ) -> "Entry":
        now = time.time()
        return cls(_with_trailer(payload, flags, now, now + fresh_for, tags))

    def rewritten(
        self,
        payload: bytes,
        flags: int,
        tables_read: TablesRead | None = None,
        visitor_reads: bytes = b"",
        keys_read: KeysRead | None = None,
    ) -> "Entry":
        """A new entry with the same times, and the same summary where no other is given."""
        stored_at = time.time() if self.stored_at is None else self.stored_at
        summary = (
            self.tags,
            tables_read or self.tables_read,
            visitor_reads or self.visitor_reads,
            keys_read or self.keys_read,
        )
        return Entry(_with_trailer(payload, flags, stored_at, self.fresh_until, *summary))

    def fresh_only_until(self, moment: float) -> "Entry":
        summary = self.tags, self.tables_read, self.visitor_reads, self.keys_read
        return Entry(_with_trailer(self.payload, self.flags, self.stored_at or 0, moment, *summary))

    @property
    def payload(self) -> bytes:
        return self.raw[: self.size]

    @property
    def fingerprint(self) -> bytes:
        """A short name for exactly these bytes, which the store can compare."""
        return fingerprint_of(self.raw)

    @property
    def digest(self) -> bytes:
        """A name for the value, which is the same when it is written again with other times."""
        digest = hashlib.sha1(self.payload, usedforsecurity=False).hexdigest().encode()
        return digest + b"!" if self.flags & MARKED_STALE else digest

    @property
    def state(self) -> bytes:
        """Changes with each write and each soft invalidation."""
        return self.fingerprint + b"".join(self.outdated.values())

    @property
    def age(self) -> float | None:
        return None if self.stored_at is None else max(0.0, time.time() - self.stored_at)

    @property
    def head_start(self) -> float:
        """How long before its build it read something that may have changed in between."""
        inputs = self.tables_read, self.keys_read
        return max((each.head_start for each in inputs if each), default=0.0)

    @property
    def is_later_format(self) -> bool:
        return self.invalid and self.stored_at is None

    def is_backing_off(self) -> bool:
        """Whether its part has stayed stale, so that building it again now would be no use."""
        if self.flags & (STALE_PART | MARKED_STALE) != STALE_PART or self.outdated:
            return False
        stale_for = (self.stored_at or 0) - self.fresh_until
        pause = min(max(stale_for, FIRST_BACKOFF), LONGEST_BACKOFF) if stale_for > 0 else 0
        return (self.age or 0) < pause

    def is_fresh(self, now: float, stale_flags: int = MARKED_STALE) -> bool:
        return now < self.fresh_until and not (self.flags & stale_flags or self.outdated)

    def lacks_any(self, tags: Iterable[str]) -> bool:
        return any(tag not in self.tags and not tag.startswith(PATH_TAG_PREFIX) for tag in tags)

    def checked(self, current: Mapping[str, bytes | None], named: Iterable[str] = ()) -> "Entry":
        """The entry as its tags' current generations leave it. It must have the named tags."""
        invalid = self.lacks_any(named)
        outdated = {}
        for tag, stored in self.tags.items():
            # A missing generation counts as a change, which is what makes eviction safe.
            generation = current[tag]
            if generation is None or generation[HARD] != stored[HARD]:
                invalid = True
            elif generation != stored:
                outdated[tag] = generation
        if not (invalid or outdated):
            return self
        entry = copy(self)
        entry.invalid = invalid or self.invalid
        entry.outdated = outdated
        return entry

    def ended(self) -> "Entry":
        """The entry after a change to one of the keys that it read."""
        entry = copy(self)
        entry.invalid = True
        return entry

    def marked(self, *, invalid: bool, suspect: bool = False) -> "Entry":
        """The entry after a write to its tables: of no use, or else due for a refresh."""
        entry = copy(self)
        entry.invalid = invalid or self.invalid
        entry.flags = self.flags | LAGGING | (SUSPECT if suspect else 0)
        return entry


@lru_cache(maxsize=256)
def _read_tags(listed: bytes) -> Mapping[str, bytes]:
    tags = {}
    start = 0
    while start < len(listed):
        end = start + 2 + int.from_bytes(listed[start : start + 2])
        tags[listed[start + 2 : end].decode()] = listed[end : end + GENERATION_SIZE]
        start = end + GENERATION_SIZE
    return tags


@lru_cache(maxsize=1024)
def _read_summary(
    fields: bytes, flags: int
) -> tuple[Mapping[str, bytes], TablesRead | None, bytes, KeysRead | None]:
    """Each section after the tags ends in its own length, so they are read from the back."""
    tables_read = None
    visitor_reads = b""
    keys_read = None
    if flags & READ_KEYS:
        fields, packed = _split_last_section(fields)
        keys_read = KeysRead.unpack(packed)
    if flags & READ_VISITOR:
        fields, visitor_reads = _split_last_section(fields)
    if flags & TRACKED:
        fields, packed = _split_last_section(fields)
        tables_read = unpack(packed)
    return _read_tags(fields), tables_read, visitor_reads, keys_read


def _split_last_section(fields: bytes) -> tuple[bytes, bytes]:
    start = -4 - int.from_bytes(fields[-4:])
    return fields[:start], fields[start:-4]


def _section(content: bytes) -> bytes:
    return content + len(content).to_bytes(4)


def fingerprint_of(raw: bytes | None) -> bytes:
    if raw is None:
        return b""
    if raw.endswith(MAGIC):
        return raw[-_TAIL_SIZE:]
    return hashlib.sha1(raw, usedforsecurity=False).hexdigest().encode()


def _with_trailer(
    payload: bytes,
    flags: int,
    stored_at: float,
    fresh_until: float,
    tags: Mapping[str, bytes],
    tables_read: TablesRead | None = None,
    visitor_reads: bytes = b"",
    keys_read: KeysRead | None = None,
) -> bytes:
    names = ((tag.encode(), generation) for tag, generation in tags.items())
    listed = b"".join(len(name).to_bytes(2) + name + generation for name, generation in names)
    flags &= ~(_SECTIONS | LAGGING | SUSPECT)
    # The lowest version that has these sections, so that the previous release can share it.
    version = 1
    if tables_read:
        listed += _section(tables_read.pack())
        flags |= TRACKED
        version = 3 if tables_read.marks else 2
    if visitor_reads:
        listed += _section(visitor_reads)
        flags |= READ_VISITOR
        version = 3
    if keys_read:
        listed += _section(keys_read.pack())
        flags |= READ_KEYS
        version = 3
    if flags & NOT_PLAIN:
        version = max(version, 3)
    length = len(listed) + _TAIL_SIZE
    tail = _TAIL.pack(
        os.urandom(8), stored_at, fresh_until, flags, len(tags), length, version, 0, MAGIC
    )
    checked = listed + tail[:-_UNCHECKED]
    return b"".join((payload, checked, crc32(checked, len(payload)).to_bytes(4), MAGIC))


@dataclass(frozen=True, slots=True)
class EntryInfo:
    """What `inspect()` found. Times are seconds; None is unknown or never."""

    state: Literal["fresh", "stale", "missing"]
    age: float | None
    fresh_for: float | None
    expires_in: float | None
    rebuilding: bool
    last_error: str | None
    tables: tuple[str, ...] = ()  # those that a tracked entry was built from
    outdated_by: tuple[str, ...] = ()  # those of them that were written since
