"""The fragments of one template are read together."""

from contextlib import nullcontext

import pytest
from django.db import transaction
from django.http import HttpResponse
from django.template import Context, Template
from django.test import Client

from django_stampede import invalidate_fragment, invalidate_pages
from django_stampede.core import prefetch
from django_stampede.fragments.caching import fragment_tag
from tests.support import topologies
from tests.support.commands import sent_to_servers_known_down
from tests.support.fragments import fragment, learned, source
from tests.support.site import Site, template
from tests.support.tracking import name, rename
from tests.tracking.library.models import Author


@pytest.fixture
def far(configure, link, settings):
    """`far(path)` counts the round trips of twenty fragments, each around a tagged value."""
    cache = configure(params={"LOCATION": link.url}, LEASE=60)
    loop = "{% for key, value in parts %}" + fragment("part key", "{{ value }}") + "{% endfor %}"
    compiled = template(source(loop))

    def view(request, page):
        keys = [f"{page}{n}" for n in range(20)]
        parts = [(k, lambda k=k: cache.remember(k, 60, lambda: k, tags=["all", k])) for k in keys]
        return HttpResponse(compiled.render({"parts": parts}))

    def visit(page):
        assert Client().get(f"/{page}/").content.decode() == "".join(
            f"{page}{n}" for n in range(20)
        )

    Site(settings, "decorator", False).route(view, "<page>/")
    visit("connected")
    return lambda page: link.trips_of(lambda: visit(page))


def test_twenty_take_one_round_trip_from_a_urls_third_render(far):
    trips = [[far(page) for page in "ab"] for _ in range(4)]
    assert trips[0] == [120, 120]
    assert trips[2:] == [[1, 1], [1, 1]]


def test_one_that_is_rebuilt_does_not_undo_that(far):
    far("a"), far("a")
    invalidate_fragment("part", "a7")
    assert far("a") == 5  # read all, claim, read its value, commit, read the rest


def test_one_visitors_own_fragment_is_not_read_for_others(cache, server):
    render = learned(fragment("first"), fragment("own who"), who="ann")
    for who in range(20):
        render(who=who)
    render(who="bo")
    server.config_resetstat()
    render(who=3)
    assert server.info("stats")["keyspace_hits"] == 4  # two values and their tags


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: invalidate_fragment("last"),
        lambda cache: invalidate_fragment("last", soft=True),
        lambda cache: invalidate_pages(),
        lambda cache: cache.delete_many(cache.keys("stampede.fragment.*")),
        lambda cache: cache.delete_pattern("*"),
        lambda cache: cache.clear(),
        lambda cache: [cache.mark_stale(key) for key in cache.keys("*")],
        lambda cache: [cache.set(key, "new") for key in cache.keys("*")],
        lambda cache: [cache.expire(key, 0) for key in cache.keys("*")],
        lambda cache: [cache.pexpire_at(key, 1) for key in cache.keys("*")],
    ],
)
def test_a_change_in_the_middle_of_a_render_shows_in_it(cache, change):
    render = learned(fragment("first"), "{{ change }}", fragment("last"))
    assert render(change=lambda: (change(cache), "")[1]) == "oldnew"


@pytest.mark.parametrize("is_committed", [True, False])
def test_so_does_a_write_to_a_tracked_table(configure, transactional_db, is_committed):
    configure(TRACK={})
    Author.objects.create(name="Ann")
    render = learned(fragment("first"), "{{ change }}", fragment("last", "{{ name }}"), name=name)
    with nullcontext() if is_committed else transaction.atomic():
        assert render(change=lambda: (rename(), "")[1]) == "oldBo"


@pytest.fixture
def invalidate_elsewhere(cache, server):
    def invalidate(label):
        assert server.delete(f"{cache.key_prefix}:stampede:tag:{fragment_tag(label, ())}")
        return ""

    return invalidate


def test_what_was_read_ends_with_the_render_though_its_context_goes_on(invalidate_elsewhere):
    compiled, context = Template(source(fragment("first"), fragment("last"))), Context({"text": 1})
    for _ in range(3):
        compiled.render(context)
    context["text"] = 2
    invalidate_elsewhere("last")
    assert compiled.render(context) == "12"


def test_it_ends_sooner_in_a_slow_render(invalidate_elsewhere, monkeypatch):
    monkeypatch.setattr(prefetch, "LONGEST_USE", 0)
    render = learned(fragment("first"), "{{ change }}", fragment("last"))
    assert render(change=lambda: invalidate_elsewhere("last")) == "oldnew"


def test_a_build_is_not_made_from_what_was_read_before_it(invalidate_elsewhere):
    outer = fragment("outer n", "{{ change }}" + fragment("part"))
    render = learned(fragment("first"), fragment("part"), outer, n=0)
    assert render(n=1, change=lambda: invalidate_elsewhere("part")) == "oldoldnew"


@pytest.mark.parametrize("topology", ["shards", pytest.param("cluster", marks=pytest.mark.slow)])
def test_on_several_servers(configure, deploy, topology):
    configure(deploy(topology).config)
    render = learned(*(fragment(f"f{n}") for n in range(6)))
    invalidate_fragment("f4")
    assert render() == "old" * 4 + "newold"


def test_nothing_is_read_ahead_from_a_shard_that_is_down(configure, monkeypatch):
    with topologies.shards() as shards:
        cache, (up, down) = configure(shards.config), shards.primaries
        labels, head = [f"f{n}" for n in range(60)], f"{cache.key_prefix}:stampede:tag:"
        template(source(*map(fragment, ["other", *labels]))).render({"text": "old"})
        # A tag on that shard would stop the read by itself.
        labels = [each for each in labels if up.client().exists(head + fragment_tag(each, ()))]
        render = learned(*map(fragment, labels))
        down.kill()
        sent = sent_to_servers_known_down(monkeypatch)
        assert "new" in render()
        assert "new" in render()
    assert sent == []
