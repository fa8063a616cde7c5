"""Holes as plain data. They say where to find code, and never hold any.

docs/stored-format.md describes the JSON.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, AnyStr, Literal, NamedTuple

from django.db.models import Model

# A value as `arguments.encode` gives it.
StoredArgument = Any
# A template's name, and a digest of its source.
TemplateSource = Sequence[str]
Token = Literal["csrf", "nonce", "nonce-js"]
_FORMAT = "2"


class CannotFill(Exception):
    """A hole cannot print what it would uncached, so its entry must not be served."""

    detail = "hole"  # for Cache-Status


class RowDeleted(CannotFill):
    detail = "deleted-row"


class Inheritance(NamedTuple):
    """Where a tag stands among the `{% block %}`s of templates that extend each other."""

    chain: Sequence[TemplateSource]  # from the child to the base
    entered: Mapping[str, int]  # by block name, how many of its versions are being rendered
    block: str | None  # the innermost of them


class LearnedHole(NamedTuple):
    """What a hole that nobody wrote has beyond a `{% nocache %}`."""

    node: str  # its name in the facts
    number: int  # among the page's learned holes
    # By variable, where a hit finds its value: with a processor, the request or an earlier hole.
    references: Mapping[str, Sequence[Any]]
    exports: Sequence[str]  # the variables that it may set for later holes
    sees_processors: bool  # False in an inclusion tag's template, for one


class LearnedPage(NamedTuple):
    """What the shared part of a page with learned holes has relied on."""

    name: str  # its template's, in the facts
    engine: str
    skipped: Sequence[str]  # the eager context processors
    looked_up: Sequence[str]  # the variables that those must not give
    withheld: Sequence[str]  # the processors' variables whose values it changed
    shared_objects: Sequence[str]  # those that it used, whose values no hole may change
    request_values: Mapping[str, StoredArgument]  # the attributes that the view set
    request_memos: Sequence[str]  # the others that were set, whose values are not stored
    attributes_read: Sequence[str]  # those of the request that no hole may set
    stateful_tags: Sequence[str]  # those that kept state, such as {% cycle %}: no hole may run one
    shared_values: Mapping[str, StoredArgument]  # the processors' that it showed, for holes to show


class NodeHole(NamedTuple):
    """One render of a `{% nocache %}` tag, or of a node that was learned to be a hole."""

    engine: str
    source: TemplateSource
    ordinal: int  # among its template's {% nocache %} tags, or if it is learned among all nodes
    inheritance: Inheritance | None
    arguments: Mapping[str, StoredArgument]
    unstored: tuple[str, ...]  # the names of the other variables around it
    autoescape: bool
    use_l10n: bool | None
    use_tz: bool | None
    language: str | None
    zone: StoredArgument
    # Holes with the same number here share the state of tags such as {% cycle %}.
    state: int | None = None
    # The {% for %} loops around it, outermost first: a number for each, `counter0`, `revcounter0`.
    loops: Sequence[Sequence[int]] = ()
    # In a fragment, the arguments that are worked out anew from the context around the fragment.
    # None if the tag does not see that context.
    outer_arguments: Sequence[str] | None = None
    learned: LearnedHole | None = None
    # The values of `unstored`. Only the render that made the hole has them.
    live_variables: Mapping[str, object] | None = None


class VisitCall(NamedTuple):
    """One use of `on_each_visit`."""

    module: str
    name: str
    arguments: Sequence[StoredArgument]

    @property
    def location(self) -> str:
        return f"{self.module}.{self.name}()"


class StoredRow(NamedTuple):
    """A model instance: which row it is, and how it differed from that row loaded again."""

    label: str
    database: str | None  # None leaves the choice to the routers
    pk: StoredArgument
    attributes: Mapping[str, StoredArgument] = {}
    # For each field among those, the value in the database that it stood in for.
    replaced: Mapping[str, StoredArgument] = {}
    related: Mapping[str, StoredArgument] = {}  # as `select_related` leaves them
    prefetched: Mapping[str, StoredArgument] = {}
    unstored: Sequence[str] = ()  # the attributes whose values could not be stored

    @property
    def differs(self) -> bool:
        return bool(self.attributes or self.related or self.prefetched or self.unstored)


class OwnRender(NamedTuple):
    """What only the render that made the holes has."""

    instances: Sequence[Model]  # one for each of the rows
    render_again: Callable[[], str] | None  # the page's template, with its holes in place


class KnownText(NamedTuple):
    """What a tag is known to print for this visitor. It is never stored."""

    text: str


HoleAt = tuple[int, NodeHole | Token | KnownText]


class Holes(NamedTuple):
    """What is left out of a shared text, by offset, and all that it takes to fill that in."""

    places: Sequence[HoleAt] = ()
    calls: Sequence[VisitCall] = ()
    rows: Sequence[StoredRow | None] = ()  # arguments name them by index

    # A page's.
    charset: str = ""  # of the response, if it has tags
    request_attributes: Sequence[str] = ()  # those that the view set, which a hit lacks
    sets_csrf_cookie: bool = False  # the view sees to that itself, as with @csrf_protect
    # A fragment's.
    exports: Sequence[str] = ()  # the variables that it sets for the template around it

    learned: LearnedPage | None = None
    own: OwnRender | None = None

    def __bool__(self) -> bool:
        return bool(self.places or self.calls or self.exports or self.learned)

    def dumps(self) -> str:
        """One string, which every serializer gives back unchanged."""
        name_lists: dict[tuple[str, ...], int] = {}  # the holes of a loop all have the same
        places: list[object] = []
        for offset, hole in self.places:
            if not isinstance(hole, NodeHole):
                places.append((offset, hole))
            else:
                index: Any = name_lists.setdefault(hole.unstored, len(name_lists))
                places.append((offset, hole._replace(unstored=index)[: -1 if hole.learned else -2]))
        extras = self[2 : -1 if self.learned else -2]
        data: list[object] = [places, self.calls]
        if name_lists or any(extras):
            # Format 1 reads this as a call of a function that is gone, which makes a miss.
            data = [[], [["", _FORMAT, [list(name_lists), *data, *extras]]]]
        return json.dumps(data, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str) -> "Holes":
        places, calls = json.loads(text)
        name_lists = None
        rows: list[Any] = []
        extras: list[Any] = []
        if calls and not calls[0][0]:
            _, version, data = calls[0]
            if version != _FORMAT:
                raise CannotFill("its holes are of an unknown format")
            name_lists, places, calls, rows, *extras = data
        holes = cls(
            [(offset, _load_hole(hole, name_lists)) for offset, hole in places],
            [VisitCall(*call) for call in calls],
            [row and StoredRow(*row) for row in rows],
            *extras,
        )
        return holes._replace(learned=LearnedPage(*holes.learned)) if holes.learned else holes


def _load_hole(fields: Any, name_lists: list[list[str]] | None) -> Any:
    if isinstance(fields, str):
        return fields
    engine, source, ordinal, inheritance, arguments, names, *rest = fields
    unstored = tuple(names if name_lists is None else name_lists[names])
    inheritance = inheritance and Inheritance(*inheritance)
    hole = NodeHole(engine, source, ordinal, inheritance, arguments, unstored, *rest)
    return hole._replace(learned=LearnedHole(*hole.learned)) if hole.learned else hole


def splice(text: AnyStr, insertions: Sequence[tuple[int, AnyStr]]) -> AnyStr:
    """`insertions` are in the order of their offsets."""
    parts: list[AnyStr] = []
    start = 0
    for offset, inserted in insertions:
        parts += text[start:offset], inserted
        start = offset
    parts.append(text[start:])
    return text[:0].join(parts)
