"""Replacing a stale entry while its readers carry on."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from django_stampede.core.background import Job
from django_stampede.core.context import CallerContext, Worker
from django_stampede.core.entry import Entry
from django_stampede.core.modes import Mode, drive
from django_stampede.core.orders import Declined, Order
from django_stampede.core.reader import MISS
from django_stampede.core.rebuild import recheck_interval
from django_stampede.core.runtime import Runtime
from django_stampede.core.store import Verdict
from django_stampede.core.turn import Built, Turn, refuse_recursion
from django_stampede.core.waiting import clock

logger = logging.getLogger("django_stampede")
# The longest that a process goes without asking whether another is still refreshing.
LOOK_AGAIN_AFTER = 1.0


async def refresh_stale(
    runtime: Runtime, mode: Mode, order: Order, stale: Mapping[str, Entry]
) -> dict[str, tuple[Any, Entry]]:
    """See that a refresh happens. Returns the new values that this caller gets to have."""
    refuse_recursion(runtime, order, stale)
    background, plan = runtime.background, order.plan
    if job := background.reserve(stale):
        due = {key: stale[key] for key in job.keys}
        if plan.inline:
            try:
                built = await _refresh(runtime, mode, order, due)
            finally:
                background.complete(job)
            if job_values := {key: (item.value, item.entry) for key, item in built.items()}:
                return job_values
        else:
            await _submit(runtime, mode, order, due, job)
    if plan.patience:
        return await _wait_for_refresh(runtime, mode, order, stale)
    return {}


async def _submit(
    runtime: Runtime, mode: Mode, order: Order, due: Mapping[str, Entry], job: Job
) -> None:
    submitted = False
    try:
        carriers = runtime.settings.carry
        # From a task, on the request's own thread: that is where a thread-local tenant is.
        carried = await mode.call(lambda: [carry() for carry in carriers]) if carriers else ()
        context = CallerContext(carried)
        worker = Worker(runtime.blocking.store, mode.loop(), runtime.settings.max_rebuild)
        job.name = order.names[job.keys[0]]
        job.work = partial(context.run, lambda: drive(_refresh(runtime, worker, order, due)))
        submitted = runtime.background.submit(job)
    except Exception:
        logger.exception("Could not start to refresh cache key %r.", order.names[job.keys[0]])
    finally:
        if not submitted:
            runtime.background.complete(job)
    if not submitted:
        for key in due:
            runtime.emit("dropped", order.names[key])


async def _refresh(
    runtime: Runtime, mode: Mode, order: Order, stale: Mapping[str, Entry]
) -> dict[str, Built]:
    turn = Turn(runtime, order)
    flights, _ = runtime.flights.board(stale, mode.needs_thread(), alone=True)
    try:
        mode.store.check(stale)
        # Claimed now, not when it was queued: by now someone else may have refreshed it.
        claims = await turn.claim(mode, stale, "backoff")
        for key, claim in claims.items():
            if claim.verdict is Verdict.HELD:
                runtime.background.hold_off(key, stale[key], min(claim.left, LOOK_AGAIN_AFTER))
            elif claim.verdict is Verdict.BLOCKED:
                runtime.background.hold_off(key, stale[key], claim.left)
        if won := [key for key, claim in claims.items() if claim.verdict is Verdict.WON]:
            return await turn.build(mode, won)
    except Declined:
        pass
    except Exception as error:
        if turn.started or not mode.store.is_unavailable(error):
            name = order.names[next(iter(stale))]
            logger.exception("Could not refresh cache key %r; the stale value stays.", name)
        if not turn.started:
            for key, entry in stale.items():
                runtime.background.hold_off(key, entry, LOOK_AGAIN_AFTER)
    finally:
        for key, flight in flights.items():
            runtime.flights.land(key, flight)
    return {}


async def _wait_for_refresh(
    runtime: Runtime, mode: Mode, order: Order, stale: Mapping[str, Entry]
) -> dict[str, tuple[Any, Entry]]:
    ((key, old),) = stale.items()
    plan, store = order.plan, mode.store
    deadline = clock() + plan.patience
    if job := runtime.background.job_for(key):
        await mode.wait(job.done, plan.patience)
    try:
        while (left := deadline - clock()) > 0:
            with runtime.wakeups.watch([key]) as woken:
                store.check([key])
                if not (held_for := (await store.status(key, waiting=True)).held_for):
                    break
                await mode.wait(woken, min(held_for, left, recheck_interval(mode, key)))
        store.check([key])
        entry = await runtime.reader.one(store, key, plan.tags)
    except Exception as error:
        if not store.is_unavailable(error):
            raise
        return {}
    if entry is None or entry.dead or (entry.mark == old.mark and not entry.is_fresh(time.time())):
        return {}
    value = runtime.reader.decode(entry, order.names[key])
    return {} if value is MISS else {key: (value, entry)}
