"""Four ways to cache the bestsellers. Each returns what happened to its caller."""

import time
from contextvars import ContextVar

from django.dispatch import receiver

from django_stampede import get_cache
from django_stampede.signals import cache_event
from testproject.shop import queries

KEY = "lab:bestsellers"
FRESH, TOTAL = 600, 3600
_events = ContextVar("lab_events", default=None)


def run_query():
    cache = get_cache()
    number = cache.incr("lab:queries", ignore_key_check=True)
    began = time.time()
    rows = queries.bestsellers()
    cache.set(f"lab:query:{number}", {"start": began, "end": time.time()}, TOTAL)
    return rows


def plain(cache):
    if cache.get(KEY) is not None:
        return "hit"
    cache.set(KEY, run_query(), FRESH)
    return "ran"


def lock(cache):
    def check_again_or_build():
        return "waited" if plain(cache) == "hit" else "ran"

    if cache.get(KEY) is not None:
        return "hit"
    return cache.lock("lab:lock", 10).block(5, check_again_or_build)


def remember(cache):
    return _outcome(lambda: cache.remember(KEY, FRESH, run_query))


def flexible(cache):
    return _outcome(lambda: cache.flexible(KEY, (FRESH, TOTAL), run_query))


STRATEGIES = {strategy.__name__: strategy for strategy in (plain, lock, remember, flexible)}


def _outcome(read):
    kinds = []
    _events.set(kinds)
    read()
    return {"rebuilt": "ran", "fenced": "ran"}.get(kinds[0], kinds[0])


@receiver(cache_event)
def _note(event, **kwargs):
    if event.key == KEY and (kinds := _events.get()) is not None:
        kinds.append(event.kind)
