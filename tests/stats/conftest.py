import pytest

from tests.pages.conftest import site, through  # noqa: F401


@pytest.fixture
def cache(configure):
    return configure(STATS=True)
