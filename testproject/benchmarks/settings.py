import os
from importlib.util import find_spec
from pathlib import Path

URL = os.environ["BENCH_REDIS_URL"]
OURS = {"BACKEND": "django_stampede.cache.StampedeCache", "LOCATION": URL}

SECRET_KEY = "benchmarks"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "testproject.benchmarks.site"
INSTALLED_APPS = ["django.contrib.contenttypes", "cacheops", "django_stampede"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [Path(__file__).parent / "templates"],
    }
]
CACHES = {
    "default": OURS,
    "local": {**OURS, "KEY_PREFIX": "local", "STAMPEDE": {"LOCAL": {}}},
    "django-redis": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": URL},
}
if find_spec("django_vcache"):  # it needs Python 3.12
    CACHES["vcache"] = {
        "BACKEND": "django_vcache.backend.ValkeyCache",
        "LOCATION": URL,
        "OPTIONS": {"COMPRESS_MIN_LEN": 10**9},
    }
CACHEOPS_REDIS = URL
CACHEOPS = {"contenttypes.*": {"timeout": 600}}
