"""Holes run after their view, and must still see what it gave its template."""

import threading
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
from asgiref.local import Local
from django.contrib.auth.models import Group
from django.shortcuts import render

from django_stampede.holes import changes
from tests.support.layers import add_layer
from tests.support.learning import Person, serve, set_up

scope = ContextVar("scope", default=None)


class ThreadScope(threading.local):
    value = None

    def get(self):
        return self.value

    def set(self, value):
        self.value = value


thread_scope = ThreadScope()


@pytest.fixture(autouse=True)
def no_leftovers():
    yield
    vars(thread_scope).clear()


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
@pytest.mark.parametrize(
    ("variable", "is_a_packages", "is_closed"),
    [
        (scope, True, True),
        (scope, True, False),
        (scope, False, False),
        (thread_scope, True, True),
        (thread_scope, False, False),
    ],
)
def test_a_hole_runs_in_the_scope_that_its_view_has_opened(
    each_site, kind, variable, is_a_packages, is_closed, monkeypatch
):
    site = each_site
    monkeypatch.setattr(changes, "_is_a_packages", lambda variable: is_a_packages)

    def view(request):
        variable.set(kind(prefix="acme"))
        try:
            return render(request, "page.html")
        finally:
            if is_closed:
                variable.set(None)

    Group.objects.bulk_create([Group(name="acme plans"), Group(name="rival plans")])
    set_up(site, {"page.html": "{% if user.is_authenticated %}{{ groups }}{% endif %}"})
    add_processor(site, scoped_groups)
    add_layer(site, lambda request: variable.set(None) and None)
    site.cached(view)
    Person(site, "ann").hits(3)


def test_a_deep_dict_that_nothing_changes_costs_no_holes(site):
    # As click keeps for the uvicorn command: a list of contexts, each with its parameters.
    stack = [SimpleNamespace(params={"log": {f"logger{n}": n for n in range(9)}})]
    serve(site, "{{ user }}")
    add_layer(site, lambda request: scope.set(stack) and None)
    assert Person(site, "ann").hits(3)[-1]


def test_the_state_of_a_deep_dict_is_that_of_its_items():
    deepest = {"prefix": "acme"}
    value = [[[deepest]]]
    before = changes.state_of(value)
    others = [(n, n) for n in range(5000)]  # they take the addresses of the items' pairs
    assert changes.state_of(value) == before
    deepest["prefix"] = others
    assert changes.state_of(value) != before


def scoped_groups(request):
    def groups():
        current = scope.get() or thread_scope.get() or {}
        prefix = (current if isinstance(current, dict) else vars(current)).get("prefix", "")
        return ", ".join(each.name for each in Group.objects.filter(name__startswith=prefix))

    return {"groups": groups}


def add_processor(site, processor):
    options = site.settings.TEMPLATES[0]["OPTIONS"]
    path = f"{__name__}.{processor.__name__}"
    options["context_processors"] = [*options["context_processors"], path]
    site.settings.TEMPLATES = list(site.settings.TEMPLATES)


def flash(request):
    return {"flash": request.session.pop("secret", "")}


def test_a_processor_runs_once_for_a_miss_with_a_written_hole(site):
    serve(site, "{% nocache %}{{ flash }}{% endnocache %}")
    add_processor(site, flash)
    ann = Person(site, "ann")
    ann.confide("saved")
    assert ann.get().text == "saved"


connections = Local()


@pytest.mark.parametrize("left", ["a connection", "an empty stack"])
def test_what_a_package_keeps_for_itself_costs_no_holes(site, left, monkeypatch):
    monkeypatch.setattr(changes, "_is_a_packages", lambda variable: True)

    def use_package():
        if left == "an empty stack":
            scope.set([])
        elif not hasattr(connections, "default"):
            connections.default = SimpleNamespace()
        return {}

    serve(site, "{{ user }}", use_package)
    assert Person(site, "ann").hits(3)[-1]
