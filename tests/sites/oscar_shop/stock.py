"""The shop as it is before the recipe, with only the app and the middleware added."""

import re
from copy import deepcopy
from pathlib import Path
from types import ModuleType

import oscar
from django.apps import apps
from django.urls import include, path
from oscar.apps.catalogue.views import ProductDetailView

from tests.sites import recipe

PROCESSOR = "oscar.apps.communication.notifications.context_processors.notifications"


def undo_the_recipe(settings, monkeypatch):
    engine = deepcopy(settings.TEMPLATES[0])
    engine["OPTIONS"]["context_processors"].remove("caching.notifications")
    engine["OPTIONS"]["context_processors"].append(PROCESSOR)
    settings.TEMPLATES = [{**engine, "DIRS": []}]
    settings.STAMPEDE_PAGES = {"LEARN_HOLES": False}  # or it would advise no written hole
    monkeypatch.setattr(apps.get_app_config("catalogue"), "detail_view", ProductDetailView)
    (urlconf := ModuleType("stock_urls")).urlpatterns = [
        path("i18n/", include("django.conf.urls.i18n")),
        path("", include(apps.get_app_config("oscar").urls[0])),
    ]
    settings.ROOT_URLCONF = urlconf


def holes_of_the_recipe():
    """Each as the name of one of Oscar's templates, and the lines of it that are inside."""
    for name, code in recipe.pieces("oscar.md"):
        if "{% nocache" not in code:
            continue
        file = name.removeprefix("Changes to ")
        source = (Path(oscar.__file__).parent / file).read_text()
        if file != name:
            patterns = [recipe.pattern_of(change) for change in code.splitlines()]
        elif block := re.search(r"{% block \w+", code):
            patterns = [rf"{re.escape(block[0])}\b.*?{{% endblock"]
        else:
            patterns = [".+"]
        for pattern in patterns:
            start, end = re.search(pattern, source, re.DOTALL).span()
            lines = range(source.count("\n", 0, start) + 1, source.count("\n", 0, end) + 2)
            yield file.removeprefix("templates/"), set(lines)
