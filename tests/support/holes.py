"""Pages made of named templates, which a hole needs in order to be found again."""

import re
from copy import deepcopy

from django.shortcuts import render

from tests.support.site import View, is_hit

TOKENS = re.compile(r"\b[a-zA-Z0-9]{64}\b")
SHARED = [False, True, True, True]
NOT_SHARED = [False] * 4


def install(settings, *layers, processors=()):
    """Each layer is a dict of name to source. An earlier one overrides a later one."""
    engine = deepcopy(settings.TEMPLATES[0])
    loaders = [("django.template.loaders.locmem.Loader", layer) for layer in layers]
    engine["APP_DIRS"] = False
    engine["OPTIONS"]["loaders"] = [("django.template.loaders.cached.Loader", loaders)]
    engine["OPTIONS"]["builtins"] = [
        "django_stampede.templatetags.stampede",
        "tests.support.tags",
        *(f"django.templatetags.{name}" for name in ("cache", "i18n", "l10n", "tz")),
    ]
    engine["OPTIONS"]["context_processors"] += processors
    settings.TEMPLATES = [engine, *settings.TEMPLATES[1:]]


def page_from(site, source, context=None, others=None, **options):
    """Serves `source` at /page/, and gives the view, which counts its renders."""
    install(site.settings, {"page.html": source, **(others or {})})
    view = View(lambda request: render(request, "page.html", context))
    site.cached(lambda request: view(request), **options)
    return view


def without_tags(source):
    """The template that it would be with no holes and no fragments."""
    return re.sub(r"{% (end)?(nocache|cache_flexible)\b.*?%}", "", source)


def hits_of(site, source, expected, context=dict, others=None, visits=4):
    """Which visits were hits. Each must get `expected`. `context` is called for each render."""
    install(site.settings, {"page.html": source, **(others or {})})
    site.cached(lambda request: render(request, "page.html", context()))
    answers = [site.get() for _ in range(visits)]
    assert [answer.text for answer in answers] == [expected] * visits
    return [is_hit(answer) for answer in answers]


def error_of(response):
    assert response.status_code == 500
    return str(response.exc_info[1])
