"""Helpers for a project's own tests.

They work in a `TestCase`, whose rows no other database connection can see: they run code on the
test's own thread, or lend its connections to the threads that they start.
"""

import asyncio
import copy
import threading
import unittest
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, overload
from unittest.mock import patch

from asgiref.sync import async_to_sync, sync_to_async
from django.core.cache import DEFAULT_CACHE_ALIAS
from django.db import connections
from django.http import HttpResponseBase
from django.test import Client

from django_stampede import conf
from django_stampede.backends.aliases import get_cache
from django_stampede.isolation import empty_caches
from django_stampede.ops.sandbox import guarding_caches, rolled_back
from django_stampede.ops.verify.comparing import compare, refreshing_here
from django_stampede.ops.verify.replies import Reply, reply_of
from django_stampede.pages.headers import CACHE_NAME, STATUS_HEADER
from django_stampede.pages.invalidation import invalidate_url
from django_stampede.runtime import scheduler
from django_stampede.runtime.context import shared_transactions
from django_stampede.runtime.executors import is_async

T = TypeVar("T")
STATUSES = ("hit", "stale", "miss", "stored", "collapsed", "bypass")
MAX_CALLERS = 1000
START_TIMEOUT = 60  # seconds for all of a stampede's threads to start


class EmptyCacheMixin(unittest.TestCase):
    """Gives each test of a `TestCase` an empty cache, from before `setUp` until its cleanups."""

    # The mixin is itself a TestCase, so that it works at any position among a class's bases. It
    # wraps `setUp` instead of overriding it, because a test's own `setUp` may not call super().
    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        set_up = self.setUp

        def set_up_with_empty_caches() -> None:
            self.enterContext(empty_caches())
            set_up()

        with patch.object(self, "setUp", set_up_with_empty_caches):
            return super().run(result)


class CapturedRefresh:
    """A background refresh that was held back. Call it to run it."""

    def __init__(self, job: scheduler.Job) -> None:
        self.key = job.name
        self._job = job

    def __call__(self) -> None:
        self._job.run()

    def __repr__(self) -> str:
        return f"<Refresh of {self.key!r}>"


class capture_refreshes:
    """Hold back background refreshes, and with `execute` run them at the end, on this thread.

    The `with` statement gives the list of refreshes. In an async test, use `async with`.
    """

    def __init__(self, execute: bool = True) -> None:
        self._execute = execute
        self._refreshes: list[CapturedRefresh] = []
        self._jobs: list[scheduler.Job] = []

    def _capture(self, job: scheduler.Job) -> None:
        self._jobs.append(job)
        self._refreshes.append(CapturedRefresh(job))

    def __enter__(self) -> list[CapturedRefresh]:
        scheduler.interceptors.append(self._capture)
        return self._refreshes

    def __exit__(self, exc_type: type[BaseException] | None, *details: object) -> None:
        try:
            if self._execute and exc_type is None:
                # The list grows during the loop if a refresh itself reads something stale.
                for job in self._jobs:
                    if not job.done.is_set:
                        job.run()
        finally:
            scheduler.interceptors.remove(self._capture)
            for job in self._jobs:
                job.owner.complete(job)

    async def __aenter__(self) -> list[CapturedRefresh]:
        return self.__enter__()

    async def __aexit__(self, exc_type: type[BaseException] | None, *details: object) -> None:
        await sync_to_async(self.__exit__)(exc_type)


def make_stale(key_or_url: str, *, cache: str | None = None, version: int | None = None) -> None:
    """Make a key, or every variant of a page, stale. A URL starts with "/" or "http"."""
    name = str(key_or_url)
    if name.startswith(("/", "http://", "https://")):
        invalidate_url(name, soft=True, cache=cache)
    elif not get_cache(cache or DEFAULT_CACHE_ALIAS).mark_stale(name, version):
        raise AssertionError(f"Cache key {name!r} cannot be made stale: it is not in the cache.")


def assert_cache_status(
    response: HttpResponseBase, expected: str, detail: str | None = None
) -> None:
    """Assert what the response's Cache-Status header says that the cache did.

    `expected` is "hit" (a fresh one), "stale", "miss", "stored", "collapsed" or "bypass".
    """
    conf.one_of(STATUSES, expected, "The expected status")
    header = response.get(STATUS_HEADER, "")
    # The header has an item for each cache that the response passed through.
    ours = next((item for item in header.split(", ") if item.startswith(f"{CACHE_NAME};")), "")
    params = dict(param.partition("=")[::2] for param in ours.split("; ")[1:])
    is_stale = params.get("ttl", "").startswith("-")
    matches = {
        "hit": "hit" in params and not is_stale,
        "stale": is_stale,
        "miss": params.get("fwd") in ("uri-miss", "stale"),
        "stored": "stored" in params,
        "collapsed": "collapsed" in params,
        "bypass": params.get("fwd") == "bypass",
    }[expected]
    if not matches or detail not in (None, params.get("detail")):
        wanted = f"{expected} with detail={detail}" if detail else expected
        raise AssertionError(f"Expected {wanted}, but {STATUS_HEADER} is {header or None!r}.")


def assert_same_as_uncached(client: Client, url: str, **kwargs: Any) -> None:
    """Assert that the client gets the same from the cache as with pages and fragments uncached.

    The other arguments go to `client.get()`. Each request starts from the client's present
    cookies, and in a `TestCase` its writes are rolled back.
    """
    if not isinstance(client, Client):
        raise TypeError(f"It takes a django.test.Client, not a {type(client).__name__}.")
    cookies = client.cookies

    def ask() -> Reply:
        client.cookies = copy.deepcopy(cookies)
        # The test may be forbidden to use any other connection.
        in_use = [c.alias for c in connections.all(initialized_only=True) if c.in_atomic_block]
        with rolled_back(in_use), guarding_caches() as queries, refreshing_here():
            response: Any = client.get(url, **kwargs)
            return reply_of(response.wsgi_request, response, queries.count)

    try:
        result, cached, _, diff = compare(ask)
    finally:
        client.cookies = cookies
    if result == "differs":
        problem = f"differs without the cache (-) and with it (+), at {cached.cache_status!r}"
        raise AssertionError("\n".join([f"{url} {problem}:", *diff]))
    if result == "unstable":
        problem = "changes between renders, so it cannot be compared"
        raise AssertionError("\n".join([f"{url} {problem}:", *diff]))


@overload
def stampede(fn: Callable[[], Awaitable[T]], callers: int = 50) -> list[T]: ...
@overload
def stampede(fn: Callable[[], T], callers: int = 50) -> list[T]: ...
def stampede(fn: Callable[[], Any], callers: int = 50) -> list[Any]:
    """Call `fn` from many threads, or tasks, at once. Returns their results, or raises."""
    if not 1 <= callers <= MAX_CALLERS:
        raise ValueError(f"callers must be from 1 to {MAX_CALLERS}, not {callers!r}.")

    async def gather() -> list[Any]:
        return await asyncio.gather(*(fn() for _ in range(callers)))

    return async_to_sync(gather)() if is_async(fn) else _in_threads(fn, callers)


def _in_threads(fn: Callable[[], T], callers: int) -> list[T]:
    start = threading.Barrier(callers)

    def call() -> T:
        with borrow_connections():
            start.wait(START_TIMEOUT)
            return fn()

    with shared_transactions() as borrow_connections, ThreadPoolExecutor(callers) as pool:
        calls = [pool.submit(call) for _ in range(callers)]
    return [done.result() for done in calls]
