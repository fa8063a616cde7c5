"""What tags cost a hit on a Cluster of three primaries. All share one core with the client."""

from functools import partial

from django.core.cache import caches
from django.test import override_settings

from testproject.benchmarks.measure import ROUNDS, Comparison, interleave, timed
from testproject.benchmarks.site import PAIR, load, only_hits
from tests.support.topologies import cluster

VALUE = b"x" * 100


def hit(key, count):
    tags = [f"product:{number}" for number in range(count)]
    return partial(caches["default"].flexible, key, PAIR, partial(load, VALUE), tags=tags)


def run(server):
    with cluster() as deployment, override_settings(CACHES={"default": deployment.config}):
        calls = {"no tags": hit("none", 0), "2 tags": hit("two", 2), "20 tags": hit("twenty", 20)}
        with only_hits(calls.values(), VALUE):
            samples = interleave({n: timed(call, calls=50) for n, call in calls.items()}, ROUNDS)
    yield Comparison("Hit on a Cluster, 100 B", "µs", samples, {"20 tags": 8})
