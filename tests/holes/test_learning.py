"""Holes that nobody wrote. `Person` compares each page, and its effects, with the uncached one."""

import threading

import pytest
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.http import HttpResponse
from django.shortcuts import render
from django.template import Context, Engine
from django.template.loader import render_to_string

from django_stampede import invalidate_url
from django_stampede.holes import facts
from django_stampede.holes.facts import Fact, FactStore
from django_stampede.ops.learned import holes_by_view
from django_stampede.runtime.executors import drive
from django_stampede.testing import make_stale
from tests.support.callers import results, together
from tests.support.explaining import report
from tests.support.learning import Person, is_given_up, serve, set_up
from tests.support.site import is_hit, status

GREETING = "<h1>{{ title }}</h1>\n{% if user.is_authenticated %}{{ user }}{% endif %}"
local = threading.local()


@pytest.fixture
def ann(site):
    return Person(site, "ann")


@pytest.fixture
def guest(site):
    return Person(site, "guest", is_member=False)


def replays_in(requests):
    return sum(hasattr(request, "stampede_replay") for request in requests)


def test_members_share_a_page_that_greets_them(each_site):
    requests = serve(each_site, GREETING + "{% csrf_token %}")
    assert status(Person(each_site, "ann").get()) == "fwd=bypass; detail=learning"
    others = Person(each_site, "bob"), Person(each_site, "guest", is_member=False)
    assert [person.hits(1) for person in others] == [[True], [True]]
    assert (len(requests), replays_in(requests)) == (2, 1)


def test_a_page_gets_holes_only_once_somebody_needs_them(site, ann, guest):
    requests = serve(site, GREETING)
    assert guest.hits(2) == [False, True] and len(requests) == 1
    assert "private" not in guest.get().get("Cache-Control", "")
    assert ann.hits(2) == [False, True]
    assert is_hit(guest.get()) and (len(requests), replays_in(requests)) == (2, 1)


@pytest.mark.parametrize("guests_first", [0, 1])
def test_a_replay_sees_the_rows_of_a_sites_own_test_case(each_site, guests_first):
    Group.objects.create(name="uncommitted")
    serve(each_site, "{{ name }} {{ user }}", lambda: {"name": Group.objects.get().name})
    for _ in range(guests_first):
        each_site.get()
    ann = each_site.visitor("ann")
    first, second = ann.get(), ann.get()
    assert (first.text, second.text, is_hit(second)) == ("uncommitted ann",) * 2 + (True,)


def test_it_can_be_turned_off(site, ann):
    requests = serve(site, GREETING)
    site.settings.STAMPEDE_PAGES = {**site.settings.STAMPEDE_PAGES, "LEARN_HOLES": False}
    assert ann.hits() == [False] * 3 and replays_in(requests) == 0


def test_after_a_write_one_render_gives_the_page_with_its_holes(each_site):
    row = Group.objects.create(name="old")
    requests = serve(each_site, GREETING, lambda: {"title": Group.objects.get().name})
    ann, guest = Person(each_site, "ann"), Person(each_site, "guest", is_member=False)
    ann.get()
    for first, second in ((guest, ann), (ann, guest)):
        requests.clear()
        row.name += "er"
        row.save()
        invalidate_url("http://testserver/page/")  # for the decorator, which does not track
        assert first.hits(1) + second.hits(1) == [False, True]
        assert (len(requests), replays_in(requests)) == (1, 1)


def test_a_refresh_keeps_the_holes(site, ann):
    requests = serve(site, GREETING)
    ann.get()
    make_stale("http://testserver/page/")
    assert ann.hits() == [True] * 3 and replays_in(requests) == 2


@pytest.mark.parametrize(
    "source",
    [
        "{% whoami as x %}{% if x %}{{ x|upper }}{% endif %}{% look_up 'x' %}",
        "{% if user.is_authenticated %}{% firstof 'new' as n %}{% endif %}{{ n }}",
        "{{ nickname }}{{ nickname|upper }}{{ nickname|lower }}",
        "{{ unread }}{% look_up 'unread' %}",
        "{% for n in 'xy' %}{% card n %}{% flat_card %}{% endfor %}",
        "{% for n in 'xyz' %}{% if user %}{% cycle 1 2 %}{{ forloop.last }}{% endif %}{% endfor %}",
        "{% signed %}{{ user }}{% endsigned %}{% filter upper %}{{ user }}{% endfilter %}",
        "{% render_apart 'card.html' %}",
        "{% with user='shadow' %}{{ user }}{% whoami %}{% endwith %}",
        "{% count_visit %}{% tell_members %}{% for m in messages %}{{ m }}{% endfor %}",
        "{% cache_flexible 60 600 name %}{{ user }}{% endcache_flexible %}",
        "{% whoami as x %}{% nocache %}{{ x }}{{ user }}{% endnocache %}",
    ],
)
def test_one_replay_is_enough(site, ann, guest, source):
    requests = serve(site, source, lambda: {"n": "p"}, processors=["unread", "helpers"])
    assert ann.hits(2) == [False, True]
    assert guest.hits(1) == Person(site, "bob").hits(1) == [True]
    assert replays_in(requests) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{% for_members 'n' %}",
        "{% set_for_members 'x' %}{{ x }}",
        "{{ user }}{{ unread }}",
        "{% with all=letters %}{% append_for_members all %}{{ all }}{% endwith %}",
        "{% append_for_members notes %}{{ notes }}",
        "{% if 1 %}{% mark_for_members row %}{{ row.mark }}{% endif %}",
        "{% mark_for_members request %}{{ request.mark }}",
        "{% next_for_members %}{% next_number %}",
        "{% count_visit %}{% tell_members %}{% for_members 'n' %}",
    ],
)
def test_what_only_a_member_shows_gives_up_a_hit_and_is_learned(site, ann, guest, source):
    row = Group.objects.create(name="row")

    def context():
        return {"n": "p", "letters": [], "row": Group.objects.get(pk=row.pk)}

    # Only a guest has been seen. The cookie is why a page without holes would not be for them.
    serve(site, "{{ theme }}" + source, context, processors=["theme", "helpers", "unread"])
    first = Person(site, "first", is_member=False, secret="dark")
    assert first.hits(2) == [False, True]
    answers = [ann.get() for _ in range(9)]
    assert is_given_up(answers[0])
    assert not any(map(is_given_up, answers[-3:]))
    guest.get()


@pytest.mark.parametrize(
    "source",
    [
        "{% if user.is_authenticated %}{{ numbers|length }}{% endif %}",
        "{% whoami as x %}{% if x %}{{ numbers|length }}{% endif %}",
        "{% next_number %}{% if user %}{% next_number %}{% endif %}",
        "{% cycle 1 2 as c %}{% if user %}{% cycle c %}{% endif %}{% cycle c %}",
    ],
)
def test_a_page_whose_reads_cannot_be_holes_is_not_replayed(site, ann, source):
    requests = serve(site, source, lambda: {"numbers": range(3)})
    assert ann.hits() == [False] * 3 and replays_in(requests) == 0


@pytest.mark.parametrize("tag", ["{% cycle 1 2 3 %}", "{% ifchanged %}new{% endifchanged %}"])
def test_a_tag_with_state_may_run_in_a_hole_and_outside_it(site, ann, guest, tag):
    source = """{% extends 'base' %}{% block b %}
        {% if user.is_authenticated %}{{ block.super }}{% endif %} {{ block.super }}
    {% endblock %}"""
    serve(site, source, others={"base": f"{{% block b %}}{tag}{{% endblock %}}"})
    ann.hits(4)
    guest.hits()


@pytest.mark.parametrize(
    ("rows", "more", "lines"),
    [
        (list(range(60)), "", ["page.html, line 1"]),
        (range(60), "", []),  # it cannot be stored, so the loop cannot be a hole
        (range(60), "{{ row }}" * 3, ["page.html, line 2"]),
        (range(9), "", ["page.html, line 2"]),
    ],
)
def test_many_small_holes_in_a_loop_are_one_hole_or_none(site, ann, rows, more, lines):
    source = f"{{% for row in rows %}}\n{{{{ user }}}}{more}{{% endfor %}}"
    serve(site, source, lambda: {"rows": rows})
    assert ann.hits(2) == [False, bool(lines)]
    assert [line for view in holes_by_view().values() for line in view] == lines


def shout(request):
    response = render(request, "page.html")
    response.content = response.content.replace(b"bob", b"BOB")
    return response


def append(request):
    response = render(request, "page.html")
    response.write(len(response.content))
    return response


def measure(request):
    response = render(request, "page.html")
    response["X-Length"] = len(response.content)
    return response


def with_thread_local(request):
    local.section = request.path
    return render(request, "page.html")


@pytest.mark.parametrize(
    "view",
    [
        shout,
        append,
        measure,
        with_thread_local,
        lambda request: HttpResponse(render_to_string("page.html", {}, request)),
        lambda request: render(request, "page.html", {"title": str(request.user)}),
    ],
)
def test_nor_is_that_of_a_view_that_takes_part(site, ann, view):
    set_up(site, {"page.html": GREETING})
    site.cached(view)
    try:
        assert ann.hits(2) + Person(site, "bob").hits(2) == [False] * 4
    finally:
        vars(local).clear()


def test_holes_and_processors_see_what_the_view_set_on_the_request(site, ann):
    def view(request):
        request.section = "news"
        request.is_wide = False
        return render(request, "page.html")

    source = "{% if user %}{{ request.section }} {{ request.is_wide }}{% endif %}"
    set_up(site, {"page.html": source})
    site.cached(view)
    assert ann.hits() == [False, True, True]


class Strategy:
    def __init__(self, request):
        self.request = request
        self.discount = len(str(request.user))

    def price(self):
        return 100

    def own_price(self):
        return 100 - self.discount


class Plan:
    def name(self):
        return "pro" if self is PRO else "free"


PRO = Plan()


def with_objects(get_response):
    def middleware(request):
        request.strategy = Strategy(request)
        request.plan = PRO if request.user.username == "ann" else Plan()
        if request.user.username == "bob":
            request.strategy.price = lambda: 1
        return get_response(request)

    return middleware


@pytest.mark.parametrize(
    ("source", "holes"),
    [
        ("{{ request.strategy.price }}", 0),
        ("{{ request.strategy.own_price }}", 1),
        ("{{ request.plan.name }}", 1),
    ],
)
def test_an_object_on_the_request_is_personal_by_its_state(site, ann, guest, source, holes):
    site.outer(with_objects)
    serve(site, source)
    guest.get()
    assert ann.hits(2) == [True, True]
    Person(site, "bob").hits(2)
    assert sum(map(len, holes_by_view().values())) == holes


def test_a_cold_burst_of_members_runs_the_view_twice(site):
    requests = serve(site, "{{ request.session.secret }}{{ request.session.items|length }}")
    people = [Person(site, f"v{n}", is_member=False) for n in range(8)]
    for person in people:
        person.confide(person.name)
    waiting = people.copy()
    answers = results(together(len(people), lambda: waiting.pop().browser.get().text))
    assert sorted(answers) == [f"{person.name}1" for person in people]
    assert len(requests) == 2


def test_what_was_learned_serves_other_pages_and_workers_until_a_template_changes(site, ann):
    sources = {"a": "a{% include 'head' %}", "b": "b{% include 'head' %}", "head": GREETING}
    set_up(site, sources)
    renders = []
    for name in "ab":
        site.cached(lambda r, name=name: renders.append(name) or render(r, name), f"{name}/")
    ann.get("/a/")

    def renders_to_warm():
        facts._last_seen.clear()  # as in a new process
        invalidate_url("http://testserver/b/")
        renders.clear()
        call_command("warm_cache", "--url=http://testserver/b/", concurrency=1, verbosity=0)
        count = len(renders)
        assert is_hit(ann.get("/b/"))
        return count

    assert renders_to_warm() == 1
    set_up(site, {**sources, "head": "{{ user }}!"})
    assert renders_to_warm() == 2


def test_what_two_workers_learn_at_once_is_all_kept(cache, monkeypatch):
    store = drive(FactStore.of(cache.handle()))
    drive(store.add([Fact("hole", "first")]))
    read = store._read

    async def read_and_be_overtaken():
        entry = await read()
        seen = facts._last_seen.get(store._key)
        monkeypatch.undo()
        await store.add([Fact("hole", "theirs")])
        facts._last_seen.put(store._key, seen)  # that was another process
        return entry

    monkeypatch.setattr(store, "_read", read_and_be_overtaken)
    drive(store.add([Fact("hole", "ours")]))
    facts._last_seen.clear()
    assert [fact.subject for fact in drive(store.load()).all] == ["first", "theirs", "ours"]


def test_a_wrong_fact_costs_no_page(site, ann, cache):
    serve(site, "{% signed %}{{ user }}{% endsigned %}{{ title }}", lambda: {"title": range(2)})
    ann.get()
    store = drive(FactStore.of(cache.handle()))
    page = next(fact.subject for fact in store.last_seen.all).rpartition(":")[0]
    drive(store.add([Fact("hole", f"{page}:{ordinal}") for ordinal in range(5)]))
    invalidate_url("http://testserver/page/")
    assert ann.hits() == [False, True, True]


def test_explain_cache_and_the_admin_list_them(site, ann):
    source = "{{ unread }}\n{% if user.is_authenticated %}{{ user.groups.count }}{% endif %}"
    serve(site, source, processors=["unread"])
    found = report("http://testserver/page/", "--user=ann")
    processor = "the context processor tests.support.personal_tags.unread"
    assert (found["pages"][0]["verdict"], found["causes"]) == ("shared", [])
    holes = {hole["at"]: hole["queries"] for hole in found["holes"] if hole["kind"] == "learned"}
    assert holes == {processor: 1, "page.html:1": 0, "page.html:2": 1}
    assert holes_by_view() == {}
    ann.get()
    assert list(holes_by_view().values()) == [["page.html, line 1", "page.html, line 2", processor]]


def test_explain_cache_says_why_a_read_is_no_hole(site):
    serve(site, "{% if user.is_staff %}{{ numbers }}{% endif %}", lambda: {"numbers": range(3)})
    summaries = [cause["summary"] for cause in report("http://testserver/page/")["causes"]]
    assert "At page.html, line 1, it needs 'numbers'" in " ".join(summaries)


def test_an_error_in_a_node_still_names_its_line(site):
    template = Engine(debug=True).from_string("fine\n{% if 1 %}\n{{ fail }}{% endif %}")
    with pytest.raises(ZeroDivisionError) as raised:
        template.render(Context({"fail": lambda: 1 / 0}))
    assert raised.value.template_debug["line"] == 3
