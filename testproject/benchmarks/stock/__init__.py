"""A new project's settings, with each page cache and no tuning. Every contender has a process."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

from testproject.benchmarks.measure import ROUNDS, Comparison, interleave
from testproject.benchmarks.stock import worker
from testproject.benchmarks.stock.worker import DJANGO, OURS, UNCACHED

PATIENCE = 120
# A title, each contender's path with the peer first, and the highest ratio allowed.
# A path's `{}` is new for each request.
WORK = (
    ("Page hit, 10 KB", {DJANGO: "/page/0/", OURS: "/page/0/"}, 0.75),
    ("The same with a CSRF token, to a page with none", {DJANGO: "/page/0/", OURS: "/form/"}, 1),
    ("Page miss", {DJANGO: "/page/{}/", OURS: "/page/{}/"}, 1.4),
    ("A view that is never stored", {UNCACHED: "/never/{}/", OURS: "/never/{}/"}, 1.1),
    ("A page with 500 small holes", {UNCACHED: "/holes/", OURS: "/holes/"}, 1),
)


def run(server):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stampede-"))
        pools = {}
        for name in (UNCACHED, DJANGO, OURS):
            context = multiprocessing.get_context("spawn")
            pool = ProcessPoolExecutor(1, context, worker.start, (name, server.url, folder))
            pools[name] = stack.enter_context(pool)

        def call(name, function, *args):
            return pools[name].submit(function, *args).result(PATIENCE)

        for title, paths, target in WORK:
            turns = {name: partial(call, name, worker.take_turn, paths[name]) for name in paths}
            yield Comparison(title, "µs", interleave(turns, ROUNDS), {OURS: target})

        # Two processes again, so that the rounds can take turns between a small site and a large.
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(1, context, worker.start, ("large", server.url, folder))
        pools["large"] = stack.enter_context(pool)
        sizes = {OURS: 100, "large": 1000}
        for name, size in sizes.items():
            call(name, worker.grow, size)
        turns = {
            f"{size:,} pages, {size // 10} tables and templates with a hole": partial(
                call, name, worker.take_turn, "/grown/0/"
            )
            for name, size in sizes.items()
        }
        title = "A hit with a learned hole, as the site grows"
        yield Comparison(title, "µs", interleave(turns, ROUNDS), {list(turns)[1]: 1.05})
