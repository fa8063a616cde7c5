"""Asking for one page as one visitor, with the cache and without it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from django_stampede.ops.verify.replies import Reply, diff
from django_stampede.runtime import scheduler
from django_stampede.visitor.identity import skips_cache

# A miss may only leave a marker, or say what the page varies on. The third request is then a hit.
MAX_CACHED_REQUESTS = 3


class Comparison(NamedTuple):
    """`unstable` is a page that differs between two uncached renders, so nothing can be told."""

    result: Literal["same", "differs", "unstable"]
    cached: Reply
    uncached: Reply
    diff: Sequence[str] = ()


def compare(ask: Callable[[], Reply]) -> Comparison:
    """`ask` sends the same request each time, and undoes what that did."""
    # What the cache serves now comes first. A page that is not stored yet gets its chance to be.
    served = [ask()]
    while _may_become_a_hit(served):
        served.append(ask())
    uncached = _uncached(ask)
    wrong = [reply for reply in served if diff(uncached, reply)]
    if not wrong:
        return Comparison("same", served[-1], uncached)
    again = _uncached(ask)
    noise = diff(uncached, again)
    if not noise and wrong[-1].is_hit:
        return Comparison("differs", wrong[-1], uncached, diff(uncached, wrong[-1]))
    if noise:
        return Comparison("unstable", served[-1], uncached, noise)
    # The clock or a process's first render can make a render differ, with no fault of the cache.
    # What the cache does to a render, it does again.
    last = ask()
    changes = diff(again, last)
    if changes and not diff(again, _uncached(ask)):
        return Comparison("differs", last, uncached, changes)
    return Comparison("unstable", last, uncached, diff(uncached, wrong[-1]))


def _may_become_a_hit(served: list[Reply]) -> bool:
    if served[-1].is_hit or served[-1].status != 200 or len(served) == MAX_CACHED_REQUESTS:
        return False
    return len(served) == 1 or served[-1].detail == "miss"


def _uncached(ask: Callable[[], Reply]) -> Reply:
    token = skips_cache.set(True)
    try:
        return ask()
    finally:
        skips_cache.reset(token)


@contextmanager
def refreshing_here() -> Iterator[None]:
    """Run the block's refreshes at its end. On another thread, they would escape the sandbox."""
    jobs: list[scheduler.Job] = []
    hold = jobs.append
    scheduler.interceptors.append(hold)
    try:
        yield
        for job in jobs:  # the list grows if a refresh reads something stale
            job.run()
    finally:
        scheduler.interceptors.remove(hold)
        for job in jobs:
            job.owner.complete(job)
