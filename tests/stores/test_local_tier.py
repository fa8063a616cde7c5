import os
import threading
import time

import pytest

from django_stampede import invalidate_url
from tests.support.callers import Loader, eventually, never, spawn
from tests.support.internals import (
    deafen_local_tier,
    is_filling_local_tier,
    local_bytes,
    local_tier,
    local_tier_lock,
)
from tests.support.proxy import Proxy
from tests.support.site import Site, is_hit, template
from tests.support.topologies import config_for


@pytest.fixture
def connect(configure, own, flavoured):
    def connect(url=own.url, **local):
        cache = flavoured(configure(config_for(url), LOCAL=local))
        cache.remember("start", 60, int)
        eventually(lambda: local_tier(cache).is_live)
        return cache

    return connect


def reads(own):
    return own.client().info("commandstats").get("cmdstat_mget", {"calls": 0})["calls"]


def read(cache, load=never):
    return cache.remember("k", 60, load, tags="t")


def until_local(own, work):
    def is_local():
        before = reads(own)
        work()
        return reads(own) == before

    return eventually(is_local)


def test_a_hit_asks_nobody_and_is_the_callers_own_copy(connect, own):
    cache = connect()
    read(cache, lambda: ["rows"])
    until_local(own, lambda: read(cache).append("changed"))
    assert read(cache) == ["rows"]


def test_pages_and_fragments_use_it(connect, own, settings, flavour):
    connect()
    site = Site(settings, "decorator", flavour == "async")
    site.page()
    fragment = template("{% load stampede %}{% cache_flexible 60 600 f %}x{% endcache_flexible %}")
    until_local(own, lambda: (site.get(), fragment.render({})))
    invalidate_url("/page/")
    assert not is_hit(site.get())


@pytest.mark.parametrize("change", ["set", "delete", "flush", "expire", "tag"])
def test_any_clients_change_removes_the_copy(connect, own, change):
    cache, other = connect(), own.client()
    read(cache, lambda: "old")
    until_local(own, lambda: read(cache))
    key = cache.make_key("k")
    {
        "set": lambda: other.set(key, 1),
        "delete": lambda: other.delete(key),
        "flush": other.flushdb,
        "expire": lambda: other.pexpire(key, -1),
        "tag": lambda: other.delete(f"{cache.key_prefix}:stampede:tag:t"),
    }[change]()
    assert eventually(lambda: read(cache, lambda: "new") == "new", 2)


def test_a_change_that_races_the_fill_wins(connect, own, monkeypatch):
    cache = connect()
    cache.put("k", "old", 60)
    time.sleep(0.05)  # for its own invalidation to arrive, which would hide the race
    fill, pause = local_tier(cache).fill, Loader(held=True)
    monkeypatch.setattr(local_tier(cache), "fill", lambda *args: (pause(), fill(*args)))
    reader = spawn(cache.remember, "k", 60, never)
    pause.wait_until_running()
    own.client().set(cache.make_key("k"), 2)
    eventually(lambda: not is_filling_local_tier(cache))
    pause.finish()
    assert (reader.result(), cache.remember("k", 60, never)) == ("old", 2)


def test_own_writes_show_and_copies_expire_without_any_word_from_the_server(
    connect, own, monkeypatch
):
    cache = connect()
    deafen_local_tier(cache, monkeypatch)
    for n in range(3):
        cache.set("k", n)
        assert cache.remember("k", 60, never) == cache.remember("k", 60, never) == n
    cache.set("k", "brief", 0.2)
    cache.remember("k", 60, never)
    eventually(lambda: not cache.has_key("k"))
    assert cache.remember("k", 60, lambda: "new") == "new"


def test_it_is_bounded_in_bytes_and_age(connect, own):
    cache = connect(MAX_BYTES=10_000, MAX_AGE=0.3)
    for n, size in enumerate([1000] * 30 + [50_000]):
        for _ in range(3):
            cache.remember(f"k{n}", 60, lambda size=size: "x" * size)
    assert 5000 < local_bytes(cache) <= 10_000
    time.sleep(0.3)
    before = reads(own)
    cache.remember("k29", 60, never)
    assert reads(own) == before + 1


def test_a_lost_connection_empties_it_until_tracking_is_back(connect, own, caplog):
    cache, other = connect(), own.client()
    for value in (1, 2):
        cache.put("k", "old", 60)
        until_local(own, lambda: cache.remember("k", 60, never))
        other.client_kill_filter(_type="pubsub")
        other.set(cache.make_key("k"), value)
        assert cache.remember("k", 60, never) == value
    assert caplog.text.count("LOCAL is off") == 1


def test_a_discarded_cache_does_not_warn_of_its_lost_connection(connect, own, settings, caplog):
    before = set(threading.enumerate())
    cache = connect()
    (thread,) = (t for t in set(threading.enumerate()) - before if t.name == "stampede-tracking")
    with local_tier_lock(cache):
        own.kill()
        settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    thread.join(10)
    assert (thread.is_alive(), "LOCAL is off" in caplog.text) == (False, False)


def test_a_connection_that_falls_silent_is_given_up(connect, own, monkeypatch):
    monkeypatch.setattr("django_stampede.stores.redis.pubsub.SILENCE_LIMIT", 0.1)
    monkeypatch.setattr("django_stampede.stores.redis.pubsub.PING_INTERVAL", 0.2)
    with Proxy(own.port) as proxy:
        cache = connect(proxy.url)
        proxy.flowing.clear()
        assert eventually(lambda: not local_tier(cache).is_live)


def test_a_server_that_refuses_tracking(configure, start_server, caplog):
    own = start_server("user default on nopass ~* &* +@all -client|tracking")
    cache = configure(config_for(own.url), LOCAL={})
    cache.remember("k", 60, lambda: 1)
    eventually(lambda: "LOCAL is off" in caplog.text)
    for value in (2, 3):
        own.client().set(cache.make_key("k"), value)
        assert cache.remember("k", 60, never) == value


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("flavour", ["sync"])
def test_a_forked_child_has_its_own(connect, own):
    cache = connect()
    cache.set("k", 1)
    until_local(own, lambda: cache.remember("k", 60, never))
    if (pid := os.fork()) == 0:
        try:
            own.client().set(cache.make_key("k"), 2)
            os._exit(cache.remember("k", 60, never))
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == cache.remember("k", 60, never) == 2


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["sentinel", "cluster"])
def test_where_it_cannot_be_coherent_it_says_so_once(configure, deploy, topology, caplog):
    cache = configure(deploy(topology).config, LOCAL={})
    assert [cache.remember("k", 60, lambda: 1) for _ in range(3)] == [1] * 3
    assert caplog.text.count("LOCAL is off") == 1
