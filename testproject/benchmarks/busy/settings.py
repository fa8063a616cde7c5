"""A site's settings, with its documented recipe."""

import os
from importlib import import_module

_SITE = os.environ["BENCH_SITE"]
_DAY = 86_400

_site = import_module(f"tests.sites.{_SITE}.settings")
globals().update({name: value for name, value in vars(_site).items() if name.isupper()})

assert "STAMPEDE" not in _site.CACHES["default"], "The recipe is to have no tracking lists."
_site.CACHES["default"]["KEY_PREFIX"] = f"busy-{_SITE}"
_site.DATABASES["default"]["CONN_MAX_AGE"] = None  # or each request would open the file again
# Only writes end a page, so the counts do not depend on the machine's speed.
_site.STAMPEDE_PAGES["TTL"] = (_DAY, 2 * _DAY)
if _SITE == "oscar_shop":
    AUTHENTICATION_BACKENDS = [
        "oscar.apps.customer.auth_backends.EmailBackend",
        "django.contrib.auth.backends.ModelBackend",
    ]
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
# The advice about each first render that makes a thumbnail would bury the tables.
LOGGING = {"version": 1, "loggers": {"django_stampede": {"level": "ERROR"}}}
