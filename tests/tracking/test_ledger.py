"""What tracking asks of Redis, and what happens when Redis fails it."""

import time

import pytest
from django.core.cache import caches
from django.db import transaction

from tests.support.callers import eventually, never
from tests.support.commands import before_reply
from tests.support.internals import knows_of_an_outage
from tests.support.topologies import config_for
from tests.support.tracker import (
    after_next_look_at_mirror,
    commands_sent,
    ledger_keys,
    stop_retries,
    sync_mirror,
    tables_read_by,
    tracker_of,
    unsent_tables,
)
from tests.support.tracking import name, rename, retitle, title
from tests.tracking.library.models import Shelf

pytestmark = pytest.mark.usefixtures("ann")


def test_a_hit_and_a_transaction_are_one_command_each(cache):
    cache.remember("k", 60, lambda: (name(), title()), tags="t")
    with commands_sent(cache) as sent, transaction.atomic():
        cache.remember("k", 60, never, tags="t")
        rename()
        retitle()
        assert sent == ["MGET"]
    assert sent == ["MGET", "EVALSHA"]


def test_a_table_that_no_entry_has_read_leaves_the_clock_alone(cache, server):
    cache.remember("k", 60, name)
    clock = server.get(key := ledger_keys(cache)[0])
    Shelf.objects.create()
    assert server.get(key) == clock
    rename()
    assert server.get(key) != clock
    assert cache.keys("*") == ["k"]


def test_a_lost_ledger_outdates_everything(cache, server):
    cache.remember("k", 60, name)
    server.delete(*ledger_keys(cache))
    assert cache.get("k") is None


@pytest.mark.parametrize("lost", [0, 1])
def test_a_write_counts_whichever_key_was_evicted(cache, server, lost):
    cache.remember("k", 60, name)
    server.delete(ledger_keys(cache)[lost])
    rename()
    assert cache.remember("k", 60, name) == "Bo"
    assert cache.remember("k", 60, never) == "Bo"


def test_a_ledger_that_went_back_in_time_outdates_everything(cache, server):
    cache.remember("k", 60, name)
    saved = {key: server.dump(key) for key in ledger_keys(cache)}
    cache.remember("other", 60, title)
    retitle()
    for key, dump in saved.items():  # as after a failover to a replica that was behind
        server.restore(key, 0, dump, replace=True)
    assert cache.get_many(["k", "other"]) == {}


def test_stamps_increase_when_the_servers_time_does_not(cache, server):
    server.zincrby(ledger_keys(cache)[1], 3600e6, "last")
    cache.remember("k", 60, name)
    assert cache.remember("k", 60, never) == "Ann"
    rename()
    assert cache.get("k") is None


def test_it_needs_no_more_rights_than_the_rest(configure, start_server):
    server = start_server("user app on >pw ~* +@read +@write +@scripting")
    cache = configure(base=config_for(server.url.replace("//", "//app:pw@")))
    cache.remember("k", 60, name)
    assert cache.remember("k", 60, never) == "Ann"
    rename()
    assert (unsent_tables(cache), cache.get("k")) == (set(), None)


def test_a_full_server_takes_a_stamp(configure, start_server):
    server = start_server("maxmemory-policy noeviction")
    cache = configure(base=config_for(server.url))
    cache.remember("k", 60, name)
    server.client().config_set("maxmemory", 1)
    rename()
    assert (unsent_tables(cache), cache.get("k")) == (set(), None)


@pytest.fixture
def refusing(configure, start_server):
    """A cache with an entry, and a switch that makes its server refuse writes."""
    server = start_server()
    cache = configure(base=config_for(server.url))
    cache.remember("k", 60, name)
    return cache, server, lambda on: server.client().config_set("min-replicas-to-write", int(on))


def test_a_refused_write_is_sent_again_by_an_idle_process(refusing):
    cache, server, refuse = refusing
    clock = server.client().get(key := ledger_keys(cache)[0])
    refuse(True)
    rename()
    assert unsent_tables(cache) >= {"library_author"}
    refuse(False)
    eventually(lambda: server.client().get(key) != clock and not unsent_tables(cache))


def test_a_refused_write_counts_in_its_own_process_at_once(refusing, monkeypatch):
    cache, _, refuse = refusing
    stop_retries(monkeypatch)
    refuse(True)
    rename()
    assert cache.remember("k", 60, name) == "Bo"
    refuse(False)
    assert cache.remember("k", 60, name) == "Bo"
    assert not unsent_tables(cache)


@pytest.mark.parametrize("on_outage", ["compute", "memory"])
def test_writes_count_during_an_outage_and_after_it(configure, start_server, flavoured, on_outage):
    server = start_server()
    base = config_for(server.url, SOCKET_TIMEOUT=0.3)
    cache = flavoured(plain := configure(base=base, ON_OUTAGE=on_outage))
    cache.remember("k", 60, name)
    server.pause()
    assert cache.remember("k", 60, name) == "Ann"
    assert cache.remember("k", 60, never if on_outage == "memory" else name) == "Ann"
    rename()
    assert cache.remember("k", 60, name) == "Bo"
    server.resume()
    eventually(lambda: not knows_of_an_outage(plain))
    assert cache.remember("k", 60, name) == "Bo"


@pytest.mark.parametrize("check", ["quick", "full"])
def test_a_write_that_leaves_the_backlog_during_a_read_is_not_missed(refusing, monkeypatch, check):
    cache, server, refuse = refusing
    cache.remember("k", 60, never)
    tracker, tables_read = tracker_of(cache), tables_read_by(cache, "k")
    clock = server.client().get(ledger_keys(cache)[0])
    assert tracker.is_current(tables_read, clock)
    stop_retries(monkeypatch)
    refuse(True)
    rename()
    refuse(False)
    after_next_look_at_mirror(cache, lambda: sync_mirror(cache))
    if check == "quick":
        assert not tracker.is_current(tables_read, clock)
    else:
        assert tracker.outdated_by(tables_read) == ("library_author",)


def test_a_late_reply_does_not_make_the_mirror_forget_a_write(cache, monkeypatch):
    cache.remember("k", 60, name)
    tables_read = tables_read_by(cache, "k")
    has_written = before_reply(monkeypatch, lambda command: True, rename)
    sync_mirror(cache)
    assert has_written()
    assert tracker_of(cache).outdated_by(tables_read) == ("library_author",)


def test_an_entry_built_between_two_caches_reports_is_outdated(settings, cache, monkeypatch):
    config = settings.CACHES["default"]
    other = {**config, "KEY_PREFIX": config["KEY_PREFIX"] + "-parts"}
    settings.CACHES = {"default": config, "parts": other}

    def whole():
        return caches["default"].remember("k", 60, lambda: caches["parts"].remember("k", 60, name))

    assert whole() == "Ann"
    tracker, between = tracker_of(caches["parts"]), []
    report = tracker.report

    def read_then_report(writes):
        time.sleep(0.01)  # between caches, times are compared only to a few milliseconds
        between.append(whole())
        report(writes)

    monkeypatch.setattr(tracker, "report", read_then_report)
    rename()
    assert (between, whole()) == (["Ann"], "Bo")
