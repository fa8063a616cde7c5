"""Noticing that a shared render wrote to the database."""

import re
from collections.abc import Callable
from typing import Any

from django.db import connections

from django_stampede.holes.recording import open_recordings

_VERBS = r"(?:INSERT|UPDATE|DELETE|MERGE|REPLACE|CALL|TRUNCATE)\b"
# After any comments; or inside a WITH.
_WRITE = re.compile(
    rf"(?:\s|/\*.*?\*/|--[^\n]*\n)*+(?:{_VERBS}|WITH\b.*[()]\s*{_VERBS})", re.I | re.S
)


def _note_writes(execute: Callable[..., Any], sql: object, *rest: object) -> Any:
    if (recordings := open_recordings()) and _WRITE.match(str(sql)):
        for recording in recordings:
            recording.has_written = True
    return execute(sql, *rest)


def watch_connections() -> None:
    """Those of this thread, from now on."""
    for connection in connections.all():
        if _note_writes not in connection.execute_wrappers:
            # First, because the end of someone's execute_wrapper() block removes the last.
            connection.execute_wrappers.insert(0, _note_writes)
