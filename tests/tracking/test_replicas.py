"""What a replica gives soon after a write is not kept, with no `REPLICA_LAG`."""

import uuid
from unittest import mock

import pytest
from django.core.cache import cache

from django_stampede import conf
from django_stampede.tracking.policy import TrackPolicy
from tests.support.callers import eventually
from tests.support.databases import Worker, create_tables, postgresql, sql
from tests.support.postgres import standby_of
from tests.support.tracking import name, rename
from tests.tracking.library.models import Author


class ToPrimary:
    def db_for_write(self, model, **hints):
        return "archive" if model is Author else "primary"


class Refusing:
    def db_for_write(self, model, **hints):
        raise RuntimeError("This request may only read.")


@pytest.mark.parametrize(
    ("routers", "given", "lags"),
    [
        ([], {}, {"default": 0, "replica": 5}),
        ([], {"replica": 0, "default": 2}, {"default": 2, "replica": 0}),
        ([ToPrimary()], {}, {"default": 5, "primary": 0, "archive": 0}),
        ([Refusing()], {}, {"default": 0, "replica": 5}),
    ],
)
def test_an_alias_that_the_router_does_not_write_to_is_taken_to_lag(settings, routers, given, lags):
    settings.DATABASE_ROUTERS = routers
    policy = TrackPolicy(conf.load(conf.TrackSettings, {"REPLICA_LAG": given}, "TRACK"))
    assert {alias: policy.replica_lag(alias) for alias in lags} == lags


def add_ann():
    Author.objects.create(name="Ann")


def cached():
    return cache.remember("name", 600, name)


def is_kept_once_the_lag_is_over():
    with mock.patch("django_stampede.tracking.policy.ASSUMED_REPLICA_LAG", 0.001):
        return cached() == cache.get("name")


@pytest.mark.slow
def test_so_is_one_that_says_it_is_a_replica(deploy):
    config = {**deploy("standalone").config, "KEY_PREFIX": uuid.uuid4().hex[:8]}
    config["STAMPEDE"] = {"TRACK": {}}
    with postgresql() as primary, Worker(primary, config) as writer:
        writer(create_tables)
        writer(add_ann)
        with (
            standby_of(primary["PORT"]) as port,
            Worker(primary | {"PORT": port}, config) as reader,
        ):
            reader(sql, "SELECT pg_wal_replay_pause()")
            eventually(
                lambda: reader(sql, "SELECT pg_get_wal_replay_pause_state()") == [("paused",)]
            )
            writer(rename)
            assert (reader(cached), writer(cached)) == ("Ann", "Bo")
            reader(sql, "SELECT pg_wal_replay_resume()")
            writer(rename, "Cy")
            eventually(lambda: reader(name) == "Cy")
            eventually(lambda: reader(is_kept_once_the_lag_is_over))
