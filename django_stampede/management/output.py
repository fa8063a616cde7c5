"""Writing a command's output."""

import os
from contextlib import suppress

from django.core.management.base import OutputWrapper

from django_stampede.hooks import private


def write(out: OutputWrapper, text: str) -> None:
    """Write a line. Neither a character that cannot be encoded nor a closed pipe ends the run."""
    encoding = getattr(out, "encoding", None) or "utf-8"
    try:
        out.write(text.encode(encoding, "backslashreplace").decode(encoding))
        out.flush()
    except BrokenPipeError:
        # The reader has gone, as in `| head`. Python flushes the stream again at exit, which
        # would print a traceback, so point the stream at the null device.
        with open(os.devnull, "w") as nowhere, suppress(OSError):
            os.dup2(nowhere.fileno(), private.raw_stream(out).fileno())
