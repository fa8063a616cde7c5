"""Parameters such as utm_source, which are left out of the key."""

import pytest
from django.contrib.auth.models import Group
from django.http import HttpResponse

from django_stampede import invalidate_url
from django_stampede.testing import capture_refreshes
from tests.support.site import from_template, is_hit, status


@pytest.mark.parametrize(
    "read",
    [
        lambda request: request.GET.get("utm_source", ""),
        lambda request: "".join(request.GET.getlist("utm_source")),
        from_template("{{ request.GET.utm_source }}"),
    ],
)
@pytest.mark.parametrize("first", ["", "mail"])
def test_one_that_is_read_by_name_counts_for_that_view(site, read, first):
    page = site.page(read)
    sources = [first, "mail", "", "ad", "mail"]
    answers = [site.get(f"/page/?gclid={n}&utm_source={s}") for n, s in enumerate(sources)]
    assert ([answer.text for answer in answers], page.runs) == (sources, 3)
    assert site.get().text == ""


def test_its_variant_is_refreshed_with_it(site):
    page = site.page(lambda request: request.GET.get("utm_source", ""))
    site.get("/page/?utm_source=mail")
    invalidate_url("/page/", soft=True)
    with capture_refreshes():
        site.get("/page/?utm_source=mail&gclid=1")
    assert page.requests[-1].META["QUERY_STRING"] == "utm_source=mail"
    assert status(site.get("/page/?utm_source=mail")).startswith("hit; ttl=60")


def test_a_click_id_that_is_kept_in_a_cookie_is_kept_for_each_visitor(site):
    def view(request):
        response = HttpResponse()
        if "gclid" in request.GET:
            response.set_cookie("click", request.GET["gclid"])
        return response

    site.page(view)
    site.get()
    assert [site.get(f"/page/?gclid={n}").cookies["click"].value for n in "121"] == list("121")
    assert is_hit(site.get())


@pytest.mark.parametrize(
    "link", [lambda request: request.GET.urlencode(), lambda request: request.get_full_path()]
)
def test_a_link_from_the_whole_query_is_stored_without_it(site, link):
    site.page(link)
    with capture_refreshes():
        own = site.get("/page/?a=1&utm_source=mail")
    assert "utm_source=mail" in own.text
    later = site.get("/page/?a=1&utm_source=ad")
    assert is_hit(later) and later.text.endswith("a=1")


def test_a_page_that_never_looks_is_stored_from_the_visitors_own_render(site):
    page = site.page()
    assert status(site.get("/page/?utm_source=mail")) == "fwd=uri-miss; stored"
    assert (is_hit(site.get()), page.runs) == (True, 1)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("name", [None, "ann"])
def test_a_one_time_link_is_spent_by_its_visitor_and_by_no_replay(site, name):
    Group.objects.create(name="unused")

    def activate(request):
        request.get_full_path()
        return "Welcome" if Group.objects.filter(name="unused").update(name="used") else "Spent"

    page = site.page(activate)
    with capture_refreshes():
        assert site.visitor(name).get("/page/?utm_source=mail").text == "Welcome"
    assert page.runs == 1
