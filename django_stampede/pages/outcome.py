"""What became of a request for a page. `Cache-Status`, events and warming all read this."""

import math
import time
from typing import TYPE_CHECKING, Literal, NamedTuple

from django.http import HttpResponseBase

from django_stampede.core.entry import Entry
from django_stampede.core.lookup import Hit, Stale
from django_stampede.holes.filling import Filling
from django_stampede.pages.record import Page

if TYPE_CHECKING:
    from django_stampede.pages.departure import Departure


class Served(NamedTuple):
    """The page was in the cache."""

    page: Page
    hit: Hit
    key: str
    filling: Filling | None

    def cache_status(self) -> str:
        left = self.hit.entry.fresh_until - time.time()
        if type(self.hit) is Stale:
            return f"hit; ttl={math.floor(min(left, -1))}"
        return "hit" if left == math.inf else f"hit; ttl={max(0, math.ceil(left))}"


class Awaited(NamedTuple):
    """The visitor waited for another's render ("collapsed"), or for a replay of hers ("stored")."""

    page: Page
    entry: Entry
    how: Literal["collapsed", "stored"]
    key: str
    filling: Filling | None

    def cache_status(self) -> str:
        return f"fwd=uri-miss; {self.how}"


class Rendered(NamedTuple):
    """The visitor's own request was rendered for the cache."""

    result: HttpResponseBase | Exception
    found: Literal["uri-miss", "stale"]
    page: Page | None  # None if it cannot be shared
    stored: Entry | None
    reason: str  # why no page was stored
    departure: "Departure | None" = None  # None if the view raised
    filling: Filling | None = None

    def cache_status(self) -> str:
        if self.page is None:
            return Bypassed(self.reason).cache_status()
        return f"fwd={self.found}; {'stored' if self.stored else 'detail=not-stored'}"


class Bypassed(NamedTuple):
    """The view is still to be run, and the cache takes no part."""

    reason: str
    is_for_want_of_a_page: bool = False  # a warm cache might have spared it, so the cap counts it

    def cache_status(self) -> str:
        return f"fwd=bypass; detail={self.reason}"


class Refused(NamedTuple):
    """There is no page, and one more render would only add to the database's trouble."""

    reason: Literal["failing", "overloaded"]

    def cache_status(self) -> str:
        return f"fwd=uri-miss; detail={self.reason}"


Outcome = Served | Awaited | Rendered | Bypassed | Refused
