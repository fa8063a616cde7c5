"""Holes as plain data. They say where to find code, and never hold any."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, AnyStr, Literal, NamedTuple

# A value as `arguments.encode` gives it.
StoredArgument = Any
# A template's name, and a digest of its source.
TemplateSource = Sequence[str]
Token = Literal["csrf", "nonce", "nonce-js"]


class CannotFill(Exception):
    """What a hole refers to has changed or is gone, so its entry cannot be served."""


class Inheritance(NamedTuple):
    """Where a tag stands among the `{% block %}`s of templates that extend each other."""

    chain: Sequence[TemplateSource]  # from the child to the base
    entered: Mapping[str, int]  # by block name, how many of its versions are being rendered
    block: str | None  # the innermost of them


class NodeHole(NamedTuple):
    """One render of a `{% nocache %}` tag."""

    engine: str
    source: TemplateSource
    ordinal: int
    inheritance: Inheritance | None
    arguments: Mapping[str, StoredArgument]
    unnamed: Sequence[str]  # under DEBUG, the outer variables that it must not use
    autoescape: bool
    use_l10n: bool | None
    use_tz: bool | None
    language: str | None
    zone: StoredArgument


class VisitCall(NamedTuple):
    """One use of `on_each_visit`."""

    module: str
    name: str
    arguments: Sequence[StoredArgument]


HoleAt = tuple[int, NodeHole | Token]


class Holes(NamedTuple):
    """What is left out of a shared text, by offset, and what is called once that is filled in."""

    places: Sequence[HoleAt] = ()
    calls: Sequence[VisitCall] = ()

    def __bool__(self) -> bool:
        return bool(self.places or self.calls)

    def dumps(self) -> str:
        # One string, which every serializer gives back unchanged.
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str) -> "Holes":
        places, calls = json.loads(text)
        return cls(
            [(at, hole if isinstance(hole, str) else _block(hole)) for at, hole in places],  # type: ignore[misc]
            [VisitCall(*call) for call in calls],
        )


def _block(fields: list[Any]) -> NodeHole:
    engine, source, ordinal, inheritance, *rest = fields
    return NodeHole(engine, source, ordinal, inheritance and Inheritance(*inheritance), *rest)


def splice(text: AnyStr, insertions: Sequence[tuple[int, AnyStr]]) -> AnyStr:
    """`insertions` are in the order of their offsets."""
    parts: list[AnyStr] = []
    start = 0
    for offset, inserted in insertions:
        parts += text[start:offset], inserted
        start = offset
    parts.append(text[start:])
    return text[:0].join(parts)
