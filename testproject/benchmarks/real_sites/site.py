"""Starting a site's contenders, and giving them turns."""

import multiprocessing
import shutil
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from testproject.benchmarks.link import Link
from testproject.benchmarks.measure import Comparison, interleave
from testproject.benchmarks.real_sites import worker
from testproject.benchmarks.real_sites.contenders import OURS, UNCACHED

ROUNDS, PATIENCE = 15, 300


@contextmanager
def process(site, contender, folder, url):
    """Gives a function that calls one of `worker`'s there."""
    environment = {
        "BENCH_SITE": site,
        "BENCH_CONTENDER": contender,
        "SITE_FOLDER": str(folder),
        "REDIS_URL": url,
    }
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, worker.start, (environment,)) as pool:
        yield lambda function, *args: pool.submit(function, *args).result(PATIENCE)


class Site:
    """One site's content, which each contender gets a copy of."""

    def __init__(self, name, server):
        self._name, self._server = name, server

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="stampede-"))
        self._original = self._folder / f"{self._name}-original"
        self._original.mkdir()
        with process(self._name, UNCACHED, self._original, self._server.url) as call:
            self.urls = call(worker.create_content)
        return self

    def __exit__(self, *exc_info):
        shutil.rmtree(self._folder)

    def _start(self, stack, contenders, url):
        processes = {}
        for name in contenders:
            folder = tempfile.mkdtemp(dir=self._folder)
            shutil.copytree(self._original, folder, dirs_exist_ok=True)
            processes[name] = stack.enter_context(process(self._name, name, folder, url))
        return processes

    @contextmanager
    def running(self, contenders, *, is_far):
        with ExitStack() as stack:
            link = stack.enter_context(Link(self._server.port)) if is_far else None
            processes = self._start(stack, contenders, (link or self._server).url)
            yield partial(_compare, processes, link)

    def misses(self, title, urls):
        with ExitStack() as stack:
            processes = self._start(stack, (UNCACHED, OURS), self._server.url)
            pages = {name: call(worker.warm, urls, None) for name, call in processes.items()}
            turns = {
                name: partial(call, worker.take_turn_of_misses, pages[UNCACHED], name == OURS)
                for name, call in processes.items()
            }
            return Comparison(f"{title}, a miss", "ms", interleave(turns, ROUNDS))


def _compare(processes, link, title, urls, *, username=None, base, hitting, targets):
    """`hitting` are the contenders whose every response must be a hit. No other's may be."""
    processes = {base: processes[base], **processes}
    pages = {name: call(worker.warm, urls, username) for name, call in processes.items()}[UNCACHED]
    assert all(words[0] == "200" for words in pages.values()), pages
    turns = {
        name: partial(call, worker.take_turn, pages, username, name in hitting)
        for name, call in processes.items()
    }
    samples = interleave(turns, ROUNDS)
    queries = {n: call(worker.count_queries, urls, username) for n, call in processes.items()}
    counts = {"Queries": {name: count / len(urls) for name, count in queries.items()}}
    if link is None:
        return Comparison(f"{title}, loopback", "ms", samples, targets, counts)

    def round_trips(call):
        before = link.round_trips
        call(worker.tour, urls, username)
        return (link.round_trips - before) / len(urls)

    # The median leaves out what is sent now and then in the background.
    counts["Round trips"] = {
        name: statistics.median(round_trips(call) for _ in range(3))
        for name, call in processes.items()
    }
    return Comparison(f"{title}, 1 ms link", "ms", samples, targets, counts)
