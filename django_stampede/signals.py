import logging
from dataclasses import dataclass
from typing import Literal

from django.dispatch import Signal

logger = logging.getLogger("django_stampede")

Kind = Literal[
    "hit", "stale", "rebuilt", "waited", "failed", "fenced", "timeout", "dropped", "outage",
    "recovered", "bypass",
]  # fmt: skip

cache_event = Signal()


@dataclass(frozen=True, slots=True)
class CacheEvent:
    kind: Kind
    alias: str
    key: str | None
    duration: float = 0.0
    error: BaseException | None = None
    age: float | None = None
    reason: str = ""  # of a bypass, as in Cache-Status


@dataclass(frozen=True, slots=True)
class Emitter:
    """Sends the events of one cache."""

    sender: type
    alias: str

    def __call__(
        self,
        kind: Kind,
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
