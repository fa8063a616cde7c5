"""All that the tests know of the package's private state. They use it to stage races."""

from contextlib import contextmanager
from functools import partial

from django_stampede.runtime.primitives import Event, block, clock
from django_stampede.stores.memory.store import MemoryStore
from django_stampede.stores.redis.transport import AsyncTransport
from tests.support.callers import PATIENCE, eventually, never


def _runtime(cache):
    return cache.handle().runtime


def _redis(cache):
    return _runtime(cache).stores.blocking


def is_rebuilding(cache, key=None):
    by_key = _runtime(cache).flights._by_key
    return bool(by_key) if key is None else str(cache.make_key(key)) in by_key


def followers(cache, key=None):
    """How many callers of this process wait on another's rebuild of the key, or of any key."""
    by_key = _runtime(cache).flights._by_key.copy()
    keys = by_key if key is None else [str(cache.make_key(key))]
    return sum(len(f.finished._wakers) for key in keys for f in list(by_key.get(key, ())))


def wait_for_followers(cache, key, count):
    eventually(lambda: followers(cache, key) >= count)


def wait_for_waiters(cache, count):
    wait_for_followers(cache, None, count)


def wait_for_holder(cache):
    """Until a caller of this process waits for a lease or a lock. Gives what will wake it."""
    events = _runtime(cache).wakeups._events
    return eventually(
        lambda: next((e for each in list(events.values()) for e in list(each) if e._wakers), None)
    )


def wait_for_queue(cache, count):
    """Until that many callers of this process wait for a permit."""
    events = _runtime(cache).wakeups._events

    def queued():
        permits = (list(each) for name, each in list(events.items()) if name.startswith("permit:"))
        return sum(bool(event._wakers) for each in permits for event in each)

    eventually(lambda: queued() >= count)


def wait_for_refreshes(cache):
    eventually(lambda: not _runtime(cache).scheduler._jobs)


@contextmanager
def held_back(cache):
    """Callers of this process stop before they claim. Yields a wait for the first to get there."""
    stores, arrived, go = _runtime(cache).stores, Event(), Event()

    def pause(store, wait):
        async def claim(terms, seen, *rest):
            began = clock()
            arrived.set()
            await wait(go, PATIENCE)
            aged = {k: s._replace(age=s.age and s.age + clock() - began) for k, s in seen.items()}
            return await type(store).claim(store, terms, aged, *rest)

        store.claim, store.together = claim, partial(MemoryStore.together, store)  # in turn

    pause(stores.blocking, block)
    pause(stores.awaiting, Event.suspend)
    try:
        yield lambda: eventually(lambda: arrived.is_set)
    finally:
        for store in stores:
            del store.claim, store.together
        go.set()


def stop_renewals(cache, monkeypatch):
    monkeypatch.setattr(_runtime(cache).renewer, "keep", lambda *args: None)


def lengthen_backoff(monkeypatch):
    """It runs on Redis' clock, which a busy machine can outlast."""
    monkeypatch.setattr("django_stampede.core.store.FIRST_BACKOFF", 30)


def never_recheck(monkeypatch):
    monkeypatch.setattr("django_stampede.core.handle.RECHECK_WHEN_LISTENING", 60)


def is_using_outage_memory(cache):
    return _runtime(cache).backlog.memory.is_on


def limit_backlog(monkeypatch, size):
    monkeypatch.setattr("django_stampede.stores.outage.MAX_BACKLOG", size)


def pause_backlog_retries(monkeypatch):
    monkeypatch.setattr("django_stampede.stores.outage.Outage._retry", lambda self: None)


def wait_until_counted(cache, processes):
    """Until this process knows that so many share the cap."""
    eventually(lambda: _runtime(cache).census._processes == processes)


def is_recovering(cache):
    return bool(_runtime(cache).tracker._recovery.doubt)


def is_listening(cache):
    return _redis(cache).listen(str(cache.make_key("k")))


def knows_of_an_outage(cache):
    return bool(_redis(cache)._topology.down)


def forbid_commands(cache, monkeypatch):
    for store in _runtime(cache).stores:
        monkeypatch.setattr(getattr(store, "_server", store), "_send", never)


def count_thread_hops(monkeypatch):
    """A list that grows whenever an async call sends a command through a thread."""
    hops, offload = [], AsyncTransport.offload
    monkeypatch.setattr(AsyncTransport, "offload", lambda *args: hops.append(1) or offload(*args))
    return hops


def local_tier(cache):
    (only,) = _redis(cache)._servers.tiers.values()
    return only


def local_tier_lock(cache):
    return local_tier(cache)._lock


def deafen_local_tier(cache, monkeypatch):
    monkeypatch.setattr(local_tier(cache), "_handle", lambda payload: None)


def is_filling_local_tier(cache):
    return bool(local_tier(cache)._fills)


def local_bytes(cache):
    return sum(len(raw) for raw, *_ in local_tier(cache)._copies.values())


def location_and_params(cache):
    return cache._server, cache._params


@contextmanager
def hold_outage(cache):
    """Within the block, this process does not notice that Redis is back."""
    breaker = _redis(cache)._topology.only.breaker
    breaker.close = lambda **kwargs: None
    try:
        yield
    finally:
        del breaker.close
