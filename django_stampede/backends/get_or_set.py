"""`get_or_set()`, where concurrent callers share one run of the callback.

Existing code calls it, so it must raise nothing that Django's own would not. Where `remember` would
raise, as when the wait runs out or the callback asks for its own key, this runs the callback
itself.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from django_stampede.backends.commands import Commands
from django_stampede.backends.plain_keys import note_read
from django_stampede.conf import Jitter
from django_stampede.core.capture import note_hit
from django_stampede.core.fetch import count, resolve
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import ValueLoader
from django_stampede.core.lookup import Fresh, Missing, Stale, lookup
from django_stampede.core.options import OnOutage
from django_stampede.core.reader import read_entry
from django_stampede.core.rebuild import rebuild
from django_stampede.exceptions import RecursiveRebuild
from django_stampede.runtime.executors import Executor, LeftRunning


class _GetOrSetLoader(ValueLoader):
    """Notes whether the callback has run, to tell its errors from the cache's."""

    has_run = False
    computes_on_giving_up = True

    async def run(self, executor: Executor, keys: Sequence[str], left_running: LeftRunning) -> Any:
        self.has_run = True
        return await super().run(executor, keys, left_running)

    async def give_up(self, executor: Executor, error: Exception) -> object:
        # The result is not stored. Without a lease, that could undo a delete made during the run.
        return await executor.call(self.callback)


async def get_or_set(
    commands: Commands, name: Any, default: Any, timeout: Any, version: int | None
) -> Any:
    """The cached value, or else `default`, which is called if it is callable and then stored."""
    handle = commands.handle
    ttl = commands.ttl(timeout)
    options = handle.options("remember", None if ttl == math.inf else ttl)
    # Behave as Django's does: an exact timeout, and no memory of earlier failures.
    options = options._replace(
        jitter=Jitter(), serves_stale=True, on_outage=OnOutage.RAISE, obey="nothing", tracked=False
    )
    key = await handle.key(name, version)
    is_lazy = callable(default)
    loader = _GetOrSetLoader(key, name, options, default if is_lazy else lambda: default)
    # A plain value costs nothing to build, so it needs no lease. add() is enough.
    add = None if is_lazy else partial(commands.set, name, default, timeout, version, "absent")
    try:
        return await _get_or_build(handle, loader, add)
    except Exception as error:
        is_ignored = not loader.has_run and (
            isinstance(error, RecursiveRebuild) or commands.backend.ignores(error)
        )
        if not is_ignored:
            raise
        if add:
            note_read(handle.runtime, name, key, None)
        if add or not handle.store.is_unavailable(error):
            return await loader.give_up(handle.executor, error)
    # Redis is down and IGNORE_EXCEPTIONS is on: the callers of this process still share a run.
    loader = _GetOrSetLoader(key, name, options._replace(on_outage=OnOutage.FALL_BACK), default)
    return (await rebuild(handle, loader, {key: None}))[key].value


async def _get_or_build(
    handle: Handle, loader: _GetOrSetLoader, add: Callable[[], Awaitable[object]] | None
) -> Any:
    ((key, name),) = loader.names.items()
    found = await lookup(handle, key, name, loader.options, "primary")
    codec = handle.runtime.codec
    if type(found) is Stale:
        # Django's API has no stale values, so this is a plain hit, and starts no refresh.
        found = Fresh(found.value, found.entry, found.began, key, loader.options)
    if add and isinstance(found, Missing):
        count(handle, loader, key, "miss")
        note_read(handle.runtime, name, key, None)  # so that add() fills it
        await add()
        value = loader.callback()
    else:
        value, entry, how, _ = (await resolve(handle, loader, {key: found}))[key]
        if entry and how == "stored":
            return codec.value(entry)
        if how != "built":
            return value
    # As in Django, a value that someone else stored meanwhile wins.
    with suppress(Exception):
        handle.store.check([key])
        entry = await read_entry(handle, key)
        note_read(handle.runtime, name, key, entry)
        if entry and not entry.invalid:
            note_hit(handle.runtime, entry)
            return codec.value(entry)
    return value
