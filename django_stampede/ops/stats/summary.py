"""Reading a cache's stored statistics, and summing them up."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS

from django_stampede.backends.aliases import runtime_of
from django_stampede.core.counts import HOUR, HOURS_KEPT, SEPARATOR, CountedKind, Series, Sheet
from django_stampede.runtime.executors import drive
from django_stampede.stores.redis.errors import ERRORS

KINDS: tuple[CountedKind, ...] = "pages", "fragments", "values"
_SERIES: tuple[Series, ...] = "totals", "views", "served", "builds", "microseconds", "tables"
Sheets = Mapping[Sheet, Mapping[str, int]]


class StatsUnavailable(Exception):
    """There are no statistics to show. The message says why, and what to do."""


@dataclass(frozen=True)
class Counts:
    """How many requests or calls had each result."""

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
        """The share that was served from the cache, fresh or stale. None if the total is 0."""
        return (self.hit + self.stale) / self.total if self.total else None


@dataclass(frozen=True)
class Period:
    """One step of the timeline."""

    start: datetime
    counts: Counts
    by_kind: Mapping[CountedKind, Counts]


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
class StatsSummary:
    """One cache's statistics, from all processes."""

    alias: str
    since: datetime
    counts: Counts
    by_kind: Mapping[CountedKind, Counts]
    seconds_saved: float  # an estimate
    step_minutes: int
    timeline: list[Period]  # the oldest first, with no gaps
    views: list[ViewStats]  # those with the most misses and bypasses first
    tables: list[TableStats]


def counting_aliases() -> list[str]:
    """The caches that have STATS on."""
    runtimes = {alias: runtime_of(alias) for alias in settings.CACHES}
    return [alias for alias, runtime in runtimes.items() if runtime and runtime.counter]


def kept_hours() -> range:
    """The hours that may still have sheets, counted from 1970. The last is the current one."""
    now = int(time.time() // HOUR)
    return range(now - HOURS_KEPT, now + 1)


def read_sheets(alias: str, series: Sequence[Series], hours: range) -> dict[Sheet, dict[str, int]]:
    """Read each of `series` for each of `hours`. Raises `StatsUnavailable`."""
    if alias not in settings.CACHES:
        raise StatsUnavailable(
            f"No cache is named {alias!r}. The caches are: {', '.join(settings.CACHES)}."
        )
    runtime = runtime_of(alias)
    if runtime is None:
        raise StatsUnavailable(
            f"The cache {alias!r} keeps no statistics, as its BACKEND is not django_stampede's."
        )
    if runtime.counter is None:
        raise StatsUnavailable(
            f'Statistics are off. Set CACHES["{alias}"]["STAMPEDE"]["STATS"] to True, and restart '
            "the site's processes."
        )
    # Counts are sent in batches. Send this process's now, so that it sees what it has just done.
    runtime.counter.send()
    sheets = [Sheet(name, hour) for name in series for hour in hours]
    try:
        found = drive(runtime.stores.blocking.read_counts(sheets))
    except ERRORS as error:
        raise StatsUnavailable(f"The statistics of {alias!r} cannot be read: {error}") from error
    return dict(zip(sheets, found, strict=True))


def summarize(
    alias: str = DEFAULT_CACHE_ALIAS,
    *,
    hours: int = HOURS_KEPT,
    step_minutes: int = 60,
    top: int = 10,
) -> StatsSummary:
    """Sum up the current clock hour and the `hours` before it. Raises `StatsUnavailable`."""
    if not 0 <= hours <= HOURS_KEPT:
        raise ValueError(f"hours must be from 0 to {HOURS_KEPT}, not {hours!r}.")
    if step_minutes < 1 or top < 1:
        raise ValueError("step_minutes and top must be at least 1.")
    all_hours = kept_hours()
    all_sheets = read_sheets(alias, _SERIES, all_hours)
    first_hour = all_hours[-1 - hours]
    shown = {sheet: counts for sheet, counts in all_sheets.items() if sheet.hour >= first_hour}
    totals = list(_minute_totals(shown))
    whole = _period(first_hour * HOUR, totals)
    return StatsSummary(
        alias=alias,
        since=whole.start,
        counts=whole.counts,
        by_kind=whole.by_kind,
        seconds_saved=_seconds_saved(_sum(shown, "served"), all_sheets),
        step_minutes=step_minutes,
        timeline=_timeline(totals, first_hour * HOUR, step_minutes * 60),
        views=_views(_sum(shown, "views"))[:top],
        tables=[TableStats(*item) for item in _sum(shown, "tables").most_common(top)],
    )


class _MinuteTotal(NamedTuple):
    """How often one kind of entry had one result in one minute."""

    timestamp: int
    kind: str
    result: str
    number: int


def _sum(sheets: Sheets, series: Series) -> Counter[str]:
    total: Counter[str] = Counter()
    for sheet, counts in sheets.items():
        if sheet.series == series:
            total.update(counts)
    return total


def _minute_totals(sheets: Sheets) -> Iterator[_MinuteTotal]:
    for sheet, counts in sheets.items():
        if sheet.series != "totals":
            continue
        for label, count in counts.items():
            minute, kind, result = label.split(SEPARATOR)
            yield _MinuteTotal(sheet.hour * HOUR + int(minute) * 60, kind, result, count)


def _period(start: int, totals: list[_MinuteTotal]) -> Period:
    tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for total in totals:
        tallies[total.kind][total.result] += total.number
    by_kind = {kind: Counts.of(tallies[kind]) for kind in KINDS}
    together = Counts.of(sum(tallies.values(), Counter()))
    return Period(datetime.fromtimestamp(start, UTC), together, by_kind)


def _timeline(totals: list[_MinuteTotal], start: int, step: int) -> list[Period]:
    steps: list[list[_MinuteTotal]] = [[] for _ in range(start, int(time.time()) + 1, step)]
    for total in totals:
        index = (total.timestamp - start) // step
        # Another machine's clock may be ahead of ours. What it counted goes in the last step.
        steps[min(index, len(steps) - 1)].append(total)
    return [_period(start + index * step, found) for index, found in enumerate(steps)]


def _seconds_saved(served: Counter[str], all_sheets: Sheets) -> float:
    """Estimate that each hit saved the mean time of a build in its group, such as its view.

    The mean is over all kept hours, since the entry may have been built before the hours shown.
    """
    builds = _sum(all_sheets, "builds")
    spent = _sum(all_sheets, "microseconds")
    saved = (hits * spent[group] / builds[group] for group, hits in served.items() if builds[group])
    return sum(saved) / 1e6


def _views(labelled: Counter[str]) -> list[ViewStats]:
    """The views that had misses or bypasses, those with the most first."""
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
