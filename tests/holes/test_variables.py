"""A hole has the variables, and the tags' state, that it would have without its tag."""

import datetime as dt
import enum

import pytest
from django.contrib import messages
from django.contrib.auth.models import Group
from django.db import models
from django.shortcuts import render
from django.template.loader import render_to_string

from django_stampede import invalidate_url
from tests.support.callers import Loader
from tests.support.explaining import explain
from tests.support.holes import NOT_SHARED, SHARED, hits_of, install, page_from, without_tags
from tests.support.layers import warnings_in
from tests.support.site import View, is_hit, status

USES = {"uses": "{{ x }}", "other": "-"}


def hole(body, names=""):
    return f"{{% nocache {names} %}}{body}{{% endnocache %}}"


def fragment(body, name="f"):
    return f"{{% cache_flexible 60 600 {name} %}}{body}{{% endcache_flexible %}}"


def loop(body, over="n in 'aab'"):
    return f"{{% for {over} %}}{body}{{% endfor %}}"


@pytest.mark.parametrize("debug", [False, True])
def test_a_variable_in_its_source_is_stored_unasked(site, settings, debug):
    settings.DEBUG = debug
    assert hits_of(site, hole("{{ x }}"), "1", lambda: {"x": 1}) == SHARED


@pytest.mark.parametrize(
    "use",
    [
        "{% include 'uses' %}",
        "{% look_up 'x' %}",
        "{% look_up_quietly 'x' %}",
        "{% render_flattened 'uses' %}",
        "{% if form.upper == 'X' or 1 == 2 %}{% elif form %}1{% endif %}",
        fragment("{% include 'uses' %}"),
        fragment(hole("{% include 'uses' %}")),
    ],
)
def test_a_hit_that_needs_an_unstored_one_is_given_up(site, caplog, use):
    context = {"x": 1, "form": object()}
    assert hits_of(site, "\n" + hole(use), "\n1", lambda: context, USES)[:1] == [False]
    assert all(w.startswith("The hole at page.html, line 2 needs") for w in warnings_in(caplog))


def test_the_site_is_told_once_and_the_page_is_no_longer_stored(each_site, caplog):
    view = page_from(each_site, hole("{% include 'uses' %}"), {"x": 1}, USES)
    answers = [each_site.get() for _ in range(4)]
    assert [answer.text for answer in answers] == ["1"] * 4
    assert [status(answer) for answer in answers[1:]] == ["fwd=bypass; detail=hole"] * 3
    (warning,) = warnings_in(caplog)
    assert "page.html, line 1 needs the variable 'x'" in warning and view.runs == 4


@pytest.mark.django_db(transaction=True)
def test_explain_cache_names_it(site):
    page_from(site, hole("{% include 'uses' %}"), {"x": 1}, USES)
    assert "needs the variable 'x'" in str(explain("/page/"))


def test_a_copy_of_the_context_is_no_use_of_its_variables(site):
    source = hole("{% render_flattened 'other' %}")
    assert hits_of(site, source, "-", lambda: {"x": object()}, USES) == SHARED


def test_a_lazy_variable_is_not_evaluated_for_the_page(site):
    source = "{% with me=user %}" + hole("{{ me }}") + "{% endwith %}"
    page_from(site, source)
    answers = [visitor.get().text for visitor in (site, site.visitor("ann"), site.visitor("bob"))]
    assert answers == ["AnonymousUser", "ann", "bob"]


def effects(request):
    def happen():
        request.session["count"] = request.session.get("count", 0) + 1
        messages.info(request, "hi")
        return f"{request.session['count']}/{len(messages.get_messages(request))} "

    return {"happen": happen}


def starts_count(get_response):
    def middleware(request):
        request.session["count"] = 0
        return get_response(request)

    return middleware


@pytest.mark.parametrize("is_modified", [False, True])
def test_a_hit_that_is_given_up_leaves_no_trace(site, settings, is_modified):
    if is_modified:
        site.outer(starts_count)
    install(settings, {}, processors=[f"{__name__}.effects"])
    source = hole("{{ happen }}") + hole("{% include 'uses' %}")
    assert hits_of(site, source, "1/1 1", lambda: {"x": 1}, USES) == NOT_SHARED


def test_other_pages_that_lack_the_same_run_no_hole_twice(site, settings):
    count = Loader("")
    install(settings, {}, processors=[f"{__name__}.counted"])
    counted.count = count
    page_from(site, hole("{{ count }}") + hole("{% include 'uses' %}"), {"x": 1}, USES)
    for url in ("/page/?a", "/page/?b", "/page/?a", "/page/?b"):
        site.get(url)
    assert count.runs == 5


def counted(request):
    return {"count": counted.count}


def test_what_the_view_put_on_the_request(site):
    install(site.settings, {"page.html": hole("{{ request.section }}")})

    def view(request):
        request.section = "news"
        return render(request, "page.html")

    site.cached(view)
    assert [site.get().text for _ in range(3)] == ["news"] * 3


def memo(request):
    request.basket = object()
    return {}


def test_what_a_processor_puts_on_the_request_costs_no_hits(site, settings):
    install(settings, {}, processors=[f"{__name__}.memo"])
    assert hits_of(site, hole("{% if request.basket %}b{% endif %}"), "b") == SHARED


@pytest.mark.parametrize("adds", ["{% include 'adds' %}", None])
def test_a_sekizai_block_gets_its_part(each_site, settings, adds):
    part = '{% load sekizai_tags %}{% addtoblock "js" %}app.js{% endaddtoblock %}'
    install(settings, {}, processors=["sekizai.context_processors.sekizai"])
    settings.TEMPLATES[0]["OPTIONS"]["libraries"] = {
        "sekizai_tags": "sekizai.templatetags.sekizai_tags"
    }
    source = '{% load sekizai_tags %}{% render_block "js" %}' + hole(adds or part)
    view = page_from(each_site, source, others={"adds": part})
    assert ([each_site.get().text.strip() for _ in range(3)], view.runs) == (["app.js"] * 3, 3)


class Size(models.TextChoices):
    SMALL = "s", "Small"


class Side(enum.Enum):
    LEFT = 1


def test_a_converted_time_and_members_of_enumerations(site):
    inside = "{{ at|date:'H' }} {{ size.label }} {{ size }} {{ sides.0.name }}"
    source = hole(inside, 'at=start|timezone:"Asia/Tokyo" size sides')
    start = dt.datetime(2026, 1, 1, 12, tzinfo=dt.UTC)
    context = {"start": start, "size": Size.SMALL, "sides": [Side.LEFT]}
    assert hits_of(site, source, "21 Small s LEFT", lambda: context) == SHARED


def test_a_member_that_cannot_be_imported(site):
    class Local(models.TextChoices):
        SMALL = "s", "Small"

    source = hole("{{ size.label }}", "size")
    assert hits_of(site, source, "Small", lambda: {"size": Local.SMALL}) == NOT_SHARED


CYCLE = "{% cycle '1' '2' %}"
CHANGED = "{% ifchanged n %}{{ n }}{% else %}={% endifchanged %}"
COUNTERS = "{{ forloop.counter }}{{ forloop.last }}{{ forloop.parentloop.revcounter0 }} "
STATEFUL = {
    "cycle": loop(hole(CYCLE)),
    "two cycles": loop(hole(CYCLE) + hole(CYCLE)),
    "cycle in nested loops": loop(loop(hole(CYCLE)), "m in 'xy'"),
    "cycle in an include, which starts again": loop("{% include 'cycles' %}"),
    "ifchanged": loop(hole(CHANGED)),
    "ifchanged in nested loops": loop(loop(hole(CHANGED), "n in 'aa'"), "m in 'xy'"),
    "ifchanged in an include": loop(hole("{% include 'changes' %}", "n")),
    "counters": loop(loop(hole(COUNTERS)), "m in 'xy'"),
    "counters that are named": loop(hole(COUNTERS + CHANGED, "forloop")),
    "a loop in a fragment": fragment(loop(hole(CYCLE + CHANGED, "n"))),
    "a fragment in a loop": loop(fragment(hole(CYCLE + CHANGED + COUNTERS))),
    "both": loop(fragment(loop(hole(CYCLE + COUNTERS))), "m in 'xy'"),
}
PARTS = {"cycles": hole(CYCLE), "changes": CHANGED}


def plainly(settings, source):
    sources = {"page.html": source, **PARTS}
    install(settings, {name: without_tags(each) for name, each in sources.items()})
    return render_to_string("page.html")


@pytest.mark.parametrize("source", STATEFUL.values(), ids=STATEFUL)
def test_tags_keep_their_state_from_hole_to_hole(site, settings, source):
    expected = plainly(settings, source)
    assert hits_of(site, source, expected, others=PARTS) == SHARED
    invalidate_url("/page/")  # its fragments are then hits
    assert [site.get().text, site.visitor().request("post").text] == [expected] * 2


@pytest.mark.parametrize(
    "body",
    [
        "{% cycle '1' '2' '3' as c %}" + hole("{% cycle c %}"),
        hole(CYCLE) + "{% if n == 'a' %}{% resetcycle %}{% endif %}",
    ],
)
def test_a_cycle_that_it_shares_with_the_page_keeps_the_page_out(site, settings, caplog, body):
    assert hits_of(site, loop(body), plainly(settings, loop(body))) == NOT_SHARED
    (warning,) = warnings_in(caplog)
    assert "needs a {% cycle %}" in warning


@pytest.mark.parametrize(
    "tag", [hole("{{ name }}"), hole("{{ name }}", "name"), hole("{{ n }}", "n=name|lower")]
)
@pytest.mark.parametrize("depth", [1, 2])
def test_in_a_fragment_the_views_variables_are_each_visitors_own(settings, cache, tag, depth):
    source = fragment("{{ load }}" + tag)
    install(settings, {"page.html": fragment(source, "outer") if depth == 2 else source})
    load = Loader("")
    shown = [render_to_string("page.html", {"name": name, "load": load}) for name in ("ann", "bob")]
    assert (shown, load.runs) == (["ann", "bob"], 1)


def test_an_include_with_only_still_hides_them(settings, cache):
    install(settings, {"page.html": fragment("{% include 'a' only %}"), "a": hole("[{{ x }}]")})
    assert [render_to_string("page.html", {"x": 1}) for _ in range(2)] == ["[]"] * 2


@pytest.mark.parametrize("method", ["get", "post"])
def test_a_fragments_own_variable_that_the_hole_did_not_name(each_site, method):
    install(each_site.settings, {"page.html": fragment(loop(hole("{{ n }}")))})
    view = View(lambda request: render(request, "page.html"))
    each_site.cached(lambda request: view(request))
    for number in range(3):
        assert each_site.visitor().request(method, f"/page/?{number}").text == "aab"
    assert view.runs == 3


def test_a_fragments_second_row_is_deleted_before_its_page_is_rendered(site):
    Group.objects.bulk_create([Group(name="a"), Group(name="b")])
    source = fragment(loop(hole("{{ g.name }}", "g"), "g in groups"))
    page_from(site, source, {"groups": Group.objects.order_by("name").all})
    assert site.visitor().request("post").text == "ab"
    Group.objects.filter(name="b").delete()
    assert [site.get().text, is_hit(site.get())] == ["a", True]
