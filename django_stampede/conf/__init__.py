"""The settings, parsed and checked.

`cache.py` has a cache's `STAMPEDE`, and `pages.py` the site's `STAMPEDE_PAGES`. Each is a dataclass
whose fields name their parsers, and `load` reports every problem in one error.
"""

from django_stampede.conf.cache import REFRESH_MODES, LocalSettings, Settings, TrackSettings
from django_stampede.conf.parsing import (
    InvalidSettings,
    Jitter,
    duration,
    from_text,
    load,
    one_of,
    parse_jitter,
    seconds,
    strings,
    suggest,
    wait_limit,
)

__all__ = [
    "REFRESH_MODES",
    "InvalidSettings",
    "Jitter",
    "LocalSettings",
    "Settings",
    "TrackSettings",
    "duration",
    "from_text",
    "load",
    "one_of",
    "parse_jitter",
    "seconds",
    "strings",
    "suggest",
    "wait_limit",
]
