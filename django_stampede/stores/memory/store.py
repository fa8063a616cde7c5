"""The Store protocol in this process's memory. Each method mirrors the script of its name."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from django_stampede.core import store
from django_stampede.core.entry import HARD, SOFT, fingerprint_of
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
    Terms,
    Verdict,
)
from django_stampede.core.tags import new_generation
from django_stampede.runtime.primitives import Wakeups, clock
from django_stampede.stores.memory.bookkeeping import MemoryCounts, MemoryLedger, MemoryPermits

V = TypeVar("V")


class ExpiringMap(Generic[V]):
    """An LRU map with expiry by `time.time()`, so that freezegun moves it."""

    def __init__(self, limit: float, weigh: Callable[[str, V], int] = lambda *_: 1) -> None:
        self.items: OrderedDict[str, tuple[V, float]] = OrderedDict()
        self._limit, self._weigh, self._weight = limit, weigh, 0

    def pop(self, key: str) -> None:
        if item := self.items.pop(key, None):
            self._weight -= self._weigh(key, item[0])

    def clear(self) -> None:
        self.items.clear()
        self._weight = 0

    def left(self, key: str) -> float | None:
        if key not in self.items:
            return None
        if (left := self.items[key][1] - time.time()) <= 0:
            self.pop(key)
            return None
        return left

    def get(self, key: str) -> V | None:
        if self.left(key) is None:
            return None
        self.items.move_to_end(key)
        return self.items[key][0]

    def put(self, key: str, value: V, ttl: float) -> bool:
        """False where a ttl of 0 found nothing to remove."""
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
    owner: str | None = None
    # A holder's lease runs on the deadline clock. A backoff runs on the one that tests move.
    lapses: float = 0.0
    retry_at: float = 0.0
    failure: Failure | None = None
    failures: int = 0

    def held_for(self) -> float:
        return max(0.0, self.lapses - clock()) if self.owner else 0.0


class MemoryStore(MemoryPermits, MemoryLedger, MemoryCounts):
    """It serves one process, whose callers share runs through flights, so it has no hand-offs."""

    has_outage = False
    last_change = None

    def __init__(self, max_entries: int, wakeups: Wakeups | None = None) -> None:
        MemoryPermits.__init__(self, wakeups or Wakeups())
        MemoryLedger.__init__(self)
        MemoryCounts.__init__(self)
        self._values: ExpiringMap[bytes] = ExpiringMap(max_entries)
        self._leases: ExpiringMap[_LeaseRecord] = ExpiringMap(max_entries)
        # A missing generation is safe, so these need no expiry of their own: the bound will do.
        self._tags: ExpiringMap[bytes] = ExpiringMap(max_entries * 4)
        self._invalidated: ExpiringMap[Invalidated] = ExpiringMap(max(max_entries, 10_000))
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
        # Locks share the values' names, as in Redis, but are not evicted with them.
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
                k: self._claim(terms, k, s.fingerprint, obey, overrule) for k, s in seen.items()
            }
            won = [key for key, claim in claims.items() if claim.verdict is Verdict.WON]
            if terms.permit and not won:
                await self.return_permit(terms.permit)
            elif terms.permit and (ask_again := await self.ask_for_permit(terms.permit)):
                claims |= dict.fromkeys(won, Claim(Verdict.QUEUED, ask_again))
                won = []
            for key in won:
                lease = self._leases.get(key) or _LeaseRecord()
                lease.owner, lease.lapses = terms.token, clock() + terms.lease
                self._leases.put(key, lease, math.inf)
            return list(claims.values())

    def _claim(
        self, terms: Terms, key: str, fingerprint: bytes, obey: store.Obey, overrule: bytes
    ) -> Claim:
        if fingerprint_of(self._values.get(key)) != fingerprint:
            return Claim(Verdict.CHANGED)
        lease = self._leases.get(key) or _LeaseRecord()
        if (left := lease.held_for()) and lease.owner != terms.token:
            return Claim(Verdict.HELD, left, lease.failures)
        failure, left = lease.failure, lease.retry_at - time.time()
        applies = obey == "backoff" or (obey == "error_ttl" and failure and failure.error_ttl)
        if failure and applies and not lease.owner and left > 0 and failure.basis != overrule:
            return Claim(Verdict.BLOCKED, left, lease.failures, failure.error, failure.basis)
        # A test's clock may jump, so the old value may expire at any moment.
        return Claim(Verdict.WON, 0.0, lease.failures)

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
            return [Ending(self._commit(terms.token, commit), False) for commit in commits]

    def _commit(self, token: str, commit: Commit) -> bool:
        if not self._owned(commit.key, token):
            return False
        self._end_lease(commit.key)
        if fingerprint_of(self._values.get(commit.key)) not in (commit.replaces, b""):
            return False
        self._values.put(commit.key, commit.raw, commit.ttl)
        return True

    async def release(
        self, terms: Terms, keys: Sequence[str], failure: Failure | None
    ) -> list[Ending]:
        with self._mutex:
            if terms.permit:
                await self.return_permit(terms.permit)
            leases = [self._owned(key, terms.token) for key in keys]
            for key, lease in zip(keys, leases, strict=True):
                if lease:
                    self._end_lease(key)
                    if failure:
                        self._record(key, failure, lease.failures + 1)
        return [Ending(lease is not None, False) for lease in leases]

    def _record(self, key: str, failure: Failure, failures: int) -> None:
        pause = kept = failure.error_ttl
        if not pause:
            pause = min(store.FIRST_BACKOFF * 2 ** min(failures - 1, 20), store.LONGEST_BACKOFF)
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
                holder = self._map_of(key)
                old = holder.get(key)
                state = "absent" if old is None else "present"
                if (
                    fingerprint_of(old) == condition
                    if isinstance(condition, bytes)
                    else condition in ("always", state)
                ):
                    written += holder.put(key, value, holder.left(key) or 0 if ttl is None else ttl)
                    self._end_lease(key)
        return written

    async def revoke(self, keys: Sequence[str]) -> None:
        with self._mutex:
            for key in keys:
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
            if (raw := self._values.get(key)) is None and not create:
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
            holder = self._map_of(key)
            return (raw := holder.get(key)) is not None and holder.put(key, raw, ttl)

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

    async def invalidate_tags_starting_with(self, prefixes: tuple[str, ...], soft: bool) -> None:
        with self._mutex:
            for tag in [tag for tag in self._tags.items if tag.startswith(prefixes)]:
                self._replace_generation(tag, soft)

    def _replace_generation(self, tag: str, soft: bool) -> None:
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
            if (holder := self._locks.get(key)) is None or token not in (None, holder):
                return False
            self._locks.put(key, holder, 0)
        self.wakeups.wake([key])
        return True

    async def extend_lock(self, key: str, token: bytes, ttl: float, replace: bool) -> bool:
        with self._mutex:
            left = self._locks.left(key)
            if left is None or left == math.inf or self._locks.get(key) != token:
                return False
            return self._locks.put(key, token, (ttl or left) if replace else left + ttl)
