"""Interleavings inside the stores that no public call can stage on its own."""

import threading

import pytest
import redis

from django_stampede.core.store import PermitTerms
from django_stampede.runtime.executors import drive
from django_stampede.stores.memory.store import MemoryStore
from django_stampede.tracking.backlog import UnsentTables
from tests.support.callers import Loader, eventually, never, spawn
from tests.support.commands import before_reply
from tests.support.internals import local_bytes, pause_backlog_retries
from tests.support.tracker import stop_retries


@pytest.mark.parametrize("kind", ["redis", "memory"])
def test_a_late_renewal_does_not_bring_a_permit_back(cache, kind):
    store = cache.handle().store if kind == "redis" else MemoryStore(10)
    first = PermitTerms("first", limit=1, lease=60, rank=0, age=0, expects_others=False)
    assert drive(store.ask_for_permit(first)) == 0
    drive(store.return_permit(first))
    drive(store.renew_permits([first]))
    assert drive(store.ask_for_permit(first._replace(token="second"))) == 0


class WatchedLock:
    """A lock that tells when someone has had to wait for it."""

    def __init__(self):
        self.has_waiter = False
        self._lock = threading.RLock()

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self.has_waiter = True
            self._lock.acquire()

    def __exit__(self, *exc_info):
        self._lock.release()


def test_a_delete_waits_for_the_memory_to_be_filled(configure, monkeypatch):
    cache = configure(ON_OUTAGE="memory", LOCAL={})
    for key in ("deleted", "kept"):
        cache.put(key, "old" * 1000, 60)
    eventually(
        lambda: (
            cache.remember("deleted", 60, never)
            and cache.remember("kept", 60, never)
            and local_bytes(cache) > 6000
        )
    )
    outage = cache.handle().runtime.backlog
    filling, lock = Loader(outage.memory.start_with, held=True), WatchedLock()
    pause_backlog_retries(monkeypatch)
    monkeypatch.setattr(outage.memory, "start_with", filling)
    monkeypatch.setattr(outage, "_lock", lock)

    beginning = spawn(outage.begin)
    filling.wait_until_running()
    deleting = spawn(cache.delete, "deleted")
    eventually(lambda: lock.has_waiter or deleting.done())
    filling.finish()
    beginning.result()
    assert deleting.result()

    keys = [str(cache.make_key(key)) for key in ("deleted", "kept")]
    assert list(map(bool, drive(outage.memory.read(keys, (), "primary")))) == [False, True]


def test_an_item_that_is_added_again_during_a_send_is_kept(configure, server, monkeypatch):
    cache = configure(ON_OUTAGE="memory")
    outage, key = cache.handle().runtime.backlog, str(cache.make_key("k"))
    pause_backlog_retries(monkeypatch)
    outage.begin([key])

    def store_elsewhere_and_remove_again():
        server.set(key, 1)
        outage.begin([key])

    has_stepped_in = before_reply(
        monkeypatch, lambda command: command == ("DEL", key), store_elsewhere_and_remove_again
    )
    cache.get("another")  # any command sends the backlog first
    assert (has_stepped_in(), server.get(key)) == (True, b"1")
    assert cache.get("k") is None


def test_a_table_that_is_written_again_during_a_report_is_kept(monkeypatch):
    stop_retries(monkeypatch)
    unsent = UnsentTables(never)
    unsent.add(["books", "authors"], redis.ConnectionError())
    with unsent.sending() as tables:
        assert set(tables) == {"books", "authors"}
        unsent.add(["books"], redis.ConnectionError())
    assert set(unsent.tables) == {"books"}
