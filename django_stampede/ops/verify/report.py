"""The comparisons of one `verify_cache`, summed up for each visitor."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from django_stampede.ops.verify.comparing import Comparison
from django_stampede.ops.warm.report import MAX_LISTED, printable

MAX_DIFFS_SHOWN = 10
_HEADINGS = {"differs": "DIFFERS", "unstable": "UNSTABLE", "failed": "FAILED"}
_LEGENDS = {
    "differs": "- without the cache, + with it",
    "unstable": "it changes between renders, so it cannot be compared",
}
_COLUMNS = {
    "Visitor": "visitor",
    "Pages": "pages",
    "Hits": "hits",
    "Queries": "queries",
    "Without cache": "uncached_queries",
    "Differ": "differs",
}


@dataclass
class VisitorTotals:
    visitor: str
    pages: int = 0
    hits: int = 0
    queries: int = 0
    uncached_queries: int = 0
    differs: int = 0
    unstable: int = 0
    misses: dict[str, int] = field(default_factory=dict)  # by the `detail` of Cache-Status


class VerifyReport:
    def __init__(self, visitors: Iterable[str]) -> None:
        self.counts: Counter[str] = Counter()
        self.interrupted = False
        self._totals = [VisitorTotals(name) for name in visitors]
        self._listed: dict[str, list[dict[str, Any]]] = {result: [] for result in _HEADINGS}

    def add(self, url: str, visitor: int, comparison: Comparison) -> None:
        """`visitor` is a position among the visitors, since a user may be named "guest"."""
        totals = self._totals[visitor]
        cached = comparison.cached
        totals.pages += 1
        totals.hits += cached.is_hit
        totals.queries += cached.queries
        totals.uncached_queries += comparison.uncached.queries
        totals.differs += comparison.result == "differs"
        totals.unstable += comparison.result == "unstable"
        if not cached.is_hit:
            detail = cached.detail if cached.status == 200 else f"HTTP {cached.status}"
            totals.misses[detail] = totals.misses.get(detail, 0) + 1
        self._note(comparison.result, url, totals.visitor, comparison.diff, cached.cache_status)

    def add_failure(self, url: str, visitor: str, reason: str) -> None:
        self._note("failed", url, visitor, [reason])

    def _note(
        self, result: str, url: str, visitor: str, lines: Sequence[str], cache_status: str = ""
    ) -> None:
        self.counts[result] += 1
        if result != "same" and self.counts[result] <= MAX_LISTED:
            item = {"url": url, "visitor": visitor, "cache_status": cache_status, "lines": lines}
            self._listed[result].append(item)

    def as_data(self) -> dict[str, Any]:
        visitors = [asdict(totals) for totals in self._totals]
        return {"visitors": visitors, **self._listed, "interrupted": self.interrupted}

    def lines(self) -> Iterator[str]:
        yield from map(printable, self._table())
        for totals in self._totals:
            if totals.misses:
                misses = (f"{n} {detail}" for detail, n in Counter(totals.misses).most_common())
                yield printable(f"No hit for {totals.visitor}: {', '.join(misses)}.")
        for result, items in self._listed.items():
            for item in items[:MAX_DIFFS_SHOWN]:
                yield ""
                yield from map(printable, _item_lines(result, item))
            if self.counts[result] > MAX_DIFFS_SHOWN:
                yield f"\nAnd {self.counts[result] - MAX_DIFFS_SHOWN} more. --json lists them."
        if self.counts["same"] and not (self.counts["differs"] or self.counts["failed"]):
            unstable = self.counts["unstable"]
            yield "\nNo page differs." + (f" {unstable} could not be compared." if unstable else "")
        if any("write" in totals.misses for totals in self._totals):
            yield "\nSome pages write to the database, which is rolled back here. If only a"
            yield "first render does, as for thumbnails, run warm_cache on them and try again."

    def _table(self) -> Iterator[str]:
        rows = [list(_COLUMNS)]
        rows += [[str(getattr(each, name)) for name in _COLUMNS.values()] for each in self._totals]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        for name, *numbers in rows:
            yield "  ".join([name.ljust(first), *map(str.rjust, numbers, widths)])


def _item_lines(result: str, item: dict[str, Any]) -> Iterator[str]:
    visitor = f" for {item['visitor']}" if item["visitor"] else ""
    legend = f" ({_LEGENDS[result]})" if result in _LEGENDS else ""
    yield f"{_HEADINGS[result]}: {item['url']}{visitor}{legend}"
    if result == "differs":
        yield f"  Cache-Status: {item['cache_status']}"
    yield from (f"  {line.expandtabs(4)}" for line in item["lines"])
