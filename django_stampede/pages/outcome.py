"""What became of a request for a page. The response, the statistics and warming all read this."""

import math
import time
from typing import Literal, NamedTuple

from django_stampede.core.entry import Entry
from django_stampede.core.lookup import Hit, Stale
from django_stampede.holes.filling import Filling
from django_stampede.pages.pending import PendingResponse
from django_stampede.pages.stored import Page


class Outcome(NamedTuple):
    kind: Literal[
        "hit",  # the page was in the cache
        "rechecked",  # so it was, and after a write its queries still gave the same rows
        "collapsed",  # the visitor waited for another's render
        "replayed",  # the visitor waited for an anonymous copy of their own request
        "rendered",  # the visitor's own request was rendered for the cache
        "bypass",  # the view is still to be run, and the cache takes no part
        "refused",  # there is no page, and one more render would add to the database's trouble
    ]
    page: Page | None = None  # None if there is none that can be shared
    entry: Entry | None = None  # that it is from, or was stored as
    filling: Filling | None = None  # of the page's holes
    key: str = ""
    hit: Hit | None = None
    reason: str = ""  # the `detail` of Cache-Status
    pending: PendingResponse | None = None  # the visitor's own render
    replaces_stale: bool = False
    # For a bypass that a warm cache might have spared.
    counts_against_cap: bool = False

    def cache_status(self) -> str:
        """RFC 9211."""
        if self.hit:
            left = self.hit.entry.fresh_until - time.time()
            if type(self.hit) is Stale:
                return f"hit; ttl={math.floor(min(left, -1))}"
            return "hit" if left == math.inf else f"hit; ttl={max(0, math.ceil(left))}"
        if self.kind == "rechecked":
            return "hit; detail=rechecked"
        if self.kind == "refused":
            return f"fwd=uri-miss; detail={self.reason}"
        if self.page is None:
            return f"fwd=bypass; detail={self.reason}"
        if self.kind == "collapsed":
            return "fwd=uri-miss; collapsed"
        found = "stale" if self.replaces_stale else "uri-miss"
        return f"fwd={found}; {'stored' if self.entry else 'detail=not-stored'}"

    def as_it_left(self) -> "Outcome":
        """Once the outer layers have had the response, which may have unshared its page."""
        if self.pending is None or self.page is None:
            return self
        judgement = self.pending.judgement
        if isinstance(judgement.record, Page):
            return self._replace(page=judgement.record)
        return self._replace(page=None, entry=None, reason=judgement.reasons[0])


def bypass(reason: str, *, counts_against_cap: bool = False) -> Outcome:
    return Outcome("bypass", reason=reason, counts_against_cap=counts_against_cap)


def rendered(
    pending: PendingResponse, stored: Entry | None = None, *, replaces_stale: bool = False
) -> Outcome:
    """For the visitor's own render. `stored` is None if nothing was written."""
    record, reasons, *_ = pending.judgement
    page = record if isinstance(record, Page) else None
    return Outcome(
        "rendered",
        page,
        stored if page else None,
        pending.render.filling,
        pending.key,
        reason=reasons[0] if reasons else "" if stored else "not-stored",
        pending=pending,
        replaces_stale=replaces_stale,
    )
