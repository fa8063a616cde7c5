"""Private state of the statistics."""

import threading

from django_stampede.core import counts
from django_stampede.stores.redis import store as redis_counts


def send_quickly(monkeypatch):
    monkeypatch.setattr(counts, "SEND_INTERVAL", 0.02)


def limit_counts(monkeypatch, *, in_a_process, in_the_store):
    monkeypatch.setattr(counts, "MAX_DISTINCT", in_a_process)
    monkeypatch.setattr(counts, "MAX_LABELS", in_the_store)
    monkeypatch.setattr(redis_counts, "MAX_LABELS", in_the_store)


def counter_of(cache):
    return cache.handle().runtime.counter


def distinct_in_process(cache):
    batch = counter_of(cache)._batch
    return max(map(len, (batch.value_hits, batch.results)))


def senders():
    return {thread for thread in threading.enumerate() if thread.name == "stampede-stats"}
