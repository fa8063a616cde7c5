import pytest


@pytest.fixture
def cache(configure):
    return configure(STATS=True)


@pytest.fixture
def through(flavour):
    """Counting comes after they meet, so two of the four pairs will do."""
    return "decorator" if flavour == "sync" else "middleware"
