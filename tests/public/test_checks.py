import os
import pkgutil
import subprocess
import sys

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.wsgi import WSGIHandler
from django.middleware.cache import UpdateCacheMiddleware
from django_redis.client import DefaultClient

import django_stampede
from tests.support.site import MIDDLEWARE


class PerTenant(DefaultClient):
    def get_client(self, write=True, tried=None):
        return self.connect(1)


class OwnUpdate(UpdateCacheMiddleware):
    pass


def found():
    return [f"{m.id} {m.msg}" for m in checks.run_checks(tags=["caches"]) if "stampede" in m.id]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"LEES": 1}, "Did you mean 'LEASE'"),
        ({"wait": 1}, "Did you mean 'WAIT'"),
        ({"LEASE": 0}, "LEASE must be above 0"),
        ({"WORKERS": "many"}, "WORKERS must be a whole number"),
        ({"JITTER": "0.1"}, '"10%"'),
        ({"REFRESH": "backgound"}, "Did you mean 'background'"),
        ({"CARRY": "a.b"}, "list of strings"),
        ({"CARRY": ["no.such"]}, "cannot be imported"),
        ({"LOCAL": {"MAX_BYTE": 1}}, "Did you mean 'MAX_BYTES'"),
        ({"LOCAL": True}, "must be a dict"),
        ({"options": {"STAMPEDE": {}}}, "E002"),
        ({"options": {"CLIENT_CLASS": "django_redis.client.HerdClient"}}, "flexible"),
        ({"options": {"CONNECTION_POOL_KWARGS": {"decode_responses": True}}}, "E004"),
        ({"options": {"CLIENT_CLASS": f"{__name__}.PerTenant"}}, "E011"),
    ],
)
def test_a_wrong_cache_setting_is_named(configure, given, expected):
    configure(**given)
    (message,) = found()
    assert expected in message


def test_a_wrong_setting_also_raises_where_no_check_ran(configure):
    with pytest.raises(ImproperlyConfigured, match="LEASE"):
        configure(LEES=1).get("k")


def test_numbers_may_be_strings(configure, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, MIDDLEWARE]
    cache = configure(LEASE="2.5", WORKERS="8", JITTER="60", WAIT=None, LOCAL={"MAX_AGE": "5"})
    assert (found(), cache.handle().runtime.settings.workers) == ([], 8)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"TTL": 60}, "pair"),
        ({"TTL": (600, 60)}, "total"),
        ({"CACHE": "defualt"}, "Did you mean 'default'"),
        ({"EXCLUDE_PATHS": ["("]}, "regular expression"),
        ({"VARY_COOKIES": "theme"}, "list of strings"),
        ({"IGNORE_PARAM": []}, "Did you mean 'IGNORE_PARAMS'"),
    ],
)
def test_a_wrong_page_setting_is_named(settings, given, expected):
    settings.STAMPEDE_PAGES = given
    (message,) = found()
    assert expected in message


def test_the_middleware_must_be_last_and_have_our_backend(settings):
    settings.MIDDLEWARE = [MIDDLEWARE, *settings.MIDDLEWARE]
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    assert [message[:13] for message in found()] == ["stampede.E007", "stampede.E008"]


@pytest.mark.parametrize(
    ("stack", "error", "silenced"),
    [
        ([MIDDLEWARE, "django.middleware.common.CommonMiddleware"], "E007", "E007"),
        (["django.middleware.cache.FetchFromCacheMiddleware", MIDDLEWARE], "E010", "E010"),
        ([f"{__name__}.OwnUpdate", MIDDLEWARE], "E010", "W002"),
    ],
)
def test_a_server_does_not_start_with_a_stack_that_would_leak(settings, stack, error, silenced):
    settings.MIDDLEWARE = stack
    assert [message[:13] for message in found()] == [f"stampede.{error}"]
    with pytest.raises(ImproperlyConfigured, match=error):
        WSGIHandler()
    settings.SILENCED_SYSTEM_CHECKS = [f"stampede.{silenced}"]
    WSGIHandler()


def test_importing_reads_no_settings_and_no_submodule_has_an_exports_name():
    env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    subprocess.run([sys.executable, "-c", "from django_stampede import *"], env=env, check=True)
    submodules = {module.name for module in pkgutil.iter_modules(django_stampede.__path__)}
    assert submodules.isdisjoint(django_stampede.__all__)


@pytest.mark.parametrize(
    ("engine", "location", "warns"),
    [
        ("cache", "redis://127.0.0.1/1", True),
        ("cache", "redis://127.0.0.1:6380/0", False),
        ("cached_db", "redis://127.0.0.1/1", False),
    ],
)
def test_sessions_must_not_live_only_beside_pages(settings, engine, location, warns):
    ours = {"BACKEND": "django_stampede.cache.StampedeCache", "LOCATION": "redis://127.0.0.1:6379"}
    settings.CACHES = {"default": ours, "sessions": {**ours, "LOCATION": location}}
    settings.MIDDLEWARE = [MIDDLEWARE]
    settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{engine}"
    settings.SESSION_CACHE_ALIAS = "sessions"
    assert any("W004" in message for message in found()) is warns
