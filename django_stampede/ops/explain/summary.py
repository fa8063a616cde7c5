"""The explanations of many pages, grouped by cause. The terminal and the panel both show this."""

from collections import Counter
from collections.abc import Iterable
from typing import TypedDict, get_args

from django_stampede.ops.explain.explanation import Cause, Edit, Explanation, Hole
from django_stampede.visitor.reasons import Effect


class PlaceData(TypedDict):
    """An `Edit`, as JSON."""

    at: str
    function: str
    via: str
    mend: str
    pages: int


class CauseData(TypedDict):
    """A `Cause`, as JSON."""

    effect: Effect
    detail: str
    name: str
    summary: str
    mend: str
    pages: int
    example: str  # the URL of the first of them
    places: list[PlaceData]


class HoleData(TypedDict):
    """A `Hole` as JSON, from the page on which it ran most queries."""

    kind: str
    at: str
    pages: int
    times: int
    queries: int
    queries_by_line: dict[str, int]
    fragment_queries: int


class SummaryData(TypedDict):
    """A `Summary`, as JSON. Tags and tables come with their numbers of pages."""

    causes: list[CauseData]
    holes: list[HoleData]
    tags: dict[str, int]
    tables: dict[str, int]
    exclude_paths: list[str]


class Summary:
    """It grows with the number of different lines and tags, not of pages."""

    def __init__(self, explanations: Iterable[Explanation] = ()) -> None:
        self.verdicts: Counter[str] = Counter()
        self.is_tracked = False
        self._causes: Counter[Cause] = Counter()  # without their edits
        self._edits: dict[Cause, Counter[Edit]] = {}
        self._examples: dict[Cause, str] = {}
        self._vias: dict[tuple[str, str], str] = {}
        self._holes: dict[str, Hole] = {}
        self._hole_pages: Counter[str] = Counter()
        self._tags: Counter[str] = Counter()
        self._tables: Counter[str] = Counter()
        self._at_stake: set[str] = set()
        self._excluded_by: set[str] = set()
        for explanation in explanations:
            self.add(explanation)

    def add(self, page: Explanation) -> None:
        self.verdicts[page.verdict] += 1
        self.is_tracked |= page.is_tracked
        edits: dict[Cause, set[Edit]] = {}
        for cause in page.causes:
            found = edits.setdefault(cause._replace(edits=()), set())
            for place, mend in cause.edits:
                # One line may get there in many ways, and the first will do as an example.
                via = self._vias.setdefault((cause.summary, str(place)), place.via)
                found.add(Edit(place._replace(via=via), mend))
        for cause, found in edits.items():
            self._causes[cause] += 1
            self._edits.setdefault(cause, Counter()).update(found)
            self._examples.setdefault(cause, page.url)
        for hole in page.holes:
            self._hole_pages[hole.where] += 1
            self._holes[hole.where] = max(self._holes.get(hole.where, hole), hole, key=_queries)
        self._tags.update(page.tags)
        self._tables.update(page.tables)
        self._at_stake.update(page.at_stake)
        self._excluded_by.update(page.excluded_by)

    def as_data(self) -> SummaryData:
        order = get_args(Effect)
        holding = (c for c in self._causes if not c.if_read or c.if_read in self._at_stake)
        causes = sorted(holding, key=lambda c: (-self._causes[c], order.index(c.effect)))
        holes = sorted(self._holes.values(), key=_queries, reverse=True)
        return {
            "causes": [self._cause_data(cause) for cause in causes],
            "holes": [self._hole_data(hole) for hole in holes],
            "tags": dict(self._tags.most_common()),
            "tables": dict(self._tables.most_common()),
            "exclude_paths": sorted(self._excluded_by),
        }

    def _cause_data(self, cause: Cause) -> CauseData:
        edits = self._edits[cause]
        places: list[PlaceData] = [
            {"at": str(at), "function": at.function, "via": at.via, "mend": mend, "pages": pages}
            for (at, mend), pages in sorted(edits.items(), key=lambda e: (e[0].mend, e[0].place))
        ]
        return {
            "effect": cause.effect,
            "detail": cause.detail,
            "name": cause.name,
            "summary": cause.summary,
            "mend": cause.mend,
            "pages": self._causes[cause],
            "example": self._examples[cause],
            "places": places,
        }

    def _hole_data(self, hole: Hole) -> HoleData:
        return {
            "kind": hole.kind,
            "at": hole.where,
            "pages": self._hole_pages[hole.where],
            "times": hole.times,
            "queries": _queries(hole),
            "queries_by_line": dict(hole.queries),
            "fragment_queries": hole.fragment_queries,
        }


def page_data(page: Explanation) -> dict[str, object]:
    return {
        "url": page.url,
        "verdict": page.verdict,
        "status": page.status,
        "detail": page.detail,
        "error": page.error,
        "queries": page.queries,
        "tracked": page.is_tracked,
        **Summary([page]).as_data(),
    }


def _queries(hole: Hole) -> int:
    return sum(count for _, count in hole.queries)
