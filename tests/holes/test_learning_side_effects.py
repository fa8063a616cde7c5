"""A hit runs holes without their view and after the shared part. No page may differ for that."""

import django
import pytest
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse, QueryDict
from django.shortcuts import render
from django.utils import timezone, translation
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy

from django_stampede.testing import capture_refreshes
from tests.support import personal_tags
from tests.support.learning import Person, serve, set_up
from tests.support.site import is_hit

MEMBERS = "{% if user.is_authenticated %}@{% endif %}"


def for_members(source):
    return MEMBERS.replace("@", source)


def visit_in_turn(site):
    """The guest comes first, so the holes are learned before a member has shown what they do."""
    people = [Person(site, "guest", is_member=False), Person(site, "ann"), Person(site, "bob")]
    people[0].confide("so that the page needs holes")
    people[0].hits(2)
    return [person.hits(2) for person in (*people[1:], *people)][-1]


class Offer:
    discount = 0

    def __init__(self, request):
        self.request = request


FREE = {"name": "free"}


def with_state(get_response):
    def middleware(request):
        request.crumbs = ["home"]
        request.layout = "wide"
        request.offer = Offer(request)
        request.plan = {"name": "pro"} if request.user.is_authenticated else FREE
        with timezone.override("UTC"):
            response = get_response(request)
        vars(personal_tags.local).clear()
        return response

    return middleware


def serve_after(site, prepare, source, processors=()):
    def view(request):
        prepare(request)
        return render(request, "page.html", {"free": FREE})

    site.outer(with_state)
    set_up(site, {"page.html": "{{ request.session.secret }}" + source}, processors)
    site.cached(view)


def setting(name, value):
    return lambda request: setattr(request, name, value)


@pytest.mark.parametrize(
    ("prepare", "shown"),
    [
        (lambda request: delattr(request, "layout"), "layout"),
        (lambda request: request.META.update(SECTION="news"), "META.SECTION"),
        (setting("GET", QueryDict("sort=name")), "GET.sort"),
        (setting("user", AnonymousUser()), "user"),
    ],
)
def test_a_hole_sees_the_request_as_the_view_left_it(site, prepare, shown):
    source = "{% if request.session.keys %}{{ request.@ }}{% endif %}"
    serve_after(site, prepare, source.replace("@", shown))
    visit_in_turn(site)


def test_what_the_view_puts_on_the_request_is_stored_if_it_is_plain(site):
    def prepare(request):
        request.crumbs.append("news")
        request.current_app = "shop"

    serve_after(site, prepare, for_members("{{ request.crumbs }}{{ request.current_app }}"))
    assert visit_in_turn(site) == [True, True]


@pytest.mark.parametrize(
    "source",
    [
        "{% put request 'section' 'sport' %}" + for_members("{{ request.section }}"),
        "{% put request 'layout' 'narrow' %}" + for_members("{{ request.layout }}"),
        "{% append request.crumbs %}" + for_members("{{ request.crumbs }}"),
        "{% once %}" + for_members("{% once %}"),
        for_members("{% once %}") + "{% once %}",
        for_members("{% put request 'section' 'sport' %}") + "{{ request.section }}",
        for_members("{% append request.crumbs %}") + "{{ request.crumbs }}",
        for_members("{% put request.offer 'discount' 5 %}") + "{{ request.offer.discount }}",
        for_members("{% activate_zone %}") + "{% now 'e' %}",
        for_members("{% activate_language %}") + "{% translate 'Yes' %}",
    ],
)
def test_a_hole_and_the_shared_part_may_change_what_the_other_sees(site, source):
    serve_after(site, setting("section", "news"), source)
    visit_in_turn(site)


@pytest.mark.parametrize("tag", ["{% once %}", "{% now 'e' %}{% activate_zone %}"])
def test_a_hit_that_is_given_up_leaves_nothing_behind(site, tag):
    serve_after(site, id, for_members(tag + "{% for_members 'free' %}"))
    visit_in_turn(site)


def test_a_value_of_the_views_may_be_one_that_guests_have_on_their_request(site):
    serve_after(site, id, for_members("{{ free.name }}"))
    assert visit_in_turn(site) == [True, True]


def test_a_processor_may_activate_a_zone_for_members(site):
    serve_after(site, id, "{% now 'e' %}", processors=["members_zone"])
    visit_in_turn(site)


def test_a_hole_and_the_shared_part_get_the_same_value_from_a_processor(site):
    serve(site, "{{ element_id }} " + for_members("{{ element_id }}"), processors=["element_id"])
    member = site.visitor("ann")
    with capture_refreshes():
        responses = [member.get()]
    responses += member.get(), member.get()
    assert is_hit(responses[-1])
    assert [len(each.text.split()) for each in responses] == [2, 2, 2]
    assert [len(set(each.text.split())) for each in responses] == [1, 1, 1]


def test_a_processor_runs_in_the_language_that_the_view_renders_in(site):
    def view(request):
        with translation.override("de"):
            return render(request, "page.html")

    set_up(site, {"page.html": "{{ request.session.secret }}{{ answer }}"}, ["answer"])
    site.cached(view)
    visit_in_turn(site)


@pytest.mark.parametrize(
    "source", ["{{ safe }}", "{% language 'de' %}{{ yes }}{% endlanguage %}", "{{ yes }}"]
)
def test_a_lazy_text_prints_as_it_would_in_place(site, source):
    context = {"safe": mark_safe(gettext_lazy("<b>")), "yes": gettext_lazy("Yes")}
    serve(site, "{{ request.session.secret }}" + for_members(source), context.copy)
    assert visit_in_turn(site) == [source == "{{ yes }}"] * 2


def test_a_view_may_catch_what_a_hole_raises(site):
    def view(request):
        try:
            return render(request, "page.html")
        except PermissionDenied:
            return HttpResponse("Guests only")

    set_up(site, {"page.html": "{{ request.session.secret }}" + for_members("{% refuse %}")})
    site.cached(view)
    visit_in_turn(site)


@pytest.mark.skipif(django.VERSION < (6, 0), reason="Partials are new in Django 6.0")
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("page.html#part", ""),
        ("page.html", "{% partial part %}{% partial part %}"),
        ("page.html", "{% include 'page.html#part' %}"),
        ("page.html", for_members("{% partial part %}")),
    ],
)
def test_partials(site, name, use):
    part = "{% partialdef part %}{{ n }}{{ user }}{% cycle 1 2 %}{% endpartialdef %}"
    set_up(site, {"page.html": part + use})
    site.cached(lambda request: render(request, name, {"n": "p"}))
    assert visit_in_turn(site) == [name == "page.html"] * 2


@pytest.mark.parametrize(
    ("source", "processors"), [("", ["preferences"]), (for_members("{% keep_name %}"), [])]
)
def test_a_personal_part_may_set_a_thread_local_for_the_rest(site, source, processors):
    serve_after(site, id, source + "{% kept %}", processors)
    visit_in_turn(site)
