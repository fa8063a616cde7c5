import contextvars
import copy
import gc
import hashlib
import json
from contextlib import ExitStack

import pytest
from django.core.cache import caches
from freezegun import freeze_time
from hypothesis import settings as hypothesis_settings

from django_stampede.signals import cache_event
from testproject.servers import RedisServer, web_server
from tests.support import topologies
from tests.support.callers import Awaited, running_loop
from tests.support.params import EVERY_TOPOLOGY
from tests.support.processes import children
from tests.support.round_trips import Link
from tests.support.site import Site

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


# In these, the default run pairs the decorator with sync and the middleware with async. The slow
# run has the other two pairs.
HALVED = {"test_inputs", "test_outer_layers", "test_http", "test_privacy", "test_refresh"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        pair = params.get("through"), params.get("flavour")
        if item.path.stem in HALVED and pair in (("decorator", "async"), ("middleware", "sync")):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # A full garbage collection stops every thread, a test's proxy too, for longer than many
    # tests' timeouts and leases. So those run only between tests.
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 2**31 - 1)


def pytest_runtest_setup():
    if gc.get_count()[2] > 50:
        gc.collect()


def pytest_runtest_protocol(item, nextitem):
    # Each change of CACHES leaves a context variable behind, and asgiref copies them all at
    # every switch between sync and async. A context per test keeps late tests as quick as early.
    runner = item.config.pluginmanager.get_plugin("runner")
    return contextvars.copy_context().run(runner.pytest_runtest_protocol, item, nextitem)


@pytest.fixture(scope="session")
def deploy():
    """`deploy(name)` gives that topology's servers, which all tests share."""
    running = {}
    with ExitStack() as stack:

        def get(name):
            if name not in running:
                running[name] = stack.enter_context(getattr(topologies, name)())
            return running[name]

        yield get


@pytest.fixture
def deployment(deploy):
    return deploy("standalone")


@pytest.fixture
def configure(request, settings, deployment):
    """`configure(LEASE=1, params={"VERSION": 2})` sets up the default cache, and returns it."""
    # The prefix decides the Cluster slot of each key, so a test has the same one in every run.
    prefix = hashlib.sha256(request.node.nodeid.encode()).hexdigest()[:8]

    def configure(base=None, options=None, params=None, **stampede):
        config = {
            "KEY_PREFIX": prefix,
            **copy.deepcopy(base or deployment.config),
            **(params or {}),
        }
        config["OPTIONS"] = {**config.get("OPTIONS", {}), **(options or {})}
        config["STAMPEDE"] = {**config.get("STAMPEDE", {}), **stampede}
        settings.CACHES = {"default": config}
        return caches["default"]

    return configure


@pytest.fixture
def cache(configure):
    return configure()


@pytest.fixture(params=EVERY_TOPOLOGY)
def each_topology(request, deploy, configure):
    """Like `configure`, on each kind of Redis."""
    return lambda **kwargs: configure(deploy(request.param).config, **kwargs)


@pytest.fixture
def server(deployment):
    """A raw client for the server behind `cache`."""
    with deployment.primaries[0].client() as client:
        yield client


@pytest.fixture
def link(deployment):
    """A way to the server behind `cache` that counts round trips."""
    with Link(deployment.primaries[0].port, delay=0.001) as link:
        yield link


@pytest.fixture
def start_server():
    """Servers of the test's own, to stop or to set up awkwardly."""
    with ExitStack() as stack:
        yield lambda *config, **kwargs: stack.enter_context(RedisServer(*config, **kwargs))


@pytest.fixture
def own(start_server):
    """One such server, with the usual settings."""
    return start_server()


@pytest.fixture(scope="session")
def loop():
    with running_loop() as loop:
        yield loop


@pytest.fixture(params=["sync", "async"])
def flavour(request):
    return request.param


@pytest.fixture
def flavoured(flavour, loop):
    """`flavoured(cache)` is the cache itself, or its async twins under the sync names."""
    return lambda cache: cache if flavour == "sync" else Awaited(cache, loop)


@pytest.fixture(params=["decorator", "middleware"])
def through(request):
    return request.param


@pytest.fixture
def site(settings, cache, through, flavour):
    """A site whose pages are cached by the decorator or the middleware, under WSGI or ASGI."""
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    return Site(settings, through, flavour == "async")


@pytest.fixture
def start_process(settings, flavour):
    with children(lambda: settings.CACHES["default"], flavour) as start:
        yield start


WEB_SERVERS = {
    "gunicorn": ("gunicorn", "wsgi", "--workers=3", "--threads=70", "--preload"),
    "uvicorn": (
        "uvicorn",
        "asgi",
        "--workers=3",
        "--lifespan=off",
        "--timeout-worker-healthcheck=60",
    ),
    "gevent": ("gunicorn", "wsgi", "--workers=3", "--worker-class=gevent"),
    "one worker": ("gunicorn", "wsgi"),
    "one loop": ("uvicorn", "asgi", "--lifespan=off"),
    "32 sync workers": ("gunicorn", "wsgi", "--workers=32", "--preload"),
}


@pytest.fixture
def serve(cache, settings):
    """`serve(name)` runs tests/support/served.py on the default cache, under that web server."""

    def serve(name):
        kind, app, *options = WEB_SERVERS[name]
        env = {"CACHE": json.dumps(settings.CACHES["default"]), "DJANGO_SETTINGS_MODULE": ""}
        return web_server(kind, f"tests.support.served:{app}", *options, env=env)

    return serve


@pytest.fixture
def stopped_clock():
    """Freshness then depends on `tick()` alone, however busy the machine is."""
    with freeze_time(real_asyncio=True, ignore=["_pytest"]) as clock:
        yield clock


@pytest.fixture
def events():
    heard = []

    def receiver(sender, event, **kwargs):
        heard.append(event)

    cache_event.connect(receiver)
    yield heard
    cache_event.disconnect(receiver)


@pytest.fixture
def caplog(caplog):
    """Without redis-py's complaint about an earlier test's cache, which comes at any time."""

    def is_ours(record):
        return not record.getMessage().startswith("Unclosed Redis client")

    caplog.handler.addFilter(is_ours)
    yield caplog
    caplog.handler.removeFilter(is_ours)
