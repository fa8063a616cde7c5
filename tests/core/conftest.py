"""Every test in this folder runs sync and async, on each store and topology."""

import pytest

from tests.support.params import EVERY_STORE


@pytest.fixture(params=EVERY_STORE)
def deployment(request, deploy):
    return deploy(request.param)


@pytest.fixture
def configure(configure, flavoured):
    return lambda **kwargs: flavoured(configure(**kwargs))
