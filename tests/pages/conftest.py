import pytest

from tests.support.site import Site


@pytest.fixture(params=["decorator", "middleware"])
def through(request):
    return request.param


@pytest.fixture
def site(settings, cache, through, flavour):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    return Site(settings, through, flavour == "async")
