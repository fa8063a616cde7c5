"""The cache's page in Django's admin."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from django.apps import apps
from django.conf import settings

if TYPE_CHECKING:
    from django.contrib.admin import AdminSite


def is_wanted() -> bool:
    """Only where a cache names STATS. The page's permissions shift the ids of those that are made
    after them, which would break the fixtures of a site that has asked for nothing."""
    given = (cache.get("STAMPEDE") for cache in settings.CACHES.values())
    names_stats = any(isinstance(each, Mapping) and "STATS" in each for each in given)
    return names_stats and apps.is_installed("django.contrib.admin")


def register(site: "AdminSite") -> None:
    """Put the page on an admin site, unless it is there already."""
    # Not at the top: importing the model is what makes it exist.
    from django_stampede.contrib.admin.models import Cache
    from django_stampede.contrib.admin.page import CacheAdmin

    if not site.is_registered(Cache):
        site.register(Cache, CacheAdmin)
