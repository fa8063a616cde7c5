"""The cache keys that a build read, each with a digest of what it held.

A page may show `cache.get("banner")`, or be answered from another package's own cache, and then it
reads no table. So a tracked entry also keeps these digests, and each hit compares them with what
the keys hold now (`key_checks.py`). Writers need do nothing, so an expiry, an eviction or a write
by any other Redis client counts too.

`key_use.py` collects the digests during a build. This module has what the entry keeps of them, and
docs/stored-format.md describes the bytes.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

# A tracked entry that read more keys than this is not stored, as each hit would check them all.
MAX_KEYS = 1000

# What stands in place of a digest.
ABSENT = b""
PRESENT = b"+"  # `has_key` saw it, and any value will do
UNKNOWN_VALUE = b"?"  # nothing matches it, so the entry is invalid from the start


class CacheKey(NamedTuple):
    """A key in one of our caches, or the tag of an entry there."""

    alias: str
    name: str  # the key in the store
    is_tag: bool = False


class KeysOfCache(NamedTuple):
    """What an entry expects to find in one cache."""

    alias: str  # empty for the entry's own cache
    keys: tuple[str, ...]
    digests: list[bytes]
    tags: tuple[str, ...]
    generations: list[bytes]


class KeysRead(NamedTuple):
    """The keys that an entry was built from."""

    caches: tuple[KeysOfCache, ...]
    head_start: float  # how long before its build the first of them may have been read
    is_output: bool  # a page or fragment, which no later fragment can be showing

    @classmethod
    def of(
        cls, digests: Mapping[CacheKey, bytes], own_alias: str, head_start: float, is_output: bool
    ) -> "KeysRead":
        caches = []
        for alias in sorted({key.alias for key in digests}):
            in_cache = {key: digest for key, digest in digests.items() if key.alias == alias}
            keys = {key.name: digest for key, digest in in_cache.items() if not key.is_tag}
            tags = {key.name: digest for key, digest in in_cache.items() if key.is_tag}
            caches.append(_keys_of_cache("" if alias == own_alias else alias, keys, tags))
        return cls(tuple(caches), head_start, is_output)

    def digests(self, own_alias: str) -> dict[CacheKey, bytes]:
        found = {}
        for cache in self.caches:
            alias = cache.alias or own_alias
            for key, digest in zip(cache.keys, cache.digests, strict=True):
                found[CacheKey(alias, key)] = digest
            for tag, generation in zip(cache.tags, cache.generations, strict=True):
                found[CacheKey(alias, tag, is_tag=True)] = generation
        return found

    def pack(self) -> bytes:
        caches = [
            [each.alias, _as_text(each.keys, each.digests), _as_text(each.tags, each.generations)]
            for each in self.caches
        ]
        return json.dumps([caches, self.head_start, self.is_output], separators=(",", ":")).encode()

    @classmethod
    def unpack(cls, packed: bytes) -> "KeysRead":
        listed, head_start, is_output = json.loads(packed)
        caches = [
            _keys_of_cache(alias, _as_bytes(keys), _as_bytes(tags)) for alias, keys, tags in listed
        ]
        return cls(tuple(caches), head_start, is_output)


def _keys_of_cache(alias: str, keys: Mapping[str, bytes], tags: Mapping[str, bytes]) -> KeysOfCache:
    return KeysOfCache(alias, tuple(keys), list(keys.values()), tuple(tags), list(tags.values()))


def _as_text(names: tuple[str, ...], digests: list[bytes]) -> dict[str, str]:
    return {name: digest.decode() for name, digest in zip(names, digests, strict=True)}


def _as_bytes(digests: Mapping[str, str]) -> dict[str, bytes]:
    return {name: digest.encode() for name, digest in digests.items()}
