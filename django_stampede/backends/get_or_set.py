"""`get_or_set()`: single-flight, yet it raises nothing that Django's own would not."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django_stampede.backends.commands import Commands
from django_stampede.conf import Jitter
from django_stampede.core.fetch import look_up, report_served, start_timing
from django_stampede.core.modes import Mode
from django_stampede.core.orders import ValueOrder
from django_stampede.core.plans import make_plan
from django_stampede.core.reader import MISS
from django_stampede.core.rebuild import Rebuild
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
    commands: Commands,
    mode: Mode,
    name: Any,
    default: Any,
    timeout: Any,
    version: int | None,
    ignore_outage: bool,
) -> Any:
    runtime, key = commands.backend._runtime, commands.backend._key(name, version)
    ttl, began = commands.ttl(timeout), start_timing()
    plan = dataclasses.replace(
        make_plan(runtime.settings, "remember", None if ttl == math.inf else ttl),
        jitter=Jitter(),
        serves_stale=True,
        survives_outage=ignore_outage,
        obey="nothing",
    )
    entry = await look_up(runtime, mode, key, plan, "primary")
    if entry and not entry.dead and (value := runtime.reader.decode(entry, name)) is not MISS:
        report_served(runtime, name, entry, True, began)
        return value

    if callable(default):
        order = _Order(key, name, plan, default)
        rebuild = Rebuild(runtime, mode, order, {key: entry})
        try:
            value = (await rebuild.run())[key]
        except RecursiveRebuild as error:
            if order.has_run:
                raise
            return await order.give_up(mode, error)
        if order.stored:
            return runtime.codec.value(rebuild.entries[key])
        if not order.has_run:
            return value
    else:
        value = default
        try:
            mode.store.check([key])
            await commands.set(mode, name, value, timeout, version, "absent")
        except Exception as error:
            if not (ignore_outage and mode.store.is_unavailable(error)):
                raise

    # As in Django, a value that someone else stored meanwhile wins.
    with suppress(Exception):
        mode.store.check([key])
        if (entry := await runtime.reader.one(mode.store, key)) and not entry.dead:
            return runtime.codec.value(entry)
    return value
