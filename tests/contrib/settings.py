"""A site with Django's admin, statistics and a strict Content-Security-Policy."""

import os
from pathlib import Path

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS, MIDDLEWARE, TEMPLATES

ROOT_URLCONF = "tests.contrib.urls"
INSTALLED_APPS = ["django.contrib.admin", "django.contrib.staticfiles", *INSTALLED_APPS]
INSTALLED_APPS.remove("tests.tracking.library")
MIDDLEWARE = [
    "tests.contrib.urls.strict_policy",
    *MIDDLEWARE,
    "django_stampede.middleware.FlexibleCacheMiddleware",
]
TEMPLATES = [{**TEMPLATES[0], "DIRS": [Path(__file__).parent / "templates"]}]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["ADMIN_DATABASE"]}
}
CACHES = {
    "default": {
        "BACKEND": "django_stampede.cache.StampedeCache",
        "LOCATION": os.environ["REDIS_URL"],
        "STAMPEDE": {"TRACK": {}} if os.environ.get("AS_BEFORE") else {"TRACK": {}, "STATS": True},
    }
}
