"""The right to rebuild some keys, among all processes: claim it, renew it, commit or release."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from django_stampede.core.entry import Entry
from django_stampede.core.handle import Handle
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
from django_stampede.core.tags import basis_of
from django_stampede.core.versions import VersionsAtStart
from django_stampede.runtime.executors import BLOCKING, drive
from django_stampede.runtime.primitives import clock
from django_stampede.runtime.renewer import RENEWALS_PER_PERIOD, Renewal

EXPIRY_MARGIN = 0.05


class _Replaced(NamedTuple):
    """The value that a commit expects to find."""

    fingerprint: bytes
    expires: float


class Lease:
    """One claim on some keys, with its permit. In an outage it moves to the fallback store."""

    def __init__(self, handle: Handle, options: Options, permit: Permit | None = None) -> None:
        settings = handle.runtime.settings
        self.handle, self.permit, self._options = handle, permit, options
        self.seen: Mapping[str, Entry | None] = {}
        self.versions: VersionsAtStart | None = None  # if it came with the claim
        self.failures = 0  # the most that any key it won has had in a row
        self._terms = Terms(os.urandom(12).hex(), settings.lease, settings.max_rebuild)
        self._held: dict[str, _Replaced] = {}
        self._renewal: Renewal | None = None
        self._renewed_until = 0.0
        self._is_wanted: Callable[[], bool] = bool

    @property
    def is_held(self) -> bool:
        return bool(self._held)

    async def claim(
        self,
        seen: Mapping[str, Entry | None],
        obey: Obey,
        since: Mapping[str, float] | None = None,
        *,
        expects_to_win: bool = False,
    ) -> dict[str, Claim]:
        """With `since`, a key's answer may be the result of a run that was granted after then.

        One that is expected to win takes the run's versions in the same round trip.
        """
        self.seen = seen
        try:
            try:
                self.handle.check(self._keys_needed(), self._options)
                return await self._claim_unless_failing(obey, since or {}, expects_to_win)
            except Exception as error:
                self.versions = None
                if self.permit:  # it may be only the permits' server that failed
                    self._held = dict.fromkeys(seen, _Replaced(b"", 0.0))
                await self.release(keep_permit=True)
                await self.return_permit()
                self.handle = self.handle.fall_back(error, self._options, seen)
                return await self._claim_unless_failing(obey, since or {}, with_versions=False)
        except BaseException as error:
            if not isinstance(error, Exception | GeneratorExit):  # a closed coroutine cannot await
                # Race: cancelled after the claim was sent, so it may have got through.
                self._held = dict.fromkeys(seen, _Replaced(b"", 0.0))
                await self.release()
            raise

    def _keys_needed(self) -> Iterator[str]:
        """One on each server without which the result cannot be stored."""
        store = self.handle.store
        yield from self.seen
        yield from map(store.tag_key, self._options.tags)
        if self._options.tracked:
            yield store.tag_key(CLOCK)
        if self.permit:
            yield store.permit_key()

    async def _claim_unless_failing(
        self, obey: Obey, since: Mapping[str, float], with_versions: bool
    ) -> dict[str, Claim]:
        store = self.handle.store
        self.versions = versions = VersionsAtStart(
            self.handle.runtime, self._options, with_tags=True
        )
        claim = partial(self._claim, list(self.seen), obey, since, b"")
        claims = await store.together(claim, *(versions.steps if with_versions else ()))
        if not (with_versions and self._held):
            self.versions = None
            await versions.discard(store)
        blocked = {key: c.basis for key, c in claims.items() if c.verdict is Verdict.BLOCKED}
        if blocked and (tags := self._options.tags):
            # A failure from before a tag was invalidated says nothing about now.
            basis = basis_of(await store.read((), tags, "primary"))
            for old in set(blocked.values()) - {basis}:
                again = [key for key in blocked if blocked[key] == old]
                claims |= await self._claim(again, obey, since, old, store)
        return claims

    async def _claim(
        self,
        keys: Sequence[str],
        obey: Obey,
        since: Mapping[str, float],
        overrule: bytes,
        store: Store,
    ) -> dict[str, Claim]:
        # Race: another caller commits between our read and our claim. The store refuses a claim
        # whose fingerprint is not that of the present value, so the callback does not run again.
        sent, seen = clock(), {}
        for key in keys:
            entry, age = self.seen[key], sent - since[key] if key in since else None
            seen[key] = Seen(entry.fingerprint if entry else b"", age)
        terms = self._terms
        if permit := None if self._held else self.permit:  # or it has one from its first keys
            self._terms = terms = terms._replace(permit=permit.ask_with(self.handle))
        else:
            terms = terms._replace(permit=None)
        answers = await store.claim(terms, seen, obey, overrule)
        if self.versions:
            # Race: the stamp came first, as the claim had to be sent again. A write in between
            # would not show as a head start, and whoever came after it would be handed this run.
            self.versions.drop_stamp()
        claims = dict(zip(keys, answers, strict=True))
        for key, claim in claims.items():
            if claim.verdict is Verdict.WON:
                self._held[key] = _Replaced(
                    seen[key].fingerprint, sent + claim.left - EXPIRY_MARGIN
                )
                self.failures = max(self.failures, claim.failures)
        if permit and any(claim.verdict is Verdict.QUEUED for claim in answers):
            permit.is_queued = True
        elif permit and not self._held:
            permit.forget()
        return claims

    def keep_renewing(self, is_wanted: Callable[[], bool]) -> None:
        """Until it ends, or for MAX_REBUILD, so that a hung callback is replaced."""
        terms, renewer = self._terms, self.handle.runtime.renewer
        self._renewed_until, self._is_wanted = clock() + terms.grace, is_wanted
        if self._held:
            interval = terms.lease / RENEWALS_PER_PERIOD
            self._renewal = renewer.keep(interval, _renew, self, self.abandon)
        if self.permit:
            self.permit.keep_renewing()

    async def commit(
        self, values: Mapping[str, tuple[bytes, float]], along: Sequence[Step[object]]
    ) -> dict[str, Ending]:
        """Write each key's bytes with their ttl, and remove a held key that has none.

        Race: the key is deleted or overwritten while the callback runs. That revokes the lease,
        and the store refuses the commit. This is the fence by which an invalidation wins.
        """
        self.handle.check(self._held, self._options)
        now, commits = clock(), []
        for key, (fingerprint, expires) in self._held.items():
            commits.append(Commit(key, fingerprint, now >= expires, *values.get(key, (b"", 0))))

        async def commit(store: Store) -> list[Ending]:
            endings = await store.commit(self._terms, commits)
            self.forget(permit_too=True)
            return endings

        endings = await self.handle.store.together(commit, *along)
        return {each.key: ending for each, ending in zip(commits, endings, strict=True)}

    async def release(
        self, failure: Failure | None = None, *, keep_permit: bool = False
    ) -> dict[str, Ending]:
        if keys := self.forget():
            terms = self._terms._replace(permit=None) if keep_permit else self._terms
            with suppress(Exception):  # it will lapse
                self.handle.store.check(keys)
                endings = await self.handle.store.release(terms, keys, failure)
                if self.permit and not keep_permit:
                    self.permit.forget()
                return dict(zip(keys, endings, strict=True))
        return {}

    async def return_permit(self) -> None:
        """Unless it has gone back with the lease."""
        if self.permit:
            await self.permit.give_back(self.handle.executor)

    def abandon(self) -> None:
        """Release it from any thread."""
        self.handle = self.handle.on(BLOCKING)
        drive(self.release())
        drive(self.return_permit())

    def forget(self, *, permit_too: bool = False) -> list[str]:
        """Stop renewing it, without a word to the store. Gives the keys that were held."""
        self.handle.runtime.renewer.drop(self._renewal)
        if permit_too and self.permit:
            self.permit.forget()
        keys, self._held = list(self._held), {}
        return keys

    def renewals(self) -> list[tuple[str, Terms]]:
        if (left := self._renewed_until - clock()) <= 0 or not self._is_wanted():
            return []
        terms = self._terms._replace(lease=min(self._terms.lease, left))
        return [(key, terms) for key in list(self._held)]


def _renew(leases: Sequence[Lease]) -> list[bool]:
    """All of a process's leases, in one round trip per server."""
    by_store: dict[Store, list[tuple[str, Terms]]] = {}
    kept, tokens = set(), []
    for lease in leases:
        store, renewals = lease.handle.stores.blocking, lease.renewals()
        tokens.append(renewals[0][1].token if renewals else None)
        for key, terms in renewals:
            try:
                store.check([key])
            except Exception:  # one server's outage must not cost the others' leases
                kept.add(terms.token)
            else:
                by_store.setdefault(store, []).append((key, terms))
    for store, renewals in by_store.items():
        answers = zip(renewals, drive(store.renew(renewals)), strict=True)
        kept.update(terms.token for (_, terms), is_held in answers if is_held)
    return [token in kept for token in tokens]
