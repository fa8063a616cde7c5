"""`cache_stats`, and the figures behind it."""

import io
import json
import time

import pytest
from django.core.management import CommandError, call_command
from django.http import HttpResponse

from django_stampede.ops.stats.summary import TableStats, summarize
from tests.support.callers import never
from tests.support.counting import counter_of
from tests.support.site import Site
from tests.support.tracking import name, rename, retitle, title
from tests.tracking.library.models import Author, Book


def cache_stats(*args):
    out = io.StringIO()
    call_command("cache_stats", *args, stdout=out, stderr=out)
    return out.getvalue()


def about(request):
    return HttpResponse("about")


def search(request):
    return HttpResponse("found")


@pytest.fixture
def site(settings, cache):
    site = Site(settings, "middleware", is_async=False)
    site.route(about, "about/")
    site.route(search, "search/")
    return site


def test_the_views_that_miss_most_come_first(site, cache):
    for query in "abc":
        site.get(f"/search/?q={query}"), site.get("/about/")
    site.visitor().request("head", "/search/", headers={"authorization": "x"})
    cache.remember("k", 60, int)
    data = json.loads(cache_stats("--json"))
    assert [data[result] for result in ("hit", "stale", "miss", "bypass")] == [2, 0, 5, 1]
    assert (data["hit_rate"], data["pages"]["miss"], data["values"]["miss"]) == (0.25, 4, 1)
    assert sum(period["miss"] for period in data["timeline"]) == 5
    assert [(view["view"], view["reasons"]) for view in data["views"]] == [
        (f"{__name__}.search", {"uri-miss": 3, "authorization": 1}),
        (f"{__name__}.about", {"uri-miss": 1}),
    ]
    text = cache_stats("--top=1")
    assert "search: 4 of 4 (uri-miss 3, authorization 1)" in text
    assert "25.0%" in text and f"{__name__}.about" not in text


def test_a_hit_saves_what_keys_like_its_own_took_to_build(cache):
    counter_of(cache).count_build("values", "report:1", 3.0, ())
    counter_of(cache).count_build("values", "report:2", 1.0, ())
    counter_of(cache).count_build("values", "price:1", 0.01, ())
    for key, hits in (("report:3", 5), ("price:2", 100), ("never built", 7)):
        cache.set(key, 1)
        for _ in range(hits):
            cache.remember(key, 60, never)
    assert summarize().seconds_saved == pytest.approx(5 * 2.0 + 100 * 0.01)
    assert "Time saved: about 11.0 s" in cache_stats()


def test_a_warmed_page_saves_time_though_warming_is_no_traffic(site, cache):
    def slow(request):
        return HttpResponse(cache.remember("part", 60, lambda: time.sleep(0.02)))

    site.route(slow, "slow/")
    call_command("warm_cache", "--url=http://testserver/slow/", verbosity=0)
    assert summarize().counts.total == 0
    site.get("/slow/"), site.get("/slow/")
    assert summarize().seconds_saved >= 0.04


def test_tables_are_blamed_once_for_each_entry_built_again(configure, transactional_db):
    cache = configure(STATS=True, TRACK={})
    Book.objects.create(title="Rain", author=Author.objects.create(name="Ann"))

    def read():
        for _ in range(2):
            cache.remember("name", 60, name)
            cache.remember("both", 60, lambda: (name(), title()))

    read(), rename(), rename("Cy"), read(), retitle(), read(), cache.delete("both"), read()
    assert summarize().tables == [TableStats("library_author", 2), TableStats("library_book", 1)]
    assert "library_author: 2" in cache_stats()


def test_a_name_cannot_move_the_cursor(cache):
    counter_of(cache).count("pages", "miss", "\x1b[2J\tview\n", "uri-miss")
    assert r"\x1b[2J\tview\n: 1 of 1" in cache_stats()


def test_with_nothing_to_show_it_says_why(cache, configure, deploy, settings):
    assert "Nothing has been counted" in cache_stats()
    for flag, message in (
        ("--hours=25", "0 to 24"),
        ("--top=0", "at least"),
        ("--cache=x", "named"),
    ):
        with pytest.raises(CommandError, match=message):
            cache_stats(flag)
    configure(deploy("locmem").config, STATS=True).clear()
    assert "cannot see the server's" in cache_stats()
    configure()
    with pytest.raises(CommandError, match=r'Statistics are off.*\["STATS"\] to True'):
        cache_stats()
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    with pytest.raises(CommandError, match="BACKEND"):
        cache_stats()
