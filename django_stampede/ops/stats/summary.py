"""What the statistics say, for `cache_stats` and the admin page."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from django.core.cache import DEFAULT_CACHE_ALIAS

from django_stampede.core.counts import HOUR, HOURS_KEPT, SEPARATOR, Kind, Series, Sheet
from django_stampede.ops.stats.reading import kept_hours, read_sheets

KINDS: tuple[Kind, ...] = "pages", "fragments", "values"
_SERIES: tuple[Series, ...] = "totals", "views", "served", "builds", "microseconds", "tables"
Sheets = Mapping[Sheet, Mapping[str, int]]


@dataclass(frozen=True)
class Counts:
    """What became of some requests and calls."""

    hit: int = 0
    stale: int = 0
    miss: int = 0
    bypass: int = 0

    @classmethod
    def of(cls, tally: Counter[str]) -> "Counts":
        return cls(tally["hit"], tally["stale"], tally["miss"], tally["bypass"])

    @property
    def total(self) -> int:
        return self.hit + self.stale + self.miss + self.bypass

    @property
    def hit_rate(self) -> float | None:
        """The share that was answered at once from the cache, fresh or stale. None of nothing."""
        return (self.hit + self.stale) / self.total if self.total else None


@dataclass(frozen=True)
class Period:
    """One step of the timeline."""

    start: datetime
    counts: Counts
    by_kind: Mapping[Kind, Counts]


@dataclass(frozen=True)
class ViewStats:
    """The requests for one view's pages."""

    view: str
    counts: Counts
    reasons: Mapping[str, int]  # for its misses and bypasses, the commonest first


@dataclass(frozen=True)
class TableStats:
    """How many entries were built again after a write to one table."""

    table: str
    outdated: int


@dataclass(frozen=True)
class Summary:
    """One cache's statistics, from all processes."""

    alias: str
    since: datetime
    counts: Counts
    by_kind: Mapping[Kind, Counts]
    seconds_saved: float  # an estimate
    step_minutes: int
    timeline: list[Period]  # the oldest first, with no gaps
    views: list[ViewStats]  # those with the most misses and bypasses first
    tables: list[TableStats]


def summarize(
    alias: str = DEFAULT_CACHE_ALIAS,
    *,
    hours: int = HOURS_KEPT,
    step_minutes: int = 60,
    top: int = 10,
) -> Summary:
    """The current clock hour and the `hours` before it. Raises `StatsUnavailable`."""
    if not 0 <= hours <= HOURS_KEPT:
        raise ValueError(f"hours must be from 0 to {HOURS_KEPT}, not {hours!r}.")
    if step_minutes < 1 or top < 1:
        raise ValueError("step_minutes and top must be at least 1.")
    kept = read_sheets(alias, _SERIES, all_hours := kept_hours())
    first = all_hours[-1 - hours]
    shown = {sheet: counts for sheet, counts in kept.items() if sheet.hour >= first}
    totals = list(_totals(shown))
    whole = _period(first * HOUR, totals)
    return Summary(
        alias,
        whole.start,
        whole.counts,
        whole.by_kind,
        _seconds_saved(_sum(shown, "served"), kept),
        step_minutes,
        _timeline(totals, first * HOUR, step_minutes * 60),
        _views(_sum(shown, "views"))[:top],
        [TableStats(*item) for item in _sum(shown, "tables").most_common(top)],
    )


_Total = tuple[int, str, str, int]  # a time, a kind, a result, and its count


def _sum(sheets: Sheets, series: Series) -> Counter[str]:
    total: Counter[str] = Counter()
    for sheet, counts in sheets.items():
        if sheet.series == series:
            total.update(counts)
    return total


def _totals(sheets: Sheets) -> Iterator[_Total]:
    for sheet, counts in sheets.items():
        for label, count in counts.items() if sheet.series == "totals" else ():
            minute, kind, result = label.split(SEPARATOR)
            yield sheet.hour * HOUR + int(minute) * 60, kind, result, count


def _period(start: int, totals: list[_Total]) -> Period:
    tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for _, kind, result, count in totals:
        tallies[kind][result] += count
    by_kind = {kind: Counts.of(tallies[kind]) for kind in KINDS}
    together = Counts.of(sum(tallies.values(), Counter()))
    return Period(datetime.fromtimestamp(start, UTC), together, by_kind)


def _timeline(totals: list[_Total], start: int, step: int) -> list[Period]:
    steps: list[list[_Total]] = [[] for _ in range(start, int(time.time()) + 1, step)]
    for total in totals:
        # Another machine's clock may be ahead of ours.
        steps[min((total[0] - start) // step, len(steps) - 1)].append(total)
    return [_period(start + at * step, found) for at, found in enumerate(steps)]


def _seconds_saved(served: Counter[str], kept: Sheets) -> float:
    """Each hit saved the mean time of its group's builds, which may be from before the period."""
    builds, spent = _sum(kept, "builds"), _sum(kept, "microseconds")
    return (
        sum(n * spent[group] / builds[group] for group, n in served.items() if builds[group]) / 1e6
    )


def _views(labelled: Counter[str]) -> list[ViewStats]:
    results: defaultdict[str, Counter[str]] = defaultdict(Counter)
    reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for label, count in labelled.items():
        result, reason, view = label.split(SEPARATOR, 2)
        results[view][result] += count
        if result in ("miss", "bypass"):
            reasons[view][reason] += count
    return [
        ViewStats(view, Counts.of(results[view]), dict(reasons[view].most_common()))
        for view in sorted(reasons, key=lambda view: (-reasons[view].total(), view))
    ]
