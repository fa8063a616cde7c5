"""The names of helper keys: the leases, hand-offs, tags and notices that stand beside values.

They start with KEY_PREFIX, so an ACL on that prefix covers them. They have "stampede" where
Django's keys have a version, so `cache.keys("*")` never matches one.

A script may touch only keys of one Cluster slot. So a helper key starts with a hash tag, the part
in braces, that puts it in the slot of the key that it belongs to.
"""

import itertools
import re
from collections.abc import Iterable
from functools import cache

from redis.crc import key_slot

from django_stampede.core.ledger import CLOCK


class KeyNames:
    """The helper keys of one KEY_PREFIX."""

    def __init__(self, key_prefix: str) -> None:
        self.helpers = f"{key_prefix}:stampede:"
        self.channel = f"{self.helpers}wake"
        self._leases = f"{self.helpers}lease:"
        self._tags = f"{self.helpers}tag:"
        self.clock = self.tag(CLOCK)

    def lease(self, key: str) -> str:
        return f"{self._leases}{_in_slot_of(key)}{key}"

    def with_leases(self, keys: Iterable[str]) -> list[str]:
        """Each key followed by its lease, which is how the scripts take them."""
        return [name for key in keys for name in (key, self.lease(key))]

    def with_lease_and_handoff(self, key: str) -> tuple[str, str, str]:
        """The three names that the lease scripts take for each key."""
        slotted = f"{_in_slot_of(key)}{key}"
        return key, f"{self._leases}{slotted}", f"{self.helpers}handoff:{slotted}"

    def leased_key(self, lease: str) -> str:
        """The key that this lease belongs to."""
        return lease[len(self._leases) :].partition("}")[2]

    def lease_pattern(self, pattern: str) -> str:
        """A SCAN pattern for the leases of the keys that match `pattern`."""
        literal = re.sub(r"([*?[\\])", r"\\\1", self._leases)
        return f"{literal}{{*}}{pattern}"

    def tag(self, tag: str) -> str:
        return self._tags + tag

    def notice(self, tag: str, soft: bool) -> str:
        """The key that records when a tag was last invalidated."""
        kind = "soft" if soft else "hard"
        return f"{self.helpers}invalidated:{kind}:{_in_slot_of(self.tag(tag))}{tag}"


def _in_slot_of(key: str) -> str:
    """A hash tag, with its braces, that puts a name in this key's Cluster slot."""
    inside = key if key and "}" not in key else _slot_tag(key)
    return f"{{{inside}}}"


def _slot_tag(key: str) -> str:
    """What to put in braces for a key that cannot stand there itself.

    That is the key's own hash tag if it has one, and otherwise a number with the same slot.
    """
    own, closed, _ = key.partition("{")[2].partition("}")
    return own if own and closed else _tag_for_slot(key_slot(key.encode()))


@cache
def _tag_for_slot(slot: int) -> str:
    """The lowest number that hashes to this slot."""
    return str(next(n for n in itertools.count() if key_slot(b"%d" % n) == slot))
