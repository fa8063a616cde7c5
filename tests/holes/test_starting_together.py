"""Threads that start together each make an engine and loaders, of which Django keeps the last."""

from itertools import cycle

import pytest
from django.template import Engine, engines
from django.template.backends.django import Template
from django.template.loader import get_template
from django.template.response import TemplateResponse

from tests.support.callers import Loader
from tests.support.holes import install
from tests.support.site import is_hit

HOLE = "{% nocache %}<{{ user }}{{ block.super }}>{% endnocache %}"
BASE = {"page.html": "{{ load }}{% block b %}!{% endblock %}"}
PAGES = {
    "plain": [{"page.html": "{{ load }}{% nocache %}<{{ user }}!>{% endnocache %}"}],
    "extending": [
        {"page.html": '{% extends "base.html" %}{% block b %}' + HOLE + "{% endblock %}"},
        {"base.html": BASE["page.html"]},
    ],
    "overriding": [
        {"page.html": '{% extends "page.html" %}{% block b %}' + HOLE + "{% endblock %}"},
        BASE,
    ],
}


def replace_loaders(settings):
    del engines["django"].engine.template_loaders


def replace_engine(settings):
    settings.TEMPLATES = [*settings.TEMPLATES]


@pytest.mark.parametrize(
    ("page", "replace"),
    [
        *((page, replace_engine) for page in PAGES),
        ("plain", replace_loaders),
        ("extending", replace_loaders),
    ],
)
def test_a_template_from_a_replaced_one_is_shared(each_site, settings, page, replace):
    install(settings, *PAGES[page])
    template, load = get_template("page.html"), Loader("x")
    replace(settings)
    each_site.cached(lambda request: TemplateResponse(request, template, {"load": load}))
    assert each_site.get().text == "x<AnonymousUser!>"
    assert is_hit(hit := each_site.visitor("ann").get())
    assert (hit.text, load.runs) == ("x<ann!>", 1)


def test_a_replaced_loader_is_not_taken_for_one_that_overrides_it(each_site, settings):
    page = "{% block b %}{% nocache %}<{{ user }}{{ block.super }}>{% endnocache %}{% endblock %}"
    base = '{% extends "base.html" %}'
    install(
        settings,
        {"page.html": '{% extends "page.html" %}{% block b %}({{ block.super }}){% endblock %}'},
        {"page.html": base + page, **PAGES["extending"][1]},
    )
    engine = engines["django"].engine
    overridden = engine.template_loaders[0].loaders[1].get_template("page.html")
    template = Template(overridden, engines["django"])
    replace_loaders(settings)
    each_site.cached(lambda request: TemplateResponse(request, template))
    each_site.get()
    assert is_hit(hit := each_site.visitor("ann").get()) and hit.text == "<ann!>"


def test_an_engine_with_other_options_is_not_taken_for_the_sites(each_site, settings):
    install(settings, {"page.html": "{% nocache %}<{{ user }}{{ unknown }}>{% endnocache %}"})
    template = get_template("page.html")
    template.template.engine.string_if_invalid = "?"
    replace_engine(settings)
    each_site.cached(lambda request: TemplateResponse(request, template))
    each_site.get()
    assert each_site.visitor("ann").get().text == "<ann?>"


def test_loaders_replaced_during_a_search_are_not_misled(each_site, settings, monkeypatch):
    base = {"page.html": "{% nocache %}<{{ user }}>{% endnocache %}{% block b %}{% endblock %}"}
    child = '{% extends "page.html" %}{% block b %}{{ block.super }}x{% endblock %}'
    install(settings, {"page.html": child}, base)
    each_site.cached(lambda request: TemplateResponse(request, "page.html"))
    each_site.get()
    engine = engines["django"].engine
    # From now on, each look at the engine finds another thread's loaders.
    made = cycle([engine.get_template_loaders(engine.loaders) for _ in range(2)])
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "template_loaders", property(lambda engine: next(made)))
        assert is_hit(each_site.visitor("ann").get())
    for _ in range(2):
        engine.template_loaders = next(made)
        assert get_template("page.html").render({}) == "<>x"
