import asyncio
import gc
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from asgiref.sync import async_to_sync

from django_stampede import add_tags, invalidate_url
from django_stampede.core import capture
from django_stampede.runtime.primitives import BoundedDict
from testproject.lab.burst import burst, request
from testproject.servers import ROOT
from tests.support import postgres
from tests.support.callers import Loader, eventually, spawn
from tests.support.internals import wait_for_refreshes


@pytest.mark.parametrize(
    "server",
    ["gunicorn", *(pytest.param(name, marks=pytest.mark.slow) for name in ("uvicorn", "gevent"))],
)
def test_200_requests_render_once_and_none_waits_for_a_stale_page(cache, serve, server):
    def texts(url):
        return {answer.text for answer in burst(running.port, url, 200)}

    with serve(server) as running:
        # gevent cannot run an event loop for each greenlet.
        for url in ["/middleware/", "/decorator/", "/value/" if server == "gevent" else "/async/"]:
            cache.delete("runs")
            assert texts(url) == {"1"}
            cache.set("hold", True)
            cache.mark_stale("k") if url == "/value/" else invalidate_url(url, soft=True)
            assert texts(url) == {"1"}
            cache.delete("hold")
            eventually(lambda url=url: request(running.port, url).text == "2")
            assert cache.get("runs") == 2


@pytest.mark.parametrize("hung", [False, True])
def test_sigterm_lets_a_refresh_finish_or_frees_its_lease(cache, serve, hung):
    cache.put("k", "old", (0, 600))
    if hung:
        cache.set("hold", True)
    with serve("one worker") as running:
        assert request(running.port, "/value/").text == "old"
        eventually(lambda: cache.get("runs"))
        running.terminate()
        running.wait(25)
    assert (cache.get("k"), cache.inspect("k").rebuilding) == ("old" if hung else 1, False)


def fork(work):
    if (pid := os.fork()) == 0:
        try:
            os._exit(int(work()))
        finally:
            os._exit(99)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_things_starts_clean(cache):
    busy, lock = Loader(7, held=True), cache.lock("x", 60)
    cache.put("stale", 1, (0, 600))
    leader = spawn(cache.remember, "k", 60, busy)
    busy.wait_until_running()

    def work():
        cache.flexible("stale", (60, 600), lambda: 2)
        wait_for_refreshes(cache)
        return cache.remember("k", 60, lambda: 0) * 10 + lock.get()

    exits = [fork(work), fork(work)]
    eventually(lambda: cache.get("stale") == 2)
    busy.finish()
    assert (leader.result(), sorted(wait() for wait in exits)) == (7, [70, 71])


def forked_during(held, call, work):
    """The exit status of `work`, in a child forked while a thread's `call` is inside `held`."""

    def or_give_up():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        return work()

    inside = spawn(call)
    held.wait_until_running()
    wait = fork(or_give_up)
    held.finish()
    inside.result()
    return wait()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_add_tags_though_its_parent_was_adding_some(cache, monkeypatch):
    held, parse = Loader(None, held=True), capture.parse_tags

    def parse_slowly(tags):
        return (tags == ("a", "b") and held()) or parse(tags)

    monkeypatch.setattr(capture, "parse_tags", parse_slowly)
    status = forked_during(
        held,
        lambda: cache.remember("parent", 60, lambda: add_tags("a") or add_tags("b")),
        lambda: cache.remember("child", 60, lambda: add_tags("c") or 7),
    )
    assert status == 7


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_write_to_a_map_that_its_parent_was_writing_to():
    held, learned = Loader(1, held=True), BoundedDict()

    class SlowKey(str):
        def __hash__(self):
            return held()

    status = forked_during(
        held, lambda: learned.put(SlowKey(), 1), lambda: learned.put("k", 7) or learned.get("k")
    )
    assert status == 7


@pytest.mark.parametrize(
    ("run", "loops"), [(lambda f: async_to_sync(f)(), 2000), (lambda f: asyncio.run(f()), 200)]
)
@pytest.mark.slow
def test_short_lived_loops_leak_nothing(configure, start_server, run, loops):
    own, me = start_server(), psutil.Process()
    cache = configure(params={"LOCATION": own.url})

    async def view():
        return await cache.aremember("k", 60, lambda: 1)

    run(view)
    gc.collect()
    files = me.num_fds()
    assert {run(view) for _ in range(loops)} == {1}
    assert me.num_fds() <= files + 2
    assert eventually(lambda: own.client().info()["connected_clients"] <= 3)


@pytest.mark.slow
@pytest.mark.skipif(postgres.INITDB is None, reason="PostgreSQL is not installed")
@pytest.mark.parametrize("pooled", [False, True])
def test_refreshes_leave_no_postgresql_connection_open(cache, settings, pooled):
    with postgres.postgres_server() as port:
        arguments = json.dumps([port, settings.CACHES["default"], pooled])
        command = [sys.executable, "-m", "tests.support.postgres", arguments]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
