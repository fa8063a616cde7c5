"""A tracked page with a CSRF token for a hole. Every contender is behind CsrfViewMiddleware.

`cache_page` does not store a page that has a token, so its page has none.
"""

from functools import partial

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.test import override_settings

from django_stampede.hooks.private import unmask_csrf_token
from testproject.benchmarks.browser import visit
from testproject.benchmarks.measure import ROUNDS, Comparison, checked, interleave
from testproject.benchmarks.site import BODY, only_hits

FORM, SECRET = "/form/", "s" * 32
OURS = "cache_flexible, token hole and tracking"


def has_no_token(response):
    assert response.text == BODY


def has_the_token_of(secret, response):
    """Without a secret, that of the cookie that it sets."""
    assert response.text.startswith(BODY)
    token = response.text.removeprefix(BODY)
    assert unmask_csrf_token(token) == (secret or response.cookies["csrftoken"].value)


def tracked_site():
    tracked = {**settings.OURS, "KEY_PREFIX": "holes", "STAMPEDE": {"TRACK": {}}}
    return override_settings(
        CACHES={"default": tracked, "django-redis": settings.CACHES["django-redis"]},
        MIDDLEWARE=["django.middleware.csrf.CsrfViewMiddleware"],
    )


def run(server):
    call_command("migrate", "contenttypes", verbosity=0)  # the table that the page reads
    with tracked_site():
        first = partial(visit, WSGIHandler())
        again = partial(first, cookies=f"csrftoken={SECRET}")
        pairs = {
            "cache_page, with no token": (partial(again, "/cache_page/"), has_no_token),
            OURS: (partial(again, FORM), partial(has_the_token_of, SECRET)),
            "the same, with no cookie yet": (partial(first, FORM), partial(has_the_token_of, None)),
        }
        first(FORM)
        with only_hits([call for call, _ in pairs.values()]):
            samples = interleave({name: checked(*pair) for name, pair in pairs.items()}, ROUNDS)
    yield Comparison("Page hit with a CSRF token, 10 KB", "µs", samples, {OURS: 0.9})
