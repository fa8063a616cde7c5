"""What stands under a page's key: plain data that any serializer takes, never a pickled response.

The three types share one list, which docs/stored-format.md describes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse

from django_stampede.visitor.headers import value_of
from django_stampede.visitor.reads import EVERY
from django_stampede.visitor.visitor import Visitor, telling_cookies

# Format 2 adds three fields. A record that needs none of them is written as format 1, which the
# workers of 0.1 can share. To them, any other is a miss.
# Format 3 adds three more, for holes.
_SHAPES = ((11, 1), (14, 2), (17, 3))  # each a length and its format
# In `Page.vary`, it starts the name of a request attribute. No header's name can hold it.
ATTRIBUTE = "@"


class Audience(NamedTuple):
    """Whom a render's result is for."""

    anonymous_only: bool = False
    cookies: Sequence[str] = ()  # a visitor who has one of these is left out
    headers: Sequence[str] = ()  # and so is a request with one of these META keys
    session_keys: Sequence[str] = ()  # or these, which the engine checks, as that may block
    allows_messages: bool = False  # the render is known not to have read them

    def excludes(self, request: HttpRequest, visitor: Visitor) -> str | None:
        """Why this visitor must have a render of her own, if she must."""
        if visitor.has_messages and not self.allows_messages:
            return "messages"
        if self.anonymous_only and visitor.has_credentials and visitor.user is None:
            return "credentials"
        if self.cookies:
            carried = telling_cookies(request.COOKIES)
            if carried and (EVERY in self.cookies or not carried.isdisjoint(self.cookies)):
                return "cookie"
        if self.headers and any(value_of(request, key) is not None for key in self.headers):
            return "header"
        return None


class Page(NamedTuple):
    """A response that its audience may share."""

    audience: Audience
    vary: Sequence[str]
    variant: str  # a digest of its request's values for `vary`
    headers: Sequence[Sequence[str]]
    attributes: dict[str, object] | None
    body: str  # latin-1, as JSON has no bytes
    phrase: str | None
    pending: str = ""  # a token, until its response has left: see departure.py
    needs_visitor: bool = False  # it reads what no replay has, so it refreshes inline
    holes: str = ""  # as `Holes.dumps` gives them

    def response(self) -> HttpResponse:
        headers: Any = self.headers
        response = HttpResponse(self.body.encode("latin-1"), reason=self.phrase, headers=headers)
        if len(response.headers) > len(headers):  # Django added one that the view removed
            del response.headers["Content-Type"]
        if self.attributes:
            vars(response).update(self.attributes)
        return response


class HitForMiss(NamedTuple):
    """The page could not be stored for anyone, so its visitors need not queue."""

    reason: str
    # It rests on one render, which may have been personal. Later visitors still collapse.
    provisional: bool = False


class HitForMissOutside(NamedTuple):
    """The same for visitors outside an audience. To those inside it, this is a plain miss."""

    audience: Audience


# A visitor with credentials has rendered the page, and it could have been shared. A replay is due.
FOUND_CLEAN = HitForMiss("clean", provisional=True)
Record = Page | HitForMiss | HitForMissOutside


def to_stored(record: Record) -> list[object]:
    audience = Audience() if isinstance(record, HitForMiss) else record.audience
    vary: Sequence[str] = ()
    rest: tuple[object, ...] = "", "", False, (), None, None, None
    added = audience.headers, "", False
    if isinstance(record, Page):
        vary, added = record.vary, (audience.headers, record.pending, record.needs_visitor)
        response = record.headers, record.attributes, record.body, record.phrase
        rest = record.variant, "", False, *response
    elif isinstance(record, HitForMiss):
        rest = "", *record, (), None, None, None
    fields = [audience.anonymous_only, audience.cookies, vary, *rest]
    holes = record.holes if isinstance(record, Page) else ""
    if any(for_holes := (holes, audience.session_keys, audience.allows_messages)):
        return [3, *fields, *added, *for_holes]
    if any(added) or any(name.startswith(ATTRIBUTE) for name in vary):
        return [2, *fields, *added]
    return [1, *fields]


def from_stored(value: object) -> Record | None:
    if not (isinstance(value, list | tuple) and value and (len(value), value[0]) in _SHAPES):
        return None
    audience = Audience(value[1], value[2], *value[11:12], *value[15:])
    if value[9] is not None:
        return Page(audience, value[3], value[4], *value[7:11], *value[12:15])
    return HitForMiss(value[5], value[6]) if value[5] else HitForMissOutside(audience)


def plain_data(value: object) -> Any:
    """A response attribute in a form that every serializer gives back unchanged."""
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, dict):
        return {plain_data(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(plain_data, value))
        return items if isinstance(value, list | tuple) else sorted(items)
    if value is None or isinstance(value, bool | int):
        return value
    raise TypeError(f"{type(value).__name__} is not plain data")
