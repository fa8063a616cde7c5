"""Which caches are told of database writes.

Those with `TRACK` are. So is the cache of FlexibleCacheMiddleware, unless it has `"TRACK": False`.
Every process must come to the same answer, also one that serves no request, so it is worked out
from the settings alone. Each save asks, so wrong settings raise nothing here.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import import_string

MIDDLEWARE = "django_stampede.middleware.FlexibleCacheMiddleware"


@cache
def tracked_aliases() -> tuple[str, ...]:
    """Call `cache_clear()` when the settings change, and once the apps are loaded."""
    pages_alias = _pages_alias()
    aliases = []
    for alias, given in settings.CACHES.items():
        stampede = given.get("STAMPEDE")
        track = stampede.get("TRACK") if isinstance(stampede, Mapping) else None
        if alias == pages_alias if track is None else track is not False:
            aliases.append(alias)
    return tuple(aliases)


def is_tracked(alias: str) -> bool:
    """Also true for an alias with the very settings of a tracked one, as they are one cache."""
    given = settings.CACHES.get(alias)
    return any(settings.CACHES.get(other) == given for other in tracked_aliases())


def _pages_alias() -> object:
    """The alias of the middleware's cache, or None if the site does not have the middleware."""
    pages = getattr(settings, "STAMPEDE_PAGES", {})
    if not (isinstance(pages, Mapping) and _has_middleware()):
        return None
    return pages.get("CACHE", "default")


def _has_middleware() -> bool:
    stack = list(settings.MIDDLEWARE or ())
    if MIDDLEWARE in stack:
        return True
    if not apps.models_ready:  # too early to import the project's middleware
        return False
    # A subclass has to come last, unless the check for that is silenced. Import no more than that.
    may_be_anywhere = "stampede.E007" in settings.SILENCED_SYSTEM_CHECKS
    return any(map(_is_our_subclass, stack if may_be_anywhere else stack[-1:]))


def _is_our_subclass(path: str) -> bool:
    with suppress(Exception):  # Django reports this when it loads the middleware
        bases = import_string(path).__mro__
        return any(f"{base.__module__}.{base.__qualname__}" == MIDDLEWARE for base in bases)
    return False
