"""A new project's settings, with each page cache and no tuning. Every contender has a process."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from testproject.benchmarks.measure import ROUNDS, Comparison, interleave
from testproject.benchmarks.stock import worker
from testproject.benchmarks.stock.worker import DJANGO, OURS, UNCACHED

PATIENCE = 120


class Work(NamedTuple):
    title: str
    paths: dict  # by contender, with the peer first. A `{}` is new for each request.
    target: float | None  # the highest ratio allowed
    as_member: bool = False


WORK = (
    Work("Page hit, 10 KB", {DJANGO: "/page/0/", OURS: "/page/0/"}, 0.75),
    Work("With a CSRF token, to a page with none", {DJANGO: "/page/0/", OURS: "/form/"}, 1),
    Work("With a token and a learned hole", {DJANGO: "/page/0/", OURS: "/greeting/"}, None),
    Work("Page miss, one query and 20 rows", {DJANGO: "/list/{}/", OURS: "/list/{}/"}, 1.4),
    Work("Page miss, a view that does nothing", {DJANGO: "/page/{}/", OURS: "/page/{}/"}, None),
    Work("A view that is never stored", {UNCACHED: "/never/{}/", OURS: "/never/{}/"}, 1.1),
    Work("A member's page with 500 small holes", {UNCACHED: "/holes/", OURS: "/holes/"}, 1, True),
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

        def turn(name, path, as_member):
            if name != UNCACHED:
                call(name, worker.learn, path)
            expects_hits = name != UNCACHED and "{}" not in path
            return partial(call, name, worker.take_turn, path, expects_hits, as_member)

        for title, paths, target, as_member in WORK:
            turns = {name: turn(name, path, as_member) for name, path in paths.items()}
            targets = {OURS: target} if target else {}
            yield Comparison(title, "µs", interleave(turns, ROUNDS), targets)

        # Two processes again, so that the rounds can take turns between a small site and a large.
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(1, context, worker.start, ("large", server.url, folder))
        pools["large"] = stack.enter_context(pool)
        sizes = {OURS: 100, "large": 1000}
        for name, size in sizes.items():
            call(name, worker.grow, size)
        turns = {
            f"{size:,} pages, {size // 10} tables and templates with a hole": partial(
                call, name, worker.take_turn, "/grown/0/", True, True
            )
            for name, size in sizes.items()
        }
        title = "A hit with a learned hole, as the site grows"
        yield Comparison(title, "µs", interleave(turns, ROUNDS), {list(turns)[1]: 1.05})
