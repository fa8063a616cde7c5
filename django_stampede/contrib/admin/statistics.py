"""What the page shows of the statistics, as its query string chooses."""

from collections.abc import Mapping
from typing import NamedTuple

from django.core.cache import DEFAULT_CACHE_ALIAS
from django.utils.http import urlencode

from django_stampede.contrib.admin.chart import chart_of
from django_stampede.ops.stats.reading import StatsUnavailable, counting_aliases
from django_stampede.ops.stats.summary import KINDS, summarize

# Each with its hours, the minutes in a bar, and the bars between two labels.
PERIODS = {"24 hours": (24, 30, 12), "6 hours": (6, 10, 12), "1 hour": (1, 2, 15)}
EVERYTHING = "everything"


class Link(NamedTuple):
    """One choice of cache, period or kind."""

    text: str
    query: str
    is_chosen: bool


def statistics(query: Mapping[str, object]) -> dict[str, object]:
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
    hours, step, bars_per_label = PERIODS[chosen["period"]]
    try:
        summary = summarize(chosen["cache"], hours=hours, step_minutes=step)
    except StatsUnavailable as error:
        return {"links": links, "unavailable": str(error)}
    kind = next((kind for kind in KINDS if kind == chosen["kind"]), None)
    timeline = [(p.start, p.by_kind[kind] if kind else p.counts) for p in summary.timeline]
    return {
        "links": links,
        "summary": summary,
        "time_saved": _duration(summary.seconds_saved),
        "chart": chart_of(timeline, bars_per_label),
    }


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} seconds"
