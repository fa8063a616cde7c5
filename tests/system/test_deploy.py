"""Workers of earlier releases and of today share their leases, writes and invalidations."""

import io
import json
import subprocess
import sys
import tarfile

import pytest
from django.http import HttpResponse

from testproject.servers import ROOT
from tests.support.callers import Loader, never, spawn
from tests.support.internals import wait_for_holder
from tests.support.site import Site

pytestmark = pytest.mark.slow
# It evaluates each line of its input, and prints the result.
WORKER = """
import json, os, sys, django
from django.conf import settings
settings.configure(CACHES={"default": json.loads(sys.argv[1])})
django.setup()
from django.core.cache import cache
import django_stampede
assert django_stampede.__file__.startswith(os.getcwd())
def held():
    print(json.dumps("running"), flush=True)
    return input()
while True:
    print(json.dumps(eval(input())), flush=True)
"""


class OldWorker:
    def __init__(self, process):
        self._process = process

    def send(self, line):
        print(line, file=self._process.stdin, flush=True)

    def answer(self):
        return json.loads(spawn(self._process.stdout.readline).result())

    def __call__(self, line):
        self.send(line)
        return self.answer()


@pytest.fixture(params=["489e835", "fc12d01"])
def old(request, cache, settings, tmp_path):
    command = ["git", "archive", request.param, "django_stampede"]
    if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("This is not a clone with the released commit.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    command = [sys.executable, "-c", WORKER, json.dumps(settings.CACHES["default"])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        yield OldWorker(process)
        process.kill()


def test_a_new_worker_waits_for_an_old_one(cache, old):
    assert old("cache.remember('k', 60, held, tags='t')") == "running"
    waiter = spawn(cache.remember, "k", 60, never, tags="t")
    wait_for_holder(cache)
    assert old("built") == waiter.result() == "built"


def test_an_old_worker_waits_for_a_new_one_and_its_delete_is_a_fence(cache, old):
    leader = spawn(cache.remember, "k", 60, load := Loader(held=True))
    load.wait_until_running()
    assert old("cache.remember('k', 60, int, wait=0.05, fallback='held')") == "held"
    old("cache.delete('k')")
    load.finish()
    assert (leader.result(), cache.get("k")) == ("new", None)


def test_a_new_workers_delete_fences_an_old_one(cache, old):
    assert old("cache.remember('k', 60, held)") == "running"
    cache.delete("k")
    assert (old("built"), cache.get("k")) == ("built", None)


def test_a_value_from_a_stale_part_is_stale_to_an_old_worker(cache, old):
    cache.put("part", "old", (60, 600), tags="t")
    cache.invalidate_tags("t", soft=True)
    cache.flexible("whole", (60, 600), lambda: cache.get("part"), tags="t")
    assert old("cache.get('whole'), cache.inspect('whole').state") == ["old", "stale"]


def test_a_value_that_read_the_visitor_is_a_miss_to_an_old_worker(cache, old, settings):
    site = Site(settings, "decorator", is_async=False)
    site.route(lambda r: HttpResponse(cache.remember("k", 60, lambda: r.COOKIES["theme"])))
    assert site.visitor(theme="dark").get().text == cache.get("k") == "dark"
    assert old("cache.get('k'), cache.remember('k', 60, lambda: 'own')") == [None, "own"]
    assert cache.get("k") == "own"
