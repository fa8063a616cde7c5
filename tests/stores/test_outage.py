import logging
import time

import pytest
import redis

from django_stampede import invalidate_url
from django_stampede.stores.redis import scripts
from tests.support.callers import PATIENCE, Loader, eventually, never, results, spawn, together
from tests.support.internals import (
    forbid_commands,
    knows_of_an_outage,
    pause_backlog_retries,
    wait_for_followers,
    wait_for_holder,
)
from tests.support.proxy import Proxy
from tests.support.site import Site, is_hit, template
from tests.support.topologies import config_for

DOWN = (redis.ConnectionError, redis.TimeoutError)


@pytest.fixture
def configure(configure, own, flavoured):
    def on_own_server(url=own.url, timeout=0.5, **kwargs):
        return flavoured(configure(config_for(url, SOCKET_TIMEOUT=timeout), **kwargs))

    return on_own_server


def kinds(events):
    return [event.kind for event in events if event.key is None]


@pytest.mark.parametrize("fault", ["refused", "killed", "paused"])
def test_values_are_served_through_an_outage_and_cached_after_it(cache, own, fault, events, caplog):
    if fault != "refused":
        cache.set("connected", 1)
    own.pause() if fault == "paused" else own.kill()
    inside, overlaps = [], []

    def load():
        inside.append(1)
        time.sleep(0.02)
        overlaps.append(len(inside))
        return inside.pop()

    assert results(together(80, lambda: cache.flexible("k", (60, 600), load))) == [1] * 80
    assert max(overlaps) == 1
    assert cache.remember_many(["a"], 60, dict.fromkeys, tags="t") == {"a": None}
    own.resume() if fault == "paused" else own.start()
    eventually(lambda: "recovered" in kinds(events))
    assert cache.remember("after", 60, lambda: 2) == cache.get("after")
    assert kinds(events) == ["outage", "recovered"]
    assert len([record for record in caplog.records if record.levelno >= logging.WARNING]) == 1


def test_a_paused_server_costs_one_timeout(cache, own, monkeypatch):
    cache.set("connected", 1)
    own.pause()
    assert cache.remember("k", 60, lambda: 1) == 1
    forbid_commands(cache, monkeypatch)
    assert [cache.remember("k", 60, lambda n=n: n) for n in range(20)] == list(range(20))


def test_our_calls_time_out_where_redis_py_would_not(configure, own, monkeypatch):
    monkeypatch.setattr("django_stampede.stores.redis.topology.SOCKET_TIMEOUT", 0.2)
    cache = configure(
        options={"SOCKET_TIMEOUT": None, "CONNECTION_POOL_KWARGS": {"socket_timeout": None}}
    )
    own.pause()
    assert spawn(cache.remember, "k", 60, lambda: 1).result(4) == 1


@pytest.mark.parametrize("on_outage", ["compute", "raise"])
def test_a_computed_value_survives_its_failed_write(configure, own, on_outage):
    cache, load = configure(ON_OUTAGE=on_outage), Loader(held=True)
    leader = spawn(cache.remember, "k", 60, load, tags="t")
    load.wait_until_running()
    own.kill()
    load.finish()
    assert leader.result() == "new"


def test_a_waiter_computes_when_the_server_dies(cache, own):
    load = Loader(held=True)
    writer = spawn(cache.refresh, "k", 60, load)
    load.wait_until_running()
    waiter = spawn(cache.remember, "k", 60, lambda: "own")
    wait_for_holder(cache)
    own.kill()
    assert waiter.result(10) == "own"
    load.finish()
    assert writer.result() == "new"


def test_a_restart_fences_a_rebuild_and_is_no_outage_for_idle_connections(cache, own, events):
    load = Loader(held=True)
    cache.set("n", 0)
    leader = spawn(cache.remember, "k", 60, load)
    load.wait_until_running()
    own.kill()
    own.start()
    assert cache.add("n", 5)
    load.finish()
    assert (leader.result(), cache.get("k"), cache.incr("n"), kinds(events)) == ("new", None, 6, [])


@pytest.mark.parametrize("ignore", [False, True])
def test_a_site_can_ask_for_invalidations_to_raise(configure, own, ignore):
    cache = configure(options={"IGNORE_EXCEPTIONS": ignore}, ON_OUTAGE="raise")
    own.kill()
    for call in [
        lambda: cache.put("k", 1, 60),
        lambda: cache.refresh("k", 60, never),
        lambda: cache.mark_stale("k"),
        lambda: cache.invalidate_tags("t"),
        lambda: invalidate_url("/"),
        lambda: invalidate_url("/blog/*"),
    ]:
        with pytest.raises(DOWN):
            call()


@pytest.mark.parametrize("ignore", [False, True])
def test_locks_never_pretend(configure, own, ignore):
    cache = configure(options={"IGNORE_EXCEPTIONS": ignore})
    own.kill()
    with pytest.raises(DOWN):
        cache.lock("x", 5).get(never)
    with pytest.raises(DOWN):
        cache.lock("x", 5).block(1, never)


def test_an_editors_changes_wait_for_the_server(cache, own, settings, monkeypatch):
    pause_backlog_retries(monkeypatch)  # so that the next read has to send them
    site = Site(settings, "decorator", is_async=False)
    site.page(at="blog/post/")
    site.get("/blog/post/")
    keys = "tagged", "put", "refreshed", "marked"
    for key in keys:
        cache.remember(key, 60, lambda: "old", tags=key)
    own.client().save()
    own.kill()
    cache.invalidate_tags("tagged")
    cache.put("put", "unstored", 60)
    assert cache.refresh("refreshed", 60, lambda: "unstored") == "unstored"
    cache.mark_stale("marked")
    invalidate_url("/blog/*")
    assert cache.remember("put", 60, lambda: "computed") == "computed"
    own.start()
    eventually(lambda: not knows_of_an_outage(cache))
    assert [cache.remember(key, 60, lambda: "new", tags=key) for key in keys] == ["new"] * 4
    assert not is_hit(site.get("/blog/post/"))


def test_inherited_methods_follow_ignore_exceptions(configure, own):
    own.kill()
    cache = configure(options={"IGNORE_EXCEPTIONS": True})
    assert (cache.get("k", 7), cache.get_many(["k"]), cache.set("k", 1)) == (7, {}, None)
    assert (cache.get_or_set("k", lambda: 8), cache.get_or_set("k", 9)) == (8, 9)
    cache = configure(ON_OUTAGE="raise")
    for call in (
        lambda: cache.get("k"),
        lambda: cache.get_or_set("k", never),
        lambda: cache.remember("k", 60, never),
    ):
        with pytest.raises(DOWN):
            call()


def test_callers_in_an_outage_share_a_run(cache, own):
    own.kill()
    first, second = Loader(1, held=True), Loader(2)
    leader = spawn(cache.remember, "k", 60, first)
    first.wait_until_running()
    late = together(20, lambda: cache.remember("k", 60, second))
    wait_for_followers(cache, "k", 20)
    second.gate.clear()
    first.finish()
    wait_for_followers(cache, "k", 19)
    second.wait_until_running()
    wait_for_followers(cache, "k", 19)
    second.finish()
    assert (leader.result(), set(results(late)), second.runs) == (1, {2}, 1)


@pytest.mark.parametrize("through", ["decorator", "middleware"])
def test_pages_and_fragments_are_served(cache, own, settings, flavour, through):
    site = Site(settings, through, flavour == "async")
    fragment = template("{% load stampede %}{% cache_flexible 60 600 f %}x{% endcache_flexible %}")
    site.page(lambda request: fragment.render({}))
    own.kill()
    assert [site.get().content, site.get("/page/?utm_source=a").content] == [b"x", b"x"]
    own.start()
    assert eventually(lambda: is_hit(site.get()))


@pytest.mark.parametrize("script", [scripts.CLAIM, scripts.COMMIT, scripts.LOCK])
def test_a_reply_cut_in_the_middle_is_asked_for_again(configure, own, script, events):
    with Proxy(own.port) as proxy:
        cache, load = configure(proxy.url, PATIENCE), Loader()
        cache.remember("scripts", 60, lambda: cache.lock("loaded", 1).get())
        proxy.cut_replies, proxy.cut_after = 1, script.sha.encode()
        assert cache.remember("k", 60, load, wait=0) == cache.get("k") == "new"
        assert cache.lock("x", 5).get()
    assert (proxy.cut_replies, load.runs) == (0, 1)
    assert {event.kind for event in events} == {"rebuilt"}


def test_an_increment_whose_reply_was_cut_is_not_repeated(configure, own):
    with Proxy(own.port) as proxy:
        cache = configure(proxy.url, PATIENCE)
        cache.incr("n", ignore_key_check=True)
        proxy.cut_replies, proxy.cut_after = 1, scripts.INCREMENT.sha.encode()
        with pytest.raises(DOWN):
            cache.incr("n")
        assert cache.get("n") == 2
