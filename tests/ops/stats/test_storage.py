"""How counts get from each process into the store, and how long they stay."""

import json
import subprocess
import sys
import time
from datetime import datetime

import pytest

from django_stampede.ops.stats.summary import (
    Counts,
    StatsUnavailable,
    kept_hours,
    read_sheets,
    summarize,
)
from testproject.servers import ROOT
from tests.support import counting
from tests.support.callers import eventually, never, results, together
from tests.support.counting import counter_of
from tests.support.internals import knows_of_an_outage
from tests.support.topologies import config_for

SLOW = ["local_tier", "shards", "sentinel", "cluster", "one_endpoint", "twemproxy"]
everywhere = pytest.mark.parametrize(
    "topology", ["standalone", "locmem", *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)]
)


@pytest.fixture
def set_time(monkeypatch):
    """Unlike freezegun's, it is the same on the thread that sends."""

    def set_time(text):
        moment = datetime.fromisoformat(f"{text}Z").timestamp()
        monkeypatch.setattr(time, "time", lambda: moment)

    set_time("2030-01-01 10:25")
    return set_time


def stored_urls():
    (sheet,) = filter(None, read_sheets("default", ["urls"], kept_hours()).values())
    return sheet


@everywhere
def test_counts_add_up_and_stay_bounded(configure, deploy, topology, monkeypatch, set_time):
    cache = configure(deploy(topology).config, STATS=True)
    if topology == "locmem":  # its counts know no KEY_PREFIX
        cache.clear()
    counting.limit_counts(monkeypatch, in_a_process=20, in_the_store=50)
    for flood in range(6):
        for number in range(50):
            for url in ("/home/", f"/{flood}/{number}"):
                counter_of(cache).count("pages", "hit", "view", url=url)
            cache.remember(f"k{number}", 60, int)
        assert counting.distinct_in_process(cache) <= 23  # and one for the rest of each result
        assert len(stored_urls()) <= 50
    assert stored_urls()["/home/"] == 300
    assert summarize().by_kind == {
        "pages": Counts(hit=600),
        "fragments": Counts(),
        "values": Counts(hit=250, miss=50),
    }


@pytest.mark.parametrize("topology", ["standalone", "locmem"])
def test_the_timeline_has_no_gaps_and_ends_after_a_day(configure, deploy, topology, set_time):
    cache = configure(deploy(topology).config, STATS=True)
    cache.clear()
    cache.remember("k", None, int)
    counter_of(cache).send()
    set_time("2030-01-01 11:05")
    cache.remember("k", None, never)
    timeline = summarize(hours=1, step_minutes=20).timeline
    assert [(f"{period.start:%H:%M}", period.counts.hit_rate) for period in timeline] == [
        ("10:00", None), ("10:20", 0), ("10:40", None), ("11:00", 1),
    ]  # fmt: skip
    assert summarize(hours=0).counts == Counts(hit=1)
    set_time("2030-01-02 11:05")
    assert summarize().counts == Counts(hit=1)


def test_a_thread_sends_them_and_ends_when_idle(cache, server, monkeypatch):
    counting.send_quickly(monkeypatch)
    others = counting.senders()
    for _ in range(2):
        server.flushdb()
        cache.remember("ann@shop.example", 60, int)
        eventually(lambda: counting.senders() <= others)
        keys = server.keys(f"{cache.key_prefix}:stampede:stats:*")
        assert keys and all(24 * 3600 - 9 < server.ttl(key) <= 25 * 3600 for key in keys)
        assert b"ann" not in b"".join(label for key in keys for label in server.zrange(key, 0, -1))
    assert cache.keys("*") == ["ann@shop.example"]


def test_with_stats_off_nothing_is_started_or_stored(configure, server):
    cache, others = configure(STATS=False), counting.senders()
    cache.remember("k", 60, int), cache.remember("k", 60, never)
    assert counting.senders() <= others
    configure()  # which would send what is left
    assert not server.keys(f"{cache.key_prefix}:stampede:stats:*")


def test_no_count_is_lost_between_threads_and_sends(configure, deploy):
    cache, interval = configure(deploy("locmem").config, STATS=True), sys.getswitchinterval()
    cache.clear()
    counter = counter_of(cache)

    def work(*args):
        for number in range(5000):
            counter.count_value_hit(f"k{number % 3}")
            counter.count("pages", "miss", "view", "uri-miss")
            if number % 100 == 0:
                counter.send()

    sys.setswitchinterval(1e-6)
    try:
        results(together(4, work))
    finally:
        sys.setswitchinterval(interval)
    assert summarize().counts == Counts(hit=20_000, miss=20_000)


FORKING = """
import json, os, sys, django
from django.conf import settings
settings.configure(CACHES={"default": json.loads(sys.argv[1])})
django.setup()
from django.core.cache import cache
cache.remember("k", 60, int)
if child := os.fork():
    os.waitpid(child, 0)
cache.remember("k", 60, int)
"""


def test_each_process_sends_its_own_as_it_exits(cache, settings):
    command = [sys.executable, "-Wignore", "-c", FORKING, json.dumps(settings.CACHES["default"])]
    subprocess.run(command, cwd=ROOT, check=True, timeout=60)
    assert summarize().counts == Counts(hit=2, miss=1)


def test_counts_wait_out_an_outage(configure, start_server):
    redis = start_server()
    cache = configure(config_for(redis.url), STATS=True)
    redis.kill()
    assert [cache.remember("k", 60, lambda: 1) for _ in range(3)] == [1, 1, 1]
    with pytest.raises(StatsUnavailable, match="cannot be read"):
        summarize()
    redis.start()
    eventually(lambda: not knows_of_an_outage(cache))
    assert summarize().counts == Counts(miss=3)


def test_a_server_that_refuses_them_costs_one_warning(configure, start_server, caplog):
    redis = start_server()
    cache = configure(config_for(redis.url), STATS=True)
    cache.set("k", 1)
    redis.client().config_set("maxmemory", 1)
    for _ in range(3):
        assert cache.remember("k", 60, never) == 1
        counter_of(cache).send()
    assert caplog.text.count("statistics were lost") == 1
