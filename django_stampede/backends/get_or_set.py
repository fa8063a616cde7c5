"""`get_or_set()`: single-flight, yet it raises nothing that Django's own would not."""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from django_stampede.backends.commands import Commands
from django_stampede.conf import Jitter
from django_stampede.core.fetch import look_up, report_served, start_timing
from django_stampede.core.modes import Mode
from django_stampede.core.orders import ValueOrder
from django_stampede.core.plans import make_plan
from django_stampede.core.reader import MISS
from django_stampede.core.rebuild import Rebuild
from django_stampede.core.runtime import Runtime
from django_stampede.exceptions import RecursiveRebuild


class _Order(ValueOrder):
    has_run = False

    async def run(self, mode: Mode, keys: Sequence[str]) -> Any:
        self.has_run = True
        return await super().run(mode, keys)

    async def give_up(self, mode: Mode, error: Exception) -> Any:
        # Not stored: with no lease, it could undo a delete that came while it ran.
        return await mode.call(self.callback)


async def get_or_set(
    commands: Commands, mode: Mode, name: Any, default: Any, timeout: Any, version: int | None
) -> Any:
    backend, ttl = commands.backend, commands.ttl(timeout)
    plan = dataclasses.replace(
        make_plan(backend._runtime.settings, "remember", None if ttl == math.inf else ttl),
        jitter=Jitter(),
        serves_stale=True,
        survives_outage=False,
        obey="nothing",
    )
    key = await backend._key_in(mode, name, version)
    order = _Order(key, name, plan, default if callable(default) else lambda: default)
    add = (
        None
        if callable(default)
        else partial(commands.set, mode, name, default, timeout, version, "absent")
    )
    try:
        return await _get_or_build(backend._runtime, mode, order, add)
    except Exception as error:
        if order.has_run or not (isinstance(error, RecursiveRebuild) or backend._ignores(error)):
            raise
        if add or not mode.store.is_unavailable(error):
            return await order.give_up(mode, error)
    # Redis is down and IGNORE_EXCEPTIONS is on: the callers of this process still share a run.
    order.plan = dataclasses.replace(plan, survives_outage=True)
    return (await Rebuild(backend._runtime, mode, order, {key: None}).run())[key]


async def _get_or_build(
    runtime: Runtime, mode: Mode, order: _Order, add: Callable[[], Awaitable[object]] | None
) -> Any:
    ((key, name),) = order.names.items()
    began = start_timing()
    entry = await look_up(runtime, mode, key, order.plan, "primary")
    if entry and not entry.dead and (value := runtime.reader.decode(entry, name)) is not MISS:
        report_served(runtime, name, entry, True, began)
        return value
    if add:
        await add()
        value = order.callback()
    else:
        rebuild = Rebuild(runtime, mode, order, {key: entry})
        value = (await rebuild.run())[key]
        if order.stored:
            return runtime.codec.value(rebuild.entries[key])
        if not order.has_run:
            return value
    # As in Django, a value that someone else stored meanwhile wins.
    with suppress(Exception):
        mode.store.check([key])
        if (entry := await runtime.reader.one(mode.store, key)) and not entry.dead:
            return runtime.codec.value(entry)
    return value
