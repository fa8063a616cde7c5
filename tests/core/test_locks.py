import time

import pytest
from redis.exceptions import LockError, LockNotOwnedError

from django_stampede import LockTimeout
from tests.support.callers import Loader, never, results, spawn, together
from tests.support.internals import wait_for_holder


def test_get_tries_once(cache):
    lock = cache.lock("x", 10)
    assert lock.get() is True
    assert lock.get() is False
    assert cache.lock("x", 10).get(never) is False
    assert lock.owned()
    lock.release()
    assert cache.lock("x", 10).get(lambda: "ran") == "ran"
    assert not lock.locked()


def test_block_waits_then_raises(cache):
    holder = cache.lock("x", 10)
    assert holder.block(1) is True
    with pytest.raises(LockTimeout, match="x"):
        cache.lock("x", 10).block(0.05, never)
    with pytest.raises(LockError), cache.lock("x", 10, blocking_timeout=0.2):
        never()
    assert holder.owned()


def test_a_release_wakes_a_waiter_that_does_not_poll(cache):
    holder = cache.lock("x", 60)
    holder.get()
    waiter = spawn(cache.lock("x", 60, sleep=60).block, 60, lambda: "ran")
    wait_for_holder(cache)
    holder.release()
    assert waiter.result(15) == "ran"


def test_holders_never_overlap(cache):
    inside = []

    def work():
        inside.append(1)
        time.sleep(0.002)
        return len(inside), inside.pop()

    assert set(results(together(25, lambda: cache.lock("x", 10).block(30, work)))) == {(1, 1)}


def test_a_holder_that_ran_out_leaves_the_next_ones_lock_alone(cache, caplog):
    slow = Loader("result", held=True)
    first = spawn(cache.lock("x", 0.1).block, 1, slow)
    slow.wait_until_running()
    second = cache.lock("x", 10)
    second.block(10)
    slow.finish()
    assert first.result() == "result"
    assert second.owned()
    assert "ran out" in caplog.text


def test_an_exception_propagates_and_frees_the_lock(cache):
    with pytest.raises(KeyError):
        cache.lock("x", 10).block(5, Loader(KeyError()))
    with pytest.raises(KeyError), cache.lock("x", 10, blocking=False):
        raise KeyError
    assert not cache.lock("x").locked()


def test_renew_outlasts_the_timeout(cache):
    with cache.lock("x", 0.4, renew=True) as lock:
        time.sleep(1)
        assert lock.owned()
    assert not lock.locked()


def test_restore_and_force_release(cache):
    lock = cache.lock("x", 10)
    owner = lock.owner
    lock.get()
    with pytest.raises(LockNotOwnedError):
        cache.restore_lock("x", "someone else").release()
    spawn(lambda: cache.restore_lock("x", owner).release()).result()
    assert cache.lock("x", 10, owner="job-7").get()
    assert not cache.lock("x", 10, owner="job-7").get()
    cache.lock("x").force_release()
    assert not lock.locked()


def test_extend_and_reacquire(cache):
    lock = cache.lock("x", 10)
    lock.acquire()
    lock.extend(20)
    assert 25 < cache.ttl("x") <= 30
    lock.reacquire()
    assert 5 < cache.ttl("x") <= 10


def test_a_third_positional_argument_is_refused(cache):
    with pytest.raises(TypeError, match="positional"):
        cache.lock("x", 1, 10)
