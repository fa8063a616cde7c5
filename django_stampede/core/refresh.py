"""Replacing a stale entry while its readers carry on.

The first reader in a process reserves a job with the scheduler, and a worker thread then claims the
lease and builds. A worker that loses the claim does not wait, as another process is refreshing.
The reader builds by itself where the call asks for that, or a worker would lack its tenant.
"""

import logging
import time
from collections.abc import Mapping
from functools import partial

from django_stampede.core.build import (
    Build,
    log_failed_refresh,
    permit_for,
    refuse_recursion,
)
from django_stampede.core.capture import (
    Capture,
    capturing,
    current_capture,
    innermost_build,
    note_hit,
    note_part,
    running_builds,
)
from django_stampede.core.counts import is_traffic
from django_stampede.core.entry import Entry
from django_stampede.core.handle import Handle
from django_stampede.core.lease import Lease
from django_stampede.core.loaders import Answer, Declined, Loader
from django_stampede.core.options import OnOutage, Options
from django_stampede.core.reader import UNDECODABLE, decode, read_entry
from django_stampede.core.store import Claim, Verdict
from django_stampede.runtime.context import in_callers_context, result_on_a_worker
from django_stampede.runtime.executors import Executor
from django_stampede.runtime.primitives import clock
from django_stampede.runtime.scheduler import Job

logger = logging.getLogger("django_stampede")
# The longest that a process goes without asking whether another is still refreshing.
LOOK_AGAIN_AFTER = 1.0


def wants_refresh(handle: Handle, key: str, entry: Entry, options: Options) -> bool:
    """False where `refresh` would have nothing to do. Each stale read asks, so it is cheap."""
    is_due = handle.runtime.scheduler.is_due(key, entry.state) and not entry.is_backing_off()
    return bool(is_due or options.patience or innermost_build())


async def refresh(handle: Handle, loader: Loader, stale: Mapping[str, Entry]) -> dict[str, Answer]:
    """See that a refresh happens. Returns the new values that this caller gets to have."""
    refuse_recursion(handle.runtime, loader, stale)
    stale = {key: entry for key, entry in stale.items() if not entry.is_backing_off()}
    if not stale:
        return {}
    if any(build.in_background for build in running_builds()):
        return await _refresh_parts(handle, loader, stale)

    scheduler = handle.runtime.scheduler
    options = loader.options
    answers = {}
    job = scheduler.reserve({key: entry.state for key, entry in stale.items()})
    if job:
        due = {key: stale[key] for key in job.keys}
        is_submitted = False
        try:
            is_inline = options.inline or _read_thread_locals(handle, due)
            if is_inline or await _would_change_keys(handle, loader):
                answers = await _refresh(handle, loader, due, in_background=False)
            else:
                is_submitted = await _submit(handle, loader, due, job)
        finally:
            if not is_submitted:
                scheduler.complete(job)
    if options.patience and not answers:
        deadline = clock() + options.patience
        job = scheduler.job_for(next(iter(stale)))
        if job:
            await handle.executor.wait(job.done, options.patience)
        return await _wait_for_holders(handle, loader, stale, deadline)
    return answers


async def _refresh_parts(
    handle: Handle, loader: Loader, stale: Mapping[str, Entry]
) -> dict[str, Answer]:
    """No visitor waits for a background refresh, so it can wait for its parts to be fresh."""
    answers = await _refresh(handle, loader, stale, in_background=False)
    rest = {key: entry for key, entry in stale.items() if key not in answers}
    return answers | await _wait_for_holders(handle, loader, rest, clock() + loader.options.wait)


def _read_thread_locals(handle: Handle, stale: Mapping[str, Entry]) -> bool:
    """Whether a callback needs state of its caller's that a worker would lack."""
    capture = current_capture()
    watch = capture.watch if capture and not handle.runtime.settings.carry else None
    summaries = (entry.visitor_reads for entry in stale.values() if entry.visitor_reads)
    return watch is not None and any(map(watch.needs_own_thread, summaries))


async def _would_change_keys(handle: Handle, loader: Loader) -> bool:
    """Whether the KEY_FUNCTION makes other keys on a worker thread than for the caller."""
    # Race: the caller's thread has a tenant, and the worker's has none or another. The worker would
    # store that one's rows under the caller's key.
    # Test: test_without_carry_a_tenants_key_is_refreshed_inline
    if not (handle.has_key_function and loader.needs_callers_context):
        return False
    runtime = handle.runtime
    probe = partial(handle.make_key, "stampede.probe", None, None)
    own = await handle.naming(probe)
    differs = runtime.key_differs_on_worker.get(own)
    if differs is None:
        try:
            differs = await result_on_a_worker(handle.executor, runtime.settings, probe) != own
        except Exception:
            differs = True
        runtime.key_differs_on_worker.put(own, differs)
        if differs and not runtime.has_warned_of_keys:
            runtime.has_warned_of_keys = True
            logger.warning(
                "The KEY_FUNCTION of the cache %r makes another key on a worker thread, so stale "
                'values are refreshed inline. To carry the tenant over, set STAMPEDE["CARRY"].',
                runtime.emit.alias,
            )
    return differs


async def _submit(handle: Handle, loader: Loader, due: Mapping[str, Entry], job: Job) -> bool:
    """Hand the job to a worker. False if the queue is full, or that fails."""
    runtime = handle.runtime
    name = loader.names[job.keys[0]]
    caller = current_capture()
    # The callback may read the request that it closed over, on the worker too.
    watch = caller.watch if caller and loader.needs_callers_context else None

    async def on_worker(worker: Executor) -> None:
        capture = Capture("block")
        capture.watch = watch
        with capturing(capture):
            await _refresh(handle.on(worker), loader, due, in_background=True)

    try:
        if watch:
            watch.keep_open()
        work = await in_callers_context(handle.executor, runtime.settings, on_worker)
        if runtime.scheduler.submit(job, name, work):
            return True
    except Exception:
        logger.exception("Could not start to refresh cache key %r.", name)
    for key in due:
        runtime.emit("dropped", loader.names[key])
    return False


async def _refresh(
    handle: Handle, loader: Loader, stale: Mapping[str, Entry], *, in_background: bool
) -> dict[str, Answer]:
    """Claim the keys, and build those that are won. A failure is logged, and not raised."""
    if in_background:
        is_traffic.set(False)  # in the worker's own context
    runtime = handle.runtime
    options = loader.options._replace(queues_last=in_background)
    won = []
    lease = Lease(handle, options, permit_for(handle, options, loader.view))
    # Nobody can follow these flights. They only show which thread the refresh needs.
    since = dict.fromkeys(stale, clock())
    flights, _ = runtime.flights.join(since, handle.executor.needs_thread(), alone=True)
    try:
        claims = await _claim(lease, stale, clock() + options.wait if in_background else 0)
        for key, (verdict, left, *_) in claims.items():
            if verdict is Verdict.WON:
                won.append(key)
                continue
            pause = left if verdict is Verdict.BLOCKED else min(left or 1, LOOK_AGAIN_AFTER)
            runtime.scheduler.hold_off(key, stale[key].state, pause)
            if verdict is Verdict.QUEUED and in_background:
                runtime.emit("dropped", loader.names[key])
        if won:
            build = Build(lease, loader, won, "background" if in_background else "inline")
            return await build.run()
    except Declined:
        pass
    except Exception as error:
        if won or not handle.store.is_unavailable(error):
            log_failed_refresh(loader.names[next(iter(stale))], error)
        for key in () if won else stale:
            runtime.scheduler.hold_off(key, stale[key].state, LOOK_AGAIN_AFTER)
    finally:
        for key, flight in flights.items():
            runtime.flights.finish(key, flight)
        if not won:
            await lease.return_permit()
    return {}


async def _claim(lease: Lease, stale: Mapping[str, Entry], deadline: float) -> dict[str, Claim]:
    """Claim the keys, and queue for a permit until the deadline if one is needed."""
    # Race: another process refreshes the key while this job waits for a worker. So the claim is
    # made only now, and names the stale entry, which the store then no longer finds.
    # Test: test_a_queued_refresh_does_not_repeat_another_processes
    claims = await lease.claim(stale, "backoff", expects_to_win=True)
    while lease.permit and lease.permit.is_queued:
        time_left = deadline - clock()
        if time_left <= 0:
            break
        lease.handle, is_granted = await lease.permit.wait(time_left)
        if is_granted:
            claims = await lease.claim(stale, "backoff")
    return claims


async def _wait_for_holders(
    handle: Handle, loader: Loader, stale: Mapping[str, Entry], deadline: float
) -> dict[str, Answer]:
    """The new values that others' refreshes store by the deadline."""
    answers = {}
    for key, old in stale.items():
        try:
            entry = await _read_after_holder(handle, key, loader.options, deadline)
        except Exception as error:
            outage = handle.fall_back(error, loader.options._replace(on_outage=OnOutage.FALL_BACK))
            entry = await _read_after_holder(outage, key, loader.options, deadline)
        if entry is None or entry.invalid:
            continue
        if entry.fingerprint == old.fingerprint and not entry.is_fresh(time.time()):
            continue
        value = decode(handle, entry, loader.names[key])
        if value is not UNDECODABLE:
            note_hit(handle.runtime, entry, with_visitor_reads=loader.shows(entry))
            note_part(handle.runtime, key, loader.options, entry)
            answers[key] = Answer(value, entry, "waited")
    return answers


async def _read_after_holder(
    handle: Handle, key: str, options: Options, deadline: float
) -> Entry | None:
    """Wait until nobody holds the key's lease, or until the deadline. Then read the key."""
    while clock() < deadline:
        with handle.runtime.wakeups.watch([key]) as woken:
            handle.store.check([key])
            status = await handle.store.status(key, waiting=True)
            if not status.held_for:
                break
            pause = min(status.held_for, deadline - clock(), handle.recheck_interval(key))
            await handle.executor.wait(woken, max(pause, 0))
    handle.store.check([key])
    return await read_entry(handle, key, options.tags)
