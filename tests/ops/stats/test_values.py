"""What is counted of values and fragments."""

import pytest

from django_stampede.ops.stats.summary import Counts, summarize
from tests.support.callers import Loader, never, spawn
from tests.support.internals import wait_for_followers, wait_for_refreshes
from tests.support.site import template


def test_each_call_is_counted_once(cache, flavoured):
    cache, load = flavoured(cache), Loader(held=True)
    leader = spawn(cache.remember, "k", 60, load)
    load.wait_until_running()
    follower = spawn(cache.remember, "k", 60, never)
    wait_for_followers(cache, "k", 1)
    load.finish()
    assert leader.result() == follower.result() == cache.remember("k", 60, never)
    cache.flexible("k", (60, 600), lambda: 2)
    wait_for_refreshes(cache)
    with pytest.raises(KeyError):
        cache.remember("fails", 60, Loader(KeyError()))
    summary = summarize()
    assert summary.counts == summary.by_kind["values"] == Counts(hit=1, stale=1, miss=3)
    assert summary.counts.hit_rate == 0.4


def test_batches_count_each_key_and_plain_commands_count_nothing(cache):
    cache.set("a", 1)
    cache.get("a"), cache.get("absent"), cache.refresh("r", 60, int)
    assert summarize().counts == Counts()
    cache.remember_many(["a", "b", "c"], 60, lambda keys: dict.fromkeys(keys, 1))
    cache.get_or_set("a", 1), cache.get_or_set("d", int)
    assert summarize().counts == Counts(hit=2, miss=3)


def test_a_key_need_not_be_text(cache):
    for key in (7, ("a", 1), ["unhashable"]):
        assert cache.remember(key, 60, int) == cache.remember(key, 60, never)
        cache.remember(key, 60, never)
    assert summarize().counts == Counts(hit=6, miss=3)


def test_an_inline_refresh_is_a_miss_and_a_background_one_is_no_traffic(cache):
    def build():
        return cache.remember("part", 60, int) + cache.remember("part", 60, never)

    cache.set_many({"inline": 1, "background": 1})
    cache.flexible("inline", (60, 600), int, refresh="inline")
    cache.flexible("background", (60, 600), build)
    wait_for_refreshes(cache)
    assert cache.get("part") == 0
    assert summarize().counts == Counts(stale=1, miss=1)


def test_fragments_are_told_apart(cache):
    source = "{% load stampede %}{% cache_flexible 60 600 NAME %}{{ x }}{% endcache_flexible %}"
    for _ in range(3):
        template(source.replace("NAME", "shared")).render({"x": 1})
        secret = "s" * 64
        template(source.replace("NAME", "own")).render({"x": secret, "csrf_token": secret})
    summary = summarize()
    assert summary.counts == summary.by_kind["fragments"]
    assert (summary.counts.hit, summary.counts.total) == (2, 6)
