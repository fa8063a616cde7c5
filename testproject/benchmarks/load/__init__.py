"""Is the site ever worse off with the middleware than without?

Two copies of `site.py` run side by side under the same web server, and only one has the middleware.
Each row of `rows.py` sends both the same requests at the same moments, whether or not the earlier
ones have been answered (`traffic.py`). Views sleep instead of computing, so that the two copies do
not compete for the machine.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from testproject.benchmarks.load.rows import CAP, CAPPED, ROWS
from testproject.benchmarks.load.traffic import Pair, Side
from testproject.servers import ROOT, RedisServer, web_server

SITE = "testproject.benchmarks.load.site"
TARGET = 1.3
# The web server, its application and options, and how many requests it can work on at once.
SERVERS = {
    "sync": ("gunicorn", "wsgi", ["--workers=8", "--preload"], 8),
    "threaded": ("gunicorn", "wsgi", ["--workers=2", "--threads=8", "--preload"], 16),
    "uvicorn": ("uvicorn", "asgi", ["--workers=2", "--lifespan=off"], 16),
}
HEADINGS = "Load", "Median, ms", "p99, ms", "Errors", "Largest worker, MB", f"Within {TARGET} times"


@contextmanager
def started(name, cap):
    kind, app, options, slots = SERVERS[name]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer())
        sides = []
        for is_cached in (True, False):
            given = {"redis": redis.url, "cached": is_cached, "db": str(folder / f"{is_cached}.db")}
            given["cap"] = cap
            env = {"LOAD_SITE": json.dumps(given), "DJANGO_SETTINGS_MODULE": ""}
            command = [sys.executable, "-m", SITE]
            subprocess.run([*command, "create"], env=os.environ | env, cwd=ROOT, check=True)
            process = stack.enter_context(web_server(kind, f"{SITE}:{app}", *options, env=env))
            sides.append(Side(process, command, os.environ | env))
        yield Pair(sides, redis, slots)


def line(title, ours, theirs):
    def percentile(side, place):
        return 1000 * statistics.quantiles(side.seconds, n=100, method="inclusive")[place - 1]

    figures = {name: [percentile(side, place) for side in (ours, theirs)]
               for name, place in (("median", 50), ("p99", 99))}  # fmt: skip
    missed = [name for name, (own, other) in figures.items() if own > TARGET * other]
    if ours.errors > theirs.errors:
        missed.append("errors")
    pairs = *figures.values(), (ours.errors, theirs.errors), (ours.peak_mb, theirs.peak_mb)
    cells = (f"{own:,.0f} / {other:,.0f}" for own, other in pairs)
    return f"| {' | '.join((title, *cells, 'no: ' + ', '.join(missed) if missed else 'yes'))} |"


def compare(servers=SERVERS, rows=ROWS):
    for name in servers:
        print(f"\n### {name}, with / without the middleware. Load average {os.getloadavg()[0]:.1f}")
        print(f"\n| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|", flush=True)
        notes = []
        for cap in (None, CAP):
            chosen = [ROWS[row] for row in rows if (row in CAPPED) == bool(cap)]
            if chosen:
                notes += measure(name, cap, chosen)
        print("", *(f"- {note}" for note in notes if note), sep="\n")


def measure(name, cap, rows):
    """Prints each row's line, and yields its note."""
    with started(name, cap) as pair:
        asyncio.run(pair.warm_up())
        for row in rows:
            yield asyncio.run(pair.measure(row))
            title = f"Cap of {cap}: {row.__doc__}" if cap else row.__doc__
            print(line(title, *pair.sides), flush=True)


def run(server):
    """As a section of `./dev bench`. It has Redis servers of its own, to stop and to fill."""
    compare()
    return ()
