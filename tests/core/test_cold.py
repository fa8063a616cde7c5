import time
from datetime import timedelta

import pytest
from django.http import Http404
from freezegun import freeze_time

from django_stampede import RebuildFailed, RecursiveRebuild, WaitTimeout
from tests.support.callers import Loader, eventually, never, results, spawn, together
from tests.support.internals import stop_renewals, wait_for_followers

READS = {
    "remember": lambda cache, load, **kw: cache.remember("k", 60, load, **kw),
    "flexible": lambda cache, load, **kw: cache.flexible("k", (60, 600), load, **kw),
}


@pytest.fixture(params=READS)
def read(request, cache):
    return lambda load, **kwargs: READS[request.param](cache, load, **kwargs)


def test_a_burst_runs_the_callback_once_and_each_gets_its_own_copy(cache, read):
    load = Loader(["rows"], held=True)
    callers = together(20, lambda: read(load))
    wait_for_followers(cache, "k", 19)
    load.finish()
    values = results(callers)
    assert values == [["rows"]] * 20
    assert len({id(value) for value in values}) == 20
    assert load.runs == 1


@pytest.mark.parametrize("value", [None, 0, False, [], "", 49, -7, 2**70, b"12"])
def test_falsy_and_numeric_values_are_cached_like_any_other(cache, read, value):
    read(lambda: value)
    assert repr(read(never)) == repr(cache.get("k", "absent")) == repr(value)


def test_a_wait_ends_in_the_fallback_or_an_error(cache, read):
    load = Loader(held=True)
    leader = spawn(read, load)
    load.wait_until_running()
    with pytest.raises(WaitTimeout, match="'k'"):
        read(never, wait=0.05)
    assert read(never, wait=0, fallback="spare") == "spare"
    assert read(never, wait=0.01, fallback=lambda: "called") == "called"
    assert read(never, wait=0.01, fallback=None) is None
    assert not cache.has_key("k")
    load.finish()
    assert leader.result() == "new"


def test_a_wait_ends_under_a_frozen_clock(read):
    load = Loader(held=True)
    with freeze_time(real_asyncio=True):
        leader = spawn(read, load)
        load.wait_until_running()
        assert read(never, wait=0.05, fallback="spare") == "spare"
        load.finish()
        leader.result()


def test_followers_get_the_callbacks_own_exception(cache, read):
    load = Loader(Http404("gone"), held=True)
    callers = together(10, lambda: read(load))
    wait_for_followers(cache, "k", 9)
    load.finish()
    assert {type(caller.exception()) for caller in callers} == {Http404}
    assert load.runs == 1
    assert read(lambda: "recovered") == "recovered"


def test_an_interrupted_leader_hands_over(cache, read):
    class Interrupt(BaseException):
        pass

    load = Loader(Interrupt(), held=True)
    leader = spawn(read, load)
    load.wait_until_running()
    follower = spawn(read, lambda: "second")
    wait_for_followers(cache, "k", 1)
    load.finish()
    assert isinstance(leader.exception(), Interrupt)
    assert follower.result() == "second"


@pytest.mark.parametrize("clear", ["delete", "mark_stale", "tag", "soft tag", "time"])
def test_error_ttl_holds_until_it_ends_or_the_key_is_invalidated(cache, read, clear):
    with pytest.raises(KeyError):
        read(Loader(KeyError("boom")), error_ttl=1 if clear == "time" else 60, tags="t")
    with pytest.raises(RebuildFailed, match=r"'k'.*boom"):
        read(never, tags="t")
    assert "boom" in cache.inspect("k").last_error
    if clear == "time":
        eventually(lambda: cache.inspect("k").last_error is None)
    elif "tag" in clear:
        cache.invalidate_tags("t", soft=clear != "tag")
    else:
        getattr(cache, clear)("k")
    assert read(lambda: "new", tags="t") == "new"


def test_a_callback_that_asks_for_its_own_key_raises_at_once(cache, read):
    inner = getattr(cache, "_target", cache)
    with pytest.raises(RecursiveRebuild, match="'k'"):
        read(lambda: inner.remember("k", 60, never))


def test_callbacks_that_wait_for_each_other_end(cache):
    inner = getattr(cache, "_target", cache)
    a = Loader(lambda: inner.remember("b", 60, lambda: "b", wait=0.2), held=True)
    b = Loader(lambda: inner.remember("a", 60, lambda: "a", wait=0.2), held=True)
    callers = [spawn(cache.remember, "a", 60, a), spawn(cache.remember, "b", 60, b)]
    a.wait_until_running()
    b.wait_until_running()
    a.finish()
    b.finish()
    assert WaitTimeout in {type(caller.exception(10)) for caller in callers}


def test_a_slow_callback_keeps_its_lease(configure):
    cache, load = configure(LEASE=0.4), Loader(held=True)
    leader = spawn(cache.remember, "k", 60, load)
    load.wait_until_running()
    time.sleep(1.2)
    assert cache.inspect("k").rebuilding
    load.finish()
    assert leader.result() == cache.get("k") == "new"
    assert not cache.inspect("k").rebuilding


def test_a_hung_callback_is_replaced_and_cannot_write(configure):
    cache, hung = configure(LEASE=0.2, MAX_REBUILD=0.4), Loader("hung", held=True)
    leader = spawn(cache.remember, "k", 60, hung)
    hung.wait_until_running()
    assert cache.remember("k", 60, lambda: "second", wait=10) == "second"
    hung.finish()
    assert leader.result() == "hung"
    assert cache.get("k") == "second"


def test_a_lapsed_lease_that_nobody_took_still_commits(configure, monkeypatch):
    cache = configure(LEASE=0.1)
    stop_renewals(cache, monkeypatch)
    load = Loader(held=True)
    leader = spawn(cache.remember, "k", 60, load)
    load.wait_until_running()
    eventually(lambda: not cache.inspect("k").rebuilding)
    load.finish()
    assert leader.result() == cache.get("k") == "new"


class Moved:
    def __reduce__(self):
        return __import__, ("a_module_that_has_moved",)


def test_bytes_that_no_longer_decode_are_a_logged_miss(cache, read, caplog):
    cache.put("k", Moved(), 60)
    assert read(lambda: "new") == cache.get("k") == "new"
    assert "no longer decodes" in caplog.text


def test_an_unserializable_result_raises_frees_the_lease_and_keeps_the_old_value(cache):
    cache.put("k", "old", 60)
    with pytest.raises(TypeError, match="pickle"):
        cache.refresh("k", 60, lambda: (row for row in ()))
    assert cache.get("k") == "old"
    assert not cache.inspect("k").rebuilding


def test_ttl_forms(cache):
    assert cache.remember("zero", 0, lambda: 1, jitter=60) == 1
    assert cache.remember("negative", -5, lambda: 1) == 1
    cache.remember("never", None, lambda: 1, jitter=60)
    cache.remember("delta", timedelta(minutes=2), lambda: 1)
    cache.remember("function", lambda value: value * 10, lambda: 7)
    cache.flexible("pair", lambda value: (value, None), lambda: 7)
    assert not cache.has_key("zero")
    assert not cache.has_key("negative")
    assert cache.ttl("never") is cache.ttl("pair") is None
    assert 100 < cache.ttl("delta") <= 120
    assert 50 < cache.ttl("function") <= 70


@pytest.mark.parametrize("jitter", [60, "10%", timedelta(minutes=1)])
def test_jitter_spreads_both_windows_by_one_draw(cache, jitter):
    for n in range(30):
        cache.flexible(f"k{n}", (600, 900), lambda: 1, jitter=jitter)
    infos = [cache.inspect(f"k{n}") for n in range(30)]
    fresh = [round(info.age + info.fresh_for) for info in infos]
    assert 600 <= min(fresh) < 625
    assert 635 < max(fresh) <= 660
    assert all(info.expires_in - info.fresh_for == pytest.approx(300, abs=5) for info in infos)


@pytest.mark.parametrize(
    ("method", "ttl", "options", "error", "message"),
    [
        ("flexible", (600, 120), {}, ValueError, "second number is the total"),
        ("flexible", (None, 120), {}, ValueError, "total"),
        ("flexible", 60, {}, TypeError, "remember"),
        ("flexible", (1, 2, 3), {}, ValueError, "pair"),
        ("flexible", (1, 2), {"refresh": "inlin"}, ValueError, "Did you mean 'inline'"),
        ("flexible", (1, 2), {"patience": -1}, ValueError, "patience"),
        ("remember", (1, 2), {}, TypeError, "flexible"),
        ("remember", "60", {}, TypeError, "ttl"),
        ("remember", True, {}, TypeError, "ttl"),
        ("remember", float("nan"), {}, ValueError, "ttl"),
        ("remember", 60, {"jitter": 0.1}, ValueError, "10%"),
        ("remember", 60, {"jitter": "lots"}, ValueError, "jitter"),
        ("remember", 60, {"wait": -1}, ValueError, "wait"),
        ("remember", 60, {"tags": [1]}, TypeError, "tag"),
        ("remember", 60, {"tags": [str(n) for n in range(257)]}, ValueError, "at most 256"),
    ],
)
def test_bad_arguments_raise_even_on_a_hit(cache, method, ttl, options, error, message):
    cache.put("k", "there", 60)
    with pytest.raises(error, match=message):
        getattr(cache, method)("k", ttl, never, **options)


def test_a_result_in_place_of_a_callback_is_refused(read):
    with pytest.raises(TypeError, match="callable"):
        read("rows")


def test_get_or_set_is_single_flight(cache):
    load = Loader(held=True)
    callers = together(10, lambda: cache.get_or_set("k", load, 60))
    wait_for_followers(cache, "k", 9)
    load.finish()
    assert results(callers) == ["new"] * 10
    assert load.runs == 1


def test_get_or_set_raises_nothing_new(configure):
    cache, load = configure(WAIT=0.05), Loader(held=True)
    inner = getattr(cache, "_target", cache)
    leader = spawn(cache.get_or_set, "k", load)
    load.wait_until_running()
    assert cache.get_or_set("k", lambda: "own") == "own"
    load.finish()
    leader.result()
    assert cache.get_or_set("nested", lambda: inner.get_or_set("nested", lambda: 5)) == 5
    with pytest.raises(KeyError):
        cache.remember("failed", 60, Loader(KeyError()), error_ttl=60)
    assert cache.get_or_set("failed", lambda: 6) == 6
    assert cache.get_or_set("plain", 7) == cache.get_or_set("plain", 8) == 7
