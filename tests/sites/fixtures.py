"""A pytest plugin for the sites' scenarios. They share one database, so they undo their edits."""

from datetime import UTC, datetime

import pytest
from django.core.cache import cache
from django.core.management import call_command
from freezegun import freeze_time


@pytest.fixture(scope="session")
def database(django_db_blocker):
    with django_db_blocker.unblock():
        call_command("migrate", run_syncdb=True, verbosity=0)
        yield


@pytest.fixture
def cold(database):
    """An empty cache, in which nothing goes stale however slow the machine is."""
    cache.clear()
    with freeze_time(datetime.now(UTC), ignore=["_pytest"]) as clock:
        yield clock
