"""The result of each task, and their summary. Its size does not grow with the number of tasks."""

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from django_stampede.conf.pages import site_settings
from django_stampede.runtime.primitives import clock

MAX_SLOWEST = 5
MAX_LISTED = 1000
HISTOGRAM_ROWS = 10
HISTOGRAM_WIDTH = 40


class WarmResult(NamedTuple):
    """What became of one key or page.

    The outcome "due" comes from a dry run, and means that a real run would warm the target. A
    "warning" is about a source of URLs, such as an empty sitemap.
    """

    target: str
    outcome: Literal["warmed", "skipped", "failed", "due", "warning"]
    reason: str = ""
    seconds: float = 0.0
    fresh_until: float = math.inf
    error: BaseException | None = None

    @classmethod
    def of_error(cls, target: str, error: BaseException, seconds: float = 0.0) -> "WarmResult":
        return cls(target, "failed", f"{type(error).__name__}: {error}", seconds, error=error)


def printable(text: str) -> str:
    """Escape control characters, so that a key or URL cannot move the cursor or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class WarmReport:
    """Collects the results of one run, to print as text or JSON."""

    def __init__(self, dry_run: bool) -> None:
        self.counts: Counter[str] = Counter()
        self.interrupted = False
        self._dry_run = dry_run
        self._began = clock()
        self._slowest: list[tuple[float, str]] = []  # a heap, with the quickest on top
        self._reasons: dict[str, list[tuple[str, str]]] = {
            "failed": [],
            "skipped": [],
            "warning": [],
        }
        self._stale_at: Counter[int] = Counter()  # how many entries go stale in each second

    def add(self, result: WarmResult) -> None:
        self.counts[result.outcome] += 1
        if result.reason and len(self._reasons[result.outcome]) < MAX_LISTED:
            self._reasons[result.outcome].append((result.target, result.reason))
        if result.outcome == "warmed":
            push = heapq.heappush if len(self._slowest) < MAX_SLOWEST else heapq.heappushpop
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
            "failures": self._listed("failed"),
            "not_stored": self._listed("skipped"),
            "warnings": self._listed("warning"),
            "expiry": self._histogram(),
            "release": site_settings().release_name,
        }

    def _listed(self, outcome: str) -> list[dict[str, str]]:
        return [{"target": target, "reason": reason} for target, reason in self._reasons[outcome]]

    def _histogram(self) -> list[dict[str, int]]:
        """When the warmed entries go stale, in seconds from now. It shows the jitter's effect."""
        if not self._stale_at:
            return []
        now = int(time.time())
        first = min(self._stale_at)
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
        yield printable(f"Release: {data['release'] or 'none'}")
        if data["slowest"]:
            yield "\nSlowest:"
        for item in data["slowest"]:
            yield f"  {item['seconds'] * 1000:7.0f} ms  {printable(item['target'])}"
        for title, items in (("Not stored", data["not_stored"]), ("Failed", data["failures"])):
            if items:
                note = f" (the first {MAX_LISTED})" if len(items) == MAX_LISTED else ""
                yield f"\n{title}{note}:"
            for item in items:
                yield "  " + printable(f"{item['target']}: {item['reason']}")
        if data["expiry"]:
            yield "\nGoes stale or expires in:"
        tallest = max((row["count"] for row in data["expiry"]), default=1)
        for row in data["expiry"]:
            bar = "#" * math.ceil(row["count"] / tallest * HISTOGRAM_WIDTH)
            yield f"  {row['from']:>6} to {row['to']:>6} s  {bar} {row['count']}"
