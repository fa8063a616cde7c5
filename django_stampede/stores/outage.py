"""The fallback stores, which a process uses for as long as Redis is away."""

import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from redis import exceptions

from django_stampede.core import store
from django_stampede.core.entry import GENERATION_SIZE, Entry
from django_stampede.core.store import Commit, Ending, Failure, Step, Store, Terms
from django_stampede.runtime.executors import drive
from django_stampede.runtime.primitives import ITEM_OVERHEAD, Wakeups
from django_stampede.runtime.retrying import RetrySet
from django_stampede.stores.memory.store import ExpiringMap, MemoryStore
from django_stampede.stores.redis.errors import ERRORS
from django_stampede.stores.redis.store import RedisStore

MAX_KEYS = 100_000
logger = logging.getLogger("django_stampede")
T = TypeVar("T")
V = TypeVar("V")
MAX_BACKLOG = 100_000
RETRY_INTERVAL = 0.1
# A long backlog is tried less often, as each try looks at all of it.
CHECKED_PER_SECOND = 20_000
StoreChange = Callable[[Store], Awaitable[T]]


class LeaseOnlyStore(MemoryStore):
    """For ON_OUTAGE "compute": leases, so that runs go one at a time, and nothing is stored."""

    def __init__(self, wakeups: Wakeups) -> None:
        super().__init__(MAX_KEYS, wakeups)

    async def commit(self, terms: Terms, commits: Sequence[Commit]) -> list[Ending]:
        return await self.release(terms, [commit.key for commit in commits], None)

    async def release(
        self, terms: Terms, keys: Sequence[str], failure: Failure | None
    ) -> list[Ending]:
        await super().release(terms, keys, failure if failure and failure.counts_for else None)
        # No invalidation reaches this store, so it confirms nothing to a late follower.
        return [Ending(False, False)] * len(keys)


class OutageMemory(MemoryStore):
    """For ON_OUTAGE "memory": bounded in bytes, and in how long it keeps anything."""

    def __init__(self, wakeups: Wakeups, max_bytes: int, longest: float) -> None:
        super().__init__(MAX_KEYS, wakeups)
        self._values = ExpiringMap(max_bytes, lambda key, raw: len(key) + len(raw) + ITEM_OVERHEAD)
        self._longest = longest
        self.is_on = False

    def start_with(
        self, values: Iterable[tuple[str, bytes, float]], tags: Mapping[str, bytes], age: float
    ) -> None:
        """Take copies, each with its ttl, as if they had been stored `age` seconds ago."""
        with self._mutex:
            for key, raw, ttl in values:
                self._values.put(key, *self._shortened(raw, ttl, age))
            for tag, raw in tags.items():
                self._tags.put(tag, raw[:GENERATION_SIZE], math.inf)

    async def commit(self, terms: Terms, commits: Sequence[Commit]) -> list[Ending]:
        # Race: the outage is over, so no invalidation reaches a caller who is still here.
        if not self.is_on:
            return await self.release(terms, [commit.key for commit in commits], None)
        shortened = (self._shortened(commit.raw, commit.ttl) for commit in commits)
        pairs = zip(commits, shortened, strict=True)
        return await super().commit(terms, [c._replace(raw=r, ttl=ttl) for c, (r, ttl) in pairs])

    async def release(
        self, terms: Terms, keys: Sequence[str], failure: Failure | None
    ) -> list[Ending]:
        endings = await super().release(terms, keys, failure)
        return endings if self.is_on else [Ending(False, False)] * len(keys)

    async def write(
        self, values: Mapping[str, bytes], ttl: float | None, condition: store.Condition = "always"
    ) -> int:
        if not ttl:
            return await super().write(values, ttl, condition)
        written = 0
        for key, raw in values.items():
            raw, shorter = self._shortened(raw, ttl)
            written += await super().write({key: raw}, shorter, condition)
        return written

    def _shortened(self, raw: bytes, ttl: float, age: float = 0) -> tuple[bytes, float]:
        """Fresh for the limit at most, and then for its own stale window, up to the limit again."""
        entry, now = Entry(raw), time.time()
        fresh_for, limit = min(entry.fresh_until - now, ttl), self._longest - age
        stale_for = min(ttl - fresh_for, self._longest) if fresh_for < ttl else 0
        if fresh_for <= limit:
            return raw, min(ttl, max(fresh_for, -age) + stale_for if fresh_for > 0 else limit)
        if stale_for > 0.1:  # less is only the time that it took to store it
            return entry.fresh_only_until(now + limit).raw, limit + stale_for
        return raw, limit


class Removal(NamedTuple):
    """A key or a tag to remove from Redis."""

    name: str
    is_tag: bool


def _removals(keys: Iterable[str], tags: Iterable[str] = ()) -> list[Removal]:
    return [*(Removal(key, False) for key in keys), *(Removal(tag, True) for tag in tags)]


class Outage(RetrySet[Removal]):
    """One process's state from when a call first falls back until Redis has caught up."""

    def __init__(self, server: Any, memory: OutageMemory) -> None:
        super().__init__("backlog")
        self.memory = memory
        self._server: RedisStore = server
        self._sending_all = threading.Lock()

    def check(self, keys: Iterable[str], tags: Iterable[str]) -> None:
        self._server.check([*keys, *map(self._server.tag_key, tags)])

    def begin(self, keys: Iterable[str] = (), tags: Iterable[str] = ()) -> None:
        removals = _removals(keys, tags)
        with self._lock:
            if len(self.backlog) + sum(r not in self.backlog for r in removals) > MAX_BACKLOG:
                raise exceptions.ConnectionError(
                    f"Redis is away, and {MAX_BACKLOG:,} invalidations are already waiting for it."
                )
            if not self.memory.is_on:
                self._start_retrying()
                drive(self.memory.clear())
                for values, generations, age in self._server.local_copies():
                    self.memory.start_with(values, generations, age)
                self.memory.is_on = True
            self._add(removals)

    def apply(self, change: Callable[[Store], Any]) -> None:
        # Race: the memory is being filled with a copy of what this change removes.
        with self._lock:
            if self.memory.is_on:
                drive(change(self.memory))

    async def catch_up(self, server: Store, keys: Iterable[str], tags: Iterable[str] = ()) -> None:
        """Before a command. Only the removals that concern it must get through."""
        if not server.has_outage:
            await self._send_all(server)
        await self._send(server, _removals(keys, tags))

    async def _send_all(self, server: Store) -> None:
        if self._sending_all.acquire(blocking=False):
            try:
                with suppress(*ERRORS):
                    await self._send(server, filter(self._can_arrive, self.backlog.copy()))
            finally:
                self._sending_all.release()

    def _can_arrive(self, removal: Removal) -> bool:
        with suppress(*ERRORS):
            self.check(*(([], [removal.name]) if removal.is_tag else ([removal.name], [])))
            return True
        return False

    async def _send(self, server: Store, wanted: Iterable[Removal]) -> None:
        with self._sending(wanted) as removals:
            keys = {name: b"" for name, is_tag in removals if not is_tag}
            tags = [name for name, is_tag in removals if is_tag]
            if keys:
                await server.write(keys, 0)
            if tags:
                await server.invalidate_tags(tags, soft=False)

    def _attempt(self) -> bool:
        server = self._server
        drive(self._send_all(server))
        if server.has_outage:
            return False
        # An empty backlog sends nothing, so only a read shows that Redis answers again.
        drive(server.get(server.permit_key(), "primary"))
        return True

    def _pause(self, attempts: int) -> float:
        return RETRY_INTERVAL + len(self.backlog) / CHECKED_PER_SECOND

    def _caught_up(self) -> None:
        # Other processes can invalidate again, and the memory would never hear of it.
        self.memory.is_on = False
        drive(self.memory.clear())

    def flush(self) -> None:
        drive(self._send_all(self._server))
        if self.backlog:
            logger.error("%d invalidations never reached Redis.", len(self.backlog))


class OutageAwareStore:
    """A Redis store that sends the backlog first, and repeats each change in the memory."""

    def __init__(self, server: Store, outage: Outage) -> None:
        self._server, self._outage = server, outage
        self.check = server.check

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    async def together(self, main: Step[T], /, *others: Step[object]) -> T:
        def mirrored(step: Step[V]) -> Step[V]:
            return lambda server: step(OutageAwareStore(server, self._outage))

        return await self._server.together(mirrored(main), *map(mirrored, others))

    async def get(self, key: str, source: store.Source) -> bytes | None:
        if self._outage.backlog:
            await self._outage.catch_up(self._server, [key])
        return await self._server.get(key, source)

    async def get_with_clock(self, key: str, source: store.Source) -> Sequence[bytes | None]:
        if self._outage.backlog:
            await self._outage.catch_up(self._server, [key])
        return await self._server.get_with_clock(key, source)

    async def read(
        self, keys: Sequence[str], tags: Sequence[str], source: store.Source
    ) -> list[bytes | None]:
        if self._outage.backlog:
            await self._outage.catch_up(self._server, keys, tags)
        return await self._server.read(keys, tags, source)

    async def probe(self, key: str, source: store.Source) -> store.Probe:
        if self._outage.backlog:
            await self._outage.catch_up(self._server, [key])
        return await self._server.probe(key, source)

    async def claim(
        self, terms: Terms, seen: Mapping[str, store.Seen], obey: store.Obey, overrule: bytes
    ) -> list[store.Claim]:
        if self._outage.backlog:
            await self._outage.catch_up(self._server, seen)
        return await self._server.claim(terms, seen, obey, overrule)

    async def commit(self, terms: Terms, commits: Sequence[Commit]) -> list[Ending]:
        return await self._write([c.key for c in commits], lambda s: s.commit(terms, commits))

    async def settle_tags(
        self, tags: Mapping[str, bytes], pinned: Iterable[str], ttl: float
    ) -> list[bytes | None]:
        # Race: it travels beside a commit, so it would overtake the removals that go before that.
        if self._outage.backlog:
            await self._outage.catch_up(self._server, (), tags)
        return await self._server.settle_tags(tags, pinned, ttl)

    async def write(
        self, values: Mapping[str, bytes], ttl: float | None, condition: store.Condition = "always"
    ) -> int:
        return await self._write(values, lambda s: s.write(values, ttl, condition))

    async def increment(self, key: str, delta: int, create: bool) -> int | None:
        return await self._write([key], lambda s: s.increment(key, delta, create))

    async def expire(self, key: str, ttl: float) -> bool:
        return await self._write([key], lambda s: s.expire(key, ttl))

    async def revoke(self, keys: Sequence[str]) -> None:
        await self._change(lambda s: s.revoke(keys), keys)

    async def remove_matching(self, pattern: str, batch: int) -> int:
        return await self._change(lambda s: s.remove_matching(pattern, batch))

    async def clear(self) -> None:
        await self._change(lambda s: s.clear())

    async def invalidate_tags(self, tags: Sequence[str], soft: bool) -> None:
        await self._change(lambda s: s.invalidate_tags(tags, soft))

    async def invalidate_tags_starting_with(self, prefixes: tuple[str, ...], soft: bool) -> None:
        await self._change(lambda s: s.invalidate_tags_starting_with(prefixes, soft))

    def forget(self, keys: Iterable[str]) -> None:
        self._server.forget(listed := list(keys))
        self._outage.apply(_removing(listed))

    async def _write(self, keys: Collection[str], change: StoreChange[T]) -> T:
        return await self._change(change, keys, _removing(keys))

    async def _change(
        self,
        change: StoreChange[T],
        keys: Iterable[str] = (),
        in_memory: StoreChange[object] | None = None,
    ) -> T:
        try:
            if self._outage.backlog:  # or a removal from earlier would undo this write
                await self._outage.catch_up(self._server, keys)
            return await change(self._server)
        except Exception as error:
            if self._server.is_unavailable(error):
                self._outage.begin()  # now, or local copies would later bring the old value back
            raise
        finally:
            self._outage.apply(in_memory or change)


def _removing(keys: Iterable[str]) -> StoreChange[int]:
    return lambda memory: memory.write(dict.fromkeys(keys, b""), 0)
