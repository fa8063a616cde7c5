"""Four processes miss one key together. Delay runs from the callback's end to a caller's return."""

import asyncio
import itertools
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import cacheops
import cashews
import django
from django.apps import apps
from django.conf import settings
from django.core.cache import caches
from dogpile.cache import make_region

from testproject.benchmarks.measure import Comparison, interleave

PROCESSES, ROUNDS, CALLBACK_SECONDS = 4, 5, 0.8
POLLED_LOCK = "django-redis lock and re-check"
shared = {}


def join(barrier, runs, ended):
    django.setup()
    shared.update(barrier=barrier, runs=runs, ended=ended)


def load():
    time.sleep(CALLBACK_SECONDS)
    return finish()


def finish():
    with shared["runs"].get_lock():
        shared["runs"].value += 1
        shared["ended"].value = shared["ended"].value or time.monotonic()
    return "value"


def polled_lock(key):
    theirs = caches["django-redis"]

    def read():
        if theirs.get(key) is None:
            with theirs.lock(f"{key}:lock", timeout=10):
                if theirs.get(key) is None:
                    theirs.set(key, load())

    return read


@cache
def dogpile_region():
    arguments = {"url": settings.URL, "distributed_lock": True, "thread_local_lock": False}
    return make_region().configure("dogpile.cache.redis", arguments=arguments)


def with_cacheops(key):
    model = apps.get_model("contenttypes.ContentType")
    return cacheops.cached_as(model, extra=key, lock=True)(load)


THREADED = {
    POLLED_LOCK: polled_lock,
    "remember": lambda key: partial(caches["default"].remember, key, 600, load),
    "cacheops lock=True": with_cacheops,
    "dogpile.cache": lambda key: partial(dogpile_region().get_or_create, key, load),
}


async def async_load():
    await asyncio.sleep(CALLBACK_SECONDS)
    return finish()


@cache
def cashews_cache():
    other = cashews.Cache()
    other.setup(settings.URL, max_connections=100)
    return other


ASYNC = {
    "aremember": lambda key: partial(caches["default"].aremember, key, 600, async_load),
    "cashews lock=True": lambda key: cashews_cache()(ttl=600, key=key, lock=True)(async_load),
}
event_loop = cache(asyncio.new_event_loop)


def burst(name, key, callers):
    """When each of this process's callers returned."""
    if name in ASYNC:

        async def in_task(read):
            await read()
            return time.monotonic()

        async def together():
            read = ASYNC[name](key)
            return await asyncio.gather(*(in_task(read) for _ in range(callers)))

        shared["barrier"].wait(60)
        return event_loop().run_until_complete(together())

    read = THREADED[name](key)
    ready = threading.Barrier(callers, lambda: shared["barrier"].wait(60), timeout=60)

    def in_thread(_):
        ready.wait()
        read()
        return time.monotonic()

    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(in_thread, range(callers)))


def run(server):
    context, client = multiprocessing.get_context("spawn"), server.client()
    runs, ended, keys = context.Value("i"), context.Value("d"), itertools.count()

    def trial(name, callers=50):
        runs.value, ended.value = 0, 0
        before = client.info()["total_commands_processed"]
        work = [(name, f"cold{next(keys)}", callers)] * PROCESSES
        returns = itertools.chain(*pool.starmap_async(burst, work, chunksize=1).get(120))
        delays = [(at - ended.value) * 1000 for at in returns]
        commands = client.info()["total_commands_processed"] - before - 1
        return statistics.quantiles(delays, n=100, method="inclusive")[98], commands, runs.value

    def column(results, index, names):
        return {name: [trial[index] for trial in results[name]] for name in names}

    with context.Pool(PROCESSES, join, (context.Barrier(PROCESSES), runs, ended)) as pool:
        results = interleave({name: partial(trial, name) for name in THREADED | ASYNC}, ROUNDS)
        crowds = {"200 callers": 50, "2,000 callers": 500}
        scaling = interleave(
            {
                name: lambda n=n: trial("remember", n)[1] / (n * PROCESSES)
                for name, n in crowds.items()
            },
            ROUNDS,
        )
    title = "Cold stampede, 4 x 50 callers"
    yield Comparison(f"{title}: p99 delay", "ms", column(results, 0, results), {"remember": 0.03})
    against = column(results, 0, ["cacheops lock=True", "remember"])
    yield Comparison(f"{title}: p99 delay beside cacheops", "ms", against, {"remember": 0.5})
    yield Comparison(f"{title}: Redis commands", "commands", column(results, 1, results))
    yield Comparison(f"{title}: callback runs", "runs", column(results, 2, results))
    yield Comparison("Redis commands per caller", "commands", scaling, {"2,000 callers": 1})
