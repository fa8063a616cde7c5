import django
import pytest

from tests.support.site import Site


def _site(settings, through, is_async):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    if django.VERSION >= (6, 1):
        settings.MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}
    return Site(settings, through, is_async)


@pytest.fixture(params=["decorator", "middleware"])
def each_site(request, settings, cache, flavour, db):
    return _site(settings, request.param, flavour == "async")


@pytest.fixture
def site(settings, cache, db):
    """For rules that the way in makes no difference to."""
    return _site(settings, "middleware", is_async=False)


@pytest.fixture
def untracked(cache, configure):
    """For what a hit does about a write, which would otherwise have ended the page."""
    configure(TRACK=False)
