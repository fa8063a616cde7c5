"""During a deploy, a release that had no marks and today's see each other's writes."""

import io
import multiprocessing
import subprocess
import sys
import tarfile
import uuid
from unittest import mock

import pytest
from django.core.cache import cache

import django_stampede
from testproject.servers import ROOT
from tests.support import databases
from tests.support.databases import Worker, create_tables
from tests.tracking.library.models import Author

pytestmark = pytest.mark.slow
RELEASE = "fc12d01"


@pytest.fixture(scope="module")
def old_and_new(deploy, tmp_path_factory):
    command = ["git", "archive", RELEASE, "django_stampede"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("This is not a clone with the released commit.")
    folder = str(tmp_path_factory.mktemp("release"))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")

    config = {**deploy("standalone").config, "KEY_PREFIX": uuid.uuid4().hex[:8]}
    config["STAMPEDE"] = {"TRACK": {}}
    with databases.sqlite() as database, Worker(database, config) as new:
        # A spawned process inherits the path. The fork server has today's package loaded already.
        with (
            mock.patch.object(sys, "path", [folder, *sys.path]),
            mock.patch.object(databases, "context", multiprocessing.get_context("spawn")),
        ):
            old = Worker(database, config)
        with old:
            new(create_tables)
            assert old(package_file).startswith(folder)
            yield {"old": old, "new": new}


def package_file():
    return django_stampede.__file__


def save(pk, name):
    Author(pk=pk, name=name).save()


def read(key):
    return cache.remember(key, 60, lambda: Author.objects.get(pk=1).name)


@pytest.mark.parametrize("builder", ["old", "new"])
@pytest.mark.parametrize("writer", ["old", "new"])
@pytest.mark.parametrize("reader", ["old", "new"])
def test_a_write_reaches_the_next_read(old_and_new, builder, writer, reader):
    key = f"{builder}-{writer}-{reader}"
    old_and_new["new"](save, 1, "Ann")
    assert old_and_new[builder](read, key) == "Ann"
    old_and_new[writer](save, 1, "Bo")
    old_and_new["new"](save, 2, "Cy")  # whose marks must not hide that write
    assert old_and_new[reader](read, key) == "Bo"
