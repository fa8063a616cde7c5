"""Entries with holes stay readable."""

import json
import sys
from pathlib import Path

import pytest
from django.contrib.auth.models import Group
from django.shortcuts import render

from django_stampede import cache_flexible, on_each_visit
from django_stampede.holes.stored import Holes, NodeHole
from tests.support.callers import Loader
from tests.support.holes import TOKENS, install
from tests.support.site import View, is_hit

FIXTURE = Path(__file__).parent.parent / "fixtures" / "holes-format-3.json"
TEMPLATES = {
    "base.html": "{% block a %}{{ user }}{% endblock %}",
    "page.html": (
        "{% extends 'base.html' %}{% block a %}{% cache_flexible None None side %}{{ load }} "
        "{% nocache g %}{{ g }} {{ block.super }}{% endnocache %} {{ csrf_token }}"
        "{% endcache_flexible %}{{ request.session.theme }}{% endblock %}"
    ),
}


def remember(request, response, group):
    response.set_cookie("seen", group.name)


@pytest.fixture
def view(site, settings, configure):
    settings.STAMPEDE_PAGES = {"RELEASE": ""}
    configure(params={"KEY_PREFIX": "h3"})
    install(settings, TEMPLATES)
    group, load = Group.objects.create(pk=7, name="cooks"), Loader("süß")

    def page(request):
        response = render(request, "page.html", {"g": group, "load": load})
        on_each_visit(request, response, remember, group)
        return response

    view = View(page)
    site.route(cache_flexible(None)(view))
    view.load = load
    return view


def test_what_format_3_stored_still_opens(site, view, server, monkeypatch):
    # The stored call names its function by the module that it was in then.
    monkeypatch.setitem(sys.modules, "tests.holes.test_format", sys.modules[__name__])
    for key, raw in json.loads(FIXTURE.read_text()).items():
        server.set(key, bytes.fromhex(raw))
    hit, fragment = site.visitor("ann").get(), site.visitor("bob").request("post")
    assert is_hit(hit) and hit.cookies["seen"].value == "cooks"
    shown = [TOKENS.sub("token", answer.text) for answer in (hit, fragment)]
    assert (shown, view.load.runs) == (["süß cooks ann token", "süß cooks bob token"], 0)


def test_to_a_worker_of_0_2_a_tag_is_a_call_of_a_function_that_is_gone():
    hole = NodeHole("django", ["a", "b"], 0, None, {}, ("x",), True, None, None, "en", None)
    text = Holes([(0, hole)]).dumps()
    places, ((module, _, _),) = json.loads(text)
    assert (places, module) == ([], "")
    assert Holes.loads(text).places == [(0, hole._replace(loops=[]))]


def test_tokens_alone_are_stored_as_0_2_stored_them():
    assert Holes([(3, "csrf")]).dumps() == '[[[3,"csrf"]],[]]'
