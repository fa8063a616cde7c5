"""A site's settings: with its documented recipe for us, and as its makers ship it for the peers."""

import os
from importlib import import_module
from unittest import mock

from testproject.benchmarks.real_sites.contenders import CACHALOT, LOCAL, OURS, WAGTAIL_CACHE
from tests.sites import recipe

_SITE, _CONTENDER = os.environ["BENCH_SITE"], os.environ["BENCH_CONTENDER"]
_HOUR = 3600  # so that no page goes stale during a run
_OSCAR_URLS = """
from django.apps import apps
from django.urls import include, path

urlpatterns = [
    path("i18n/", include("django.conf.urls.i18n")),
    path("", include(apps.get_app_config("oscar").urls[0])),
]
"""


def _without_the_recipe(page, settings, package=None):
    """Writes only the files that the site cannot do without."""
    pieces = [("urls.py", _OSCAR_URLS)] if page == "oscar.md" else []
    with mock.patch.object(recipe, "pieces", lambda page: pieces):
        _apply(page, settings, package)


_apply, _is_ours = recipe.apply, _CONTENDER in (OURS, LOCAL)
with mock.patch.object(recipe, "apply", _apply if _is_ours else _without_the_recipe):
    _site = import_module(f"tests.sites.{_SITE}.settings")
globals().update({name: value for name, value in vars(_site).items() if name.isupper()})

_cache = _site.CACHES["default"]
_cache["KEY_PREFIX"] = recipe.project().name
if _is_ours:
    STAMPEDE_PAGES = {"TTL": (_HOUR, 2 * _HOUR)}
    _cache["STAMPEDE"] = {}
else:
    _cache.update(BACKEND="django_redis.cache.RedisCache", TIMEOUT=_HOUR)

if _CONTENDER == LOCAL:
    _cache["STAMPEDE"]["LOCAL"] = {}
elif _CONTENDER == WAGTAIL_CACHE:
    INSTALLED_APPS = [*_site.INSTALLED_APPS, "wagtailcache"]
    MIDDLEWARE = [
        "wagtailcache.cache.UpdateCacheMiddleware",
        *_site.MIDDLEWARE,
        "wagtailcache.cache.FetchFromCacheMiddleware",
    ]
elif _CONTENDER == CACHALOT:
    INSTALLED_APPS = [*_site.INSTALLED_APPS, "cachalot"]
    # It could never hit on these: a session's query holds the time, and each view is counted.
    CACHALOT_UNCACHABLE_TABLES = ["django_migrations", "django_session", "analytics_productrecord"]
