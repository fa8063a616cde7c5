"""A page ends when a cache key that it read is changed, with no TRACK setting."""

import json
from copy import copy
from pathlib import Path

import pytest
from asgiref.sync import async_to_sync
from django.core.cache import cache as default
from django.core.cache import caches
from django.core.cache.utils import make_template_fragment_key
from django.http import HttpResponse
from django_redis.cache import RedisCache
from django_redis.client import DefaultClient

from django_stampede import cache_flexible, invalidate_fragment, untracked
from django_stampede.core.keys_read import MAX_KEYS
from tests.support.callers import Loader, eventually, never, spawn
from tests.support.internals import location_and_params, wait_for_refreshes, wait_for_waiters
from tests.support.params import EVERY_STORE
from tests.support.site import is_hit, status, template
from tests.support.topologies import config_for
from tests.support.writers import call

FIXTURES = Path(__file__).parent.parent / "fixtures"
both = pytest.mark.parametrize("flavour", ["sync", "async"])


@pytest.fixture
def through():
    return "middleware"


@pytest.fixture
def flavour():
    return "sync"


def text(site, url="/page/"):
    return site.get(url).content.decode()


def shown(site, url="/page/"):
    """The page, which must then be a hit."""
    first, second = site.get(url), site.get(url)
    assert is_hit(second), status(second)
    assert first.content == second.content
    return first.content.decode()


def page(site, read, **kwargs):
    return site.page(lambda request: str(read()), **kwargs)


def awaited(method, *args):
    async def run():
        return await getattr(default, method)(*args)

    return lambda: async_to_sync(run)()


READS = {
    "get": lambda: default.get("k"),
    "aget": awaited("aget", "k"),
    "get_many": lambda: default.get_many(["other", "k"]),
    "aget_many": awaited("aget_many", ["other", "k"]),
    "has_key": lambda: default.has_key("k"),
    "in": lambda: "k" in default,
    "ahas_key": awaited("ahas_key", "k"),
    "get_or_set": lambda: default.get_or_set("k", 0),
    "get_or_set with a callback": lambda: default.get_or_set("k", lambda: 0),
    "aget_or_set": awaited("aget_or_set", "k", lambda: 0),
    "remember": lambda: default.remember("k", 60, lambda: 0),
    "aremember": awaited("aremember", "k", 60, lambda: 0),
    "remember_many": lambda: default.remember_many(["k"], 60, lambda keys: {}),
}


def expire(cache):
    cache.pexpire("k", 1)
    eventually(lambda: not cache.has_key("k"))


CHANGES = {
    "set": lambda cache: cache.set("k", 2),
    "set_many": lambda cache: cache.set_many({"k": 2}),
    "put": lambda cache: cache.put("k", 2, 60),
    "refresh": lambda cache: cache.refresh("k", 60, lambda: 2),
    "incr": lambda cache: cache.incr("k"),
    "decr": lambda cache: cache.decr("k"),
    "delete": lambda cache: cache.delete("k"),
    "delete_many": lambda cache: cache.delete_many(["k"]),
    "delete_pattern": lambda cache: cache.delete_pattern("k*"),
    "clear": lambda cache: cache.clear(),
    "incr_version": lambda cache: cache.incr_version("k"),
    "touch": lambda cache: cache.touch("k", 0),
    "expiry": expire,
}


@pytest.mark.parametrize("read", READS)
def test_each_read_is_followed(site, cache, read):
    page(site, READS[read])
    before = shown(site)
    cache.set("k", 1)
    assert before != shown(site) == str(READS[read]())
    cache.delete("k")
    assert shown(site) == before


class TestOnEachStore:
    @pytest.fixture(params=EVERY_STORE)
    def deployment(self, request, deploy):
        return deploy(request.param)

    @both
    def test_each_change_ends_the_page(self, site, cache):
        page(site, lambda: default.get_many(["k", "absent", *"abc"]))
        cache.set_many(dict.fromkeys("abc", "x" * 100))
        for name, change in CHANGES.items():
            cache.set("k", 1)
            before = shown(site)
            change(cache)
            assert before != shown(site) == str(cache.get_many(["k", *"abc"])), name
        cache.add("absent", "")
        assert "absent" in shown(site)


class OwnClient(DefaultClient):
    def get(self, *args, **kwargs):
        return super().get(*args, **kwargs)


@pytest.mark.parametrize(
    "options",
    [
        {"CLIENT_CLASS": f"{__name__}.OwnClient"},
        {"COMPRESSOR": "django_redis.compressors.zlib.ZlibCompressor"},
        {"SERIALIZER": "django_redis.serializers.json.JSONSerializer"},
    ],
    ids=["client", "compressor", "serializer"],
)
def test_with_other_options(site, configure, options):
    cache = configure(options=options)
    page(site, lambda: default.get("k") or (default.set("k", "filled" * 9) and "filled" * 9))
    assert shown(site) == "filled" * 9
    cache.set("k", "new")
    assert shown(site) == "new"


def test_a_write_by_another_process_or_by_plain_django_redis(site, cache, start_process):
    page(site, READS["get"])
    assert shown(site) == "None"
    start_process(call, "set", "k", "theirs").result()
    assert shown(site) == "theirs"
    RedisCache(*location_and_params(cache)).set("k", "django-redis")
    assert shown(site) == "django-redis"


def test_djangos_cache_tag(site, cache):
    words = Loader("old")
    source = template("{% load cache %}{% cache 60 banner %}{{ words }}{% endcache %}")
    page(site, lambda: source.render({"words": lambda: words()}))
    assert shown(site) == "old"
    words.value = "new"
    cache.delete(make_template_fragment_key("banner"))
    assert shown(site) == "new"


@both
@pytest.mark.parametrize("backend", ["redis", "locmem"])
def test_a_key_or_a_tag_in_another_cache(site, settings, deploy, backend):
    own = settings.CACHES["default"]
    config = {**own, "VERSION": 2} if backend == "redis" else deploy("locmem").config
    settings.CACHES = {"default": own, "other": {**config, "KEY_PREFIX": f"{own['KEY_PREFIX']}2"}}
    caches["other"].delete("k")
    page(site, lambda: caches["other"].get("k"))
    assert shown(site) == "None"
    caches["other"].put("k", "tagged", 60, tags="t")
    assert shown(site) == "tagged"
    caches["other"].invalidate_tags("t")
    assert text(site) == "None"


def test_a_cache_that_is_away_reads_as_empty(site, settings, own):
    other = config_for(own.url, IGNORE_EXCEPTIONS=True)
    settings.CACHES = {**settings.CACHES, "other": other}
    caches["other"].set("k", "old")
    page(site, lambda: caches["other"].get("k"))
    assert shown(site) == "old"
    own.kill()
    assert shown(site) == "None"


def test_in_an_outage_with_memory(site, configure, own):
    cache = configure(config_for(own.url, IGNORE_EXCEPTIONS=True), ON_OUTAGE="memory")
    page(site, lambda: (default.get("absent"), default.remember("k", 60, lambda: "old")))
    shown(site)
    own.kill()
    assert shown(site) == "(None, 'old')"
    cache.put("k", "new", 60)
    assert shown(site) == "(None, 'new')"


# What the render itself writes


def test_to_fill_a_key_with_one_costs_one_more_render(site, cache):
    view = page(site, lambda: default.set("version", default.get("version", 1)))
    assert [is_hit(site.get()) for _ in range(3)] == [False, False, True]
    assert view.runs == 2


def test_to_fill_a_key_or_write_it_back_is_no_change(site, cache):
    def as_a_cms_does():
        default.set("version", default.get("version", 7))
        if default.get("lock") is None and default.add("lock", 1):
            default.delete("lock")
        content = default.get("content")
        if content is None:
            default.set_many({"content": (content := "page")})
        return content

    view = page(site, as_a_cms_does)
    page(site, as_a_cms_does, at="other/")
    assert (shown(site), shown(site, "/other/"), shown(site), view.runs) == ("page",) * 3 + (1,)


@pytest.mark.parametrize("write", [default.set, lambda key, value: default.set_many({key: value})])
def test_nor_is_to_write_back_a_value_that_pickles_in_another_way(site, cache, write):
    def as_wagtail_does():
        rendition = default.get("rendition")
        rendition["image"] = {"title": "Beans".lower().title()}  # equal, but another string
        write("rendition", rendition)
        return rendition["title"]

    cache.set("rendition", {"title": (title := "Beans"), "image": {"title": title}})
    other = page(site, lambda: default.get("rendition")["title"], at="other/")
    view = page(site, as_wagtail_does)
    assert [shown(site, url) for url in ("/other/", "/page/") * 2] == ["Beans"] * 4
    assert (view.runs, other.runs) == (1, 1)


@pytest.mark.parametrize(
    "count",
    [
        lambda: default.incr("visits:7"),
        awaited("aincr", "visits:7"),
        lambda: default.set("visits:7", default.get("visits:7") + 1),
    ],
    ids=["incr", "aincr", "get and set"],
)
def test_counting_is_an_effect(site, cache, count, caplog):
    cache.set("visits:7", 0)
    page(site, count)
    assert all("detail=write" in status(site.get()) for _ in range(3))
    assert cache.get("visits:7") == 3
    assert "the cache key 'visits:#'" in caplog.text


@both
@pytest.mark.parametrize("options", [{}, {"CLIENT_CLASS": f"{__name__}.OwnClient"}])
def test_a_rate_limit_that_starts_with_add_counts_each_visit(site, configure, options):
    configure(options=options)
    page(site, lambda: 1 if default.add("limit", 1) else default.incr("limit"))
    assert [text(site) for _ in range(4)] == ["1", "2", "3", "4"]


@pytest.mark.parametrize("options", [{}, {"CLIENT_CLASS": f"{__name__}.OwnClient"}])
@pytest.mark.parametrize(("start", "step"), [(100, -1), (0.0, 0.5), ([], ["visit"]), ([0], [1])])
def test_a_count_may_start_from_any_default(site, configure, options, start, step):
    cache = configure(options=options)

    def count():
        total = default.get("n", copy(start))
        total += step
        default.set("n", total)

    page(site, count)
    for _ in range(3):
        site.get()
    assert cache.get("n") == start + step * 3


def test_a_page_follows_whether_its_add_would_succeed(site, cache):
    page(site, lambda: default.add("k", 1))
    for _ in range(2):
        assert (text(site), shown(site)) == ("True", "False")
        cache.delete("k")


def test_a_value_that_starts_a_count_is_built_once(site, cache):
    def count():
        default.add("runs", 0)
        return default.incr("runs")

    assert [default.remember("k", 60, count, track=True) for _ in range(3)] == [1, 1, 1]


def test_a_lock_that_is_added_and_deleted_costs_no_hits(site, cache):
    view = page(site, lambda: default.add("lock", 1) and default.delete("lock"))
    assert (shown(site), view.runs) == ("True", 1)


def test_nor_does_get_or_set_with_a_plain_value(site, cache):
    view = page(site, lambda: default.get_or_set("k", 2))
    assert (shown(site), view.runs) == ("2", 1)


@pytest.mark.parametrize(
    "count", [lambda: default.add("n", 1), lambda: default.set("n", default.get("n", 0) + 1)]
)
def test_a_count_starts_again_after_its_key_has_gone(site, cache, count):
    page(site, count)
    assert "detail=write" in status(site.get())
    cache.delete("n")
    site.get()
    assert cache.get("n") == 1


@pytest.mark.parametrize("through", ["decorator"])
def test_a_view_that_is_not_tracked_keeps_its_lifetime(site, cache):
    page(site, lambda: (default.get("k"), default.incr("n", ignore_key_check=True)))
    before = shown(site)
    cache.set("k", "new")
    assert shown(site) == before


# What does not count


def throttle(get_response):
    def middleware(request):
        default.set("requests", default.get("requests", 0) + 1)
        default.get(f"banned:{default.get('requests')}")
        default.set("banned:1", True)
        return get_response(request)

    return middleware


@both
def test_what_middleware_reads_does_not_count(site):
    site.outer(throttle)
    page(site, lambda: "page")
    assert shown(site) == "page"


def test_nor_do_untracked_reads_and_sessions(site, settings, cache, server):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.cache"
    session_key = f"django.contrib.sessions.cache{'a' * 32}"

    def read():
        with untracked():
            default.get("k")
        return default.get(session_key)

    page(site, read)
    shown(site)
    cache.set_many({"k": 1, session_key: {}})
    assert is_hit(site.get())


def test_a_page_that_reads_too_many_keys_is_not_kept(site, cache, caplog):
    page(site, lambda: default.get_many(range(MAX_KEYS + 1)))
    site.get()
    cache.set(MAX_KEYS, "last")
    assert "last" in text(site)
    assert "too many to check" in caplog.text


# Parts


def fragment(options="", lifetime="60 600"):
    return template(
        f"{{% load stampede %}}{{% cache_flexible {lifetime} f {options} %}}{{{{ words }}}}"
        "{% endcache_flexible %}"
    )


@pytest.mark.parametrize("part", ["value", "fragment"])
def test_a_page_ends_with_an_untracked_part_and_not_before(site, cache, stopped_clock, part):
    words = Loader("old")

    def read():
        if part == "value":
            return default.flexible("k", (10, 600), words, refresh="inline")
        return fragment(lifetime="10 600").render({"words": lambda: words()})

    read()
    page(site, read)
    assert shown(site) == "old"
    stopped_clock.tick(11)
    assert (read(), words.runs, is_hit(site.get())) == ("old", 2, True)  # the same value again
    words.value = "new"
    stopped_clock.tick(11)
    assert (read(), shown(site)) == ("new", "new")


def test_a_page_ends_when_its_fragment_expires(site, cache):
    words = Loader("old")
    page(site, lambda: fragment().render({"words": lambda: words()}))
    assert shown(site) == "old"
    words.value = "new"
    (key,) = cache.keys("stampede.fragment.*")
    cache.touch(key, 0)
    assert shown(site) == "new"
    words.value = "newer"
    invalidate_fragment("f")
    assert shown(site) == "newer"


def test_a_value_that_is_marked_stale_gets_refreshed(site, cache):
    words = Loader("old")
    page(site, lambda: default.flexible("k", (60, 600), words))
    shown(site)
    words.value = "new"
    cache.mark_stale("k")
    site.get()
    wait_for_refreshes(cache)
    assert shown(site) == "new"


@pytest.mark.parametrize("is_built_first", [False, True])
@pytest.mark.parametrize("part", ["value", "batch", "fragment"])
def test_a_tracked_part_hands_on_its_keys(site, cache, part, is_built_first):
    read = {
        "value": lambda: default.remember("part", 60, READS["get"], track=True),
        "batch": lambda: default.remember_many(
            ["a", "b"], 60, lambda keys: dict.fromkeys(keys, default.get("k")), track=True
        )["b"],
        "fragment": lambda: fragment("track=True").render({"words": READS["get"]}),
    }[part]
    cache.set("k", "old")
    if is_built_first:
        read()
    page(site, read)
    assert shown(site) == "old"
    cache.set("k", "new")
    assert (shown(site), read()) == ("new", "new")


@pytest.mark.parametrize("through", ["decorator"])
@pytest.mark.parametrize("inner", ["fragment", "view"])
def test_a_tracked_part_may_show_what_its_view_read(site, configure, inner):
    cache, renders = configure(TRACK={}), Loader(lambda banner: banner)
    decorated = cache_flexible(60, 600)(lambda request: HttpResponse(renders(read["banner"])))
    read = {}

    def view(request):
        default.set("requests", default.get("requests") + 1)  # a throttle, which nothing shows
        read["banner"] = default.get("k")
        if inner == "view":
            return decorated(request)
        return HttpResponse(fragment().render({"words": lambda: renders(read["banner"])}, request))

    site.route(view)
    cache.set_many({"k": "old", "requests": 0})
    assert (text(site), text(site), renders.runs) == ("old", "old", 1)
    cache.set("k", "new")
    assert text(site) == "new"


def test_a_page_that_shows_a_fallback_is_not_kept(site, cache):
    building = spawn(cache.remember, "k", 60, load := Loader(held=True))
    load.wait_until_running()
    page(site, lambda: default.remember("k", 60, never, wait=0, fallback="spare"))
    assert (text(site), is_hit(site.get())) == ("spare", False)
    load.finish()
    building.result()
    assert shown(site) == "new"


def test_nor_one_that_shows_another_callers_error(site, cache):
    def read():
        try:
            return default.remember("k", 60, lambda: "found")
        except LookupError:
            return "not found"

    spawn(cache.remember, "k", 60, load := Loader(LookupError(), held=True), error_ttl=60)
    load.wait_until_running()
    page(site, read)
    visitor = spawn(text, site)
    wait_for_waiters(cache, 1)
    load.finish()
    assert visitor.result() == "not found"
    cache.delete("k")
    assert text(site) == "found"


# Writes during the render


@both
def test_a_visitor_who_came_after_a_write_does_not_get_the_render_under_way(site, cache):
    gate = Loader(held=True)
    cache.set("k", "old")
    page(site, lambda: (default.get("k"), gate())[0])
    first = spawn(text, site)
    gate.wait_until_running()
    cache.set("k", "new")
    second = spawn(text, site)
    wait_for_waiters(cache, 1)
    gate.finish()
    assert (first.result(), second.result(), text(site)) == ("old", "new", "new")


def test_a_page_that_saw_two_values_of_a_key_is_not_kept(site, cache):
    writes = ["new"]

    def read():
        first = default.get("k")
        if writes:
            spawn(cache.set, "k", writes.pop()).result()
        return f"{first} {default.get('k')}"

    cache.set("k", "old")
    page(site, read)
    assert text(site) == "old new"
    cache.set("k", "old")
    assert text(site) == "old old"


# What a hit costs


@both
def test_a_warm_hit_is_one_round_trip_and_moves_no_value(site, configure, link, server):
    cache = configure(config_for(link.url))
    keys = [f"thumbnail:{n}" for n in range(40)]
    cache.set_many(dict.fromkeys(keys[2:], "x" * 10_000))
    cache.put(keys[1], "x" * 10_000, 60)
    page(site, lambda: len(default.get_many(keys)))
    for _ in range(3):
        site.get()
    sent_before = server.info("stats")["total_net_output_bytes"]
    assert link.trips_of(site.get) == 1
    assert server.info("stats")["total_net_output_bytes"] - sent_before < 10_000
    assert is_hit(site.get())


def test_what_this_release_stored_still_opens(configure, server):
    cache = configure(params={"KEY_PREFIX": "keys3"})
    for key, raw in json.loads((FIXTURES / "format-3-keys.json").read_text()).items():
        server.set(key, bytes.fromhex(raw))
    assert cache.get("built") == ["plain", None, "tagged", True]
    cache.set("absent", 1)
    assert cache.get("built") is None
