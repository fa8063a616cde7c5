"""A stock site. `./dev demo` and `./dev lab` set SHOP_DATABASE and REDIS_URL."""

import os
from pathlib import Path

SECRET_KEY = "for the demo only"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "testproject.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
LANGUAGE_CODE = "en"
LANGUAGES = [("en", "English"), ("de", "Deutsch")]
TIME_ZONE = "UTC"
STATIC_URL = "/static/"
LOGIN_REDIRECT_URL = LOGOUT_REDIRECT_URL = "/"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.sitemaps",
    "django.contrib.staticfiles",
    "django_stampede",
    "testproject.shop",
    "testproject.lab",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_stampede.middleware.FlexibleCacheMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.template.context_processors.i18n",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("SHOP_DATABASE", Path(__file__).parent / "shop.sqlite3"),
        # A transaction that has read cannot wait for another's write: SQLite fails it at once. So
        # each takes the write lock as it begins, and views have none around them.
        "OPTIONS": {
            "init_command": "PRAGMA journal_mode=WAL",
            "timeout": 30,
            "transaction_mode": "IMMEDIATE",
        },
    }
}

if redis_url := os.environ.get("REDIS_URL"):
    CACHES = {"default": {"BACKEND": "django_stampede.cache.StampedeCache", "LOCATION": redis_url}}
else:
    CACHES = {"default": {"BACKEND": "django_stampede.locmem.LocMemStampedeCache"}}
CACHES["default"]["STAMPEDE"] = {"TRACK": {}, "STATS": True}

# Only for the demo's row with a cap. A real site would set it on its one cache.
CAP = 2
CACHES["capped"] = {
    **CACHES["default"],
    "KEY_PREFIX": "capped",
    "STAMPEDE": {"MAX_CONCURRENT_REBUILDS": CAP},
}

STAMPEDE_PAGES = {"EXCLUDE_PATHS": [r"^/(lab|static)/"]}

# Without DEBUG, Django would only mail a server error's traceback.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
}
