"""Keeping entries that only a database write speaks against, if their queries give the same rows.

The caller has won their leases, as for a build. So one caller rechecks for all, under the cap, and
a delete still wins. If the rows have changed, the build goes ahead under the same lease.
"""

from collections.abc import Sequence
from functools import partial

from django_stampede.core.entry import SUSPECT, Entry
from django_stampede.core.flights import FlightResult
from django_stampede.core.lease import Lease, VersionsAtStart
from django_stampede.core.options import Options
from django_stampede.core.reader import read_entries
from django_stampede.core.store import Store
from django_stampede.runtime.primitives import clock


async def recheck(lease: Lease, options: Options, keys: Sequence[str]) -> dict[str, FlightResult]:
    """A result for each key, and the lease has ended. Or for none, and it is still held."""
    is_possible = lease.is_held and options.tracked and not options.force
    if not (is_possible and all(_is_suspect(lease.seen.get(key)) for key in keys)):
        return {}
    try:
        # Race: the stamp came with the claim, a writer commits, and a follower arrives. Probes on
        # an older snapshot miss that write, and so does the stamp. So the claim is the start.
        # Test: test_nor_is_its_result_for_a_caller_who_came_after_its_stamp
        started_at = lease.versions.began_at if lease.versions else clock()
        entries, expiries = await _confirmed_entries(lease, options, keys)
        if not entries:
            return {}
        await _commit(lease, entries, expiries)
    except BaseException as error:
        if isinstance(error, GeneratorExit):  # a closed coroutine cannot await
            lease.forget(permit_too=True)
        elif isinstance(error, Exception):
            return {}  # the build meets it too, if it lasts, and knows what to do in an outage
        else:
            await lease.release()
        raise
    # Not as confirmed: a follower who came after the start reads for itself.
    return {key: FlightResult(entry, started_at=started_at) for key, entry in entries.items()}


def _is_suspect(entry: Entry | None) -> bool:
    return bool(entry and entry.flags & SUSPECT)


async def _confirmed_entries(
    lease: Lease, options: Options, keys: Sequence[str]
) -> tuple[dict[str, Entry], dict[str, float]]:
    """The entries with a new stamp, and when they expire. None if one of them has to be built."""
    handle = lease.handle
    # Race: a writer commits after a probe has run. The stamp is from before that, so it is lower.
    # Test: test_a_write_during_a_recheck_is_not_covered_by_it
    versions = lease.versions or VersionsAtStart(handle.runtime, options, with_tags=lease.is_held)
    lease.versions = versions
    await versions.take(handle.store)
    if versions.error or versions.ledger is None:
        return {}, {}

    # Race: the leader reads the entry, a writer invalidates its tag, and a follower arrives before
    # the recheck starts. The follower may take its result, so the entry is read once more.
    # Test: test_an_invalidation_before_a_recheck_starts_is_seen
    found = await read_entries(handle, keys, options.tags)
    entries = {key: e for key, e in zip(keys, found, strict=True) if e and _is_suspect(e)}
    if len(entries) < len(keys):
        return {}, {}
    old = {entry.tables_read for entry in entries.values() if entry.tables_read}
    new = await handle.executor.call(partial(versions.ledger.recheck, old))
    if not new:
        return {}, {}
    for key, entry in entries.items():
        entries[key] = entry.rewritten(entry.payload, entry.flags, new[entry.tables_read])
    return entries, await _expiries(handle.store, keys)


async def _expiries(store: Store, keys: Sequence[str]) -> dict[str, float]:
    expiries = {}
    sent_at = clock()

    async def ask(key: str, store: Store) -> None:
        status = await store.status(key, waiting=False)
        expiries[key] = sent_at + (status.expires_in or 0)

    await store.together(*(partial(ask, key) for key in keys))
    return expiries


async def _commit(lease: Lease, entries: dict[str, Entry], expiries: dict[str, float]) -> None:
    """They expire when they would have, since that is the only cure for what tracking misses."""
    values = {key: (entry.raw, max(expiries[key] - clock(), 0)) for key, entry in entries.items()}
    await lease.commit(values, [lease.versions.discard] if lease.versions else [])
    await lease.return_permit()
