"""Each figure is a median, with its ratio to the first row and that ratio's quartiles."""

import argparse
import os
import platform
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.metadata import version

import django

from testproject.servers import RedisServer

# They run in this order.
SECTIONS = (
    *("stock", "wagtail", "oscar", "network", "cluster", "hits", "stats"),
    *("stampedes", "throughput", "lag", "warming", "load", "holes", "tracking"),
    "busy",
)
CONCURRENT = "stampedes", "throughput", "lag", "warming", "load", "busy"


@contextmanager
def on_one_core(server):
    """Which takes the cost of waking another core out of each round trip. Children inherit it."""
    cores = os.sched_getaffinity(0)
    for pid in (0, server.process.pid):
        os.sched_setaffinity(pid, {min(cores)})
    yield
    for pid in (0, server.process.pid):
        os.sched_setaffinity(pid, cores)


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(SECTIONS))
    parser.add_argument("--chart", metavar="PNG", help="Draw the main comparisons into this file.")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section is named {unknown.pop()!r}; there are {', '.join(SECTIONS)}")
    comparisons = []
    with RedisServer() as server:
        os.environ["BENCH_REDIS_URL"] = server.url
        os.environ["DJANGO_SETTINGS_MODULE"] = "testproject.benchmarks.settings"
        django.setup()
        packages = ", ".join(
            f"{name} {version(name)}" for name in ("django", "django-redis", "redis")
        )
        print(f"Python {platform.python_version()}, {packages}, {os.cpu_count()} cores")
        print(f"Redis {server.client().info()['redis_version']} on loopback")
        for section in filter((args.sections or SECTIONS).__contains__, SECTIONS):
            print(f"\n## {section}", flush=True)
            pinned = section not in CONCURRENT and hasattr(os, "sched_setaffinity")
            with on_one_core(server) if pinned else nullcontext():
                for comparison in import_module(f"testproject.benchmarks.{section}").run(server):
                    comparisons.append(comparison)
                    print(*comparison.lines(), sep="\n", flush=True)
    if args.chart:
        import_module("testproject.benchmarks.chart").draw(comparisons, args.chart)


if __name__ == "__main__":
    main()
