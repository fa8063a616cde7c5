"""Writing a command's output."""

import os
from contextlib import suppress

from django.core.management.base import OutputWrapper

from django_stampede.hooks import private


def write(out: OutputWrapper, text: str) -> None:
    """Neither a key that the terminal cannot show nor a reader who has gone may end the run."""
    encoding = getattr(out, "encoding", None) or "utf-8"
    try:
        out.write(text.encode(encoding, "backslashreplace").decode(encoding))
        out.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        with open(os.devnull, "w") as nowhere, suppress(OSError):
            os.dup2(nowhere.fileno(), private.raw_stream(out).fileno())
