from copy import deepcopy

import pytest

from tests.support.site import Site


@pytest.fixture
def through():
    return "middleware"


@pytest.fixture
def site(settings, cache, db, through):
    return Site(settings, through, False)


@pytest.fixture
def templates(settings, tmp_path):
    """Takes sources by name, without the ".html". They are the project's own."""

    def write(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.html").write_text(source)

    engine = deepcopy(settings.TEMPLATES[0])
    engine["OPTIONS"]["builtins"] = ["django_stampede.templatetags.stampede"]
    settings.TEMPLATES = [{**engine, "DIRS": [tmp_path]}]
    return write


@pytest.fixture
def no_learning(settings):
    """What the report says of a read that no hole has been made of."""
    settings.STAMPEDE_PAGES = {"LEARN_HOLES": False}
