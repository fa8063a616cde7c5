import _thread
import collections
import io
import signal
import threading
import time
from functools import partial

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command

from django_stampede import warmer
from django_stampede.ops.warm.report import WarmReport
from tests.support.callers import Loader, eventually, never, spawn
from tests.support.internals import wait_for_followers, wait_for_queue


def register(callbacks, name="things", ttl=600, **options):
    warmer(ttl, name=name, **options)(lambda: iter(callbacks.items()))


def numbered(count):
    return {f"k{n}": partial(int, n) for n in range(count)}


def test_500_keys_expire_evenly_over_the_jitter(cache, warm):
    register(numbered(500))
    summary = warm("--jitter", "60")
    assert summary["counts"] == (500, 0, 0)
    infos = [cache.inspect(key) for key in numbered(500)]
    lifetimes = [info.age + info.fresh_for for info in infos]
    assert 599.5 < min(lifetimes) < max(lifetimes) < 660.5
    sixths = collections.Counter(min(max(int((t - 600) // 10), 0), 5) for t in lifetimes)
    assert len(sixths) == 6
    assert all(40 < count < 130 for count in sixths.values())  # five standard deviations
    assert sum(row["count"] for row in summary["expiry"]) == 500


@pytest.mark.parametrize(
    ("own", "flag", "most"),
    [({}, [], 60), ({"jitter": 600}, [], 600), ({"jitter": 600}, ["--jitter=0"], 0)],
)
def test_jitter_is_the_flags_else_the_warmers_else_a_tenth(cache, warm, own, flag, most):
    register(numbered(40), **own)
    warm(*flag)
    assert 595 + most / 2 < max(map(cache.ttl, numbered(40))) <= 600 + most


def test_fresh_entries_are_skipped_unless_forced(cache, warm):
    register({"fresh": Loader(), "stale": Loader(), "cold": Loader()}, ttl=(60, 600), tags="t")
    cache.put("fresh", "old", 60, tags="t")
    cache.put("stale", "old", (0, 60), tags="t")
    assert warm("--dry-run")["would_warm"] == 2
    assert cache.get_many(["stale", "cold"]) == {"stale": "old"}
    assert warm()["counts"] == (2, 1, 0)
    assert cache.flexible("cold", (60, 600), never, tags="t") == "new"
    assert warm("--force")["counts"] == (3, 0, 0)
    assert cache.get("fresh") == "new"


def test_forcing_leaves_no_gap_and_a_failed_key_keeps_its_value(cache, warm):
    slow = Loader(held=True)
    register({"slow": slow, "bad": Loader(KeyError("boom"))})
    cache.set_many({"slow": "old", "bad": "old"})
    running = spawn(warm, "--force")
    slow.wait_until_running()
    assert cache.remember("slow", 60, never) == "old"
    slow.finish()
    assert running.result()["failures"] == [{"target": "bad", "reason": "KeyError: 'boom'"}]
    assert cache.get_many(["slow", "bad"]) == {"slow": "new", "bad": "old"}


def test_a_warmer_and_a_request_compute_a_key_once(cache, warm):
    live = Loader("live", held=True)
    request = spawn(cache.remember, "k", 60, live)
    live.wait_until_running()
    register({"k": never})
    running = spawn(warm)
    wait_for_followers(cache, "k", 1)
    live.finish()
    assert (request.result(), running.result()["counts"]) == ("live", (0, 1, 0))


def test_failures_stay_their_own(cache, warm):
    callbacks = numbered(400) | {
        "k250": Loader(KeyError()),
        "k260": threading.Lock,
        "k270": lambda: cache.remember("k271", 60, lambda: 271),
        "k280": lambda: time.sleep(0.1),
    }
    cache.set("k250", "old")
    register(callbacks)
    summary = warm("--force", "--concurrency=1")
    assert [failure["target"] for failure in summary["failures"]] == ["k250", "k260"]
    assert summary["warmed"] == 398
    assert cache.get_many(["k250", "k260", "k270", "k281"]) == {
        "k250": "old",
        "k270": 271,
        "k281": 281,
    }


def test_a_failure_in_a_warmers_loop_stops_only_that_warmer(cache, warm):
    @warmer(60)
    def broken():
        yield "before", Loader()
        yield "no callback", 7
        raise LookupError("lost my place")

    register({"after": Loader()})
    summary = warm()
    assert summary["counts"] == (2, 0, 2)
    assert summary["failures"][1] == {
        "target": "warmer broken",
        "reason": "LookupError: lost my place",
    }


@pytest.mark.django_db
def test_async_warmers_and_callbacks_and_uncommitted_rows(cache, warm):
    User.objects.create(username="alice")

    @warmer(60, tags=lambda key: f"of:{key}")
    async def users():
        yield "async", User.objects.acount
        yield "sync", User.objects.count

    assert warm("users")["counts"] == (2, 0, 0)
    cache.invalidate_tags("of:sync")
    assert cache.get_many(["async", "sync"]) == {"async": 1}


def test_concurrency_and_rate_are_limits(warm):
    inside, peaks, starts, all_three = [], [], [], threading.Barrier(3, timeout=20)

    def load():
        inside.append(1)
        peaks.append(len(inside))
        all_three.wait()
        inside.pop()

    register(dict.fromkeys("abcdef", load))
    register(dict.fromkeys("uvwxyz", lambda: starts.append(time.monotonic())), name="timed")
    assert warm("things", "--concurrency=3")["warmed"] == 6
    assert max(peaks) == 3
    began = time.monotonic()
    warm("timed", "--rate=20")
    assert max(starts) - began >= 0.25


def test_a_warmer_is_streamed(warm):
    produced, load = [], Loader(held=True)

    @warmer(60)
    def endless():
        for n in range(200):
            produced.append(n)
            yield f"k{n}", load

    running = spawn(warm, "--concurrency=2")
    eventually(lambda: load.runs == 2 and len(produced) >= 3)
    assert len(produced) == 3
    load.finish()
    assert running.result()["warmed"] == 200


@pytest.fixture
def foreground():
    # A shell starts background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "sigterm"])
def test_a_signal_frees_the_leases_and_prints_the_summary(
    cache, run_command, foreground, sent, monkeypatch
):
    # A signal can land between a result's arrival and its count, so wait for that.
    hung, counted, add = Loader(held=True), Loader(), WarmReport.add
    monkeypatch.setattr(WarmReport, "add", lambda *args: (add(*args), counted()))
    register({"quick": Loader(), "hung": hung, "unreached": never})
    spawn(
        lambda: (
            hung.wait_until_running(),
            counted.wait_until_running(),
            _thread.interrupt_main(sent),
        )
    )
    output, status = run_command("--concurrency=1")
    assert (status, output.startswith("Interrupted. Warmed 1")) == (130, True)
    assert not cache.inspect("hung").rebuilding
    hung.finish()


def test_the_summary_keeps_keys_as_text(run_command):
    register({"fine": Loader(), "\x1b[2J\nforged": Loader(KeyError())})
    output, status = run_command("--verbosity=2")
    assert (status, "\x1b" in output) == (1, False)
    for part in ("Warmed 1, skipped 0, failed 1", "Slowest:", r"\x1b[2J\nforged: KeyError", "# 1"):
        assert part in output


@pytest.mark.parametrize("flag", ["--verbosity=1", "--verbosity=2", "--dry-run", "--list"])
@pytest.mark.parametrize(
    ("encoding", "shown"),
    [("ascii", r"caf\xe9\u8336"), ("cp1252", r"café\u8336"), ("utf-8", "café茶")],
)
def test_what_the_output_cannot_encode_is_escaped(cache, flag, encoding, shown):
    register({"café茶": Loader()}, name="café茶")
    out = io.TextIOWrapper(io.BytesIO(), encoding)
    call_command("warm_cache", flag, stdout=out)
    out.seek(0)
    assert shown in out.read()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["thing"], "Did you mean 'things'? The warmers are: things."),
        (["--jitter=0.1"], '"10%"'),
        (["--concurrency=0"], "--concurrency"),
        (["--rate=0"], "--rate"),
        (["--language=xx"], "LANGUAGES"),
        (["--url=/page/"], "--base-url"),
        (["--sitemap=/sitemap.xml"], "--base-url"),
        (["--urls-file=missing.txt"], "Cannot read"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(run_command, args, message):
    register({"k": never})
    output, status = run_command(*args)
    assert (message in output, status) == (True, 1)


def test_list_and_name_clashes(run_command):
    @warmer((60, 600))
    def products():
        """Each product's card."""

    assert (
        run_command("--list")[0] == "products  ttl=(60, 600)  cache=default  Each product's card.\n"
    )
    with pytest.raises(ImproperlyConfigured, match="name="):
        register({}, name="products")


def test_under_a_cap_visitors_go_before_warming(configure, warm):
    cache, order = configure(MAX_CONCURRENT_REBUILDS=1), []
    spawn(cache.remember, "busy", 60, busy := Loader(held=True))
    busy.wait_until_running()
    register({"k": lambda: order.append("warmer")})
    warming = spawn(warm)
    wait_for_queue(cache, 1)
    visitor = spawn(cache.remember, "hers", 60, lambda: order.append("visitor"))
    wait_for_queue(cache, 2)
    busy.finish()
    assert (warming.result()["warmed"], visitor.result(), order) == (1, None, ["visitor", "warmer"])
