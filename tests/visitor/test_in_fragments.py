"""Inputs that a page's key or its rules cover, and that a fragment has to see for itself."""

from copy import deepcopy
from functools import cached_property

import pytest
from django.contrib import messages
from django.contrib.auth.models import Group, User
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpResponse
from django.urls import include, path

from tests.support.callers import Loader
from tests.support.layers import add_layer
from tests.support.site import Site, from_template, template, urlpatterns


@pytest.fixture
def site(settings, cache):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    return Site(settings, "decorator", is_async=False)


def with_fragment(body, first=lambda request: None, **context):
    """An uncached view, which calls `first` before it renders."""

    def view(request):
        first(request)
        source = f"{{% cache_flexible 60 600 f %}}{body}{{% endcache_flexible %}}"
        return HttpResponse(template("{% load stampede %}" + source).render(context, request))

    return view


@pytest.mark.parametrize(
    ("setting", "value", "header", "given", "expected"),
    [
        ("USE_X_FORWARDED_HOST", True, "X-Forwarded-Host", "b.example", "http://b.example/"),
        ("SECURE_PROXY_SSL_HEADER", ("HTTP_X_TLS", "1"), "X-TLS", "1", "https://a.example/"),
        ("DEBUG", False, "Host", "b.example", "http://b.example/"),
    ],
)
@pytest.mark.parametrize("first", [str, lambda request: request.build_absolute_uri()])
def test_an_absolute_link_is_to_the_visitors_own_host(
    site, setting, value, header, given, expected, first
):
    setattr(site.settings, setting, value)
    site.route(with_fragment("{{ request.build_absolute_uri }}", first), "")
    usual = {"Host": "a.example"}
    assert site.get("/", **usual).text.startswith("http://a.example/")
    assert site.get("/", **usual | {header: given}).text == expected


@pytest.mark.parametrize(
    "body", ["{{ request.POST.name }}", "{{ request.body }}", "{{ request.method }}"]
)
@pytest.mark.parametrize("order", [["ann", "bob", None, None], [None, "ann", "bob", None]])
def test_what_was_posted_is_the_visitors_own(site, body, order):
    load = Loader("")
    site.route(with_fragment("{{ load }}" + body, load=load))
    site.route(lambda request: HttpResponse(template(body).render({}, request)), "uncached/")
    form = "application/x-www-form-urlencoded"

    def ask(url, name):
        if name is None:
            return site.get(url).text
        return site.visitor().request("post", url, data=f"name={name}", content_type=form).text

    assert [ask("/page/", name) for name in order] == [ask("/uncached/", name) for name in order]
    assert load.runs <= 3


def test_a_message_that_its_own_view_added_reaches_nobody_else(site):
    def tell(request):
        if "X-Secret" in request.headers:
            messages.info(request, request.headers["X-Secret"])

    site.route(with_fragment("{% for m in messages %}{{ m }}{% endfor %}", tell))
    assert [site.get(x_secret="paid").text, site.get().text] == ["paid", ""]


def test_a_cached_property_that_was_added_to_requests_is_an_attribute(site):
    class WithPlan(WSGIRequest):
        plan = cached_property(lambda request: request.headers["X-Plan"])

    add_layer(site, lambda request: setattr(request, "__class__", WithPlan))
    site.route(with_fragment("{{ request.plan }}", lambda request: request.plan))
    assert [site.get(x_plan=plan).text for plan in "aba"] == list("aba")


LINK = "{% url 'shop:home' %}"


def shop(namespace):
    return include(([path("", with_fragment(LINK), name="home")], "shop"), namespace)


def test_a_link_is_to_the_current_instance_of_an_app(site):
    urlpatterns.append(path("tea/", shop("tea")))
    site.route(shop("wine"), "wine/")
    assert [site.get(url).text for url in ("/tea/", "/wine/")] == ["/tea/", "/wine/"]


def test_a_link_follows_the_requests_urlconf(site):
    class Other:
        urlpatterns = [path("other/", shop("shop"))]

    site.route(shop("shop"), "own/")
    add_layer(site, lambda r: setattr(r, "urlconf", Other) if "other" in r.path else None)
    assert [site.get(url).text for url in ("/own/", "/other/")] == ["/own/", "/other/"]


@pytest.mark.django_db
def test_one_that_writes_runs_for_each_visit(site):
    def count():
        Group.objects.create(name=Group.objects.count())
        return ""

    site.route(with_fragment("{{ count }}", count=count))
    for _ in range(3):
        site.get()
    assert Group.objects.count() == 3


def test_what_one_leaves_on_the_request_is_there_for_each_visit(site):
    def view(request):
        def name_page():
            request.title = "Teas"
            return ""

        with_fragment("{{ name_page }}", name_page=name_page)(request)
        return HttpResponse(getattr(request, "title", ""))

    site.route(view)
    assert [site.get().text for _ in range(3)] == ["Teas"] * 3


def pops(request):
    return {"notice": request.session.pop("notice", "")}


def counts(request):
    if "X-Count" in request.headers:
        request.session["visits"] = request.session.get("visits", 0) + 1
        messages.info(request, "counted")
    return {"visits": request.session.get("visits")}


def shadows(request):
    return {"user": request.COOKIES.get("name", "")}


def harmless(request):
    return {"shop": "Teas"}


def use_processors(settings, *processors):
    engine = deepcopy(settings.TEMPLATES[0])
    engine["OPTIONS"]["context_processors"] += [f"{__name__}.{p.__name__}" for p in processors]
    settings.TEMPLATES = [engine]


def test_what_a_processor_took_out_of_the_session_reaches_nobody_else(site):
    use_processors(site.settings, pops)
    site.route(with_fragment("{{ notice }}"))
    site.route(lambda request: request.session.update({"notice": "paid"}) or HttpResponse(), "pay/")
    buyer = site.visitor()
    buyer.get("/pay/")
    assert [buyer.get().text, site.get().text, buyer.get().text] == ["paid", "", ""]
    buyer.get("/pay/")
    assert [buyer.get().text, site.get().text] == ["paid", ""]


@pytest.mark.parametrize("body", ["{{ shop }}", "{{ visits }}"])
def test_a_processors_effects_on_the_visitor_happen_once(site, body):
    use_processors(site.settings, counts, harmless)
    site.route(with_fragment(body))
    request = site.get(x_count="1").wsgi_request
    assert (request.session["visits"], len(messages.get_messages(request))) == (1, 1)


def test_a_processor_may_replace_a_variable_of_djangos(site):
    use_processors(site.settings, shadows)
    site.route(with_fragment("{{ user }}"))
    assert [site.get().text, site.get(cookie="name=ann").text] == ["", "ann"]


def test_one_inside_a_hole_sees_the_processors_too(site):
    use_processors(site.settings, only_for_some)
    fragment = "{% cache_flexible 60 600 f %}{{ offer }}{% endcache_flexible %}"
    site.route(from_template(f"{{% load stampede %}}{{% nocache %}}{fragment}{{% endnocache %}}"))
    assert [site.get(cookie=each).text for each in ("offer=a", "", "offer=b")] == ["a", "", "b"]


def only_for_some(request):
    return {"offer": request.COOKIES["offer"]} if "offer" in request.COOKIES else {}


@pytest.mark.parametrize("depth", [1, 2])
def test_a_variable_that_a_processor_gives_only_to_some_reaches_them(site, depth):
    use_processors(site.settings, only_for_some)
    load = Loader("")
    body = "{{ load }}{{ offer }}"
    if depth == 2:
        body = f"{{% cache_flexible 60 600 inner %}}{body}{{% endcache_flexible %}}"
    site.route(with_fragment(body, load=load))
    cookies = ["", "offer=a", "", "offer=b", ""]
    assert [site.get(cookie=each).text for each in cookies] == ["", "a", "", "b", ""]
    assert load.runs == 3


@pytest.mark.parametrize("body", ["{{ request.user }}", "{{ request.data.name }}"])
def test_what_a_rest_framework_request_keeps_is_seen(site, body):
    from rest_framework.decorators import api_view, authentication_classes

    class ByHeader:
        def authenticate(self, request):
            return User(pk=len(request.headers["X-Name"]), username=request.headers["X-Name"]), None

    view = with_fragment(body, lambda request: request.data)
    site.route(api_view(["POST"])(authentication_classes([ByHeader])(view)))

    def ask(name):
        return site.visitor().request("post", data={"name": name}, headers={"X-Name": name}).text

    assert [ask("ann"), ask("bobby")] == ["ann", "bobby"]
