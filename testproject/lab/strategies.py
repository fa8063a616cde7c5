"""Ways to cache the bestsellers. Each returns what happened to its caller."""

from contextvars import ContextVar

from django.dispatch import receiver

from django_stampede.signals import cache_event

KEY = "lab:bestsellers"
FRESH, TOTAL = 600, 3600
WAIT = 120  # a slow machine should show as slow, not as failing
_events = ContextVar("lab_events", default=None)


def plain(cache, key, query):
    """get(), then set(). Each request that misses runs the query."""
    if cache.get(key) is not None:
        return _kind_of_hit(cache, key)
    cache.set(key, query(), FRESH)
    return "ran"


def lock(cache, key, query):
    """One request runs the query. The others queue for its lock, and fail after 5 s."""

    def check_again_or_build():
        if cache.get(key) is not None:
            return "waited"
        cache.set(key, query(), FRESH)
        return "ran"

    if cache.get(key) is not None:
        return _kind_of_hit(cache, key)
    return cache.lock(f"{key}:lock", 10).block(5, check_again_or_build)


def remember(cache, key, query):
    """One request runs the query, and the others get its result. A stale value is a miss."""
    return _outcome(key, lambda: cache.remember(key, FRESH, query, wait=WAIT))


def flexible(cache, key, query):
    """Like remember, but a stale value is served at once and refreshed in the background."""
    return _outcome(key, lambda: cache.flexible(key, (FRESH, TOTAL), query, wait=WAIT))


STRATEGIES = {strategy.__name__: strategy for strategy in (plain, lock, remember, flexible)}


def _kind_of_hit(cache, key):
    """get() returns a stale value as it does a fresh one."""
    return "stale" if cache.inspect(key).state == "stale" else "hit"


def _outcome(key, read):
    events = []
    token = _events.set(events)
    try:
        read()
    finally:
        _events.reset(token)
    kind = next(event.kind for event in events if event.key == key)
    return "ran" if kind in ("rebuilt", "fenced") else kind


@receiver(cache_event)
def _note(event, **kwargs):
    if (events := _events.get()) is not None:
        events.append(event)
