"""Writes that Redis has lost, or never heard of."""

from django.core.cache import caches
from django.db import connection

from tests.support.callers import Loader, eventually, never
from tests.support.internals import hold_outage, is_recovering, knows_of_an_outage
from tests.support.topologies import config_for
from tests.support.tracking import name


def rename_unreported():
    """As a process does whose report is lost."""
    connection.connection.execute("UPDATE library_author SET name = 'Bo'")


def test_a_restart_from_a_snapshot_outdates_everything(ann, configure, own, flavoured):
    cache = flavoured(configure(base=config_for(own.url)))
    assert [cache.remember("k", 60, name) for _ in range(3)] == ["Ann"] * 3
    own.client().save()
    rename_unreported()
    own.kill()
    own.start()
    assert cache.remember("k", 60, name) == "Bo"


def test_a_ledger_works_where_info_is_forbidden(ann, configure, own):
    client = own.client()
    client.execute_command("ACL", "SETUSER", "default", "-info")
    cache = configure(base=config_for(own.url))
    load = Loader(lambda: name())
    assert [cache.remember("k", 60, load) for _ in range(2)] == ["Ann"] * 2
    assert (load.runs, client.acl_log()) == (1, [])


def test_one_outage_outdates_everything_once(ann, settings, own):
    config = config_for(own.url) | {"OPTIONS": {"SOCKET_TIMEOUT": 0.3}}
    settings.CACHES = {
        alias: {**config, "STAMPEDE": {"TRACK": {}, "MAX_QUEUE": queue}}
        for queue, alias in enumerate(["default", "late"])
    }
    early, late = caches["default"], caches["late"]
    assert [each.remember("k", 60, name) for each in (early, late)] == ["Ann"] * 2
    with hold_outage(late):
        own.pause()
        rename_unreported()
        for each in (early, late):
            each.remember("other", 60, str)
        own.resume()
        eventually(lambda: not knows_of_an_outage(early) and not is_recovering(early))
        assert early.remember("k", 60, name) == "Bo"
    eventually(lambda: not knows_of_an_outage(late) and not is_recovering(late))
    assert late.remember("k", 60, never) == "Bo"
