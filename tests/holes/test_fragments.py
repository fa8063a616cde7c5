"""Holes in fragments, and fragments in holes."""

import pytest
from django.contrib.auth.models import Group, User
from django.shortcuts import redirect, render
from django.template import TemplateSyntaxError
from django.template.loader import render_to_string

from django_stampede import invalidate_fragment, invalidate_url
from tests.support.callers import Loader, results, together
from tests.support.holes import TOKENS, install, page_from
from tests.support.site import is_hit

NAME = "{% nocache %}<{{ user }}>{% endnocache %}"


def fragment(body, name="side"):
    return f"{{% cache_flexible 60 600 {name} %}}{body}{{% endcache_flexible %}}"


@pytest.fixture
def show(rf, cache):
    def show(name="ann", **context):
        (request := rf.get("/")).user = User(username=name)
        return render_to_string("page.html", context, request)

    return show


def test_a_burst_renders_the_shared_part_once(settings, show):
    install(settings, {"page.html": fragment("{{ load }}" + NAME)})
    load, names = Loader("x"), iter(range(10))
    shown = results(together(10, lambda: show(str(next(names)), load=load)))
    assert (sorted(shown), load.runs) == ([f"x<{n}>" for n in range(10)], 1)


def test_a_stale_one_is_refreshed_with_its_holes(settings, show):
    install(settings, {"page.html": fragment("{{ load }}" + NAME)})
    show(load="old")
    invalidate_fragment("side", soft=True)
    assert [show("bob", load="new"), show("cy", load="unused")] == ["new<bob>", "new<cy>"]


def test_its_holes_become_those_of_the_fragment_and_the_page_around_it(each_site):
    load = Loader("x")
    page_from(each_site, fragment(fragment("{{ load }}" + NAME, "inner"), "outer"), {"load": load})
    for drop in (None, "outer"):
        each_site.get()
        assert is_hit(hit := each_site.visitor("ann").get()) and hit.text == "x<ann>"
        invalidate_url("/page/")
        invalidate_fragment(drop or "nothing")
    assert (each_site.get().text, load.runs) == ("x<AnonymousUser>", 1)


def test_a_fragment_in_a_hole_is_not_one_of_the_pages_parts(site):
    inside = fragment("{{ g.name }}" + NAME, "card g")
    page_from(
        site, f"{{% nocache g %}}{inside}{{% endnocache %}}", {"g": Group.objects.create(name="a")}
    )
    site.get()
    Group.objects.update(name="b")
    assert site.visitor("ann").get().text == "a<ann>"
    invalidate_fragment("card", Group.objects.get())
    assert is_hit(hit := site.visitor("ann").get()) and hit.text == "b<ann>"


def test_a_block_that_was_rendered_in_place_keeps_all_fragments_around_it_out(settings, show):
    install(settings, {"page.html": fragment(fragment("{{ other }}", "inner")), "other.html": NAME})
    for name in ("ann", "bob"):

        def other(name=name):
            return render_to_string("other.html").replace("<>", name)

        assert show(other=other) == name


def test_so_does_the_hole_of_a_stored_fragment_that_was_filled_in_place(site):
    def other(request):
        return lambda: render_to_string("inner.html", {}, request)

    install(
        site.settings, {"page.html": fragment("{{ other }}"), "inner.html": fragment(NAME, "inner")}
    )
    site.route(lambda request: render(request, "page.html", {"other": other(request)}))
    assert [site.visitor(name).request("post").text for name in "ab"] == ["<a>", "<b>"]


def test_one_with_a_hidden_token_is_not_stored(site):
    load = Loader("x")
    page_from(site, fragment("{{ load }} {{ csrf_token }} {{ csrf_token|upper }}"), {"load": load})
    site.visitor().request("post")
    site.visitor().request("post")
    assert load.runs == 2


@pytest.mark.parametrize("method", ["get", "post"])
def test_a_deleted_row_makes_a_miss(site, method):
    Group.objects.create(name="a")
    loop = "{% for g in groups %}{% nocache g %}{{ g.name }}{% endnocache %}{% endfor %}"
    page_from(site, f"[{fragment(loop)}]", {"groups": Group.objects.all})
    assert site.visitor().request("post").text == "[a]"
    Group.objects.all().delete()
    assert site.visitor().request(method).text == "[]"


def test_a_changed_template_is_a_miss(settings, show):
    install(settings, {"page.html": fragment("old" + NAME)})
    show()
    install(settings, {"page.html": fragment("new{{ load }}" + NAME)})
    assert [show(load=1), show("bob", load=2)] == ["new1<ann>", "new1<bob>"]


@pytest.mark.parametrize("method", ["get", "post"])
def test_each_reader_gets_their_own_token(site, method):
    load = Loader("x")
    page_from(site, fragment("{{ load }} {{ csrf_token }}"), {"load": load})
    for number in range(2):
        visitor = site.visitor()
        token = TOKENS.search(visitor.request(method, f"/page/?{number}").text)[0]
        visitor.client.handler.enforce_csrf_checks = True
        assert visitor.request("post", headers={"X-CSRFToken": token}).status_code == 200
    assert load.runs == 1 and is_hit(site.get("/page/?0")) is (method == "get")


@pytest.mark.django_db
def test_a_model_passes_through_a_hole_a_fragment_and_an_inner_hole(site, settings):
    inner = fragment("{% nocache group %}{{ group.name }}{% endnocache %}", "side user.pk")
    install(settings, {"page.html": "{% nocache group %}" + inner + "{% endnocache %}"})
    group = Group.objects.create(name="editors")
    site.page(lambda request: render(request, "page.html", {"group": group}))
    answers = [visitor.get() for visitor in (site, site, site.visitor("bob"))]
    assert [answer.content for answer in answers] == [b"editors"] * 3
    assert is_hit(answers[2])


def test_ifchanged_needs_variables_around_a_block(settings, show):
    def loop(tag):
        body = f"{{% {tag} %}}{{% nocache n %}}{{{{ n }}}}{{% endnocache %}}{{% endifchanged %}}"
        install(settings, {"page.html": fragment("{% for n in ns %}" + body + "{% endfor %}")})
        return show(ns=[1, 1, 2])

    with pytest.raises(TemplateSyntaxError, match=r"page.html, line 1 is inside \{% ifchanged"):
        loop("ifchanged")
    assert loop("ifchanged n") == "12"


def test_output_that_a_redirecting_view_kept_is_reported(site, settings, caplog):
    install(settings, {"page.html": NAME})
    site.page(lambda request: render(request, "page.html") and redirect("/"))
    assert site.get().status_code == 302
    assert "page.html, line 1 was rendered by render()" in caplog.text
