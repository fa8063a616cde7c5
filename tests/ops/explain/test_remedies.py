"""A remedy is given only where it can be followed, and a miss has one true cause."""

import json

import pytest
from django import template
from django.contrib.auth.models import Group, User
from django.http import HttpResponse, HttpResponseRedirect
from django.urls import include, path
from django.views.decorators.cache import never_cache
from rest_framework.response import Response
from rest_framework.throttling import AnonRateThrottle
from rest_framework.views import APIView

from django_stampede import cache_flexible
from tests.support import site as site_module
from tests.support.explaining import causes, explain, page_view, printed
from tests.support.layers import add_layer, warnings_in
from tests.support.site import status

register = template.Library()


class Toolbar(template.Node):
    def __init__(self, nodelist):
        self.nodelist = nodelist

    def render(self, context):
        return f"{context['user']}{self.nodelist.render(context)}"


@register.tag
def toolbar(parser, token):
    """It takes in the rest of its template, as django CMS' does."""
    return Toolbar(parser.parse())


@register.tag
def panel(parser, token):
    nodelist = parser.parse(["endpanel"])
    parser.delete_first_token()
    return Toolbar(nodelist)


def mends(page):
    return " ".join(place["mend"] for cause in page["causes"] for place in cause["places"])


@pytest.mark.parametrize(
    ("source", "is_advised"), [("{% toolbar %}rest", False), ("{% panel %}{% endpanel %}", True)]
)
@pytest.mark.usefixtures("no_learning")
def test_a_hole_is_advised_only_around_a_tag_that_ends(site, templates, source, is_advised):
    site.settings.TEMPLATES[0]["OPTIONS"]["builtins"].append(__name__)
    templates(page=source)
    site.cached(page_view)
    page = explain()
    assert causes(page) == {("credentials", "user"): ["page.html:1"]}
    assert ("Put {% nocache %}" in mends(page)) == is_advised


class Api(APIView):
    authentication_classes = permission_classes = ()

    def get(self, request):
        return Response({})


def test_no_edit_is_advised_in_an_installed_package_and_a_throttle_is_mentioned(site):
    throttle = type("Throttle", (AnonRateThrottle,), {"rate": "100/s"})
    site.cached(Api.as_view(throttle_classes=[throttle]))
    (cause,) = (c for c in explain()["causes"] if c["name"] == "REMOTE_ADDR")
    assert "rest_framework/" in cause["places"][0]["at"]
    assert ("lazy" in cause["places"][0]["mend"], "throttle" in cause["mend"]) == (False, True)


@pytest.mark.parametrize(
    ("write", "may_ignore"),
    [
        (lambda: Group.objects.create(name="new"), False),
        (lambda: User.objects.update(email="a@shop.example"), True),
    ],
)
def test_only_a_field_is_ever_advised_for_ignore(site, write, may_ignore):
    def before(request):
        write()

    add_layer(site, before)
    site.page(lambda request: f"{Group.objects.count()} {User.objects.count()}")
    (note,) = (cause for cause in explain()["causes"] if cause["detail"] == "tracking")
    assert ("IGNORE" in note["mend"], "MAX_LAG" in note["mend"]) == (may_ignore, True)


@pytest.mark.parametrize("through", ["middleware", "decorator"])
def test_never_cache_is_one_cause(site):
    site.cached(never_cache(lambda request: HttpResponse()))
    page = explain()
    assert [detail for detail, _ in causes(page)] == [page["detail"]] == ["private"]


@pytest.mark.parametrize("through", ["decorator"])
def test_never_cache_around_the_cache_is_one_warning(site, caplog):
    site.route(never_cache(cache_flexible(60)(lambda request: HttpResponse())))
    site.get()
    assert len(warnings_in(caplog)) == 1


def test_a_200_does_not_say_status_for_another_visitors_redirect(site):
    site.page(
        lambda request: HttpResponseRedirect("/login/") if request.user.is_anonymous else "in"
    )
    assert status(site.get()) == "fwd=bypass; detail=status"
    assert status(site.visitor("ann").get()) == "fwd=bypass; detail=not-stored"


def test_the_admin_is_left_out_wherever_it_is(site):
    views = [path("login/", lambda request: HttpResponse())]
    site_module.urlpatterns.append(path("en/staff/", include((views, "admin"), "another")))
    site.page()
    assert status(site.get("/en/staff/login/")) == "fwd=bypass; detail=excluded"
    assert "Django's admin" in printed("/en/staff/login/")


@pytest.mark.parametrize("through", ["decorator"])
def test_per_user_says_why_it_does_nothing_for_a_token(site, caplog):
    site.page(per_user=True)
    site.page(at="other/")
    for url in ("/page/", "/page/", "/other/"):
        assert status(site.get(url, authorization="Token abc")).endswith("authorization")
    (warning,) = warnings_in(caplog)
    assert "per_user" in warning and "revoked" in warning
    assert "revoked" in json.dumps(explain("--header=Authorization: Token abc"))
