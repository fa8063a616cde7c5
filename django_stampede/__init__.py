"""Rebuild an expired cache key once, not once per request."""

from django_stampede.backends.lookup import get_cache
from django_stampede.core.entry import EntryInfo
from django_stampede.exceptions import (
    LockTimeout,
    RebuildFailed,
    RecursiveRebuild,
    StampedeError,
    WaitTimeout,
)

__all__ = [
    "EntryInfo",
    "LockTimeout",
    "RebuildFailed",
    "RecursiveRebuild",
    "StampedeError",
    "WaitTimeout",
    "get_cache",
]
