"""Where the chart's bars and labels go. Places are percentages, so text keeps its size on a phone,
and strings, so that no locale puts a comma in them."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from django_stampede.ops.stats.summary import Counts

RESULTS = "hit", "stale", "miss", "bypass"
GAP = 0.15  # of a bar's width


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


def chart_of(timeline: Sequence[tuple[datetime, Counts]], bars_per_label: int) -> Chart:
    width, busiest = 1 / len(timeline), max(counts.total for _, counts in timeline)
    bars = [
        Bar(
            start,
            counts,
            _percent((at + GAP / 2) * width),
            _percent((1 - GAP) * width),
            list(_stack(counts)),
            _segment("traffic", 0, counts.total / busiest),
        )
        for at, (start, counts) in enumerate(timeline)
        if counts.total
    ]
    # Each starts at its mark, so the last must leave room to its right.
    places = range(0, len(timeline) * 5 // 6, bars_per_label)
    return Chart(bars, [Label(timeline[at][0], _percent(at * width)) for at in places], busiest)


def _stack(counts: Counts) -> Iterator[Segment]:
    below = 0.0
    for result in RESULTS:
        if share := getattr(counts, result) / counts.total:
            yield _segment(result, below, share)
            below += share


def _segment(result: str, below: float, share: float) -> Segment:
    return Segment(result, _percent(abs(1 - below - share)), _percent(share))


def _percent(share: float) -> str:
    return f"{share:.2%}"
