"""What the learner hands back after a render."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from django_stampede.holes.facts import Fact
from django_stampede.visitor.inputs import Input


class Proposal(NamedTuple):
    """One run of a node or a context processor that would be run for each response."""

    location: str
    queries: slice  # which of the tracer's it made, while a page is being explained


class Lesson(NamedTuple):
    """What came of following one render."""

    page: str = ""  # its template's name and digest
    facts: frozenset[Fact] = frozenset()
    has_news: bool = False  # some of them were not known before
    # What only the proposed holes read. Empty if there is an obstacle.
    inputs_in_holes: frozenset[Input] = frozenset()
    proposals: Sequence[Proposal] = ()
    obstacles: Sequence[str] = ()  # why reads in templates could not be made holes
    is_for_all: bool = False  # it was to defer, so that nobody is left out of its page
    deferred: Collection[str] = ()  # the nodes and processors that it put off
    is_spoiled: bool = False  # it put something off that it should not have, and has no page

    @property
    def is_refusal(self) -> bool:
        """Whether it has shown that no page with its template can have learned holes."""
        return self.has_news and Fact("never", self.page, self.page) in self.facts
