"""The store protocols on plain dicts.

Each method does what the Lua script of the same name does in `redis/lua/`, under one lock in place
of Redis' single thread. `core/store.py` says what each method promises.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from django_stampede.core import store
from django_stampede.core.entry import HARD, MAGIC, SOFT, fingerprint_of
from django_stampede.core.store import (
    Claim,
    Commit,
    Ending,
    Failure,
    Invalidated,
    Probe,
    Seen,
    Status,
    Step,
    TagFilter,
    Terms,
    Verdict,
)
from django_stampede.core.tags import new_generation
from django_stampede.runtime.primitives import Wakeups, clock
from django_stampede.stores.memory.bookkeeping import MemoryCounts, MemoryLedger, MemoryPermits

V = TypeVar("V")


class ExpiringMap(Generic[V]):
    """A map that drops the least recently used items once their total weight is over `limit`.

    Items expire by `time.time()`, so that a test can move time with freezegun.
    """

    def __init__(self, limit: float, weigh: Callable[[str, V], int] = lambda *_: 1) -> None:
        self.items: OrderedDict[str, tuple[V, float]] = OrderedDict()
        self._limit = limit
        self._weigh = weigh
        self._weight = 0

    def pop(self, key: str) -> None:
        if item := self.items.pop(key, None):
            self._weight -= self._weigh(key, item[0])

    def clear(self) -> None:
        self.items.clear()
        self._weight = 0

    def left(self, key: str) -> float | None:
        """The seconds until the key expires, or None if there is no such key."""
        if key not in self.items:
            return None
        _, expires_at = self.items[key]
        left = expires_at - time.time()
        if left <= 0:
            self.pop(key)
            return None
        return left

    def get(self, key: str) -> V | None:
        if self.left(key) is None:
            return None
        self.items.move_to_end(key)
        return self.items[key][0]

    def put(self, key: str, value: V, ttl: float) -> bool:
        """Store the value, or remove the key if `ttl` is 0. False if that removed nothing."""
        existed = self.left(key) is not None
        self.pop(key)
        if ttl > 0:
            self.items[key] = value, time.time() + ttl
            self._weight += self._weigh(key, value)
            while self._weight > self._limit:
                self.pop(next(iter(self.items)))
        return existed or ttl > 0


@dataclass
class _LeaseRecord:
    """Who holds a key's lease or, once it was released after a failure, what went wrong."""

    owner: str | None = None
    # When the holder's lease lapses, by `clock()`, which tests do not stop.
    lapses: float = 0.0
    # When the pause after a failure ends, by `time.time()`, which tests can move.
    retry_at: float = 0.0
    failure: Failure | None = None
    failures: int = 0

    def held_for(self) -> float:
        return max(0.0, self.lapses - clock()) if self.owner else 0.0


@dataclass
class _Overlap:
    """A key whose runs may overlap. `redis/lua/claim.lua` says why."""

    spacing: float = 0.0
    last_start: float = -math.inf
    extra_runs: dict[str, float] = field(default_factory=dict)  # when each is given up, by token

    def pause_before_next(self, held_for: float) -> float:
        now = clock()
        self.extra_runs = {token: end for token, end in self.extra_runs.items() if end > now}
        if held_for and 1 + len(self.extra_runs) >= store.MAX_OVERLAPPING:
            return held_for  # the end of a run wakes the waiters
        is_running = held_for or self.extra_runs
        return self.last_start + self.spacing - now if is_running else 0


def _meets(condition: store.Condition, old: bytes | None) -> bool:
    """Whether a write with this condition applies to a key that holds `old`."""
    if isinstance(condition, bytes):
        return fingerprint_of(old) == condition
    return condition in ("always", "absent" if old is None else "present")


class MemoryStore(MemoryPermits, MemoryLedger, MemoryCounts):
    """A whole store for one process.

    It keeps no hand-offs. Those pass a result between processes, and the callers of one process
    already share a run through their flight.
    """

    has_outage = False
    last_change = None

    def __init__(self, max_entries: int, wakeups: Wakeups | None = None) -> None:
        MemoryPermits.__init__(self, wakeups or Wakeups())
        MemoryLedger.__init__(self)
        MemoryCounts.__init__(self)
        self._values: ExpiringMap[bytes] = ExpiringMap(max_entries)
        self._leases: ExpiringMap[_LeaseRecord] = ExpiringMap(max_entries)
        self._overlaps: ExpiringMap[_Overlap] = ExpiringMap(max_entries)
        # Losing a tag's generation only makes its entries miss. So these need a bound, but no
        # expiry.
        self._tags: ExpiringMap[bytes] = ExpiringMap(max_entries * 4)
        self._invalidated: ExpiringMap[Invalidated] = ExpiringMap(max(max_entries, 10_000))
        # For the keys of `watch_builds`: the fingerprint of the last commit, if there was one.
        self._built: ExpiringMap[bytes] = ExpiringMap(max_entries)
        self._locks: ExpiringMap[bytes] = ExpiringMap(max(max_entries, 100_000))

    def check(self, keys: Iterable[str]) -> None:
        pass

    def tag_key(self, tag: str) -> str:
        return tag

    def is_unavailable(self, error: BaseException) -> bool:
        return False

    def listen(self, key: str) -> bool:
        return True

    def forget(self, keys: Iterable[str]) -> None:
        pass

    async def together(self, main: Step[V], /, *others: Step[object]) -> V:
        result = await main(self)
        for step in others:
            await step(self)
        return result

    def keys(self, pattern: str) -> list[str]:
        with self._mutex:
            known = [*self._values.items, *self._locks.items]
            return [
                key for key in known if fnmatchcase(key, pattern) and self._map_of(key).left(key)
            ]

    def _map_of(self, key: str) -> ExpiringMap[bytes]:
        """The map that has this key. Locks and values share their names, as they do in Redis."""
        # Locks have a map of their own, so that a full cache never evicts one.
        return self._locks if self._locks.left(key) else self._values

    async def get(self, key: str, source: store.Source) -> bytes | None:
        with self._mutex:
            return self._map_of(key).get(key)

    async def get_with_clock(self, key: str, source: store.Source) -> Sequence[bytes | None]:
        return await self.get(key, source), None

    async def read(
        self, keys: Sequence[str], tags: Sequence[str], source: store.Source
    ) -> list[bytes | None]:
        with self._mutex:
            return [*map(self._values.get, keys), *map(self._tags.get, tags)]

    async def fingerprints(self, keys: Sequence[str], source: store.Source) -> list[bytes]:
        with self._mutex:
            values = [self._map_of(key).get(key) for key in keys]
        return list(map(fingerprint_of, values))

    async def probe(self, key: str, source: store.Source) -> Probe:
        with self._mutex:
            return Probe(self._map_of(key).left(key), self._values.get(key))

    async def status(self, key: str, waiting: bool) -> Status:
        with self._mutex:
            lease = self._leases.get(key) or _LeaseRecord()
            error = lease.failure.error if lease.failure else None
            return Status(self._values.left(key), lease.held_for(), error)

    async def claim(
        self, terms: Terms, seen: Mapping[str, Seen], obey: store.Obey, overrule: bytes
    ) -> list[Claim]:
        with self._mutex:
            claims = {
                key: self._claim(terms, key, known, obey, overrule) for key, known in seen.items()
            }
            won = [key for key, claim in claims.items() if claim.verdict is Verdict.WON]
            # The caller ends up with both the leases and a permit, or with neither.
            if terms.permit and not won:
                await self.return_permit(terms.permit)
            elif terms.permit and (ask_again := await self.ask_for_permit(terms.permit)):
                claims |= dict.fromkeys(won, Claim(Verdict.QUEUED, ask_again))
                won = []
            for key in won:
                overlap = self._overlaps.get(key)
                if overlap:
                    overlap.last_start = clock()
                if overlap and claims[key].is_extra:
                    overlap.extra_runs[terms.token] = clock() + terms.grace
                    continue
                lease = self._leases.get(key) or _LeaseRecord()
                lease.owner = terms.token
                lease.lapses = clock() + terms.lease
                self._leases.put(key, lease, math.inf)
            return list(claims.values())

    def _claim(
        self, terms: Terms, key: str, seen: Seen, obey: store.Obey, overrule: bytes
    ) -> Claim:
        """The answer to a claim on one key. It does not take the lease yet."""
        if fingerprint_of(self._values.get(key)) != seen.fingerprint:
            return Claim(Verdict.CHANGED)
        lease = self._leases.get(key) or _LeaseRecord()
        held_for = lease.held_for()
        overlap = self._overlaps.get(key)
        if overlap and seen.age is not None and not lease.failures:
            pause = overlap.pause_before_next(held_for)
            if pause > 0:
                # With no hand-offs, those who come during the pause must follow this caller.
                return Claim(Verdict.HELD, pause)
            return Claim(Verdict.WON, overlaps=True, is_extra=held_for > 0)
        if held_for and lease.owner != terms.token:
            return Claim(Verdict.HELD, held_for, lease.failures)
        failure = lease.failure
        left = lease.retry_at - time.time()
        applies = obey == "backoff" or (obey == "error_ttl" and failure and failure.error_ttl)
        if failure and applies and not lease.owner and left > 0 and failure.basis != overrule:
            return Claim(Verdict.BLOCKED, left, lease.failures, failure.error, failure.basis)
        # Report that the old value has no time left: a test may move the clock past it at any
        # moment.
        return Claim(Verdict.WON, 0.0, lease.failures)

    async def allow_overlap(self, key: str, spacing: float, ttl: float) -> None:
        with self._mutex:
            overlap = self._overlaps.get(key) or _Overlap()
            overlap.spacing = spacing
            self._overlaps.put(key, overlap, ttl)

    def _end_extra_runs(self, keys: Iterable[str], token: str) -> None:
        for key in keys:
            overlap = self._overlaps.get(key)
            if overlap and overlap.extra_runs.pop(token, None):
                self.wakeups.wake([key])

    def _owned(self, key: str, token: str) -> _LeaseRecord | None:
        lease = self._leases.get(key)
        return lease if lease and lease.owner == token else None

    def _end_lease(self, key: str) -> None:
        self._leases.pop(key)
        self.wakeups.wake([key])

    async def renew(self, leases: Sequence[tuple[str, Terms]]) -> list[bool]:
        with self._mutex:
            owned = [self._owned(key, terms.token) for key, terms in leases]
            for lease, (_, terms) in zip(owned, leases, strict=True):
                if lease:
                    lease.lapses = clock() + terms.lease
            return list(map(bool, owned))

    async def commit(self, terms: Terms, commits: Sequence[Commit]) -> list[Ending]:
        with self._mutex:
            if terms.permit:
                await self.return_permit(terms.permit)
            self._end_extra_runs((commit.key for commit in commits), terms.token)
            return [Ending(self._commit(terms.token, commit), False) for commit in commits]

    def _commit(self, token: str, commit: Commit) -> bool:
        if not self._owned(commit.key, token):
            return False
        self._end_lease(commit.key)
        # Write only over the value that the build set out to replace, or where that has gone.
        if fingerprint_of(self._values.get(commit.key)) not in (commit.replaces, b""):
            return False
        self._values.put(commit.key, commit.raw, commit.ttl)
        watched_for = self._built.left(commit.key)
        if watched_for:
            self._built.put(commit.key, fingerprint_of(commit.raw), watched_for)
        return True

    async def release(
        self, terms: Terms, keys: Sequence[str], failure: Failure | None
    ) -> list[Ending]:
        with self._mutex:
            if terms.permit:
                await self.return_permit(terms.permit)
            self._end_extra_runs(keys, terms.token)
            leases = [self._owned(key, terms.token) for key in keys]
            for key, lease in zip(keys, leases, strict=True):
                if lease:
                    self._end_lease(key)
                    if failure:
                        self._record(key, failure, lease.failures + failure.counts_as)
        return [Ending(lease is not None, False) for lease in leases]

    def _record(self, key: str, failure: Failure, failures: int) -> None:
        """Remember a failure for its `error_ttl` or, if it has none, for a backoff that doubles."""
        pause = kept = failure.error_ttl
        if not pause:
            pause = min(store.FIRST_BACKOFF * 2 ** min(failures - 1, 20), store.LONGEST_BACKOFF)
            # A backoff matters only while there is a stale value to refresh.
            kept = min(pause + store.FAILURE_MEMORY, self._values.left(key) or 0)
            kept = max(kept, failure.counts_for)
        record = _LeaseRecord(retry_at=time.time() + pause, failure=failure, failures=failures)
        self._leases.put(key, record, kept)

    async def write(
        self, values: Mapping[str, bytes], ttl: float | None, condition: store.Condition = "always"
    ) -> int:
        written = 0
        with self._mutex:
            for key, value in values.items():
                items = self._map_of(key)
                old = items.get(key)
                if _meets(condition, old):
                    kept_for = (items.left(key) or 0) if ttl is None else ttl
                    written += items.put(key, value, kept_for)
                    self._end_lease(key)
        return written

    async def revoke(self, keys: Sequence[str]) -> None:
        with self._mutex:
            for key in keys:
                self._end_lease(key)

    async def watch_builds(self, keys: Sequence[str], ttl: float) -> None:
        with self._mutex:
            for key in keys:
                self._built.put(key, self._built.get(key) or b"", ttl)

    async def remove_built(self, keys: Sequence[str]) -> None:
        with self._mutex:
            for key in keys:
                fingerprint = fingerprint_of(self._values.get(key))
                if fingerprint.endswith(MAGIC) or fingerprint == self._built.get(key):
                    self._values.pop(key)
                self._end_lease(key)

    async def remove_matching(self, pattern: str, batch: int) -> int:
        with self._mutex:
            await self.revoke([key for key in self._leases.items if fnmatchcase(key, pattern)])
            return await self.write(dict.fromkeys(self.keys(pattern), b""), 0)

    async def clear(self) -> None:
        with self._mutex:
            for table in (self._values, self._leases, self._tags, self._locks):
                table.clear()
        self._clear_counts()
        self.wakeups.wake_all()

    async def increment(self, key: str, delta: int, create: bool) -> int | None:
        with self._mutex:
            raw = self._values.get(key)
            if raw is None and not create:
                return None
            try:
                total = int(raw or 0) + delta
            except ValueError as error:
                raise store.NotAnInteger from error
            if not isinstance(total, int):
                raise store.NotAnInteger
            self._values.put(key, b"%d" % total, self._values.left(key) or math.inf)
            return total

    async def expire(self, key: str, ttl: float) -> bool:
        with self._mutex:
            items = self._map_of(key)
            raw = items.get(key)
            return raw is not None and items.put(key, raw, ttl)

    async def pin_tags(self, tags: Sequence[str], ttl: float) -> list[bytes]:
        with self._mutex:
            generations = [self._tags.get(tag) or new_generation() for tag in tags]
            for tag, generation in zip(tags, generations, strict=True):
                self._tags.put(tag, generation, math.inf)
            return generations

    async def settle_tags(
        self, tags: Mapping[str, bytes], pinned: Iterable[str], ttl: float
    ) -> list[bytes | None]:
        return await self.read((), list(tags), "primary")

    async def invalidate_tags(self, tags: Sequence[str], soft: bool) -> None:
        with self._mutex:
            for tag, last in zip(tags, await self.last_invalidated(tags), strict=True):
                latest = Invalidated(last.hard if soft else clock(), clock())
                self._invalidated.put(tag, latest, math.inf)
                self._replace_generation(tag, soft)

    async def invalidate_tags_starting_with(
        self, prefixes: tuple[str, ...], soft: bool, only: TagFilter = bool
    ) -> None:
        with self._mutex:
            for tag in [tag for tag in self._tags.items if tag.startswith(prefixes) and only(tag)]:
                self._replace_generation(tag, soft)

    def _replace_generation(self, tag: str, soft: bool) -> None:
        """A soft invalidation renews the soft half of the generation. A hard one removes it all."""
        if generation := self._tags.get(tag):
            self._tags.put(tag, generation[HARD] + new_generation()[SOFT], math.inf if soft else 0)

    async def last_invalidated(self, tags: Sequence[str]) -> list[Invalidated]:
        with self._mutex:
            return [self._invalidated.get(t) or Invalidated(-math.inf, -math.inf) for t in tags]

    async def lock(self, key: str, token: bytes, ttl: float, unique: bool) -> bool:
        with self._mutex:
            return self._map_of(key).get(key) is None and self._locks.put(key, token, ttl)

    async def unlock(self, key: str, token: bytes | None) -> bool:
        with self._mutex:
            owner = self._locks.get(key)
            if owner is None or token not in (None, owner):
                return False
            self._locks.pop(key)
        self.wakeups.wake([key])
        return True

    async def extend_lock(self, key: str, token: bytes, ttl: float, replace: bool) -> bool:
        with self._mutex:
            left = self._locks.left(key)
            if left is None or left == math.inf or self._locks.get(key) != token:
                return False
            return self._locks.put(key, token, (ttl or left) if replace else left + ttl)
