"""Tenants that have the same tables in schemas of their own, as django-tenants arranges it."""

import uuid

import pytest
from django.core.cache import cache
from django.db import connection

from tests.support import databases
from tests.support.databases import Worker, create_tables, sql
from tests.support.tracking import Query, rename
from tests.tracking.library.models import Author

pytestmark = pytest.mark.slow
TENANTS = "one", "two"


def enter(tenant):
    connection.schema_name = tenant
    sql(f"SET search_path = {tenant}")


def create_tenants():
    create_tables()
    for tenant in TENANTS:
        sql(f"CREATE SCHEMA {tenant}")
        sql(f"CREATE TABLE {tenant}.library_author (LIKE public.library_author INCLUDING ALL)")
        enter(tenant)
        Author.objects.create(name="Ann")


def read(tenant):
    """The name, and how often it was built."""

    def load():
        enter(tenant)  # django-tenants does so before each query
        return query()

    enter(tenant)
    query = Query()
    return cache.remember(f"{tenant}:name", 60, load), query.runs


def write(tenant):
    enter(tenant)
    rename()


def test_one_tenants_write_leaves_the_others_hits(deploy):
    config = {**deploy("standalone").config, "KEY_PREFIX": uuid.uuid4().hex[:8]}
    config["STAMPEDE"] = {"TRACK": {}}
    with databases.postgresql() as database, Worker(database, config) as worker:
        worker(create_tenants)
        assert [worker(read, tenant) for tenant in TENANTS] == [("Ann", 1), ("Ann", 1)]
        worker(write, "two")
        # The first one's answer, to the same SQL, must not speak for the second.
        assert [worker(read, tenant) for tenant in TENANTS] == [("Ann", 0), ("Bo", 1)]
