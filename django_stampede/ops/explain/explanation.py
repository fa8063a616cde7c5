"""What is known about one page, in names and lines. It holds no value that a visitor sent."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from django_stampede.ops.explain.places import Place

# The page is stored for nobody; some visitors do not get it; there is one for each value; or it is
# shared all the same.
Effect = Literal["stops", "limits", "splits", "note"]
Verdict = Literal["shared", "partly shared", "not shared", "failed"]


class Edit(NamedTuple):
    """A line that takes part in a cause, and what to do at that kind of line."""

    place: Place
    mend: str = ""


class Cause(NamedTuple):
    """One thing that stops, limits or splits the sharing of a page."""

    effect: Effect
    detail: str  # as in Cache-Status, where it has one
    name: str  # of the cookie, header, attribute, session key, table or fragment
    summary: str
    mend: str
    edits: Sequence[Edit] = ()
    if_read: str = ""  # it holds only where this table is at stake for one of the pages


class Hole(NamedTuple):
    """What runs on each hit, with its queries for this visitor."""

    kind: Literal["block", "token", "call"]
    where: str
    times: int = 1
    queries: Sequence[tuple[str, int]] = ()  # by line
    fragment_queries: int = 0  # those that run only while a fragment inside it is not stored


class Section(NamedTuple):
    """Where in the site a page is."""

    prefix: str  # of its path, which the other pages of its route have too
    is_refused: bool  # it turned the visitor away, or calls itself private


class Explanation(NamedTuple):
    """One URL, as one visitor would find it."""

    url: str
    status: int = 0
    detail: str = ""  # why this visitor would not get the stored page, if she would not
    error: str = ""
    causes: Sequence[Cause] = ()
    holes: Sequence[Hole] = ()
    queries: int = 0  # of the shared part
    tags: Sequence[str] = ()
    tables: Sequence[str] = ()
    is_tracked: bool = False
    at_stake: Collection[str] = ()  # the tables whose writes outdate it or its fragments at once
    section: Section | None = None  # None where EXCLUDE_PATHS has no say

    @property
    def verdict(self) -> Verdict:
        effects = {cause.effect for cause in self.causes}
        if self.error:
            return "failed"
        if "stops" in effects:
            return "not shared"
        return "partly shared" if "limits" in effects else "shared"
