"""The statistics on the admin page: the choices in its query string, and the chart's layout.

Positions in the chart are percentages, so that its text keeps its size on a phone. They are
strings, so that no locale formats them with a decimal comma.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from django.core.cache import DEFAULT_CACHE_ALIAS
from django.utils.http import urlencode

from django_stampede.ops.stats.summary import (
    KINDS,
    Counts,
    StatsUnavailable,
    counting_aliases,
    summarize,
)
from django_stampede.visitor.reasons import REASONS, Finding


class ChartScale(NamedTuple):
    """How the chart shows a period."""

    hours: int
    minutes_per_bar: int
    bars_per_label: int


PERIODS = {
    "24 hours": ChartScale(24, 30, 12),
    "6 hours": ChartScale(6, 10, 12),
    "1 hour": ChartScale(1, 2, 15),
}
RESULTS = "hit", "stale", "miss", "bypass"
GAP = 0.15  # between two bars, as a share of a bar's width
EVERYTHING = "everything"
_KNOWN_NAMES = {
    "private": "private",
    "no-store": "no-store",
    "no-cache": "no-cache",
    "status": "another status",
    "write": "the database",
}


class Link(NamedTuple):
    """One choice of cache, period or kind."""

    text: str
    query: str
    is_chosen: bool


class Segment(NamedTuple):
    """One result's share of a bar."""

    result: str
    y: str
    height: str


class Bar(NamedTuple):
    """One step of time that had traffic."""

    start: datetime
    counts: Counts
    x: str
    width: str
    segments: list[Segment]
    traffic: Segment  # as a share of the busiest step's


class Label(NamedTuple):
    """A time below the chart."""

    time: datetime
    x: str


class Chart(NamedTuple):
    """The shares of each result over time, and the traffic below them."""

    bars: list[Bar]
    labels: list[Label]
    busiest: int


class ExplainedReason(NamedTuple):
    """One reason for a view's misses."""

    detail: str
    number: int
    causes: list[tuple[str, str]]  # each that gives this detail, with its remedy


def statistics_context(query: Mapping[str, object]) -> dict[str, object]:
    """The template's context. A choice that is missing or unknown falls back to the first."""
    offered = {
        "cache": counting_aliases() or [DEFAULT_CACHE_ALIAS],
        "period": list(PERIODS),
        "kind": [EVERYTHING, *KINDS],
    }
    chosen = {
        name: next((value for value in values if value == query.get(name)), values[0])
        for name, values in offered.items()
    }
    links = {
        name: [Link(v, urlencode({**chosen, name: v}), v == chosen[name]) for v in values]
        for name, values in offered.items()
    }
    scale = PERIODS[chosen["period"]]
    try:
        summary = summarize(chosen["cache"], hours=scale.hours, step_minutes=scale.minutes_per_bar)
    except StatsUnavailable as error:
        return {"links": links, "unavailable": str(error)}
    kind = next((kind for kind in KINDS if kind == chosen["kind"]), None)
    timeline = [
        (period.start, period.by_kind[kind] if kind else period.counts)
        for period in summary.timeline
    ]
    return {
        "links": links,
        "summary": summary,
        "views": [(view, _explained(view.reasons)) for view in summary.views],
        "time_saved": _duration(summary.seconds_saved),
        "chart": _chart(timeline, scale.bars_per_label),
    }


def _explained(counts: Mapping[str, int]) -> list[ExplainedReason]:
    return [ExplainedReason(detail, n, _causes_of(detail)) for detail, n in counts.items()]


def _causes_of(detail: str) -> list[tuple[str, str]]:
    """The statistics keep only the `detail`, so they cannot name the cookie or the header."""
    name = _KNOWN_NAMES.get(detail, "…")
    findings = (Finding(reason, name) for reason in REASONS.values() if reason.detail == detail)
    return [
        (each.fill_in(each.reason.message), each.fill_in(each.reason.general_remedy))
        for each in findings
    ]


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} seconds"


def _chart(timeline: Sequence[tuple[datetime, Counts]], bars_per_label: int) -> Chart:
    width = 1 / len(timeline)
    busiest = max(counts.total for _, counts in timeline)
    bars = [
        Bar(
            start,
            counts,
            _percent((index + GAP / 2) * width),
            _percent((1 - GAP) * width),
            list(_stack(counts)),
            _segment("traffic", 0, counts.total / busiest),
        )
        for index, (start, counts) in enumerate(timeline)
        if counts.total
    ]
    # A label's text runs to the right of its mark, so the last sixth of the chart has none.
    labelled = range(0, len(timeline) * 5 // 6, bars_per_label)
    labels = [Label(timeline[index][0], _percent(index * width)) for index in labelled]
    return Chart(bars, labels, busiest)


def _stack(counts: Counts) -> Iterator[Segment]:
    below = 0.0
    for result in RESULTS:
        share = getattr(counts, result) / counts.total
        if share:
            yield _segment(result, below, share)
            below += share


def _segment(result: str, below: float, share: float) -> Segment:
    # In SVG, y counts from the top. abs() keeps a rounding error from giving "-0.00%".
    return Segment(result, _percent(abs(1 - below - share)), _percent(share))


def _percent(share: float) -> str:
    return f"{share:.2%}"
