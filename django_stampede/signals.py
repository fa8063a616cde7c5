"""The `cache_event` signal, which tells a project's monitoring what each cache is doing."""

import logging
from dataclasses import dataclass
from typing import Literal

from django.dispatch import Signal

logger = logging.getLogger("django_stampede")

CacheEventKind = Literal[
    "hit", "stale", "rebuilt", "waited", "failed", "fenced", "timeout", "dropped", "outage",
    "recovered", "bypass",
]  # fmt: skip

cache_event = Signal()


@dataclass(frozen=True, slots=True)
class CacheEvent:
    """What a receiver of `cache_event` gets as `event`."""

    kind: CacheEventKind
    alias: str
    key: str | None
    duration: float = 0.0
    error: BaseException | None = None
    age: float | None = None
    reason: str = ""  # why a request bypassed the cache, as in the Cache-Status header


@dataclass(frozen=True, slots=True)
class Emitter:
    """Sends the events of one cache."""

    sender: type
    alias: str

    def __call__(
        self,
        kind: CacheEventKind,
        key: str | None,
        duration: float = 0.0,
        error: BaseException | None = None,
        age: float | None = None,
        reason: str = "",
    ) -> None:
        if not cache_event.receivers:
            return
        event = CacheEvent(kind, self.alias, key, duration, error, age, reason)
        try:
            cache_event.send_robust(self.sender, event=event)
        except Exception:
            # send_robust() itself raises for an async receiver on an event loop's thread.
            logger.exception("A cache_event receiver could not be called.")
