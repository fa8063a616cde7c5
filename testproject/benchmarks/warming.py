"""Warmers are streamed: ten times the keys take ten times as long, and no more memory."""

import io
import multiprocessing
import resource
import sys
import time
from functools import partial

import django
from django.core.management import call_command

from django_stampede import get_cache, warmer
from testproject.benchmarks.measure import Comparison, interleave

COUNTS = {"2,000 keys": 2_000, "20,000 keys": 20_000}


def warm(count):
    django.setup()
    get_cache().clear()
    warmer(600, name="numbers")(lambda: ((f"n{n}", partial(int, n)) for n in range(count)))
    began, out = time.perf_counter(), io.StringIO()
    call_command("warm_cache", stdout=out)
    assert out.getvalue().startswith(f"Warmed {count},")
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_new_process(count):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply_async(warm, (count,)).get(600)


def run(server):
    results = interleave({name: partial(in_new_process, n) for name, n in COUNTS.items()}, 2)
    megabyte = 2**20 if sys.platform == "darwin" else 2**10
    seconds = {name: [took for took, _ in rounds] for name, rounds in results.items()}
    memory = {name: [peak / megabyte for _, peak in rounds] for name, rounds in results.items()}
    rates = {name: [COUNTS[name] / took for took in rounds] for name, rounds in seconds.items()}
    yield Comparison("warm_cache: time", "s", seconds, {"20,000 keys": 12})
    yield Comparison("warm_cache: peak memory", "MB", memory, {"20,000 keys": 1.5})
    yield Comparison("warm_cache: rate", "keys/s", rates)
