"""Warming a warmer's keys, under the same leases as live traffic."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from django_stampede.backends.aliases import get_cache_unless_dummy
from django_stampede.conf.lifetimes import is_pair
from django_stampede.core.capture import Capture, capturing, innermost_build
from django_stampede.core.database import DatabaseUse
from django_stampede.core.entry import MARKED_STALE
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import ValueLoader
from django_stampede.core.lookup import Fresh, lookup
from django_stampede.core.options import UNSET, Options, make_options
from django_stampede.core.rebuild import rebuild
from django_stampede.ops.warm.registry import Warmer
from django_stampede.ops.warm.report import WarmResult
from django_stampede.ops.warm.runner import Task, WarmRun
from django_stampede.pages.visit import warming_jitter
from django_stampede.runtime.context import WorkerExecutor
from django_stampede.runtime.executors import Callback, Executor, LeftRunning, drive
from django_stampede.runtime.primitives import clock


class _WarmerLoader(ValueLoader):
    """Its callback may show rows that the warmer function has loaded, with no query of its own."""

    def __init__(
        self, key: str, name: str, options: Options, callback: Callback, listed: DatabaseUse
    ) -> None:
        super().__init__(key, name, options, callback)
        self._listed = listed

    async def run(self, executor: Executor, keys: Sequence[str], left_running: LeftRunning) -> Any:
        capture = innermost_build()
        assert capture
        capture.database.add(self._listed)
        return await super().run(executor, keys, left_running)


def _items(warmer: Warmer) -> Iterator[tuple[Any, DatabaseUse]]:
    """Each with what had been read by then."""
    items = warmer.items()
    listing = Capture("block")
    while True:
        with capturing(listing):
            item = next(items, UNSET)
        if item is UNSET:
            return
        so_far = DatabaseUse()
        so_far.add(listing.database)
        yield item, so_far


def key_tasks(warmer: Warmer, run: WarmRun) -> Iterator[Task | WarmResult]:
    label = f"warmer {warmer.name}"
    try:
        backend = get_cache_unless_dummy(warmer.cache)
        if backend is None:
            yield WarmResult(label, "skipped", "its cache is a DummyCache")
            return
        handle = backend.handle()
        handle = handle.on(WorkerExecutor(None, handle.runtime.settings.max_rebuild))
        tracker = handle.runtime.tracker
        if tracker and warmer.track is not False and not run.dry_run:
            drive(tracker.start_ledger(handle.store))
        for item, listed in _items(warmer):
            if isinstance(item, tuple | list) and len(item) == 2 and callable(item[1]):
                yield partial(_warm, handle, warmer, run, listed, *item)
            else:
                yield WarmResult(label, "failed", f"it gave {item!r:.80}, not (key, callback)")
    except Exception as error:
        yield WarmResult.of_error(label, error)


def _warm(
    handle: Handle, warmer: Warmer, run: WarmRun, listed: DatabaseUse, name: str, callback: Callback
) -> WarmResult:
    began = clock()
    try:
        key, options = handle.make_key(name, None, None), _options(handle, warmer, run, name)
        found = drive(lookup(handle, key, name, options, "primary"))
        if isinstance(found, Fresh) and not run.force:
            return WarmResult(str(name), "skipped")
        if run.dry_run:
            return WarmResult(str(name), "due")
        run.throttle()
        began, loader = clock(), _WarmerLoader(key, name, options, callback, listed)
        _, entry, how, _ = drive(rebuild(handle, loader, {key: found.entry}))[key]
    except Exception as error:
        return WarmResult.of_error(str(name), error, clock() - began)
    if entry and how == "stored":
        return WarmResult(str(name), "warmed", "", clock() - began, entry.fresh_until)
    reason = "it was invalidated meanwhile, or its ttl is 0" if how == "built" else ""
    return WarmResult(str(name), "skipped", reason)


def _options(handle: Handle, warmer: Warmer, run: WarmRun, name: str) -> Options:
    settings, jitter = handle.runtime.settings, warming_jitter(run.jitter, warmer.jitter)
    tags = warmer.tags(name) if callable(warmer.tags) else warmer.tags
    wait = settings.max_rebuild + settings.lease
    options = make_options(
        settings,
        "write",
        warmer.ttl,
        jitter,
        tags,
        wait,
        track=warmer.track,
        max_lag=warmer.max_lag,
    )
    # A plain ttl is for remember(), whose own values are as good as ours.
    stale_flags = options.stale_flags if is_pair(warmer.ttl) else MARKED_STALE
    return options._replace(force=run.force, stale_flags=stale_flags, queues_last=True)
