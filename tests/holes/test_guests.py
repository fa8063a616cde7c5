"""Guests are spared the learned holes that print the same for each. `Person` checks each page."""

import itertools
import threading
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Group
from django.core.cache import cache
from django.http import HttpResponse
from django.shortcuts import render

from django_stampede import invalidate_url
from django_stampede.pages import guests
from django_stampede.testing import capture_refreshes
from django_stampede.visitor import state
from tests.support.layers import add_layer
from tests.support.learning import Person, is_reference, serve, set_up
from tests.support.site import is_hit

runs = []
local = threading.local()
passed = SimpleNamespace(cookie="")  # a plain global, which no watch sees


def helpers(request):
    def count():
        if not is_reference(request):
            runs.append(request)
        return ""

    def mark():
        request.was_marked = True
        return ""

    return {
        "count": count,
        "passed": lambda: passed,
        "mark": mark,
        "mark_privately": lambda: setattr(request, "_was_marked", True),
        "leave_object": lambda: setattr(request, "widget", object()),
        "groups": Group.objects.count,
        "motto": lambda: cache.get("motto"),
    }


def page_with_hole(site, for_guests, context=()):
    """Gives a guest, after another has had a hit."""
    source = f"{{% if user.is_staff %}}{{% else %}}{{{{ count }}}}{for_guests}{{% endif %}}"
    serve(site, source, lambda: dict(context))
    options = site.settings.TEMPLATES[0]["OPTIONS"]
    options["context_processors"] = [*options["context_processors"], f"{__name__}.helpers"]
    site.settings.TEMPLATES = list(site.settings.TEMPLATES)
    assert Person(site, "ann").hits(2) == [False, True]
    assert is_hit(site.visitor().get())
    runs.clear()
    return site.visitor()


def test_later_guests_run_no_hole_and_members_do(each_site):
    site = each_site
    guest = page_with_hole(site, "Hello, {{ user }}")
    response = guest.get()
    assert (response.text, is_hit(response), runs) == ("Hello, AnonymousUser", True, [])
    assert (response["Vary"].count("Cookie"), response["Cache-Control"]) == (1, "private")
    assert Person(site, "bob").hits(1) == [True] and len(runs) == 1


@pytest.mark.parametrize(("field", "is_run"), [("pk", False), ("name", True)])
def test_a_row_counts_only_if_it_is_loaded(site, field, is_run):
    row = Group.objects.create(name="row")
    guest = page_with_hole(site, f"{{{{ row.{field} }}}}", {"row": row})
    assert (guest.get().text, len(runs)) == (str(getattr(row, field)), is_run)


def test_a_token_beside_the_hole_is_still_each_guests_own(site):
    serve(site, "{{ user }} {% csrf_token %}")
    Person(site, "ann").hits(2)
    responses = [site.visitor().get() for _ in range(3)]
    assert all(map(is_hit, responses))
    assert len({each.text for each in responses}) == 3
    assert len({each.cookies["csrftoken"].value for each in responses}) == 3


@pytest.mark.parametrize(
    "source",
    [
        "{% csrf_token %}",
        "{{ groups }}",
        "{{ motto }}",
        "{{ mark }}",
        "{{ mark_privately }}",
        "{{ leave_object }}",
        "{% count_visit %}",
        "{{ request.META.REMOTE_ADDR }}",
        "{% nocache %}{% now 'Y' %}{% endnocache %}",
        "{% cache_flexible 60 600 part %}text{% endcache_flexible %}",
    ],
)
def test_a_hole_that_uses_more_runs_for_each_guest(site, source):
    guest = page_with_hole(site, source)
    assert is_hit(guest.get()) and len(runs) == 1


def test_a_written_hole_beside_it_runs_for_each_guest(site):
    guest = page_with_hole(site, "{% endif %}{% nocache %}{{ count }}{% endnocache %}{% if 0 %}")
    assert is_hit(guest.get()) and len(runs) == 2


@pytest.mark.parametrize(
    ("source", "ask", "shown"),
    [
        ("{{ request.COOKIES.nick }}", lambda site: site.visitor(nick="own").get(), "own"),
        ("{{ request.headers.x_name }}", lambda site: site.get(x_name="own"), "own"),
        ("{{ request.headers.hx_request }}", lambda site: site.get(hx_request="own"), "own"),
        ("{{ request.get_full_path }}", lambda site: site.get("/page/?gclid=1"), "/page/?gclid=1"),
    ],
)
def test_a_guest_who_brings_what_a_hole_reads_gets_their_own(site, source, ask, shown):
    guest = page_with_hole(site, source)
    assert ask(site).text == shown
    runs.clear()
    assert guest.get().text != shown and runs == []


@pytest.mark.parametrize("secrets", ["ab", "-b"])
def test_no_guest_gets_the_csrf_cookie_of_another(site, secrets):
    serve(site, "{% if not user.is_staff %}{{ request.COOKIES.csrftoken }}{% endif %}")
    Person(site, "ann").hits(2)
    for secret in (letter.strip("-") * 32 for letter in secrets):
        response = site.visitor(**({"csrftoken": secret} if secret else {})).get()
        assert response.text == secret


def test_nor_a_secret_that_middleware_passed_on(site):
    add_layer(site, lambda request: setattr(passed, "cookie", request.COOKIES.get("id", "")))
    page_with_hole(site, "{{ request.META.CSRF_COOKIE }}{{ passed.cookie }}")
    for name in ("id", "csrftoken"):
        invalidate_url("http://testserver/page/")
        Person(site, "ann").hits(2)
        texts = [site.visitor(**{name: letter * 32}).get().text for letter in "ab"]
        assert texts == ["a" * 32, "b" * 32]


def test_the_first_guests_own_text_is_not_kept(site):
    serve(site, "{{ user }} {{ request.COOKIES.nick }}")
    Person(site, "ann").hits(2)
    assert site.visitor(nick="own").get().text == "AnonymousUser own"
    assert [site.visitor().get().text for _ in range(2)] == ["AnonymousUser "] * 2


def test_an_attribute_of_the_request_is_compared(site):
    add_layer(site, lambda request: setattr(request, "country", request.headers.get("X-Country")))
    page_with_hole(site, "{{ request.country }}")
    assert [site.get(x_country=name).text for name in ("de", "fr")] == ["de", "fr"]


@pytest.fixture
def thread_local(monkeypatch):
    monkeypatch.setattr(state, "_names", state._Names())
    monkeypatch.setattr(passed, "local", local, raising=False)
    yield
    vars(local).clear()


@pytest.mark.usefixtures("thread_local")
def test_a_thread_local_that_this_process_did_not_know_may_have_been_read(site, monkeypatch):
    def before(request):
        vars(local).clear()
        if "X-Country" in request.headers:
            local.country = request.headers["X-Country"]

    add_layer(site, before)
    site.route(lambda request: HttpResponse(), "other/")
    site.get("/other/", x_country="it")
    guest = page_with_hole(site, "{{ passed.local.country }}")

    # Another worker finds that page, and has seen no request with a country yet.
    monkeypatch.setattr(state, "_names", state._Names())
    guests._by_key.clear()
    assert guest.get().text == ""
    response = site.get(x_country="de")
    assert (response.text, is_hit(response)) == ("de", True)


def test_the_text_ends_with_its_entry(site):
    versions = itertools.count()
    set_up(site, {"page.html": "{% if not user.is_staff %}{{ version }}{% endif %}"})
    site.cached(lambda request: render(request, "page.html", {"version": next(versions)}))
    member = site.visitor("ann")
    seen = []
    for _ in range(2):
        invalidate_url("http://testserver/page/")
        with capture_refreshes():
            member.get()
        seen.append((member.get().text, site.get().text, site.get().text))
    assert [len(set(texts)) for texts in seen] == [1, 1] and seen[0] != seen[1]
