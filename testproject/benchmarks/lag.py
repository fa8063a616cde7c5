"""How long LOCAL serves a value after another client's write has returned."""

import statistics
import threading
import time

import redis
from django.conf import settings
from django.core.cache import caches


def measure(busy_threads, writes):
    cache, other, stop = caches["local"], redis.Redis.from_url(settings.URL), threading.Event()

    def spin():
        while not stop.is_set():
            sum(range(1000))

    for _ in range(busy_threads):
        threading.Thread(target=spin, daemon=True).start()
    lags, stale_reads = [], 0
    for n in range(writes):
        other.set(cache.make_key("lag"), n)
        written = last_stale = time.perf_counter()
        while cache.remember("lag", 60, int) != n:
            stale_reads, last_stale = stale_reads + 1, time.perf_counter()
        lags.append((last_stale - written) * 1000)
        cache.remember("lag", 60, int)
    stop.set()
    return (
        f"- {busy_threads} busy threads: {stale_reads} stale reads after {writes} writes; "
        f"median lag {statistics.median(lags):.3f} ms, longest {max(lags):.3f} ms"
    )


def run(server):
    caches["local"].remember("lag", 60, int)
    time.sleep(0.5)  # for tracking to start
    print("\nLOCAL invalidation lag:\n", measure(0, 5000), measure(4, 100), sep="\n")
    return ()
