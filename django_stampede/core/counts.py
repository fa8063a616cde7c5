"""The statistics as they are stored: for each hour, a few series of labelled counts."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

CountedKind = Literal["pages", "fragments", "values"]
CountedResult = Literal["hit", "stale", "miss", "bypass"]
# docs/stored-format.md lists the labels of each.
Series = Literal["totals", "views", "served", "builds", "microseconds", "tables", "urls"]
HOUR = 3600
HOURS_KEPT = 24  # besides the current one
# A sheet that grows past this is cut to its larger half, which leaves newcomers room to grow.
MAX_LABELS = 4000
SEPARATOR = "\t"


class Sheet(NamedTuple):
    """One hour of one series."""

    series: Series
    hour: int  # since 1970

    @property
    def expires_at(self) -> int:
        return (self.hour + 1 + HOURS_KEPT) * HOUR


class CountStore(Protocol):
    """The statistics of one cache."""

    def takes_counts(self, sheet: Sheet) -> bool:
        """False while its server is known to be down."""

    async def add_counts(self, sheet: Sheet, counts: Mapping[str, int], ttl: float) -> None:
        """It is not safe to repeat."""

    async def read_counts(self, sheets: Sequence[Sheet]) -> list[dict[str, int]]: ...


def add_to(sheet: dict[str, int], counts: Mapping[str, int]) -> None:
    """What counts.lua does in Redis."""
    for label, count in counts.items():
        sheet[label] = sheet.get(label, 0) + count
    if len(sheet) > MAX_LABELS:
        for label in sorted(sheet, key=sheet.__getitem__)[: -MAX_LABELS // 2]:
            del sheet[label]
