"""What stands under a page's key: plain data that any serializer takes, never a pickled response.

The three types share one list, which docs/stored-format.md describes.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from django.http import HttpResponse, JsonResponse

from django_stampede.hooks import private
from django_stampede.visitor.audience import Audience

# Among a page's attributes. Middleware tells such a response by its class.
IS_JSON = "_stampede_is_json"
# The length of the list in each format. Each later one adds fields at the end.
_SHAPES = ((11, 1), (14, 2), (17, 3))
# What the fields from index 11 on are in a list that ends before them.
_LATER_FIELDS = ((), "", False, "", (), False)


class Page(NamedTuple):
    """A response that its audience may share."""

    audience: Audience
    vary: Sequence[str]
    variant: str  # a digest of its request's values for `vary`
    headers: Sequence[Sequence[str]]
    attributes: dict[str, object] | None
    body: str  # latin-1, as JSON has no bytes
    phrase: str | None
    pending: str = ""  # a token, until its response has left: see pending.py
    needs_visitor: bool = False  # it reads what no replay has, so it refreshes inline
    holes: str = ""  # as `Holes.dumps` gives them
    # See visitor/state.py. None in a page from 0.2 or earlier, which is served as it was then.
    watched_variables: Sequence[str] | None = None
    # With learned holes, more visitors could have it: more "guests", or "members" as well.
    widens_to: Literal["", "guests", "members"] = ""

    def response(self) -> HttpResponse:
        response = HttpResponse(self.body.encode("latin-1"), "", reason=self.phrase)
        headers = private.header_store(response)
        headers.clear()
        for name, value in self.headers:
            headers[name.lower()] = name, value
        if self.attributes:
            vars(response).update(self.attributes)
            if IS_JSON in self.attributes:
                response.__class__ = JsonResponse
        return response


class HitForMiss(NamedTuple):
    """The page could not be stored for anyone, so its visitors need not queue."""

    reason: str
    # It rests on one render, which may have been personal. Later visitors still collapse.
    provisional: bool = False


class HitForMissOutside(NamedTuple):
    """The same for visitors outside an audience. To those inside it, this is a plain miss."""

    audience: Audience


# A visitor with credentials has rendered the page, and nothing stood against sharing it.
NEEDS_ANONYMOUS_RENDER = HitForMiss("clean", provisional=True)
# A render has shown that the page can be shared once its learned holes are put off.
NEEDS_HOLES = HitForMiss("learning", provisional=True)
# A replay is to replace these.
NEED_REPLAY = (NEEDS_ANONYMOUS_RENDER, NEEDS_HOLES)
_NO_PAGE = Page(Audience(), (), "", (), None, "", None)
Record = Page | HitForMiss | HitForMissOutside


def to_stored(record: Record) -> list[object]:
    audience = Audience() if isinstance(record, HitForMiss) else record.audience
    page = record if isinstance(record, Page) else _NO_PAGE
    reason, provisional = (
        record if isinstance(record, HitForMiss) else ("", page.widens_to or False)
    )
    # A page has no reason, and keeps its watched variables there, where 0.2's workers do not look.
    fifth = reason if page is _NO_PAGE else page.watched_variables
    return [
        3, audience.anonymous_only, audience.cookies, page.vary, page.variant, fifth, provisional,
        page.headers, page.attributes, None if page is _NO_PAGE else page.body, page.phrase,
        audience.headers, page.pending, page.needs_visitor,
        page.holes, audience.session_keys, audience.allows_messages,
    ]  # fmt: skip


def from_stored(value: object) -> Record | None:
    if not (isinstance(value, list | tuple) and value and (len(value), value[0]) in _SHAPES):
        return None
    fields: Any = (*value, *_LATER_FIELDS[len(value) - _SHAPES[0][0] :])
    audience = Audience(fields[1], fields[2], fields[11], fields[15], fields[16])
    if fields[9] is not None:
        watched = None if fields[5] == "" else fields[5]
        rest = *fields[3:5], *fields[7:11], *fields[12:15]
        return Page._make((audience, *rest, watched, fields[6] or ""))
    return HitForMiss(fields[5], fields[6]) if fields[5] else HitForMissOutside(audience)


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
