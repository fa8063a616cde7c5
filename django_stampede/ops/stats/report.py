"""A summary as `cache_stats` prints it, in JSON or as text."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from itertools import dropwhile

from django.utils import timezone

from django_stampede.core.counts import CountedKind
from django_stampede.ops.stats.summary import Counts, StatsSummary

BAR_WIDTH = 30


def _numbers(counts: Counts) -> dict[str, object]:
    return {**asdict(counts), "hit_rate": counts.hit_rate}


def _by_kind(by_kind: Mapping[CountedKind, Counts]) -> dict[str, object]:
    return {kind: _numbers(counts) for kind, counts in by_kind.items()}


def as_data(summary: StatsSummary) -> dict[str, object]:
    return {
        "cache": summary.alias,
        "since": summary.since.isoformat(),
        **_numbers(summary.counts),
        **_by_kind(summary.by_kind),
        "seconds_saved": round(summary.seconds_saved, 3),
        "timeline": [
            {"start": each.start.isoformat(), **_numbers(each.counts), **_by_kind(each.by_kind)}
            for each in summary.timeline
        ],
        "views": [
            {"view": each.view, **_numbers(each.counts), "reasons": each.reasons}
            for each in summary.views
        ],
        "tables": [asdict(each) for each in summary.tables],
    }


def lines(summary: StatsSummary) -> Iterator[str]:
    """The lines of the text report."""
    since = f"{_local(summary.since):%Y-%m-%d %H:%M %Z}"
    if not summary.counts.total:
        yield f"Nothing has been counted in the cache {summary.alias!r} since {since}."
        return
    yield f"The cache {summary.alias!r} since {since}"
    yield ""
    yield " " * 11 + "".join(f"{title:>13}" for title in (*asdict(summary.counts), "hit rate"))
    for name, counts in (*summary.by_kind.items(), ("all", summary.counts)):
        numbers = "".join(f"{number:>13,}" for number in asdict(counts).values())
        yield f"  {name:9}{numbers}{_rate(counts):>13}"
    yield ""
    yield f"Time saved: about {_duration(summary.seconds_saved)}"
    yield from ("", "Hit rate over time:")
    # Start at the first period that had traffic.
    for period in dropwhile(lambda period: not period.counts.total, summary.timeline):
        counts = period.counts
        bar = "#" * round((counts.hit_rate or 0) * BAR_WIDTH)
        start = f"{_local(period.start):%a %H:%M}"
        yield f"  {start}  {bar:{BAR_WIDTH}}{_rate(counts):>7} of {counts.total:,}"
    if summary.views:
        yield from ("", "Views that miss most:")
    for view in summary.views:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in view.reasons.items())
        missed = view.counts.miss + view.counts.bypass
        yield f"  {view.view}: {missed:,} of {view.counts.total:,} ({reasons})"
    if summary.tables:
        yield from ("", "Tables whose writes outdate most entries:")
    for table in summary.tables:
        yield f"  {table.table}: {table.outdated:,}"


def _local(moment: datetime) -> datetime:
    return moment.astimezone(timezone.get_current_timezone())


def _rate(counts: Counts) -> str:
    return "-" if counts.hit_rate is None else f"{counts.hit_rate:.1%}"


def _duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"
