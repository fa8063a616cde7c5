"""What a run did, gathered in constant memory."""

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from django_stampede.runtime.primitives import clock

SLOWEST = 5
LISTED = 1000
HISTOGRAM_ROWS = 10
HISTOGRAM_WIDTH = 40


class Result(NamedTuple):
    """With "due", a dry run would warm it. A "warning" is about a source, not a target."""

    target: str
    outcome: Literal["warmed", "skipped", "failed", "due", "warning"]
    reason: str = ""
    seconds: float = 0.0
    fresh_until: float = math.inf
    error: BaseException | None = None

    @classmethod
    def of_error(cls, target: str, error: BaseException, seconds: float = 0.0) -> "Result":
        return cls(target, "failed", f"{type(error).__name__}: {error}", seconds, error=error)


def printable(text: str) -> str:
    """Keys, URLs and errors are data. They must not move the cursor or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Report:
    def __init__(self, dry_run: bool) -> None:
        self.counts: Counter[str] = Counter()
        self.interrupted = False
        self._dry_run = dry_run
        self._began = clock()
        self._slowest: list[tuple[float, str]] = []
        self._listed: dict[str, list[tuple[str, str]]] = {
            "failed": [],
            "skipped": [],
            "warning": [],
        }
        self._stale_at: Counter[int] = Counter()  # by second

    def add(self, result: Result) -> None:
        self.counts[result.outcome] += 1
        if result.reason and len(listed := self._listed[result.outcome]) < LISTED:
            listed.append((result.target, result.reason))
        if result.outcome == "warmed":
            push = heapq.heappush if len(self._slowest) < SLOWEST else heapq.heappushpop
            push(self._slowest, (result.seconds, result.target))
            if result.fresh_until < math.inf:
                self._stale_at[int(result.fresh_until)] += 1

    def as_data(self) -> dict[str, Any]:
        return {
            **{outcome: self.counts[outcome] for outcome in ("warmed", "skipped", "failed")},
            **({"would_warm": self.counts["due"]} if self._dry_run else {}),
            "interrupted": self.interrupted,
            "seconds": round(clock() - self._began, 3),
            "slowest": [
                {"target": target, "seconds": round(seconds, 4)}
                for seconds, target in sorted(self._slowest, reverse=True)
            ],
            "failures": [{"target": t, "reason": r} for t, r in self._listed["failed"]],
            "not_stored": [{"target": t, "reason": r} for t, r in self._listed["skipped"]],
            "warnings": [{"target": t, "reason": r} for t, r in self._listed["warning"]],
            "expiry": self._histogram(),
        }

    def _histogram(self) -> list[dict[str, int]]:
        if not self._stale_at:
            return []
        first, now = min(self._stale_at), int(time.time())
        span = max(self._stale_at) - first + 1
        rows = min(span, HISTOGRAM_ROWS)
        edges = [first + span * row // rows for row in range(rows + 1)]
        return [
            {
                "from": start - now,
                "to": end - now,
                "count": sum(n for second, n in self._stale_at.items() if start <= second < end),
            }
            for start, end in itertools.pairwise(edges)
        ]

    def lines(self) -> Iterator[str]:
        data = self.as_data()
        did = f"Would warm {data['would_warm']}" if self._dry_run else f"Warmed {data['warmed']}"
        yield (
            f"{'Interrupted. ' if self.interrupted else ''}{did}, skipped {data['skipped']}, "
            f"failed {data['failed']} in {data['seconds']:.1f} s."
        )
        if data["slowest"]:
            yield "\nSlowest:"
        for item in data["slowest"]:
            yield f"  {item['seconds'] * 1000:7.0f} ms  {printable(item['target'])}"
        for title, items in (("Not stored", data["not_stored"]), ("Failed", data["failures"])):
            if items:
                yield f"\n{title}{f' (the first {LISTED})' if len(items) == LISTED else ''}:"
            for item in items:
                yield "  " + printable(f"{item['target']}: {item['reason']}")
        if data["expiry"]:
            yield "\nGoes stale or expires in:"
        tallest = max((row["count"] for row in data["expiry"]), default=1)
        for row in data["expiry"]:
            bar = "#" * math.ceil(row["count"] / tallest * HISTOGRAM_WIDTH)
            yield f"  {row['from']:>6} to {row['to']:>6} s  {bar} {row['count']}"
