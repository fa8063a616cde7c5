"""The names of helper keys. They start with KEY_PREFIX, but never match `cache.keys("*")`."""

import itertools
import re
from collections.abc import Iterable
from functools import cache

from redis.crc import key_slot

from django_stampede.core.ledger import CLOCK


class KeyNames:
    def __init__(self, key_prefix: str) -> None:
        self.helpers = f"{key_prefix}:stampede:"
        self.channel = f"{self.helpers}wake"
        self._leases = f"{self.helpers}lease:"
        self._tags = f"{self.helpers}tag:"
        self.clock = self.tag(CLOCK)

    def lease(self, key: str) -> str:
        return f"{self._leases}{_in_slot_of(key)}{key}"

    def with_leases(self, keys: Iterable[str]) -> list[str]:
        return [name for key in keys for name in (key, self.lease(key))]

    def leased_key(self, lease: str) -> str:
        return lease[len(self._leases) :].partition("}")[2]

    def lease_pattern(self, pattern: str) -> str:
        literal = re.sub(r"([*?[\\])", r"\\\1", self._leases)
        return f"{literal}{{*}}{pattern}"

    def tag(self, tag: str) -> str:
        return self._tags + tag

    def notice(self, tag: str, soft: bool) -> str:
        kind = "soft" if soft else "hard"
        return f"{self.helpers}invalidated:{kind}:{_in_slot_of(self.tag(tag))}{tag}"


def _in_slot_of(key: str) -> str:
    return f"{{{_slot_tag(key) if '}' in key else key or _slot_tag(key)}}}"


def _slot_tag(key: str) -> str:
    """A Cluster hash tag for the slot of a key that cannot stand in braces itself."""
    own, closed, _ = key.partition("{")[2].partition("}")
    return own if own and closed else _tag_for_slot(key_slot(key.encode()))


@cache
def _tag_for_slot(slot: int) -> str:
    return str(next(n for n in itertools.count() if key_slot(b"%d" % n) == slot))
