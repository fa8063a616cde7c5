"""Leases and permits on Redis.

A lease is the right to build one key, and a permit is the right to run a callback at all under
MAX_CONCURRENT_REBUILDS. A permit is asked for in the same round trip as the claim, and returned in
the same one as the commit, so the cap costs a miss no extra trip.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from django_stampede.core import store
from django_stampede.core.store import (
    Claim,
    Commit,
    Ending,
    Failure,
    PermitTerms,
    Seen,
    Status,
    Terms,
    Verdict,
)
from django_stampede.stores.redis import scripts
from django_stampede.stores.redis.scripts import Script
from django_stampede.stores.redis.sender import ROUNDING, ScriptCall, Sender, seconds_left, to_ms

# How far this machine's clock and the server's may differ in speed. A hand-off compares an age
# measured here with one measured there, so each is moved this much to the safe side.
DRIFT = 0.001
# As claim.lua reports a run that overlaps the lease holder's.
EXTRA = 2
Arguments = Sequence[object]


class RedisPermits(Sender):
    """The permits. The whole cache has one queue, whose keys share a Cluster slot."""

    async def ask_for_permit(self, permit: PermitTerms) -> float:
        left: int = await self._run(*self._permit_call("ask", permit))
        return left / 1000

    async def return_permit(self, permit: PermitTerms) -> None:
        await self._run(*self._permit_call("return", permit))

    async def renew_permits(self, permits: Sequence[PermitTerms]) -> None:
        await self._run(*self._permit_call("renew", *permits))

    async def count_processes(self, token: str, ttl: float) -> int:
        keys = [f"{self.permit_key()}:processes"]
        count: int = await self._run(scripts.CENSUS, keys, (token, to_ms(ttl)))
        return count

    def permit_key(self) -> str:
        return f"{self._names.helpers}{{permits}}"

    def _permit_call(self, action: str, *permits: PermitTerms) -> ScriptCall:
        """A call of `permits.lua`. The action is "ask", "return" or "renew"."""
        first = permits[0]
        key = self.permit_key()
        keys = key, f"{key}:holders", f"{key}:queue", f"{key}:known"
        # If this process has had permits and the server knows of none, the server has lost them.
        pause = to_ms(store.PAUSE_AFTER_LOSS if first.expects_others or action == "renew" else 0)
        head = self._names.channel, action, first.limit, to_ms(first.lease), pause
        return (
            scripts.PERMITS,
            keys,
            (*head, first.rank, int(first.age * 1000), *(p.token for p in permits)),
        )


class RedisLeases(RedisPermits):
    """The leases. Each key has its lease and its hand-off beside it, in its own Cluster slot."""

    @property
    def has_outage(self) -> bool:
        return bool(self._topology.down)

    def tag_key(self, tag: str) -> str:
        return self._names.tag(tag)

    def local_copies(
        self,
    ) -> Iterator[tuple[list[tuple[str, bytes, float]], dict[str, bytes], float]]:
        """For each LOCAL tier: its values with their ttls, its tags, and how old these may be."""
        prefix = self._names.tag("")
        for tier in self._servers.tiers.values():
            copies, age = tier.last_known()
            tags = {
                key.removeprefix(prefix): raw for key, raw, _ in copies if key.startswith(prefix)
            }
            yield [copy for copy in copies if not copy[0].startswith(prefix)], tags, age

    async def status(self, key: str, waiting: bool) -> Status:
        reply = await self._run_with_leases(scripts.STATUS, [key], [int(waiting)])
        pttl, held_for, error, is_awaited = reply
        message = error.decode(errors="replace") or None
        return Status(seconds_left(pttl), held_for / 1000, message, bool(is_awaited))

    async def claim(
        self, terms: Terms, seen: Mapping[str, Seen], obey: store.Obey, overrule: bytes
    ) -> list[Claim]:
        head = terms.token, to_ms(terms.lease), to_ms(terms.grace), obey, overrule
        args = [
            (key, (fingerprint, "" if age is None else int(age * (1 - DRIFT) * 1000)))
            for key, (fingerprint, age) in seen.items()
        ]
        answers, ask_again = await self._run_lease_script(
            scripts.CLAIM, head, args, "ask", terms.permit
        )
        claims = [_claim(*answer) for answer in answers]
        won = [key for key, claim in zip(seen, claims, strict=True) if claim.verdict is Verdict.WON]
        # The caller ends up with both the leases and a permit, or with neither.
        if terms.permit and not won:
            await self.return_permit(terms.permit)
        elif ask_again:
            # No permit yet. Give the leases back, or a caller who has one could wait for them.
            await self._run_lease_script(
                scripts.RELEASE, (terms.token, "queued"), [(key, ()) for key in won]
            )
            queued = Claim(Verdict.QUEUED, ask_again / 1000)
            return [queued if claim.verdict is Verdict.WON else claim for claim in claims]
        return claims

    async def allow_overlap(self, key: str, spacing: float, ttl: float) -> None:
        await self._run_lease_script(scripts.OVERLAP, (to_ms(spacing), to_ms(ttl)), [(key, ())])

    async def renew(self, leases: Sequence[tuple[str, Terms]]) -> list[bool]:
        args = [(key, (t.token, to_ms(t.lease), to_ms(t.grace))) for key, t in leases]
        return list(map(bool, (await self._run_lease_script(scripts.RENEW, (), args))[0]))

    async def commit(self, terms: Terms, commits: Sequence[Commit]) -> list[Ending]:
        args = [
            (c.key, (c.replaces, int(c.may_have_expired), c.raw, to_ms(c.ttl))) for c in commits
        ]
        answers, _ = await self._run_lease_script(
            scripts.COMMIT, (terms.token,), args, "return", terms.permit
        )
        return [Ending(bool(held), bool(waited)) for held, waited in answers]

    async def release(
        self, terms: Terms, keys: Sequence[str], failure: Failure | None
    ) -> list[Ending]:
        head: list[object] = [terms.token, "failed" if failure else "done"]
        if failure:
            head += failure.error.encode(errors="replace"), to_ms(failure.error_ttl), failure.basis
            head += map(to_ms, (store.FIRST_BACKOFF, store.LONGEST_BACKOFF, store.FAILURE_MEMORY))
            head += to_ms(failure.counts_for), failure.counts_as
        args = [(key, ()) for key in keys]
        answers, _ = await self._run_lease_script(
            scripts.RELEASE, head, args, "return", terms.permit
        )
        return [Ending(bool(held), bool(waited)) for held, waited in answers]

    async def revoke(self, keys: Sequence[str]) -> None:
        """Revoke by naming only the leases, which works while their slot migrates.

        `RedisValues.revoke` is the usual way, and falls back to this one.
        """
        for group in self._groups(keys):
            leases = list(map(self._names.lease, group))
            node = self._topology.primary(group[0])
            await self._run(scripts.REVOKE, leases, (self._names.channel, *group), node)

    async def watch_builds(self, keys: Sequence[str], ttl: float) -> None:
        await self._run_lease_script(scripts.BUILT, ("watch", to_ms(ttl)), [(k, ()) for k in keys])

    async def remove_built(self, keys: Sequence[str]) -> None:
        await self._run_lease_script(scripts.BUILT, ("remove",), [(key, ()) for key in keys])

    async def _run_lease_script(
        self,
        script: Script,
        head: Arguments,
        items: Sequence[tuple[str, Arguments]],
        action: str = "",
        permit: PermitTerms | None = None,
    ) -> tuple[list[Any], int]:
        """Run a lease script on the items' keys, in one round trip for each server.

        `head` has the arguments that all keys share, and each item those of its key. With a permit,
        `action` is done to it in the same round trip. Returns the answers in the items' order, and
        the permit script's reply.
        """
        # Items are tracked by position, as a process may renew two leases on the same key.
        places: dict[str, list[int]] = {}
        for place, (key, _) in enumerate(items):
            places.setdefault(key, []).append(place)
        by_slot = await self._probed_groups(places)
        groups = [[place for key in group for place in places[key]] for group in by_slot]
        names_of = self._names.with_lease_and_handoff
        calls: list[ScriptCall] = [
            (
                script,
                [name for place in group for name in names_of(items[place][0])],
                (self._names.channel, *head, *(arg for place in group for arg in items[place][1])),
            )
            for group in groups
        ]
        if permit:
            calls.append(self._permit_call(action, permit))
        replies = await self._run_together(calls)
        for_permit = replies.pop() if permit else 0
        pairs = (
            zip(group, reply, strict=True) for group, reply in zip(groups, replies, strict=True)
        )
        answers = {place: answer for each in pairs for place, answer in each}
        return [answers[place] for place in range(len(items))], for_permit


def _claim(
    verdict: int, left: int, failures: int, text: bytes = b"", basis: bytes = b"", overlap: int = 0
) -> Claim:
    """One key's answer from `claim.lua`. `text` is a handed-off value, or a failure's message."""
    if verdict == Verdict.HANDED:
        return Claim(Verdict.HANDED, left / 1000 * (1 + DRIFT) + ROUNDING, raw=text)
    error = text.decode(errors="replace")
    claim = Claim(Verdict(verdict), seconds_left(left) or 0.0, failures, error, basis)
    return claim._replace(overlaps=True, is_extra=overlap == EXTRA) if overlap else claim
