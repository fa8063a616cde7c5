"""The cache's page in Django's admin.

`django_stampede/admin.py` calls `register()`. The admin lists only models, so `models.py` has one
without a table, and `page.py` replaces that model's list view with ours. A GET shows
`statistics.py`'s figures and chart. A POST validates `forms.PurgeForm` and runs `ops.purge`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from django.apps import apps
from django.conf import settings

if TYPE_CHECKING:
    from django.contrib.admin import AdminSite


def is_wanted() -> bool:
    """Whether the site has the admin, and a cache whose settings mention STATS.

    The page adds two permissions, which shifts the ids of those that are created after them. That
    would break the fixtures of a site that never asked for the page.
    """
    given = (cache.get("STAMPEDE") for cache in settings.CACHES.values())
    mentions_stats = any(isinstance(each, Mapping) and "STATS" in each for each in given)
    return mentions_stats and apps.is_installed("django.contrib.admin")


def register(site: "AdminSite") -> None:
    """Put the page on an admin site, unless it is there already."""
    # Imported here, because importing the model registers it, and with it the permissions.
    from django_stampede.contrib.admin.models import Cache
    from django_stampede.contrib.admin.page import CacheAdmin

    if not site.is_registered(Cache):
        site.register(Cache, CacheAdmin)
