"""What a render read of its request, and where. The watch fills it in, and the rules judge it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from django.template import Node, context_processors

from django_stampede.pages.frames import frames
from django_stampede.visitor.attributes import Attribute

# In place of a name, where a whole mapping was read.
EVERY = "*"
# What is read beneath one of these functions goes into a log or a decision, not into the page.
_NOT_FOR_THE_PAGE = frozenset(
    {
        ("logging", "handle"),
        ("sentry_sdk.client", "capture_event"),
        ("structlog._base", "_process_event"),
        ("django_stampede.visitor.previews", "reason_for_preview"),
    }
)
_GO_BETWEENS = ("django.", "django_stampede.", "collections.", "functools.", "asgiref.")


class AttributeRead(NamedTuple):
    """An attribute of the request as it was before the render, and the line that read it."""

    value: Attribute
    line: str


@dataclass
class Reads:
    """Whatever was asked for counts, whether the request had it or not."""

    meta: dict[str, str] = field(default_factory=dict)  # each key's first reader; headers too
    attributes: dict[str, AttributeRead] = field(default_factory=dict)
    cookies: set[str] = field(default_factory=set)
    scope: set[str] = field(default_factory=set)
    # The attributes in which the render left plain data.
    written: set[str] = field(default_factory=set)


def reading_line() -> str | None:
    """The line of a template or a file that is reading now. None if the read does not count."""
    line = ""
    for module, frame in frames():
        code = frame.f_code
        if (module, code.co_name) in _NOT_FOR_THE_PAGE or code is context_processors.debug.__code__:
            return None
        if line:
            continue
        if not f"{module}.".startswith(_GO_BETWEENS):
            line = f"{code.co_filename}:{frame.f_lineno}"
        elif code.co_name == "render_annotated":
            line = template_line(frame.f_locals["self"])
    return line or "an unknown line"


def objects_being_memoized() -> Iterator[object]:
    """The lazy objects, and the owners of cached properties, that are being evaluated now."""
    for module, frame in frames():
        if module in ("django.utils.functional", "functools"):
            local = frame.f_locals
            if (owner := local.get("instance", local.get("self"))) is not None:
                yield owner


def template_line(node: Node) -> str:
    origin, token = getattr(node, "origin", None), node.token
    return f"{origin.name}:{token.lineno}" if origin and token else ""
