"""The fragment tag in Jinja2 templates, sync and async."""

import asyncio
import re

import jinja2
import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.template.backends.jinja2 import Template
from django.template.loader import render_to_string
from django.test import Client, RequestFactory
from jinja2.sandbox import SandboxedEnvironment

from django_stampede import invalidate_fragment
from django_stampede.testing import assert_same_as_uncached, stampede
from tests.support.callers import Loader
from tests.support.fragments import fragment, source
from tests.support.layers import add_layer
from tests.support.site import Site, is_hit, template

EXTENSION = "django_stampede.jinja2.StampedeExtension"
OTHERS = {"me.html": "{{ me }}", "base.html": "{% block a %}{{ text }}{% endblock %}"}


def tag(body="{{ text }}", arguments="60, 600, 'side'"):
    return f"{{% cache_flexible {arguments} %}}{body}{{% endcache_flexible %}}"


@pytest.fixture
def compile(cache, flavour):
    def compile(text, kind=jinja2.Environment, **options):
        loader = jinja2.DictLoader(OTHERS)
        is_async = flavour == "async"
        options = {"autoescape": True, "loader": loader, "enable_async": is_async, **options}
        return kind(extensions=[EXTENSION], **options).from_string(text)

    return compile


@pytest.fixture
def render(flavour):
    def render(compiled, **context):
        is_async = flavour == "async"
        return (async_to_sync(compiled.render_async) if is_async else compiled.render)(**context)

    return render


@pytest.mark.parametrize("kind", [jinja2.Environment, SandboxedEnvironment])
def test_it_keeps_a_copy_for_each_value_and_escapes_once(compile, render, kind):
    page = compile(tag("<b>{{ text }}</b>", "60, 600, 'side', pk"), kind)
    shown = [render(page, pk=pk, text=text) for pk, text in [(1, "<"), (1, "x"), (2, "y")]]
    assert shown == ["<b>&lt;</b>", "<b>&lt;</b>", "<b>y</b>"]


def test_keys_and_invalidation_are_those_of_djangos_tag(compile, render, cache):
    page = compile(tag(arguments="fresh, 600, 'side', 1, missing, tags=['a'], jitter='10%'"))
    template(source(fragment("side 1 missing tags='a'"))).render({"text": "django"})
    assert render(page, fresh=60, text="one") == "django"
    invalidate_fragment("side", 1, "")
    assert render(page, fresh=60, text="two") == "two"
    cache.invalidate_tags("a")
    assert render(page, fresh=60, text="three") == "three"


def test_a_stale_one_is_rendered_again(compile, render, stopped_clock):
    page = compile(tag())
    render(page, text="old")
    stopped_clock.tick(61)
    assert render(page, text="new") == "new"


def test_a_burst_renders_it_once(compile, flavour):
    runs = []

    async def aload():
        await asyncio.sleep(0.01)
        return runs.append(1) or "text"

    page = compile(tag(tag("{{ load() }}", "60, 600, 'inner'")))

    async def ask():
        return await page.render_async(load=aload)

    load = Loader("text")
    shown = stampede(ask if flavour == "async" else lambda: page.render(load=load), 10)
    assert (set(shown), len(runs) + load.runs) == ({"text"}, 1)


@pytest.mark.parametrize(
    "text",
    [
        "{% for x in 'ab' %}<<{{ loop.index }}{{ x }}>>{% endfor %}",
        "{% macro m() %}<<{{ caller() }}{{ varargs }}{{ kwargs }}>>{% endmacro %}"
        "{% call m(1, b=2) %}{{ text }}{% endcall %}",
        "{% extends 'base.html' %}{% block a %}<<({{ super() }})>>{% endblock %}",
        "{% set me = text %}<<{% include 'me.html' %}{{ nothing is defined }}>>",
        "<<{% set text = text ~ '!' %}{% for x in range(2) %}{{ text }}{{ x }}{% endfor %}>>",
        "<<{% block a %}{{ text }}{% endblock %}>>",
    ],
)
def test_the_block_sees_what_it_would_without_the_tag(compile, render, text):
    start = "{% cache_flexible 60, 600, 'side', x|default('') %}"
    cached = text.replace("<<", start).replace(">>", "{% endcache_flexible %}")
    expected = render(compile(re.sub("<<|>>", "", text)), text="<")
    page = compile(cached, undefined=jinja2.StrictUndefined)
    assert [render(page, text="<") for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    "text",
    [
        "{% set ns = namespace(n=0) %}" + tag("{% set ns.n = 1 %}") + "{{ ns.n }}",
        "{% set seen = [] %}" + tag("{{ seen.append(1) or '' }}") + "{{ seen|length }}",
    ],
)
def test_one_that_passes_something_out_is_not_stored(compile, render, text):
    assert [render(compile(text)) for _ in range(2)] == ["1", "1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("60 600 side", "commas"),
        ("60, 600", "two times and a name"),
        ("60, 600, 'a', tag='b'", "Did you mean 'tags'"),
        ("60, 600, 'a', tags='b', tags='c'", "twice"),
        ("600, 60, 'a'", "The form is"),
        ("60, 600, side", "in quotes"),
        ("60, 600, 'a', thing", "In the fragment 'a'"),
    ],
)
def test_a_misuse_names_its_cause(compile, render, arguments, cause):
    with pytest.raises(jinja2.TemplateError, match=cause):
        render(compile(tag(arguments=arguments)), thing=object())


@pytest.fixture
def site(settings, cache, db):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    return Site(settings, "decorator", is_async=False)


@pytest.fixture
def serve_page(site, compile, render):
    """A view with the context of Django's Jinja2 backend. Gives what counts the renders."""

    def serve(body, vary="", before="", route=site.route):
        load = Loader("")
        page = compile(before + tag("{{ load() }}" + body, f"60, 600, 'side'{vary}"))

        class Backend:
            template_context_processors = ()
            name = filename = "page"

            def render(self, context):
                return render(page, **context)

        def view(request):
            str(request.user)  # an async block cannot load it
            context = {"load": load, "me": request.user}
            if "meta" in body:
                context["meta"] = request.META
            return HttpResponse(Template(Backend(), Backend()).render(context, request))

        route(view)
        return load

    return serve


def loads_user(request):
    found = User.objects.filter(pk=request.session.get("_auth_user_id")).first()
    request.user = found or request.user


@pytest.mark.parametrize("is_loaded_early", [False, True])
@pytest.mark.parametrize(
    "body", ["{{ request.user }}", "{{ me }}", "{% include 'me.html' %}", "{{ who() }}"]
)
def test_one_that_shows_the_user_is_shared_by_guests_alone(site, serve_page, body, is_loaded_early):
    if is_loaded_early:
        add_layer(site, loads_user)
    load = serve_page(body, before="{% macro who() %}{{ me }}{% endmacro %}")
    names = ["ann", None, "bob", None]
    shown = [site.visitor(name).get().text for name in names]
    assert (shown, load.runs) == ([name or "AnonymousUser" for name in names], 3)


@pytest.mark.parametrize("vary", [", me", ", request.user.is_authenticated"])
def test_one_whose_key_names_the_user_is_kept_for_each(site, serve_page, vary):
    load = serve_page("{{ me }}", vary)
    visitors = [site.visitor("ann"), site.visitor("bob")] * 2
    assert ([each.get().text for each in visitors], load.runs) == (["ann", "bob"] * 2, 2)


def test_one_that_reads_nothing_personal_serves_members(site, serve_page):
    load = serve_page("{{ request.path }}")
    assert {site.visitor(name).get().text for name in ("ann", "bob", None)} == {"/page/"}
    assert load.runs == 1


def test_a_header_gets_a_copy_for_each_value(site, serve_page):
    load = serve_page("{{ meta.HTTP_ACCEPT }}")
    assert ([site.get(accept=kind).text for kind in "abab"], load.runs) == (list("abab"), 2)


@pytest.mark.parametrize("is_page_cached", [False, True])
@pytest.mark.parametrize(
    ("body", "runs"), [("{{ csrf_input }}", 1), ("{{ csrf_token }}", 1), ("{{ early }}", 3)]
)
def test_each_visitor_gets_a_token_of_their_own(site, serve_page, body, runs, is_page_cached):
    before = "{% set early = csrf_token|string %}" if "early" in body else ""
    if is_page_cached:
        load = serve_page(body, before=before, route=site.cached)
    else:
        load = serve_page(body, before=before)
    site.route(lambda request: HttpResponse("posted"), "post/")
    for _ in range(3):
        client = Client(enforce_csrf_checks=True)
        response = client.get("/page/")
        token = re.search(r"\w{64}", response.text)[0]
        assert client.post("/post/", {"csrfmiddlewaretoken": token}).text == "posted"
    assert load.runs == (1 if is_page_cached else runs)
    assert not is_page_cached or is_hit(response)


def test_a_token_without_its_request_is_not_stored(compile, render):
    page = compile(tag("{{ csrf_token }}"))
    tokens = [get_token(RequestFactory().get("/")) for _ in range(2)]
    assert [render(page, csrf_token=token) for token in tokens] == tokens


def test_an_uncached_render_skips_it(site, serve_page):
    load = serve_page("")
    site.get()
    load.value = "new"
    with pytest.raises(AssertionError, match="-new"):
        assert_same_as_uncached(Client(), "/page/")


def personal(request):
    staff = {"banner": "staff"} if request.user.username == "ann" else {}
    return {"name": request.user.username or "guest", **staff}


def plain(request):
    return {"shop": "lamps"}


@pytest.mark.parametrize(
    ("body", "shown", "runs"),
    [
        ("{{ name }}", ["guest", "ann", "bob", "guest"], 3),
        ("{% include 'name.html' %}", ["guest", "ann", "bob", "guest"], 3),
        ("{{ banner }}", ["", "staff", "", ""], 2),
        ("{{ shop }}", ["lamps"] * 4, 1),
    ],
)
def test_what_a_context_processor_read_counts(site, settings, tmp_path, body, shown, runs):
    (tmp_path / "name.html").write_text("{{ name }}")
    (tmp_path / "page.html").write_text(tag("{{ load() }}" + body))
    processors = [f"{__name__}.personal", f"{__name__}.plain"]
    options = {"extensions": [EXTENSION], "context_processors": processors}
    backend = "django.template.backends.jinja2.Jinja2"
    settings.TEMPLATES = [{"BACKEND": backend, "DIRS": [tmp_path], "OPTIONS": options}]
    load = Loader("")
    site.route(lambda r: HttpResponse(render_to_string("page.html", {"load": load}, r)))
    texts = [site.visitor(name).get().text for name in (None, "ann", "bob", None)]
    assert (texts, load.runs) == (shown, runs)
