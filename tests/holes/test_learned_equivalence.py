"""On random templates with no written hole, each visitor gets what they would get with no cache."""

import random

import pytest
from django.contrib.auth.models import Group
from django.db.models import Value
from django.shortcuts import render
from django.template.response import TemplateResponse

from django_stampede import invalidate_url
from tests.support.learning import Person, set_up
from tests.support.site import is_hit

PAGES = 10
PERSONAL = [
    "{{ user }}",
    "{% whoami %}",
    "{{ request.session.secret }}",
    "{{ request.COOKIES.secret }}",
    "{{ request.META.HTTP_X_VISITOR|upper }}",
    "{% for message in messages %}{{ message }}{% endfor %}",
    "{{ nickname }}",
    "{% whoami as x %}",
    "{% if user.is_authenticated %}{% firstof n as x %}{% endif %}",
    "{% set_for_members 'x' %}",
    "{% for_members 'n' %}",
    "{% card n %}",
    "{% flat_card %}",
    "{% count_visit %}",
    "{% tell_members %}",
    "{% ring %}",
]
# Each of these changes something for the rest of the page, or needs what cannot be stored.
AWKWARD = [
    "{% for_members 'numbers' %}",
    "{% append_for_members letters %}{{ letters }}",
    "{% append_for_members notes %}{{ notes }}",
    "{% mark_for_members row %}{{ row.mark }}",
    "{% mark_for_members request %}{{ request.mark }}",
    "{% next_for_members %}{% next_number %}",
    "{{ tickets|take }}{% if user.is_authenticated %}{{ tickets|take }}{% endif %}",
    "{% cycle 'p' 'q' as x %}",
    "{% once %}",
    "{% if request %}{% put request 'section' n %}{% endif %}",
]
PLAIN = [
    "{{ n }}",
    "{{ x }}",
    "{{ x|default:'none' }}{% look_up 'x' %}",
    "{% firstof 'shared' as x %}",
    "{{ unread }}",
    "{% look_up 'unread' %}",
    "{{ theme }}",
    "{% cycle 'a' 'b' 'c' %}",
    "{% ifchanged n %}+{% else %}={% endifchanged %}",
    "{{ forloop.counter }}{{ forloop.parentloop.last }}",
    "{{ row.rank }}{{ row.name }}",
    "{{ request.section }}",
    "{{ markup }}",
    "{% translate 'Yes' %}",
    "é",
]
IN_FRAGMENTS = [
    "{{ n }}", "{{ user }}", "{% whoami %}{{ n }}", "{{ unread }}{{ theme }}", "{{ nickname }}",
]  # fmt: skip


def context_of_view(request):
    request.section = "news"
    row = Group.objects.annotate(rank=Value(7)).get()
    return {"n": "p", "row": row, "numbers": range(3), "letters": ["a"], "markup": "<b>"}


class Templates:
    """Draws them."""

    def __init__(self, chance):
        self.chance = chance
        self.sources = {}

    def named(self, source):
        name = f"t{len(self.sources)}"
        self.sources[name] = source
        return name

    def page(self):
        return self.named(self.inheriting(3) if self.chance.random() < 0.5 else self.parts(3))

    def parts(self, depth):
        return " ".join(self.part(depth) for _ in range(self.chance.randint(1, 3)))

    def part(self, depth):
        chance = self.chance
        if depth == 0 or chance.random() < 0.35:
            return chance.choice(chance.choices([PLAIN, PERSONAL, AWKWARD], [12, 8, 1])[0])
        if chance.random() < 0.1:
            return f"{{% include '{self.named(self.inheriting(depth - 1))}' %}}"
        if chance.random() < 0.07:
            # A fragment is its author's promise that only its vary values change it.
            inside = chance.choice(IN_FRAGMENTS)
            name = self.named("")
            return f"{{% cache_flexible 60 600 {name} n %}}{inside}{{% endcache_flexible %}}"
        inside = self.parts(depth - 1)
        around = chance.choice(
            [
                "{% for n in 'xy' %}@{% endfor %}",
                "{% for n in 'xy' %}@{% endfor %}",
                "{% if n %}@{% endif %}",
                "{% if user.is_authenticated %}@{% else %}{{ n }}{% endif %}",
                "{% if x %}@{% endif %}",
                "{% with x=n %}@{% endwith %}",
                "{% with n=n|add:'w' user=n %}@{% endwith %}",
                "{% autoescape off %}@{% endautoescape %}",
                "{% language 'de' %}@{% endlanguage %}",
                "{% signed %}@{% endsigned %}",
                "{% filter upper %}@{% endfilter %}",
                "{% include '$' %}",
                "{% include '$' with n='o' only %}",
            ]
        )
        return around.replace("@", inside) if "@" in around else self._including(around, inside)

    def _including(self, tag, inside):
        return tag.replace("$", self.named(inside))

    def inheriting(self, depth):
        base = self.named(f"{self.part(0)}{{% block b %}}{self.parts(depth)}{{% endblock %}}")
        above = self.chance.choice(
            [
                "{{ block.super }}",
                "{{ block.super }}",
                "{{ block.super|length }}{{ block.super }}",
                "{% if user.is_authenticated %}{{ block.super }}{% endif %}",
            ]
        )
        return f"{{% extends '{base}' %}}{{% block b %}}{self.part(1)}({above}){{% endblock %}}"


def build_site(site, chance):
    templates = Templates(chance)

    def view_of(page, respond):
        return lambda request: respond(request, page, context_of_view(request))

    for n in range(PAGES):
        site.cached(view_of(templates.page(), chance.choice([render, TemplateResponse])), f"{n}/")
    set_up(site, templates.sources, ["helpers", *chance.sample(["unread", "theme"], 1)])
    return templates.sources


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_each_response_and_effect_is_that_of_the_uncached_site(each_site, seed):
    chance = random.Random(f"{seed} {each_site.through} {each_site.is_async}")
    Group.objects.create(name="row")
    sources = build_site(each_site, chance)
    people = [
        Person(each_site, f"v{n}", n < 2, **({"secret": f"c{n}"} if n % 2 else {}))
        for n in range(4)
    ]
    members_hits = 0
    for step in range(100):
        person = chance.choice(people)
        url = f"/{step // 10}/"
        if chance.random() < 0.15:
            person.confide(f"s{step}")
        if chance.random() < 0.03:
            invalidate_url(f"http://testserver{url}")
        try:
            members_hits += is_hit(person.get(url)) and person in people[:2]
        except AssertionError as error:
            error.add_note(f"{person.name} at {url}, step {step}, with {sources}")
            raise
    assert members_hits >= 15
