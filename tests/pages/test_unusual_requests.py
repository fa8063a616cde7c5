"""The view must get these as it would with no cache."""

import pytest
from django.contrib.auth.models import Group
from django.http import HttpResponse
from django.views import View

from django_stampede.testing import capture_refreshes

pytestmark = [pytest.mark.parametrize("through", ["middleware"]), pytest.mark.usefixtures("db")]


def test_a_head_request_does_not_do_what_a_get_does(site):
    class Unsubscribe(View):
        def head(self, request):  # for the link scanners of mail servers
            return HttpResponse()

        def get(self, request):
            Group.objects.all().delete()
            return HttpResponse("done")

    Group.objects.create(name="subscription")
    site.cached(Unsubscribe.as_view())
    site.visitor().request("head")
    assert Group.objects.exists()


@pytest.mark.parametrize("first", ["script", "browser"])
def test_a_get_may_have_a_content_type(site, first):
    site.page(lambda request: "json" if request.content_type == "application/json" else "html")
    # Not through `headers`, which Django 5.2.0's AsyncClient sends with an underscore.
    header = {"content-type" if site.is_async else "CONTENT_TYPE": "application/json"}
    asks = {
        "script": lambda: site.visitor().request("get", **header).text,
        "browser": lambda: site.get().text,
    }
    asks[first]()
    assert (asks["script"](), asks["browser"]()) == ("json", "html")


def test_a_replay_has_what_the_server_gives_each_request(site):
    if site.is_async:
        pytest.skip("These keys are WSGI's.")
    site.page(lambda request: f"{request.META.get('REQUEST_URI')} {request.META['SERVER_PORT']}")
    extra = {"REQUEST_URI": "/page/", "SERVER_PORT": "8000", "HTTP_HOST": "testserver"}
    with capture_refreshes():
        site.visitor("ann").request("get", **extra)
    assert site.visitor().request("get", **extra).text == "/page/ 8000"


def test_a_view_that_never_asks_for_the_host_takes_any(site):
    site.settings.MIDDLEWARE = [each for each in site.settings.MIDDLEWARE if "Common" not in each]
    site.settings.ALLOWED_HOSTS = ["shop.example"]
    site.page()
    assert site.get().status_code == 200
