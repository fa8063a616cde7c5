"""What a run counted, and its table."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

ALL = "All views"


@dataclass
class Counts:
    views: int = 0
    plain_hits: int = 0
    rechecked_hits: int = 0
    queries: int = 0
    sampled: int = 0
    uncached_queries: int = 0  # of the sampled views
    compared_hits: int = 0
    differing_hits: int = 0

    @property
    def hit_share(self):
        return (self.plain_hits + self.rechecked_hits) / self.views

    @property
    def queries_per_view(self):
        return self.queries / self.views

    @property
    def uncached_queries_per_view(self):
        return self.uncached_queries / self.sampled

    @property
    def sql_share(self):
        return self.queries_per_view / self.uncached_queries_per_view


@dataclass
class Result:
    name: str
    urls: int
    least_hits: float
    most_sql: float
    groups: dict = field(default_factory=lambda: defaultdict(Counts))  # by the name of a row
    writes: Counter = field(default_factory=Counter)
    differences: list = field(default_factory=list)


def lines(result):
    total = result.groups[ALL]
    writes = ", ".join(f"{name} {count}" for name, count in sorted(result.writes.items()))
    yield f"\n{result.name}: {result.urls:,} URLs, all in the cache at the start. Writes: {writes}."
    yield f"\n| {result.name} | Views | Hits | Plain | Rechecked | Queries | Uncached | Share |"
    yield "|---" * 8 + "|"
    for name, counts in sorted(result.groups.items()):
        if counts.sampled:
            yield _row(name, counts)
    yield ""
    yield _verdict(f"Hits, at least {result.least_hits:.0%}", total.hit_share >= result.least_hits)
    yield _verdict(f"SQL, at most {result.most_sql:.0%}", total.sql_share <= result.most_sql)
    differing = f"{total.differing_hits} of {total.compared_hits:,} compared hits"
    yield _verdict(
        f"{differing} differ from the uncached page, at most 0", not total.differing_hits
    )
    yield from result.differences[:3]


def _row(name, counts):
    cells = (
        name,
        f"{counts.views:,}",
        f"{counts.hit_share:.1%}",
        f"{counts.plain_hits / counts.views:.1%}",
        f"{counts.rechecked_hits / counts.views:.1%}",
        f"{counts.queries_per_view:.1f}",
        f"{counts.uncached_queries_per_view:.1f}",
        f"{counts.sql_share:.1%}",
    )
    return f"| {' | '.join(cells)} |"


def _verdict(target, is_met):
    return f"- {target}: {'met' if is_met else 'MISSED'}"
