"""What is known about one page, in names and lines. It holds no value that a visitor sent."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from django_stampede.ops.explain.places import Place
from django_stampede.visitor.reasons import Effect

Sharing = Literal["shared", "partly shared", "not shared", "failed"]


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

    kind: Literal["block", "learned", "token", "call"]
    where: str
    times: int = 1
    queries: Sequence[tuple[str, int]] = ()  # by line
    fragment_queries: int = 0  # those that run only while a fragment inside it is not stored


class Explanation(NamedTuple):
    """One URL, as one visitor would find it."""

    url: str
    status: int = 0
    detail: str = ""  # why this visitor would not get the stored page, if there is a reason
    error: str = ""
    causes: Sequence[Cause] = ()
    holes: Sequence[Hole] = ()
    queries: int = 0  # of the shared part
    tags: Sequence[str] = ()
    tables: Sequence[str] = ()
    is_tracked: bool = False
    at_stake: Collection[str] = ()  # the tables whose writes outdate it or its fragments at once
    excluded_by: Sequence[str] = ()  # the patterns of EXCLUDE_PATHS that leave it out

    @property
    def verdict(self) -> Sharing:
        effects = {cause.effect for cause in self.causes}
        if self.error:
            return "failed"
        if "stops" in effects:
            return "not shared"
        return "partly shared" if "limits" in effects else "shared"
