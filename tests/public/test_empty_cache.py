"""The fixture and the mixin that give each test an empty cache."""

import os
import subprocess
import sys
import threading
import unittest

import pytest
from django.conf import settings as django_settings
from django.core.cache import cache as proxy
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.test import Client, SimpleTestCase, override_settings
from django.urls import path

from django_stampede import cache_flexible, get_cache
from django_stampede.isolation import empty_caches
from django_stampede.pages.outer import experience_of
from django_stampede.testing import EmptyCacheMixin, assert_cache_status
from testproject.servers import ROOT, free_port
from tests.support import topologies
from tests.support.callers import PATIENCE, eventually, spawn

LOCMEM = {"BACKEND": "django_stampede.locmem.LocMemStampedeCache"}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("shards", "cluster")]


@cache_flexible(60, 600)
def page(request):
    return HttpResponse("page")


urlpatterns = [path("", page)]


@pytest.fixture(params=["locmem", "standalone", "local_tier", *SLOW])
def anywhere(request, configure, deploy, settings):
    settings.ROOT_URLCONF = __name__
    return configure(deploy(request.param).config)


def test_nothing_passes_from_one_test_to_the_next(anywhere):
    anywhere.set("mine", "the developer's")
    for _ in range(2):
        with empty_caches():
            # `anywhere` stands for a backend that a module has kept since it was imported.
            assert anywhere.keys("*") == []
            assert anywhere.add("plain", 1) and proxy.get("plain") == 1
            assert proxy.keys("*") == ["plain"]
            assert proxy.lock("lock", 60).acquire(blocking=False)
            with pytest.raises(ZeroDivisionError):  # and not the last test's, as RebuildFailed
                proxy.remember("failing", 60, lambda: 1 / 0, error_ttl=60)
            assert_cache_status(Client().get("/"), "stored")
            assert_cache_status(Client().get("/"), "hit")
    assert anywhere.keys("*") == ["mine"]


def test_what_was_learned_of_a_view_is_forgotten(settings):
    settings.ROOT_URLCONF = __name__
    with empty_caches():
        Client().get("/")
        assert experience_of(f"{__name__}.page at ''").has_shared
    assert not experience_of(f"{__name__}.page at ''").has_shared


def test_redis_is_left_as_it_was(configure, start_server):
    server = start_server()
    cache = configure(topologies.config_for(server.url))
    cache.put("mine", 1, 60, tags="tag")
    with server.client() as client:
        client.set("a job queue", 1)
        before = set(client.keys())
        with empty_caches():
            cache.put("mine", 2, None, tags="tag")
            cache.sadd("set", 1)
            cache.invalidate_tags("tag", soft=True)
            with pytest.raises(ZeroDivisionError):
                cache.remember("failing", 60, lambda: 1 / 0, error_ttl=60)
            assert set(client.keys()) > before
        assert set(client.keys()) == before
    assert cache.inspect("mine").state == "fresh"


def test_a_running_refresh_ends_with_its_test_and_a_queued_one_never_starts(configure):
    cache, started, go, ran = configure(WORKERS=1), threading.Event(), threading.Event(), []

    def refresh():
        started.set()
        go.wait(PATIENCE)
        proxy.set("side effect", 1)
        ran.append("running")

    def a_test():
        with empty_caches():
            for key, callback in {"a": refresh, "b": lambda: ran.append("queued")}.items():
                cache.put(key, 0, (0, 60))
                cache.flexible(key, (60, 600), callback)
            assert started.wait(PATIENCE)  # or the first would be dropped as queued too
        return list(ran)

    ending = spawn(a_test)
    eventually(started.is_set)
    with pytest.raises(TimeoutError):
        ending.result(0.2)
    go.set()
    assert (ending.result(), cache.get("side effect")) == (["running"], None)


def test_caches_that_the_test_sets_up_are_empty_too():
    for _ in range(2):
        with empty_caches():
            proxy.set("kept", 1)
            with override_settings(CACHES={**django_settings.CACHES, "other": {**LOCMEM}}):
                assert get_cache("other").add("key", 1) and proxy.get("kept") == 1


def test_aliases_that_share_their_keys_still_do(settings, cache):
    settings.CACHES = {alias: {**settings.CACHES["default"]} for alias in ("default", "twin")}
    with empty_caches():
        get_cache("twin").set("key", 1)
        assert proxy.get("key") == 1
    assert proxy.get("key") is get_cache("twin").get("key") is None


def test_a_key_function_without_the_prefix_is_refused(configure):
    configure(params={"KEY_FUNCTION": lambda key, prefix, version: key})
    with pytest.raises(ImproperlyConfigured, match="leaves KEY_PREFIX out"), empty_caches():
        pass


def test_a_test_passes_without_redis(configure, caplog):
    cache = configure(topologies.config_for(f"redis://127.0.0.1:{free_port()}"))
    with empty_caches():
        assert cache.remember("key", 60, lambda: 1) == 1
    assert "stay until they expire" in caplog.text


@pytest.mark.parametrize(
    "bases", [(EmptyCacheMixin, SimpleTestCase), (SimpleTestCase, EmptyCacheMixin)]
)
def test_the_mixin(bases, cache):
    class Tests(*bases):
        def setUp(self):  # without super()
            assert proxy.add("key", 1)

        def test_sync(self):
            assert proxy.incr("key") == 2

        async def test_async(self):
            assert await proxy.aincr("key") == 2

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Tests).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures) == (2, [], [])
    assert cache.keys("*") == []


USERS_TESTS = """
import pytest
from django.core.cache import cache

@pytest.mark.parametrize("run", range(8))
def test_it(settings, empty_cache, run):
    settings.USE_TZ = False
    assert cache.add("key", run) and cache.get("key") == run
    assert cache.key_prefix.count("-test-") == 1
"""


@pytest.mark.slow
def test_the_fixture_is_opt_in_and_works_in_parallel(tmp_path, start_server):
    config = topologies.config_for(start_server().url)
    (tmp_path / "mysite.py").write_text(f"CACHES = {{'default': {config!r}}}")
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    env = {**os.environ, "DJANGO_SETTINGS_MODULE": "mysite", "PYTHONPATH": str(ROOT)}

    def run(*args):
        command = [sys.executable, "-m", "pytest", *args]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    assert "fixture 'empty_cache' not found" in run()
    assert "8 passed" in run("-p", "django_stampede.pytest_plugin", "--numprocesses=2")
