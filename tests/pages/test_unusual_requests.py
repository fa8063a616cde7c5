"""The view must get these as it would with no cache."""

from copy import copy

import pytest
from django.contrib.auth.models import Group
from django.core.handlers.base import BaseHandler
from django.http import Http404, HttpResponse, JsonResponse
from django.utils.decorators import decorator_from_middleware
from django.views import View

from django_stampede.holes.stored import CannotFill
from django_stampede.middleware import FlexibleCacheMiddleware
from django_stampede.pages import serve
from django_stampede.testing import capture_refreshes
from tests.support.site import is_hit, template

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


@pytest.mark.parametrize(
    "result", [None, "text", {"a": 1}, object()], ids=lambda r: type(r).__name__
)
def test_a_view_that_returns_no_response_holds_up_nobody(site, configure, result):
    configure(WAIT=0.2)
    results = [result]
    site.cached(lambda request: results.pop() if results else HttpResponse("mended"))
    assert site.get().status_code == 500
    assert [site.get().text for _ in range(2)] == ["mended"] * 2
    assert is_hit(site.get())


def as_json(get_response):
    return lambda request: JsonResponse(get_response(request))


def test_a_view_may_return_data_of_which_middleware_makes_a_response(site):
    site.outer(as_json)
    site.cached(lambda request: {"a": 1})
    assert [site.get().json() for _ in range(8)] == [{"a": 1}] * 8


def test_a_head_stays_one_where_the_stored_page_is_of_no_use(site, stopped_clock):
    methods = []

    def view(request):
        methods.append(request.method)
        return HttpResponse(headers={"Cache-Control": "must-revalidate"})

    site.cached(view)
    site.get()
    stopped_clock.tick(90)
    site.visitor().request("head")
    assert methods == ["GET", "HEAD"]


def test_a_head_is_not_made_to_refresh_a_page_inline(site, stopped_clock):
    methods = []

    def view(request):
        methods.append(request.method)
        return HttpResponse(headers={"Vary": "Cookie"})  # so that no replay can refresh it

    site.cached(view)
    site.get()
    stopped_clock.tick(90)
    assert is_hit(site.visitor().request("head"))
    assert methods == ["GET"]


def test_an_exception_that_a_view_returns_is_not_raised(site):
    site.cached(lambda request: Http404())
    assert [site.get().status_code for _ in range(2)] == [500] * 2


@pytest.mark.parametrize("flavour", ["sync"])
@pytest.mark.parametrize("duplicate", [copy, lambda request: request], ids=["copy", "same"])
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_view_may_send_its_request_through_django_again(site, duplicate, is_warm):
    def whole(request):
        handler, inner = BaseHandler(), duplicate(request)
        handler.load_middleware()
        inner.path = inner.path_info = "/part/"
        return HttpResponse(f"<{handler.get_response(inner).text}>")

    site.cached(whole)
    part = site.page(lambda request: str(Group.objects.count()), at="part/")
    if is_warm:
        site.get("/part/")
    assert [site.get().text for _ in range(2)] == ["<0>"] * 2
    assert (site.get("/part/").text, part.runs) == ("0", 1)
    Group.objects.create(name="new")
    assert site.get().text == "<1>"


@pytest.mark.parametrize("flavour", ["sync"])
def test_the_middleware_is_no_decorator(site):
    site.settings.MIDDLEWARE = []
    site.route(decorator_from_middleware(FlexibleCacheMiddleware)(lambda request: HttpResponse()))
    assert "use @cache_flexible" in str(site.get().exc_info[1])


def test_a_failed_refresh_is_sent_if_the_stale_page_cannot_be_filled(
    site, stopped_clock, monkeypatch
):
    async def give_up(*args):
        raise CannotFill("a row has changed")

    def view(request):  # no replay can refresh a page with this Vary
        text = template("{% csrf_token %}").render({}, request)
        return HttpResponse(text, status=next(statuses), headers={"Vary": "Cookie"})

    statuses = iter([200, 502])
    site.cached(view)
    site.get()
    stopped_clock.tick(90)
    monkeypatch.setattr(serve, "_fill", give_up)
    assert site.get().status_code == 502
