"""Reading the call stack, which alone tells who is reading a request and where output is going."""

from collections.abc import Container, Iterator
from types import CodeType, FrameType

from django.template import Node

from django_stampede.hooks import private

# What is read beneath one of these functions goes into a log or a decision, not into the page.
_NOT_FOR_THE_PAGE = frozenset(
    {
        ("logging", "handle"),
        ("sentry_sdk.client", "capture_event"),
        ("structlog._base", "_process_event"),
        ("django.template.context_processors", "debug"),
        ("django_stampede.visitor.identity", "reason_for_preview"),
    }
)
_NAMES_NOT_FOR_THE_PAGE = frozenset(name for _, name in _NOT_FOR_THE_PAGE)
# The functions that evaluate a lazy object, pass a call on to it, and work out a cached property.
_MEMOIZING = frozenset({"_setup", "inner", "__get__"})
_WATCH = "django_stampede.hooks.request"
GO_BETWEENS = ("django.", "django_stampede.", "collections.", "copy.", "functools.", "asgiref.")
# These read the request for whoever called them.
_READ_FOR_OTHERS = (
    "django_stampede.hooks.", "django_stampede.pages.proxying.",
    "django_stampede.pages.sign_readers.", "django_stampede.visitor.reads.",
    "django_stampede.visitor.watch.", "django.http.", "django.utils.", "django.core.handlers.wsgi.",
    "django.core.handlers.asgi.", "django.contrib.sessions.backends.",
    "django.contrib.messages.storage.", "collections.", "functools.",
)  # fmt: skip


def frames() -> Iterator[tuple[str, FrameType]]:
    """From the caller outwards, each with the name of its module."""
    frame: FrameType | None = private.current_frame(1)
    while frame:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def running_code() -> list[CodeType]:
    """From the caller outwards. A template's stack is deep, and this is quicker than `frames`."""
    found = []
    frame: FrameType | None = private.current_frame(1)
    while frame:
        found.append(frame.f_code)
        frame = frame.f_back
    return found


def _frames_named(names: Container[str]) -> list[FrameType]:
    found = []
    frame: FrameType | None = private.current_frame(1)
    while frame:
        if frame.f_code.co_name in names:
            found.append(frame)
        frame = frame.f_back
    return found


def calling_line() -> str | None:
    """The site's line, in a template or a file, that is running now.

    None beneath logging and error reporting, whose reads do not reach the page.
    """
    for frame in _frames_named(_NAMES_NOT_FOR_THE_PAGE):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _NOT_FOR_THE_PAGE:
            return None
    for module, frame in frames():
        code = frame.f_code
        if not f"{module}.".startswith(GO_BETWEENS):
            return f"{code.co_filename}:{frame.f_lineno}"
        line = code.co_name == "render_annotated" and template_line(frame.f_locals["self"])
        if line:
            return line
    return "an unknown line"


def reading_module() -> str:
    """The one that is reading a watched request, be it one of Django's."""
    return next((name for name, _ in frames() if not f"{name}.".startswith(_READ_FOR_OTHERS)), "?")


def module_reading_request() -> str:
    """The one that has asked the watched request's `META` or `COOKIES` for a key, if any has."""
    modules = (module for module, _ in frames())
    for module in modules:
        if module == _WATCH:
            # The language that this works out for a view need not be the active one.
            asking = (each for each in modules if not each.startswith("django.utils.translation"))
            return next((each for each in asking if each != _WATCH), "")
    return ""


def objects_being_memoized() -> Iterator[object]:
    """The lazy objects, and the owners of cached properties, that are being evaluated now."""
    for frame in _frames_named(_MEMOIZING):
        if frame.f_globals.get("__name__") in ("django.utils.functional", "functools"):
            variables = frame.f_locals
            owner = variables.get("instance", variables.get("self"))
            if owner is not None:
                yield owner


def template_line(node: Node) -> str:
    origin = getattr(node, "origin", None)
    return f"{origin.name}:{node.token.lineno}" if origin and node.token else ""
