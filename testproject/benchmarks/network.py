"""Misses and fragments, with Redis a millisecond away."""

import itertools
import statistics
import time
from functools import partial

import redis
from django.conf import settings
from django.core.cache import caches
from django.test import override_settings

from testproject.benchmarks.browser import visit
from testproject.benchmarks.link import Link
from testproject.benchmarks.measure import Comparison, interleave
from testproject.benchmarks.site import BODY, PART, application, get_then_set, load, runs, tagged

TWENTY = PART * 20 + "\n"
OURS = "{% cache_flexible %}"
unused = itertools.count(1).__next__


def compare(link, title, calls, result, *, builds, rounds, most_round_trips):
    """Each call must give `result`, and run `builds` views or callbacks on the way."""

    def measure(call):
        round_trips, before, began = link.round_trips, runs.total(), time.perf_counter()
        given = call()
        took = time.perf_counter() - began
        assert (given, runs.total() - before) == (result, builds), title
        return took * 1000, link.round_trips - round_trips

    results = interleave({name: partial(measure, call) for name, call in calls.items()}, rounds)
    times = {name: [took for took, _ in each] for name, each in results.items()}
    trips = {name: statistics.median_high(n for _, n in each) for name, each in results.items()}
    return Comparison(
        f"{title}, 1 ms link", "ms", times, {}, {"Round trips": trips}, most_round_trips
    )


def text_at(prefix, number=None):
    return visit(application, f"/{prefix}/{unused() if number is None else number}/").text


def pings(server, link):
    with server.client() as near, redis.Redis.from_url(link.url) as far:

        def pipeline():
            pipe = far.pipeline(transaction=False)
            for _ in range(20):
                pipe.ping()
            return all(pipe.execute())

        calls = {"over the link": far.ping, "twenty in a pipeline": pipeline, "loopback": near.ping}
        return compare(link, "PING", calls, True, builds=0, rounds=101, most_round_trips={})


def value_misses(link):
    theirs = caches["django-redis"]
    calls = {
        "django-redis get, then set": lambda: get_then_set(f"miss{unused()}"),
        "django-redis get_or_set": lambda: theirs.get_or_set(f"miss{unused()}", load, 3600),
        "flexible, with a tag": lambda: tagged(f"miss{unused()}"),
    }
    most = {"flexible, with a tag": 3}
    return compare(link, "Value miss", calls, PART, builds=1, rounds=101, most_round_trips=most)


def page_misses(link):
    calls = {
        "cache_page": partial(text_at, "cache_page"),
        "cache_flexible, with a tag": partial(text_at, "cache_flexible"),
    }
    most = {"cache_flexible, with a tag": 3}
    return compare(link, "Page miss", calls, BODY, builds=1, rounds=101, most_round_trips=most)


def fragments(number):
    return {
        "{% cache %}": partial(text_at, "cache/twenty", number),
        OURS: partial(text_at, "cache_flexible/twenty", number),
    }


def warm_fragments(link):
    calls = fragments(0)
    for call in calls.values():
        call()  # with the round that warms up, the first render that counts is the third
    title = "Twenty warm fragments"
    return compare(link, title, calls, TWENTY, builds=0, rounds=41, most_round_trips={OURS: 2})


def cold_fragments(link):
    title, calls = "Twenty cold fragments, each with a cached value", fragments(None)
    return compare(link, title, calls, TWENTY, builds=20, rounds=21, most_round_trips={OURS: 125})


def run(server):
    with Link(server.port) as link:
        far = {a: {**settings.CACHES[a], "LOCATION": link.url} for a in ("default", "django-redis")}
        with override_settings(CACHES=far):
            yield pings(server, link)
            for section in (value_misses, page_misses, warm_fragments, cold_fragments):
                yield section(link)
