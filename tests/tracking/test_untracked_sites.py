"""What is seen of the database where no cache has `TRACK`."""

import pytest
from django.db import transaction

from django_stampede.core.capture import Capture, capturing
from django_stampede.core.database import Write
from django_stampede.tracking.transactions import pending_writes
from tests.support.tracking import name, rename

pytestmark = pytest.mark.usefixtures("ann")


def test_reads_and_uncommitted_writes_are_still_noted(settings):
    settings.CACHES = {"default": {**settings.CACHES["default"], "STAMPEDE": {"TRACK": False}}}
    renamed = {Write("library_author", frozenset({"name"}))}
    with transaction.atomic(), capturing(Capture("block")) as capture:
        rename()
        name()
        assert pending_writes() == capture.database.uncommitted == renamed
    assert list(capture.database.queries) == [("default", {"library_author"})]
    assert pending_writes() == set()
