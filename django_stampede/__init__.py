"""Rebuild an expired cache key once, not once per request."""

from django_stampede.backends.aliases import get_cache
from django_stampede.core.capture import add_tags, expires_at
from django_stampede.core.entry import EntryInfo
from django_stampede.decorators import cache_exempt, cache_flexible
from django_stampede.exceptions import (
    LockTimeout,
    RebuildFailed,
    RecursiveRebuild,
    StampedeError,
    WaitTimeout,
)
from django_stampede.functions import memoize
from django_stampede.holes.calls import aon_each_visit, on_each_visit
from django_stampede.ops.warm.registry import warmer
from django_stampede.pages.invalidation import (
    ainvalidate_fragment,
    ainvalidate_pages,
    ainvalidate_url,
    invalidate_fragment,
    invalidate_pages,
    invalidate_url,
)
from django_stampede.tracking.api import atables_changed, depends_on, tables_changed, untracked

__all__ = [
    "EntryInfo",
    "LockTimeout",
    "RebuildFailed",
    "RecursiveRebuild",
    "StampedeError",
    "WaitTimeout",
    "add_tags",
    "ainvalidate_fragment",
    "ainvalidate_pages",
    "ainvalidate_url",
    "aon_each_visit",
    "atables_changed",
    "cache_exempt",
    "cache_flexible",
    "depends_on",
    "expires_at",
    "get_cache",
    "invalidate_fragment",
    "invalidate_pages",
    "invalidate_url",
    "memoize",
    "on_each_visit",
    "tables_changed",
    "untracked",
    "warmer",
]
