"""On random templates with holes, each visitor gets what they would get with no cache."""

import copy
import datetime as dt
import random
import re

import pytest
from django.contrib import messages
from django.contrib.auth.models import Group
from django.core import mail
from django.db.models import TextChoices, Value
from django.http import HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.templatetags.tz import do_timezone

from django_stampede import invalidate_url
from django_stampede.hooks import private
from django_stampede.testing import capture_refreshes
from tests.support.callers import results, together
from tests.support.holes import TOKENS, install, without_tags
from tests.support.site import is_hit

PAGES = 10
MARKER = re.compile(r"\d{20,}")
PERSONAL = [
    "{{ user }}",
    "{{ request.session.secret }}",
    "{{ request.COOKIES.secret }}",
    "{{ request.META.HTTP_X_VISITOR|upper }}",
    "{% for message in messages %}{{ message }}{% endfor %}",
]
# What a hole takes from around it. Only `n` is ever named.
OF_THE_PAGE = [
    "{% cycle 'a' 'b' 'c' %}",
    "{% ifchanged n %}+{% else %}={% endifchanged %}",
    "{{ forloop.counter }}{{ forloop.parentloop.last }}",
    "{{ row.rank }}{{ row.name }}",
    "{{ size.label }}",
    "{{ at|date:'H' }}",
    "{% look_up 'size' %}",
    "{{ numbers|length }}",
]


def context_of_view(has_row):
    row = None
    if has_row:
        row = Group.objects.annotate(rank=Value(7)).get()
        row.name = "unsaved"
    at = do_timezone(dt.datetime(2026, 1, 1, tzinfo=dt.UTC), "Asia/Tokyo")
    return {"n": "p", "row": row, "size": Size.SMALL, "at": at, "numbers": range(3)}


class Size(TextChoices):
    SMALL = "s", "Small"


def is_reference(request):
    return "HTTP_X_REFERENCE" in request.META


class Templates:
    """Draws them. Every part may use `n`, so holes name it and fragments vary on it."""

    def __init__(self, chance):
        self.chance, self.sources, self._count = chance, {}, 0

    def _name(self):
        self._count += 1
        return f"t{self._count}"

    def named(self, source):
        self.sources[name := self._name()] = source
        return name

    def part(self, depth, where):
        """`where` is the nearest of "page", "fragment" and "hole" around it."""
        roll = self.chance.random()
        if depth == 0:
            if roll < {"page": 0.04, "fragment": 0, "hole": 0.4}[where]:
                return self.chance.choice(PERSONAL)
            if roll > 0.9:
                return " {{ csrf_token }} "
            if where == "hole" and roll > 0.4:
                return "".join(self.chance.sample(OF_THE_PAGE, 2))
            return self.chance.choice(["{{ n }}", "<b>", "é"])
        wraps = [self.hole] * 4 + [self.loop, self.include, self.blocks, self.fragment] * 2
        if roll < 0.08:
            wraps = [self.filtered, self.rendered_by_a_call]
        return " ".join(
            self.chance.choice(wraps)(depth - 1, where) for _ in range(1 + (roll > 0.5))
        )

    def hole(self, depth, where):
        return f"{{% nocache n %}}{self.part(depth, 'hole')}{{% endnocache %}}"

    def loop(self, depth, where):
        return f"{{% for n in 'xy' %}}{self.part(depth, where)}{{% endfor %}}"

    def include(self, depth, where):
        return f"{{% include '{self.named(self.part(depth, where))}' %}}"

    def fragment(self, depth, where):
        inside = self.part(depth, "fragment")
        return f"{{% cache_flexible 60 600 {self._name()} n %}}{inside}{{% endcache_flexible %}}"

    def filtered(self, depth, where):
        self.has_filter = True  # an error, wherever the hole is deferred
        return f"{{% filter cut:'~' %}}{self.hole(depth, where)}{{% endfilter %}}"

    def blocks(self, depth, where):
        child = "({{ block.super }})"
        if self.chance.random() < 0.5:
            child, where = f"{{% nocache n %}}{child}{{% endnocache %}}", "hole"
        base = self.named(f"{{% block b %}}{self.part(depth, where)}{{% endblock %}}")
        name = self.named(f"{{% extends '{base}' %}}{{% block b %}}{child}{{% endblock %}}")
        return f"{{% include '{name}' %}}"

    def rendered_by_a_call(self, depth, where):
        return f"{{{{ elsewhere.{self.named(self.hole(depth, where))} }}}}"


class Elsewhere:
    def __init__(self, request):
        self._request = request

    def __getitem__(self, name):
        return render_to_string(name, {"n": "e"}, self._request)


def elsewhere(request):
    return {"elsewhere": Elsewhere(request)}


def confide(request):
    request.session["secret"] = request.POST["secret"]
    messages.info(request, request.POST["secret"])
    return HttpResponse()


def build_site(site, chance):
    templates, site.misusing = Templates(chance), set()

    def view_of(page, letter, has_row, using=None):
        def view(request):
            if letter:
                text = render_to_string(letter, {"n": "m"}, request)
                mail.send_mail(request.META.get("HTTP_X_VISITOR", ""), text, None, ["a@b.example"])
            return render(request, page, context_of_view(has_row), using=using)

        return view

    for n in range(PAGES):
        letter = templates.named(templates.hole(1, "page")) if n == 1 else None
        templates.has_filter = False
        # The first page is asked for by other threads, which do not see this test's rows.
        page = templates.named(templates.part(3, "page"))
        site.cached(view_of(page, letter, n > 0), f"{n}/")
        site.route(view_of(page, letter, n > 0, "plain"), f"plain/{n}/")
        site.misusing |= {f"/{n}/"} if templates.has_filter else set()
    site.route(confide, "confide/")
    # The reference has the same templates without our tags, in an engine of its own.
    plain = {name: without_tags(source) for name, source in templates.sources.items()}
    install(site.settings, plain, processors=[f"{__name__}.elsewhere"])
    reference = {**site.settings.TEMPLATES[0], "NAME": "plain"}
    install(site.settings, templates.sources)
    site.settings.TEMPLATES = [*site.settings.TEMPLATES, reference]


class Person:
    def __init__(self, site, chance, n):
        self.site, self.secret = site, f"s3c{n}"
        cookies = {"secret": self.secret, "csrftoken": self.secret.ljust(32, "x")}
        carried = {name: value for name, value in cookies.items() if chance.random() < 0.5}
        self.browser = site.visitor(self.secret if n < 3 else None, **carried)

    def check(self, url):
        twin = self.site.visitor()
        twin.client.cookies = copy.deepcopy(self.browser.client.cookies)
        expected = twin.get(f"/plain{url}", x_visitor=self.secret, x_reference="1")
        response = self.browser.get(url, x_visitor=self.secret)
        assert not MARKER.search(response.text)
        if response.status_code >= 500 and url in self.site.misusing:
            return False
        assert TOKENS.sub("token", response.text) == TOKENS.sub("token", expected.text)
        for token in TOKENS.findall(response.text):
            assert private.unmask_csrf_token(token) == response.cookies["csrftoken"].value
        return is_hit(response)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_each_response_is_that_of_the_uncached_site(each_site, settings, seed):
    settings.STAMPEDE_PAGES = {"BYPASS_IF": [f"{__name__}.is_reference"]}
    chance = random.Random(f"{seed} {each_site.through} {each_site.is_async}")
    build_site(each_site, chance)
    people = [Person(each_site, chance, n) for n in range(6)]
    # Those without a session: other threads do not see this test's users.
    burst = iter(people[3:])
    results(together(3, lambda: next(burst).check("/0/")))
    Group.objects.create(pk=1, name="saved")
    hits = 0
    for _ in range(40):
        person, url, roll = chance.choice(people), f"/{chance.randrange(PAGES)}/", chance.random()
        if roll < 0.1:
            person.browser.request("post", "/confide/", data={"secret": person.secret})
        elif roll < 0.25:
            invalidate_url(url, soft=chance.random() < 0.5)
        with capture_refreshes():
            hits += person.check(url)
    assert hits > 1
    for letter in mail.outbox:
        assert not MARKER.search(letter.body)
        assert set(re.findall(r"s3c\d", letter.body.lower())) <= {letter.subject}
