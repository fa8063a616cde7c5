"""django CMS as its installation guide has it, with its own caches on, plus our two lines."""

import os

from tests.sites import recipe
from tests.sites.common import *  # noqa: F403
from tests.sites.common import MIDDLEWARE, TEMPLATES

ROOT_URLCONF = "tests.sites.cms_site.urls"
SITE_ID = 1
LANGUAGE_CODE = "en"
LANGUAGES = [("en", "English")]
CMS_CONFIRM_VERSION4 = True
CMS_TEMPLATES = [("page.html", "Page")]
INSTALLED_APPS = [
    "tests.sites.cms_site",
    *(f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "sessions", "sites")),
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "cms",
    "menus",
    "treebeard",
    "sekizai",
    "djangocms_text",
    "djangocms_versioning",
]
MIDDLEWARE += [
    "cms.middleware.user.CurrentUserMiddleware",
    "cms.middleware.page.CurrentPageMiddleware",
    "cms.middleware.toolbar.ToolbarMiddleware",
    "cms.middleware.language.LanguageCookieMiddleware",
]
TEMPLATES[0]["OPTIONS"]["context_processors"] += [
    "sekizai.context_processors.sekizai",
    "cms.context_processors.cms_settings",
]

if os.environ.get("SITE_IS_UNCACHED"):
    CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
else:
    recipe.apply("django-cms.md", globals())
