"""What a test has another process do. It is imported there before Django is set up."""

from django.conf import settings
from django.test import override_settings

from django_stampede import tables_changed
from django_stampede.conf.tracking import MIDDLEWARE


def report_a_write(cache):
    with override_settings(MIDDLEWARE=[*settings.MIDDLEWARE, MIDDLEWARE]):
        tables_changed("library.Author")


def call(cache, method, *args):
    return getattr(cache, method)(*args)
