"""A `ttl`, or a pair of fresh and total times, with its jitter."""

import math
import random
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeGuard

from django_stampede.conf.parsing import Jitter, seconds

Seconds = float | timedelta
Ttl = Seconds | None
Windows = Sequence[Ttl]
TtlOrWindows = Ttl | Windows | Callable[[Any], Ttl | Windows]

# Not the global generator: a seed, or a fork, would give every process the same jitter.
_random = random.SystemRandom()


class Lifetime(NamedTuple):
    """How long an entry is fresh, and how long it is kept in all."""

    fresh: float
    total: float

    def jittered(self, jitter: Jitter) -> "Lifetime":
        share = self.fresh * jitter.fraction if self.fresh < math.inf else 0
        if not (most := int((jitter.seconds + share) * 1000)):
            return self
        extra = _random.randint(0, most) / 1000
        return Lifetime(self.fresh and self.fresh + extra, self.total and self.total + extra)


def is_pair(ttl: object) -> TypeGuard[Sequence[object]]:
    return isinstance(ttl, tuple | list)


def parse_lifetime(ttl: object) -> Lifetime:
    if not is_pair(ttl):
        length = _window(ttl, "ttl")
        return Lifetime(length, length)
    if len(ttl) != 2:
        raise ValueError(f"Expected a pair, (fresh, total), but got {ttl!r}.")
    fresh, total = _window(ttl[0], "fresh"), _window(ttl[1], "total")
    if total < fresh:
        raise ValueError(
            f"In (fresh, total) = {tuple(ttl)!r} the total is less than the fresh time. The "
            "second number is the total lifetime, not the time added for staleness: "
            "(10, 20) is fresh for 10 s and stale for 10 s more."
        )
    return Lifetime(fresh, total)


def _window(value: object, name: str) -> float:
    return math.inf if value is None else max(0.0, seconds(value, name))
