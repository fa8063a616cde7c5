"""A fragment is shared as a page with the same reads would be, also in an uncached view."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
from django.contrib import messages
from django.contrib.auth.models import Group, Permission, User
from django.http import HttpResponse
from django.template import Node
from django.utils.functional import SimpleLazyObject

from django_stampede.fragments import caching
from django_stampede.visitor.summary import load_summary
from tests.support.callers import Loader, results, spawn
from tests.support.internals import wait_for_waiters
from tests.support.layers import add_layer, sets, warnings_in
from tests.support.site import Site, template, urlpatterns


@pytest.fixture
def site(settings, cache, db):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    return Site(settings, "decorator", is_async=False)


def serve(site, body, vary="", context=lambda request: {}, load=None):
    """An uncached view with one fragment. Gives what counts the fragment's renders."""
    load = load or Loader("")
    compiled = template(
        f"{{% load stampede %}}{{% cache_flexible 60 600 side {vary} %}}"
        f"{{{{ load }}}}{body}{{% endcache_flexible %}}"
    )
    site.route(lambda r: HttpResponse(compiled.render({"load": load, **context(r)}, r)))
    return load


def test_the_caches_own_work_is_no_read_of_the_visitor(site, cache, monkeypatch):
    summaries = []
    summarize = caching.summarize
    monkeypatch.setattr(caching, "summarize", lambda *a: summaries.append(summarize(*a)) or b"")
    serve(site, "{{ part }}", context=lambda r: {"part": lambda: cache.remember("k", 60, str)})
    site.visitor().get()
    assert [each and load_summary(each).inputs for each in summaries] in ([b""], [()])


def loads_user(request):
    request.user = User.objects.filter(pk=request.session.get("_auth_user_id")).first() or (
        request.user
    )


@pytest.mark.parametrize("is_loaded_early", [False, True])
@pytest.mark.parametrize("body", ["{{ user }}", "{{ request.user }}", "{{ me }}"])
def test_one_that_shows_the_user_is_shared_by_guests_alone(site, body, is_loaded_early, caplog):
    if is_loaded_early:
        add_layer(site, loads_user)
    load = serve(site, body, context=lambda request: {"me": request.user})
    names = ["ann", None, "bob", None, "ann", None]
    assert [site.visitor(name).get().text for name in names] == [
        name or "AnonymousUser" for name in names
    ]
    assert load.runs == 4
    (warning,) = warnings_in(caplog)
    assert "'side'" in warning and "looks at the user" in warning and "vary values" in warning


@pytest.mark.parametrize("is_loaded_early", [False, True])
def test_permissions_are_the_users(site, is_loaded_early):
    if is_loaded_early:
        add_layer(site, loads_user)
    serve(site, "{{ perms.auth.add_group }}")
    ann, bob = site.visitor("ann"), site.visitor("bob")
    User.objects.get(username="ann").user_permissions.add(
        Permission.objects.get(codename="add_group")
    )
    assert (ann.get().text, bob.get().text) == ("True", "False")


@pytest.mark.parametrize("vary", ["user", "request.user.pk", "user.is_authenticated", "owner"])
def test_one_whose_key_names_the_user_is_kept_for_each(site, vary, caplog):
    load = serve(site, "{{ user }}", vary, lambda request: {"owner": request.user.pk})
    visitors = [site.visitor("ann"), site.visitor("bob")] * 2
    assert ([each.get().text for each in visitors], load.runs) == (["ann", "bob"] * 2, 2)
    assert not warnings_in(caplog)


def test_one_that_reads_nothing_personal_serves_members(site):
    load = serve(site, "{{ request.path }}")
    assert {site.visitor(name).get().text for name in ("ann", "bob", None)} == {"/page/"}
    assert load.runs == 1


@pytest.mark.parametrize(("vary", "runs"), [("", 4), ("request.COOKIES.theme", 3)])
def test_a_cookie_leaves_its_owners_out_unless_it_is_in_the_key(site, vary, runs):
    load = serve(site, "{{ request.COOKIES.theme }}", vary)
    themes = ["dark", "", "light", "dark", ""]
    visitors = [site.visitor(**({"theme": theme} if theme else {})) for theme in themes]
    assert ([each.get().text for each in visitors], load.runs) == (themes, runs)


@pytest.mark.parametrize("body", ["{{ request.headers.Accept }}", "{{ meta.HTTP_ACCEPT }}"])
def test_a_presentation_header_gets_a_copy_for_each_value(site, body):
    load = serve(site, body, context=lambda request: {"meta": request.META})
    assert ([site.get(accept=kind).text for kind in "abab"], load.runs) == (list("abab"), 2)


def test_a_row_on_the_request_gets_a_copy_for_each(site):
    add_layer(site, sets("tenant", lambda request: Group(pk=request.headers["X-Tenant"])))
    load = serve(site, "{{ request.tenant.pk }}")
    assert ([site.get(x_tenant=pk).text for pk in "1212"], load.runs) == (list("1212"), 2)


@pytest.mark.parametrize("body", ["{{ request.basket.owner }}", "{{ request.META.REMOTE_ADDR }}"])
def test_what_differs_for_everyone_is_not_stored(site, body):
    add_layer(site, sets("basket", lambda r: SimpleNamespace(owner=r.META["REMOTE_ADDR"])))
    serve(site, body)
    addresses = ["127.0.0.2", "127.0.0.3"]
    client = site.visitor().client
    assert [client.get("/page/", REMOTE_ADDR=each).text for each in addresses] == addresses


def test_an_attribute_that_never_repeats_stops_being_stored(site, cache):
    add_layer(site, sets("id", lambda request: request.headers["X-Id"]))
    serve(site, "{{ request.id }}")
    assert [site.get(x_id=str(n)).text for n in range(40)] == list(map(str, range(40)))
    assert len(cache.keys("stampede.fragment.*")) == 32


def test_a_session_key_leaves_out_only_those_who_have_it(site):
    load = serve(site, "{{ request.session.theme }}")
    site.route(lambda r: HttpResponse(r.session.update({"theme": "dark"})), "choose/")
    ann, bob = site.visitor("ann"), site.visitor("bob")
    ann.get("/choose/")
    assert [each.get().text for each in (bob, ann, site.visitor(), ann)] == ["", "dark", "", "dark"]
    assert load.runs == 3


def test_messages_reach_only_their_visitor_and_only_once(site):
    serve(site, "{% for message in messages %}{{ message }}{% endfor %}")
    site.route(lambda request: HttpResponse(messages.info(request, "Saved")), "save/")
    ann = site.visitor()
    for _ in range(2):  # before there is a stored copy, and after
        ann.get("/save/")
        assert [ann.get().text, ann.get().text, site.get().text] == ["Saved", "", ""]


def test_a_hit_varies_on_the_cookie_as_its_render_did(site):
    load = serve(site, "{{ user }}")
    assert (["Cookie" in site.get()["Vary"] for _ in range(2)], load.runs) == ([True, True], 1)


def test_who_waited_for_another_visitors_render_does_not_get_it(site, cache):
    load = serve(site, "{{ request.headers.Accept }}", load=Loader("", held=True))
    first = spawn(site.get, accept="a")
    load.wait_until_running()
    second = spawn(site.get, accept="b")
    wait_for_waiters(cache, 1)
    load.finish()
    assert [answer.text for answer in results([first, second])] == ["a", "b"]


@pytest.mark.parametrize(
    "body",
    [
        "{{ request.GET.q }}",
        "{{ request.get_full_path }}",
        "{{ request.GET.urlencode }}",
        "{{ request.build_absolute_uri }}",
    ],
)
def test_one_that_reads_the_url_gets_a_copy_for_each(site, body, caplog):
    load = serve(site, body)
    assert ([site.get(f"/page/?q={q}").text[-1] for q in "abab"], load.runs) == (list("abab"), 2)
    (warning,) = warnings_in(caplog)
    assert "vary values" in warning


def test_one_that_reads_the_host_gets_a_copy_for_each(site):
    serve(site, "{{ request.get_host }}")
    hosts = ["a.example", "b.example"]
    assert [site.get(host=host).text for host in hosts] == hosts


def test_the_url_tag_does_not_tie_one_to_its_path(site):
    load = serve(site, "{% url 'home' %}")
    site.route(urlpatterns[0].callback, "other/")
    urlpatterns[0].name = "home"
    assert ([site.get(url).text for url in ("/page/", "/other/")], load.runs) == (["/page/"] * 2, 1)


def eager(request):
    return {"theme": request.COOKIES.get("theme", "")}


def lazy(request):
    return {"lazy_theme": SimpleLazyObject(lambda: request.COOKIES.get("theme", ""))}


def harmless(request):
    return {"shop": "Teas"}


class Flattening(Node):
    def render(self, context):
        return template("{{ theme }}").render(context.flatten())


@pytest.fixture
def processors(settings):
    engine = deepcopy(settings.TEMPLATES[0])
    names = "eager", "lazy", "harmless"
    engine["OPTIONS"]["context_processors"] += [f"{__name__}.{name}" for name in names]
    settings.TEMPLATES = [engine]


@pytest.mark.parametrize("body", ["{{ theme }}", "{{ lazy_theme }}", "{{ flattened }}"])
def test_a_processors_variable_counts_as_what_that_processor_read(site, processors, body):
    compiled = template(
        "{% load stampede %}{% if lazy_theme %}{% endif %}"
        f"{{% cache_flexible 60 600 side %}}{body}{{% endcache_flexible %}}"
    )
    if "flattened" in body:
        compiled.template.nodelist[-1].nodelist[:] = [Flattening()]
    site.route(lambda request: HttpResponse(compiled.render({}, request)))
    themes = ["dark", "", "light", ""]
    visitors = [site.visitor(**({"theme": theme} if theme else {})) for theme in themes]
    assert [each.get().text for each in visitors] == themes


def test_another_processors_reads_do_not_count(site, processors):
    load = serve(site, "{{ shop }}")
    assert {site.visitor(theme=theme).get().text for theme in ("dark", "light")} == {"Teas"}
    assert load.runs == 1
