"""The right to rebuild some keys, among all processes.

A lease is *claimed* from the store, and *renewed* by a thread for as long as the callback runs. It
ends when its holder *commits* a result, or *releases* it without one. Whoever overwrites or removes
a key *revokes* its lease, and the store then refuses the commit.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from django_stampede.core.entry import Entry
from django_stampede.core.handle import Handle, Runtime
from django_stampede.core.ledger import CLOCK
from django_stampede.core.options import Options
from django_stampede.core.permits import Permit
from django_stampede.core.store import (
    Claim,
    Commit,
    Ending,
    Failure,
    Obey,
    Seen,
    Step,
    Store,
    Terms,
    Verdict,
)
from django_stampede.core.tags import Snapshot, basis_of
from django_stampede.core.tracker import LedgerAtStart
from django_stampede.runtime.executors import BLOCKING, drive
from django_stampede.runtime.primitives import clock
from django_stampede.runtime.renewer import RENEWALS_PER_PERIOD, Renewal

# The old value is taken to expire this much sooner than the store says, to allow for rounding.
EXPIRY_MARGIN = 0.05


def pin_time(runtime: Runtime) -> float:
    """How long the store keeps a run's tags, should the run never end."""
    return runtime.settings.max_rebuild + runtime.settings.lease


class VersionsAtStart:
    """The tags' generations and the ledger's stamp, from before a callback runs.

    They are read by running `steps`, which can travel with a claim and never raise.
    """

    # Race: a writer invalidates a tag, or changes a table, while a build's callback runs. The
    # result carries these earlier versions, so it is invalid as soon as it is stored.
    # Test: test_it_beats_a_cold_rebuild_in_flight

    def __init__(self, runtime: Runtime, options: Options, *, with_tags: bool) -> None:
        self._runtime = runtime
        self._options = options
        self._with_tags = with_tags
        self.began_at = clock()
        self.snapshot = Snapshot()
        self.ledger: LedgerAtStart | None = None
        self.error: Exception | None = None

    @property
    def steps(self) -> list[Step[None]]:
        """Those that are still to run."""
        steps: list[Step[None]] = []
        if self._with_tags and self._options.tags and not self.snapshot.generations:
            steps.append(self._pin_tags)
        if self._options.tracked and self.ledger is None:
            steps.append(self._read_ledger)
        return steps

    async def take(self, store: Store) -> None:
        steps = self.steps
        if steps and not self.error:
            await store.together(*steps)

    async def discard(self, store: Store) -> None:
        with suppress(Exception):  # the tags' pins will lapse by themselves
            await self.snapshot.settle(store, (), 0)

    async def _pin_tags(self, store: Store) -> None:
        try:
            self.snapshot = await Snapshot.take(store, self._options.tags, pin_time(self._runtime))
        except Exception as error:
            self.error = error

    async def _read_ledger(self, store: Store) -> None:
        tracker = self._runtime.tracker
        try:
            if tracker:
                self.ledger = await tracker.record(store, self._options.max_lag)
        except Exception as error:
            self.error = error


class _OldValue(NamedTuple):
    """The value that a commit expects to replace."""

    fingerprint: bytes = b""
    expires_at: float = 0.0


class Lease:
    """One claim on some keys, with its permit. In an outage it moves to the fallback store."""

    def __init__(self, handle: Handle, options: Options, permit: Permit | None = None) -> None:
        self.handle = handle
        self.permit = permit
        self.seen: Mapping[str, Entry | None] = {}  # what the caller found under each key
        self.versions: VersionsAtStart | None = None  # if they came with the claim
        self.failures = 0  # the most that any key which it won has had in a row
        self.overlaps = False  # these two are as in `Claim`
        self.is_extra = False

        settings = handle.runtime.settings
        self._options = options
        self._terms = Terms(os.urandom(12).hex(), settings.lease, settings.max_rebuild)
        self._held: dict[str, _OldValue] = {}
        self._renewal: Renewal | None = None
        self._renewed_until = 0.0
        self._is_wanted: Callable[[], bool] = _never

    @property
    def is_held(self) -> bool:
        return bool(self._held)

    # Claiming

    async def claim(
        self,
        seen: Mapping[str, Entry | None],
        obey: Obey,
        since: Mapping[str, float] | None = None,
        *,
        expects_to_win: bool = False,
    ) -> dict[str, Claim]:
        """Ask for each key's lease, and return the store's verdicts.

        With `since`, the store may instead hand over the result of a run that started after then.
        A claim that is expected to win reads the run's versions in the same round trip.
        """
        self.seen = seen
        try:
            try:
                self.handle.check(self._keys_needed(), self._options)
                return await self._claim_all(obey, since or {}, with_versions=expects_to_win)
            except Exception as error:
                await self._move_to_fallback_store(error)
                return await self._claim_all(obey, since or {}, with_versions=False)
        except BaseException as error:
            # Race: the caller is cancelled while the store is granting its claim. Nobody would
            # release that lease, so release it as if it had been won.
            # Test: test_a_caller_that_is_cancelled_during_its_claim_leaves_the_key_free
            if not isinstance(error, Exception | GeneratorExit):  # a closed coroutine cannot await
                self._held = dict.fromkeys(seen, _OldValue())
                await self.release()
            raise

    async def _move_to_fallback_store(self, error: Exception) -> None:
        """Raises the error, unless it is an outage that the call is to ride out."""
        self.versions = None
        if self.permit:  # if only the permits' server has failed, the leases were granted
            self._held = dict.fromkeys(self.seen, _OldValue())
        await self.release(keep_permit=True)
        await self.return_permit()
        self.handle = self.handle.fall_back(error, self._options, self.seen)

    def _keys_needed(self) -> Iterator[str]:
        """A key on each server without which the result cannot be stored."""
        store = self.handle.store
        yield from self.seen
        yield from map(store.tag_key, self._options.tags)
        if self._options.tracked:
            yield store.tag_key(CLOCK)
        if self.permit:
            yield store.permit_key()

    async def _claim_all(
        self, obey: Obey, since: Mapping[str, float], with_versions: bool
    ) -> dict[str, Claim]:
        store = self.handle.store
        versions = VersionsAtStart(self.handle.runtime, self._options, with_tags=True)
        self.versions = versions
        send_claim = partial(self._send_claim, list(self.seen), obey, since, b"")
        claims = await store.together(send_claim, *(versions.steps if with_versions else ()))
        if not (with_versions and self._held):
            self.versions = None
            await versions.discard(store)

        # A recorded failure blocks a claim. But one from before a tag was invalidated says nothing
        # about now, so claim those keys again and overrule it.
        blocked = {key: c.basis for key, c in claims.items() if c.verdict is Verdict.BLOCKED}
        if blocked and self._options.tags:
            basis_now = basis_of(await store.read((), self._options.tags, "primary"))
            for old_basis in set(blocked.values()) - {basis_now}:
                keys = [key for key in blocked if blocked[key] == old_basis]
                claims |= await self._send_claim(keys, obey, since, old_basis, store)
        return claims

    async def _send_claim(
        self,
        keys: Sequence[str],
        obey: Obey,
        since: Mapping[str, float],
        overrule: bytes,
        store: Store,
    ) -> dict[str, Claim]:
        sent_at = clock()
        # Race: another process commits between this caller's read and its claim, and the callback
        # would run a second time. So the claim names the value that the caller saw, and the store
        # refuses it if another is there.
        # Test: test_a_value_that_is_stored_between_a_read_and_its_claim_is_not_built_again
        seen = {}
        for key in keys:
            entry = self.seen[key]
            age_of_call = sent_at - since[key] if key in since else None
            seen[key] = Seen(entry.fingerprint if entry else b"", age_of_call)

        permit = None if self._held else self.permit  # the first keys that it won brought one
        if permit:
            self._terms = self._terms._replace(permit=permit.ask_with(self.handle))
        terms = self._terms if permit else self._terms._replace(permit=None)
        answers = await store.claim(terms, seen, obey, overrule)
        if self.versions:
            # Race: this claim had to be sent twice, so the ledger's stamp was read before it, and a
            # writer commits in between. A caller who came after that write would be handed this
            # run, as its lease is younger. So drop a stamp that came first, and read it again.
            # Test: test_a_late_claim_hands_no_row_from_before_a_write_to_a_later_caller
            self.versions.ledger = None

        claims = dict(zip(keys, answers, strict=True))
        for key, claim in claims.items():
            if claim.verdict is Verdict.WON:
                expires_at = sent_at + claim.left - EXPIRY_MARGIN
                self._held[key] = _OldValue(seen[key].fingerprint, expires_at)
                self.failures = max(self.failures, claim.failures)
                self.overlaps |= claim.overlaps
                self.is_extra |= claim.is_extra
        if permit and any(claim.verdict is Verdict.QUEUED for claim in answers):
            permit.is_queued = True
        elif permit and not self._held:
            permit.forget()
        return claims

    # Renewing

    def keep_renewing(self, is_wanted: Callable[[], bool]) -> None:
        """Renew it until it ends, or for MAX_REBUILD, so that a hung callback is replaced."""
        self._renewed_until = clock() + self._terms.grace
        if self._held:
            self._is_wanted = is_wanted
            interval = self._terms.lease / RENEWALS_PER_PERIOD
            self._renewal = self.handle.runtime.renewer.keep(interval, _renew, self, self.abandon)
        if self.permit:
            self.permit.keep_renewing()

    def renewals(self) -> list[tuple[str, Terms]]:
        """The keys to renew now, each with its terms."""
        time_left = self._renewed_until - clock()
        if time_left <= 0 or not self._is_wanted():
            return []
        terms = self._terms._replace(lease=min(self._terms.lease, time_left))
        return [(key, terms) for key in list(self._held)]

    # Ending

    async def commit(
        self, values: Mapping[str, tuple[bytes, float]], along: Sequence[Step[object]]
    ) -> dict[str, Ending]:
        """Write each key's bytes with their ttl, and remove a held key that has none.

        The steps of `along` share the round trip.
        """
        self.handle.check(self._held, self._options)
        now = clock()
        commits = []
        for key, old in self._held.items():
            raw, ttl = values.get(key, (b"", 0))
            commits.append(Commit(key, old.fingerprint, now >= old.expires_at, raw, ttl))

        async def send_commit(store: Store) -> list[Ending]:
            # Race: a writer deletes or overwrites the key while the build's callback runs. That
            # revokes the lease, and the store refuses this commit. So an invalidation always wins.
            # Test: test_it_beats_a_cold_rebuild_in_flight
            endings = await store.commit(self._terms, commits)
            self.forget(permit_too=True)
            return endings

        endings = await self.handle.store.together(send_commit, *along)
        return {each.key: ending for each, ending in zip(commits, endings, strict=True)}

    async def release(
        self, failure: Failure | None = None, *, keep_permit: bool = False
    ) -> dict[str, Ending]:
        """End it with nothing stored. It never raises: a lease that is not released lapses."""
        keys = self.forget()
        if not keys:
            return {}
        terms = self._terms._replace(permit=None) if keep_permit else self._terms
        with suppress(Exception):
            self.handle.store.check(keys)
            endings = await self.handle.store.release(terms, keys, failure)
            if self.permit and not keep_permit:
                self.permit.forget()
            return dict(zip(keys, endings, strict=True))
        return {}

    async def return_permit(self) -> None:
        """Give the permit back, unless it has gone back with the lease."""
        if self.permit:
            await self.permit.give_back(self.handle.executor)

    def abandon(self) -> None:
        """Release it from any thread."""
        self.handle = self.handle.on(BLOCKING)
        drive(self.release())
        drive(self.return_permit())

    def forget(self, *, permit_too: bool = False) -> list[str]:
        """Stop renewing it, without a word to the store. Returns the keys that were held."""
        self.handle.runtime.renewer.drop(self._renewal)
        # Both lead back here. Such a cycle would keep the build's result until a full collection.
        self._renewal = None
        self._is_wanted = _never
        if permit_too and self.permit:
            self.permit.forget()
        keys = list(self._held)
        self._held = {}
        return keys


def _never() -> bool:
    return False


def _renew(leases: Sequence[Lease]) -> list[bool]:
    """Renew a process's leases, in one round trip per server. False for each that is over."""
    by_store: dict[Store, list[tuple[str, Terms]]] = {}
    tokens = []
    kept = set()
    for lease in leases:
        store = lease.handle.stores.blocking
        renewals = lease.renewals()
        tokens.append(renewals[0][1].token if renewals else None)
        for key, terms in renewals:
            try:
                store.check([key])
            except Exception:  # try again next time, and do not hold up other servers' leases
                kept.add(terms.token)
            else:
                by_store.setdefault(store, []).append((key, terms))
    for store, renewals in by_store.items():
        answers = zip(renewals, drive(store.renew(renewals)), strict=True)
        kept.update(terms.token for (_, terms), is_held in answers if is_held)
    return [token in kept for token in tokens]
