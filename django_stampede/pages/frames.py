"""Walking the call stack, which alone tells who reads a request and where output is going."""

from collections.abc import Iterator
from types import FrameType

from django_stampede.hooks import private


def frames() -> Iterator[tuple[str, FrameType]]:
    """From the caller outwards, each with the name of its module."""
    frame: FrameType | None = private.current_frame(1)
    while frame:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back
