"""`on_each_visit`."""

import sys
from functools import partial

import pytest
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db import connection
from django.db.transaction import non_atomic_requests
from django.http import HttpResponse

from django_stampede import aon_each_visit, on_each_visit
from django_stampede.testing import capture_refreshes, make_stale
from tests.support.holes import error_of
from tests.support.site import is_hit, status

visits = []


@pytest.fixture(autouse=True)
def no_visits():
    visits.clear()


def remember(request, response, *args):
    visits.append((str(request.user), *args))
    response.set_cookie("seen", str(request.user))


async def aremember(request, response, *args):
    visits.append((str(await request.auser()), *args))


def write_and_fail(request, response):
    Group.objects.create(name=f"visit {Group.objects.count()}")
    if request.COOKIES:
        raise ValueError


def calling(function, *args, **headers):
    def view(request):
        on_each_visit(request, response := HttpResponse("page", headers=headers), function, *args)
        return response

    return view


def test_it_runs_for_each_response_cached_or_not(each_site):
    group = Group.objects.create(name="a")
    view = each_site.page(calling(remember, group, 7))
    answers = [
        each_site.get(),
        each_site.visitor("ann").get(),
        each_site.visitor("bob").request("post"),
    ]
    names = ["AnonymousUser", "ann", "bob"]
    assert [answer.cookies["seen"].value for answer in answers] == names
    assert visits == [(name, group, 7) for name in names]
    assert is_hit(answers[1]) and view.runs == 2


@pytest.mark.parametrize("function", [remember, aremember])
def test_from_an_async_view(each_site, function):
    async def view(request):
        await aon_each_visit(request, response := HttpResponse(), function, 7)
        return response

    each_site.cached(view)
    each_site.get()
    assert is_hit(each_site.visitor("ann").get())
    each_site.visitor("bob").request("post")
    assert visits == [("AnonymousUser", 7), ("ann", 7), ("bob", 7)]


def test_no_proxy_may_keep_a_cookie_that_it_set(site):
    site.page(calling(remember, **{"Cache-Control": "public, max-age=60"}))
    assert [site.get()["Cache-Control"] for _ in range(2)] == ["max-age=60, private"] * 2


def test_a_304_counts(site):
    site.page(calling(remember, ETag='"1"'))
    site.get()
    answer = site.get(if_none_match='"1"')
    assert (answer.status_code, len(visits), list(answer.cookies)) == (304, 2, ["seen"])


def test_refreshes_and_warming_are_no_visits(site):
    view = site.page(calling(remember))
    for _ in range(2):
        with capture_refreshes():
            call_command("warm_cache", "--url=http://testserver/page/", verbosity=0)
    make_stale("/page/")
    with capture_refreshes():
        assert is_hit(site.get())
    assert (view.runs, len(visits)) == (2, 1)


@pytest.mark.usefixtures("untracked")
def test_no_call_runs_before_a_deleted_row_makes_a_miss(site):
    Group.objects.create(name="a")

    def view(request):
        response = calling(remember)(request)
        for group in Group.objects.all():
            on_each_visit(request, response, remember, group)
        return response

    site.page(view)
    site.get()
    Group.objects.all().delete()
    visits.clear()
    assert (status(site.get()), visits) == ("fwd=bypass; detail=deleted-row", [("AnonymousUser",)])


def test_a_missing_function_is_a_clean_miss(site, monkeypatch):
    view = site.page(calling(remember))
    site.get()
    monkeypatch.delattr(sys.modules[__name__], "remember")
    view.value = "without"
    assert (status(site.get()), len(visits)) == ("fwd=uri-miss; stored", 1)


@pytest.mark.parametrize("is_atomic", [True, False])
def test_it_respects_atomic_requests(site, monkeypatch, is_atomic):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    view = calling(write_and_fail)
    site.cached(view if is_atomic else non_atomic_requests(view))
    site.get()
    assert site.visitor(fail="1").get().status_code == 500
    assert Group.objects.count() == (1 if is_atomic else 2)


@pytest.mark.parametrize(
    ("view", "problem"),
    [
        (calling(lambda request, response: None), "can import by its name"),
        (calling(partial(remember)), "can import by its name"),
        (calling(remember, object()), "cannot store an argument of remember(): a"),
        (lambda request: calling(remember, request.user)(request), "would store this visitor"),
    ],
)
def test_misuse(site, view, problem):
    site.page(view)
    assert problem in error_of(site.get())
