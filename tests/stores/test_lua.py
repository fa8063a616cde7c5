"""The scripts on each Lua that servers embed, and a server with none."""

import os
import subprocess
import sys
from functools import partial
from importlib.resources import files

import pytest
import redis
from django.core.exceptions import ImproperlyConfigured

from django_stampede.ops.stats.summary import summarize
from django_stampede.runtime.executors import drive
from django_stampede.stores.redis import scripts, store  # noqa: F401 (it imports every script)
from testproject.servers import free_port, wait_until_listening
from tests.support.callers import Loader, eventually, spawn
from tests.support.counting import counter_of
from tests.support.exercise import exercise
from tests.support.scripting import revoke_by_lease
from tests.support.topologies import config_for

SCRIPTS = {
    name: value
    for module_name, module in list(sys.modules.items())
    if module_name.startswith("django_stampede.stores.redis.")
    for name, value in vars(module).items()
    if isinstance(value, scripts.Script)
}


def test_each_file_is_part_of_a_script():
    for file in (files("django_stampede.stores.redis") / "lua").iterdir():
        assert any(file.read_text("utf-8") in script.source for script in SCRIPTS.values()), file


@pytest.fixture(params=["5.1", "5.4"])
def url(request):
    """fakeredis on loopback. Two versions of Lua cannot share a process."""
    port = free_port()
    program = f"import fakeredis; fakeredis.TcpFakeServer(('127.0.0.1', {port})).serve_forever()"
    environment = {**os.environ, "FAKEREDIS_LUA_VERSION": request.param}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as process:
        try:
            assert wait_until_listening(process, port)
            url = f"redis://127.0.0.1:{port}"
            assert redis.from_url(url).eval("return _VERSION", 0).decode() == f"Lua {request.param}"
            yield url
        finally:
            process.kill()


@pytest.mark.slow
def test_every_script_runs(configure, url, caplog):
    cache = configure(config_for(url), LEASE=1, MAX_CONCURRENT_REBUILDS=4, TRACK={}, STATS=True)
    client = redis.from_url(url)
    exercise(cache)
    with pytest.raises(KeyError):
        cache.remember("failing", 60, Loader(KeyError("boom")), error_ttl=5)
    assert "boom" in cache.inspect("failing").last_error
    for revoke in (partial(revoke_by_lease, cache), cache.delete):
        load = Loader(held=True)
        # Not a plain value, whose fingerprint needs redis.sha1hex, which fakeredis lacks.
        leader = spawn(cache.flexible, "slow", (60, 600), load)
        load.wait_until_running()
        eventually(lambda: client.script_exists(SCRIPTS["RENEW"].sha)[0])
        revoke("slow")
        load.finish()
        assert (leader.result(), cache.get("slow")) == ("new", None)
    server, key = cache.handle().store, cache.make_key("k")
    cache.put("k", 1, (60, 600))
    assert all(drive(server.fingerprints([key], "primary")))
    assert drive(server.count_processes("token", 5)) >= 1
    drive(server.allow_overlap(key, 0.1, 1))
    drive(server.watch_builds([key], 1))
    assert cache.refresh("k", 60, Loader()) == "new"
    assert drive(server.outdate_ledger(0))
    counter_of(cache).count("pages", "hit", "view")
    assert summarize().by_kind["pages"].hit == 1
    assert "Could not store" not in caplog.text
    assert [name for name, s in SCRIPTS.items() if not client.script_exists(s.sha)[0]] == []


def test_a_server_without_scripts_points_to_the_backend_for_tests(configure, start_server):
    # fakeredis answers like this when it is installed without Lua.
    server = start_server('rename-command EVALSHA ""', 'rename-command EVAL ""')
    cache = configure(config_for(server.url, IGNORE_EXCEPTIONS=True))
    for write in (lambda: cache.set("k", 1), lambda: cache.delete_many("ab")):
        with pytest.raises(ImproperlyConfigured, match="LocMemStampedeCache"):
            write()
