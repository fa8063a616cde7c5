"""Reading the call stack, which alone tells who is reading a request and where output is going."""

from collections.abc import Iterator
from types import FrameType

from django.template import Node, context_processors

from django_stampede.hooks import private

# What is read beneath one of these functions goes into a log or a decision, not into the page.
_NOT_FOR_THE_PAGE = frozenset(
    {
        ("logging", "handle"),
        ("sentry_sdk.client", "capture_event"),
        ("structlog._base", "_process_event"),
        ("django_stampede.visitor.identity", "reason_for_preview"),
    }
)
GO_BETWEENS = ("django.", "django_stampede.", "collections.", "copy.", "functools.", "asgiref.")
_DEBUG_PROCESSOR = context_processors.debug.__code__


def frames() -> Iterator[tuple[str, FrameType]]:
    """From the caller outwards, each with the name of its module."""
    frame: FrameType | None = private.current_frame(1)
    while frame:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def calling_line() -> str | None:
    """The site's line, in a template or a file, that is running now.

    None beneath logging and error reporting, whose reads do not reach the page.
    """
    line = ""
    for module, frame in frames():
        code = frame.f_code
        if (module, code.co_name) in _NOT_FOR_THE_PAGE or code is _DEBUG_PROCESSOR:
            return None
        if line:
            continue
        if not f"{module}.".startswith(GO_BETWEENS):
            line = f"{code.co_filename}:{frame.f_lineno}"
        elif code.co_name == "render_annotated":
            line = template_line(frame.f_locals["self"])
    return line or "an unknown line"


def objects_being_memoized() -> Iterator[object]:
    """The lazy objects, and the owners of cached properties, that are being evaluated now."""
    for module, frame in frames():
        if module in ("django.utils.functional", "functools"):
            variables = frame.f_locals
            owner = variables.get("instance", variables.get("self"))
            if owner is not None:
                yield owner


def template_line(node: Node) -> str:
    origin = getattr(node, "origin", None)
    return f"{origin.name}:{node.token.lineno}" if origin and node.token else ""
