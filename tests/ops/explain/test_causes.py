"""Each cause is named with its line, and the verdict is that of a real request."""

import re

import pytest
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import Group, User
from django.dispatch import Signal
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.middleware.csrf import get_token
from django.template.loader import render_to_string
from django.utils.cache import patch_cache_control, patch_vary_headers
from django.utils.functional import SimpleLazyObject
from django.views.decorators.cache import never_cache

from django_stampede import cache_exempt, cache_flexible
from django_stampede.visitor.reasons import REASONS
from testproject.servers import ROOT
from tests.support.explaining import causes, explain, line_of, page_view
from tests.support.site import is_hit, status

both_ways = pytest.mark.parametrize("through", ["decorator", "middleware"])


def does_it_all(request):
    response = HttpResponse(get_token(request).swapcase())
    response.write(request.user)
    response.write(request.COOKIES.get("theme"))
    response.write(request.headers.get("Referer"))
    response.write(request.headers.get("Accept"))
    response.write(request.META["REMOTE_ADDR"])
    request.session["seen"] = True
    messages.info(request, "Hello")
    response.set_cookie("first", "1")
    response.set_cookie("second", "2")
    patch_cache_control(response, no_store=True)
    patch_vary_headers(response, ["X-Country"])
    return response


@both_ways
def test_every_cause_is_listed_with_its_line(site):
    site.cached(does_it_all)
    expected = {
        ("csrf", ""): "get_token",
        ("credentials", "user"): "request.user",
        ("credentials", "session"): "request.session",
        ("cookie", "theme"): "theme",
        ("header", "Referer"): "Referer",
        ("variant", "Accept"): "Accept",
        ("client-address", "REMOTE_ADDR"): "REMOTE_ADDR",
        ("session", ""): "request.session",
        ("messages", ""): "messages.info",
        ("set-cookie", "first"): "first",
        ("set-cookie", "second"): "second",
        ("no-store", "no-store"): "no_store",
        ("variant", "X-Country"): "X-Country",
    }
    page = explain()
    assert causes(page) == {key: [line_of(does_it_all, text)] for key, text in expected.items()}
    assert (page["verdict"], status(site.get())) == ("not shared", "fwd=bypass; detail=csrf")
    assert page["detail"] == "csrf"


def raises_404(request):
    raise Http404


VIEWS = {
    "": lambda request: HttpResponse(),
    "status": raises_404,
    "streaming": lambda request: StreamingHttpResponse(["a"]),
    "header": lambda request: HttpResponse(dict(request.headers)),
    "vary": lambda request: HttpResponse(headers={"Vary": "*"}),
    "private": lambda request: HttpResponse(headers={"Cache-Control": "private"}),
    "set-cookie": lambda request: HttpResponse(headers={"Set-Cookie": "raw=1"}),
    "body-size": lambda request: HttpResponse(b"a" * 2**21 + b"a"),
    "exempt": lambda request: cache_exempt(lambda request: HttpResponse())(request),
}


@both_ways
def test_the_detail_is_that_of_a_real_request(site):
    for detail, view in VIEWS.items():
        site.cached(view, f"{detail}-page/")
        page, real = explain(url=f"/{detail}-page/"), status(site.get(f"/{detail}-page/"))
        assert page["detail"] == real.partition("detail=")[2] == detail
        assert {found for found, _ in causes(page, "stops")} == {detail} - {""}
        assert page["verdict"] == ("not shared" if detail else "shared")


def test_each_documented_reason_has_its_own_words():
    reference = (ROOT / "docs/reference.md").read_text()
    text = reference.partition("## Why a page is not shared")[2].split("\n## ")[0]
    first_cells = " ".join(row.split("|")[1] for row in text.splitlines() if row.startswith("|"))
    reasons = set(re.findall(r"`([a-z-]+)`", first_cells))
    # These depend on the moment or the method.
    elsewhere = {"busy", "variants", "ignored-params", "method", "deleted-row", "detail"}
    assert "csrf" in reasons
    assert reasons - elsewhere <= {reason.detail for reason in REASONS.values()}


@pytest.mark.usefixtures("no_learning")
def test_each_use_in_a_template_is_named_and_a_hole_mends_it(site, templates):
    site.cached(page_view)
    templates(
        page='{{ user }}\n{% include "part.html" %}\nplain\n{% if perms.auth %}{% endif %}',
        part="\n{% if user.is_staff %}{% endif %}{{ request.user.pk }}",
    )
    page = explain()
    assert causes(page) == {("credentials", "user"): ["page.html:1", "page.html:4", "part.html:2"]}
    assert "{% nocache %}" in page["causes"][0]["places"][0]["mend"]
    assert (page["verdict"], page["detail"]) == ("partly shared", "")


def lazy_basket(get_response):
    def middleware(request):
        request.basket = SimpleLazyObject(lambda: [request.COOKIES.get("basket")])
        request.plan = object()
        request.country = "de"
        return get_response(request)

    return middleware


@pytest.mark.usefixtures("no_learning")
def test_each_use_of_a_lazy_attribute_counts_and_not_only_the_one_that_loads_it(site, templates):
    site.outer(lazy_basket)
    site.cached(page_view)
    templates(page="{{ request.basket }}\n{{ request.country }}\n{{ request.basket|length }}")
    page = explain()
    assert causes(page) == {
        ("cookie", "basket"): ["page.html:1", "page.html:3"],
        ("variant", "country"): ["page.html:2"],
    }
    assert page["causes"][0]["places"][0]["via"] == line_of(lazy_basket, "COOKIES")


def test_a_write_and_an_object_on_the_request_are_named(site):
    def view(request):
        Group.objects.create(name="seen")
        return HttpResponse(bool(request.plan))

    site.outer(lazy_basket)
    site.cached(view)
    found = causes(explain(), "stops")
    assert found["write", "auth_group"] == [line_of(view, "create")]
    assert found["request-attribute", "plan"] == [line_of(view, "request.plan")]


@pytest.mark.usefixtures("no_learning")
def test_session_keys_and_messages_leave_some_out(site, templates):
    site.cached(page_view)
    templates(
        page="{{ request.session.form_1 }}\n{{ request.session.form_22 }}\n"
        "{% if messages %}{% endif %}\n{{ messages|length }}{% csrf_token %}"
    )
    assert causes(explain()) == {
        ("session", "form_#"): ["page.html:1", "page.html:2"],
        ("messages", ""): ["page.html:3", "page.html:4"],
    }


def greeting(request):
    return {"name": request.user.get_username()}


def test_the_edit_suits_the_kind_of_line(site, templates, settings):
    def count(request, **kwargs):
        return request.user.pk

    def view(request):
        signal.send(None, request=request)
        return HttpResponse(render_to_string("page.html", {}, request))

    (signal := Signal()).connect(count)
    settings.TEMPLATES[0]["OPTIONS"]["context_processors"].append(f"{__name__}.greeting")
    settings.TEMPLATES = [*settings.TEMPLATES]
    site.cached(view)
    templates(page="{% nocache %}{{ user }}{% endnocache %}")
    mends = {place["at"]: place["mend"] for place in explain()["causes"][0]["places"]}
    assert "on_each_visit" in mends[line_of(count, "request.user")]
    assert "context processor" in mends[line_of(greeting, "request.user")]
    assert "rendered in place" in mends["page.html:1"]


def stamping(get_response):
    def middleware(request):
        response = get_response(request)
        response.set_cookie("theme", "dark")
        patch_vary_headers(response, ["User-Agent"])
        return response

    return middleware


def test_what_outer_layers_add_is_named(site):
    site.outer(stamping)
    site.cached(lambda request: HttpResponse(request.COOKIES.get("theme")))
    page = explain()
    assert causes(page)["set-cookie", "theme"] == [line_of(stamping, "set_cookie")]
    assert causes(page)["variant", "User-Agent"] == [line_of(stamping, "patch_vary")]
    assert status(site.get()) == f"fwd=bypass; detail={page['detail']}"


@pytest.mark.parametrize("through", ["decorator"])
def test_decorators_and_their_options(site):
    def plain(request):
        return HttpResponse()

    site.route(never_cache(cache_flexible(60)(plain)), "never/")
    site.route(login_required(cache_flexible(60)(plain)), "gated/")
    site.route(plain, "bare/")
    site.cached(plain, per_user=True, vary_on=lambda request: 1)
    page = explain(url="/never/")
    assert causes(page).keys() == {("no-store", "no-store")}
    assert causes(page)["no-store", "no-store"][0].startswith("django/views/decorators/cache.py:")
    assert [*causes(explain(url="/gated/"))] == [
        ("status", "HTTP 302, a redirect to /accounts/login/")
    ]
    assert causes(explain(url="/bare/")) == {("no-view", ""): [line_of(plain, "def")]}
    assert [cause["effect"] for cause in explain()["causes"]].count("splits") == 2


def test_a_bypass_does_not_hide_the_pages_own_causes(site, settings):
    site.cached(does_it_all)
    page = explain("--header=Authorization: Bearer abc")
    assert page["detail"] == "authorization"
    assert causes(page).keys() >= {("authorization", ""), ("csrf", "")}
    settings.STAMPEDE_PAGES = {"EXCLUDE_PATHS": ["^/page/"]}
    assert [*causes(explain())] == [("excluded", "")]


@both_ways
def test_an_async_view(site):
    async def view(request):
        user = await request.auser()
        return HttpResponse(f"{user} {request.COOKIES.get('theme')}")

    site.cached(view)
    assert causes(explain()) == {
        ("credentials", "user"): [line_of(view, "auser")],
        ("cookie", "theme"): [line_of(view, "theme")],
    }


@pytest.mark.usefixtures("no_learning")
def test_a_user_is_told_whether_the_page_is_for_her(site, templates):
    User.objects.create(username="ann")
    site.cached(page_view)
    site.cached(lambda request: HttpResponse(), "plain/")
    templates(page="{{ user }}")
    site.get(), site.get("/plain/")
    assert explain("--user=ann")["detail"] == "credentials"
    assert status(site.visitor("ann").get()) == "fwd=bypass; detail=credentials"
    assert explain("--user=ann", url="/plain/")["detail"] == ""
    assert is_hit(site.visitor("ann").get("/plain/"))


def test_a_jinja_template_is_named_with_its_own_line(site, settings, tmp_path):
    (tmp_path / "page.html").write_text("\n\n{{ request.COOKIES.get('theme') }}")
    settings.TEMPLATES = [{"BACKEND": "django.template.backends.jinja2.Jinja2", "DIRS": [tmp_path]}]
    site.cached(page_view)
    assert causes(explain()) == {("cookie", "theme"): [f"{tmp_path}/page.html:3"]}


def test_each_use_of_a_nonce_is_named(site, templates, settings):
    settings.MIDDLEWARE = ["csp.middleware.CSPMiddleware", *settings.MIDDLEWARE]
    site.cached(page_view)
    templates(page="{{ request.csp_nonce }}\n\n{{ request.csp_nonce|slice:':-1' }}")
    assert causes(explain()) == {("nonce", ""): ["page.html:1", "page.html:3"]}
