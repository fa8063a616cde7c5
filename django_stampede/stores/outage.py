"""What a process does while it cannot reach Redis.

A call that finds Redis away moves to a fallback store in this process. ON_OUTAGE says which:

- "compute" uses `LeaseOnlyStore`. Callbacks run one at a time for each key, and nothing is kept.
- "memory" uses `OutageMemory`, which keeps values for a short time.

With either, Redis must learn of this process's changes, and so must the memory if there is one:

1. `Outage.begin` turns the memory on, and fills it from the LOCAL tier.
2. A change that Redis cannot take is made in the memory. Its keys and tags join the backlog, as
   removals: by the time that Redis is back, another process may have a newer value.
3. `OutageAwareStore` stands before Redis. It sends a key's pending removal before any command on
   that key, and repeats each change in the memory.
4. A thread keeps sending the backlog. Once that is empty and Redis answers, the memory is cleared.
"""

import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeVar

from redis import exceptions

from django_stampede.core import store
from django_stampede.core.entry import GENERATION_SIZE, Entry
from django_stampede.core.store import Commit, Ending, Failure, Step, Store, TagFilter, Terms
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
# Each attempt looks at the whole backlog, so the pause grows by a second for this many items.
CHECKED_PER_SECOND = 20_000
_FREQUENT = "get", "get_with_clock", "read", "probe", "write", "increment", "expire"
Read = Coroutine[Any, Any, T]
StoreChange = Callable[[Store], Awaitable[T]]


class LeaseOnlyStore(MemoryStore):
    """For ON_OUTAGE "compute": it gives out leases, so runs take turns, and stores nothing."""

    def __init__(self, wakeups: Wakeups) -> None:
        super().__init__(MAX_KEYS, wakeups)

    async def commit(self, terms: Terms, commits: Sequence[Commit]) -> list[Ending]:
        return await self.release(terms, [commit.key for commit in commits], None)

    async def release(
        self, terms: Terms, keys: Sequence[str], failure: Failure | None
    ) -> list[Ending]:
        # With no stale value to refresh, a failure is worth keeping only if it asks to be counted.
        await super().release(terms, keys, failure if failure and failure.counts_for else None)
        # Invalidations never reach this store, so it cannot tell whether the result is still good.
        # Report the lease as lost: a caller who arrived during the run then builds again.
        return [Ending(False, False)] * len(keys)

    async def write(
        self, values: Mapping[str, bytes], ttl: float | None, condition: store.Condition = "always"
    ) -> int:
        return await super().write(values, 0, condition)


class OutageMemory(MemoryStore):
    """For ON_OUTAGE "memory": a store that is bounded in bytes, and keeps nothing for long.

    Other processes' invalidations cannot reach it. So `longest`, which is OUTAGE_TTL, limits how
    old an answer can be.
    """

    def __init__(self, wakeups: Wakeups, max_bytes: int, longest: float) -> None:
        super().__init__(MAX_KEYS, wakeups)
        self._values = ExpiringMap(max_bytes, lambda key, raw: len(key) + len(raw) + ITEM_OVERHEAD)
        self._longest = longest
        # True from the first call that falls back until Redis has caught up.
        self.is_on = False

    def start_with(
        self, values: Iterable[tuple[str, bytes, float]], tags: Mapping[str, bytes], age: float
    ) -> None:
        """Take over the LOCAL tier's values, with their ttls, as if stored `age` seconds ago."""
        with self._mutex:
            for key, raw, ttl in values:
                self._values.put(key, *self._shortened(raw, ttl, age))
            for tag, raw in tags.items():
                self._tags.put(tag, raw[:GENERATION_SIZE], math.inf)

    async def commit(self, terms: Terms, commits: Sequence[Commit]) -> list[Ending]:
        # Race: a caller is still building on this store when the retry thread ends the outage.
        # Invalidations no longer reach the memory, so a commit here would vouch for a result that
        # may be old. So treat the lease as lost.
        # Test: test_a_caller_who_stays_behind_after_the_outage_confirms_nothing
        if not self.is_on:
            return await self.release(terms, [commit.key for commit in commits], None)
        shortened = []
        for commit in commits:
            raw, ttl = self._shortened(commit.raw, commit.ttl)
            shortened.append(commit._replace(raw=raw, ttl=ttl))
        return await super().commit(terms, shortened)

    async def release(
        self, terms: Terms, keys: Sequence[str], failure: Failure | None
    ) -> list[Ending]:
        endings = await super().release(terms, keys, failure)
        # After the outage no invalidation reaches this store, so it cannot vouch for the lease.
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
        """An entry's bytes and ttl, cut to what may be kept during an outage.

        It stays fresh for OUTAGE_TTL at most, less its `age`. An entry that has a stale window
        keeps that afterwards, again for OUTAGE_TTL at most.
        """
        entry = Entry(raw)
        now = time.time()
        fresh_for = min(entry.fresh_until - now, ttl)
        limit = self._longest - age
        stale_for = min(ttl - fresh_for, self._longest) if fresh_for < ttl else 0
        if fresh_for <= limit:
            return raw, min(ttl, max(fresh_for, -age) + stale_for if fresh_for > 0 else limit)
        # A shorter window is not a real one: it is only the time that storing the entry took.
        if stale_for > 0.1:
            return entry.fresh_only_until(now + limit).raw, limit + stale_for
        return raw, limit


class Removal(NamedTuple):
    """A key or a tag to remove from Redis, or all the tags that start with a prefix."""

    name: str
    kind: Literal["key", "tag", "prefix"]


def _removals(keys: Iterable[str], tags: Iterable[str] = ()) -> list[Removal]:
    return [*(Removal(key, "key") for key in keys), *(Removal(tag, "tag") for tag in tags)]


class Outage(RetrySet[Removal]):
    """One cache's backlog of removals, and the switch that turns its memory on and off.

    An outage lasts from the first call that falls back until Redis has taken the whole backlog.
    """

    def __init__(self, server: Any, memory: OutageMemory | None) -> None:
        super().__init__("backlog")
        self.memory = memory
        self._server: RedisStore = server
        self._sending_all = threading.Lock()
        self._guards: list[OutageAwareStore] = []

    def guard(self, server: Store) -> Store:
        """The store to use in place of this one."""
        guard = OutageAwareStore(server, self)
        if self.memory is None:
            self._guards.append(guard)
            guard.stand_aside()
        return guard

    def check(self, keys: Iterable[str], tags: Iterable[str]) -> None:
        """Raise at once if the server of any of these keys or tags is known to be down."""
        self._server.check([*keys, *map(self._server.tag_key, tags)])

    def begin(
        self, keys: Iterable[str] = (), tags: Iterable[str] = (), prefixes: Iterable[str] = ()
    ) -> None:
        """Turn the memory on, if it is off, and add these removals to the backlog."""
        removals = [*_removals(keys, tags), *(Removal(each, "prefix") for each in prefixes)]
        with self._lock:
            new = sum(removal not in self.backlog for removal in removals)
            if len(self.backlog) + new > MAX_BACKLOG:
                raise exceptions.ConnectionError(
                    f"Redis is away, and {MAX_BACKLOG:,} invalidations are already waiting for it."
                )
            if removals or self.memory:
                self._start_retrying()
            if self.memory and not self.memory.is_on:
                drive(self.memory.clear())
                for values, generations, age in self._server.local_copies():
                    self.memory.start_with(values, generations, age)
                self.memory.is_on = True
            if removals:
                for guard in self._guards:
                    guard.step_in()
            self._add(removals)

    def apply(self, change: Callable[[Store], Any]) -> None:
        """Make a change in the memory too, if that is on."""
        # Race: one caller is filling the memory from the LOCAL tier, in `begin`, while another
        # deletes a key. The delete would find the memory still off, and the old copy would then be
        # served. So wait for the filling to end.
        # Test: test_a_delete_waits_for_the_memory_to_be_filled
        if self.memory is None:
            return
        with self._lock:
            if self.memory.is_on:
                drive(change(self.memory))

    async def catch_up(self, server: Store, keys: Iterable[str], tags: Iterable[str] = ()) -> None:
        """Send the backlog before a command on these keys and tags.

        If their own removals cannot be sent, this raises, as the command would see or keep an old
        value. The rest of the backlog may be for a shard that is still down, and can wait.
        """
        if not server.has_outage:
            await self._send_all(server)
        await self._send(server, _removals(keys, tags))

    async def _send_all(self, server: Store) -> None:
        """Send all that can arrive, and raise no Redis error. One caller at a time does this."""
        if self._sending_all.acquire(blocking=False):
            try:
                with suppress(*ERRORS):
                    await self._send(server, filter(self._can_arrive, self.backlog.copy()))
            finally:
                self._sending_all.release()

    def _can_arrive(self, removal: Removal) -> bool:
        """Whether the removal's server is up, as far as this process knows."""
        with suppress(*ERRORS):
            if removal.kind == "prefix":  # its tags may be on any server
                return not self._server.has_outage
            if removal.kind == "tag":
                self.check(keys=[], tags=[removal.name])
            else:
                self.check(keys=[removal.name], tags=[])
            return True
        return False

    async def _send(self, server: Store, wanted: Iterable[Removal]) -> None:
        with self._sending(wanted) as removals:
            keys = {name: b"" for name, kind in removals if kind == "key"}
            tags = [name for name, kind in removals if kind == "tag"]
            prefixes = tuple(name for name, kind in removals if kind == "prefix")
            if keys:
                await server.write(keys, 0)
            if tags:
                await server.invalidate_tags(tags, soft=False)
            if prefixes:
                await server.invalidate_tags_starting_with(prefixes, soft=False)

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
        for guard in self._guards:
            guard.stand_aside()
        # Other processes can invalidate again, and the memory would never hear of it.
        if self.memory:
            self.memory.is_on = False
            drive(self.memory.clear())

    def flush(self) -> None:
        """Make a last attempt, as the process exits."""
        drive(self._send_all(self._server))
        if self.backlog:
            logger.error("%d invalidations never reached Redis.", len(self.backlog))


class OutageAwareStore:
    """A Redis store that sends the backlog first, and repeats each change in the memory.

    Methods that neither read nor change a value or a tag go straight to the Redis store. Each of
    the others tests for a backlog itself, so that an ordinary hit pays for no extra call.
    """

    def __init__(self, server: Store, outage: Outage) -> None:
        self._server = server
        self._outage = outage
        self.check = server.check

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    def stand_aside(self) -> None:
        """With no memory and no backlog it has nothing to do, and must cost a hit nothing."""
        vars(self).update((name, getattr(self._server, name)) for name in _FREQUENT)

    def step_in(self) -> None:
        for name in _FREQUENT:
            vars(self).pop(name, None)

    @property
    def last_change(self) -> object:
        return self._server.last_change  # hits ask, and `__getattr__` is slow

    async def together(self, main: Step[T], /, *others: Step[object]) -> T:
        aware = self._outage_aware
        return await self._server.together(aware(main), *map(aware, others))

    def _outage_aware(self, step: Step[V]) -> Step[V]:
        return lambda server: step(OutageAwareStore(server, self._outage))

    # A hit takes one of these three. They return the server's own coroutine, which is quicker.

    def get(self, key: str, source: store.Source) -> Read[bytes | None]:
        if self._outage.backlog:
            return self._after_backlog(lambda s: s.get(key, source), [key])
        return self._server.get(key, source)

    def get_with_clock(self, key: str, source: store.Source) -> Read[Sequence[bytes | None]]:
        if self._outage.backlog:
            return self._after_backlog(lambda s: s.get_with_clock(key, source), [key])
        return self._server.get_with_clock(key, source)

    def read(
        self, keys: Sequence[str], tags: Sequence[str], source: store.Source
    ) -> Read[list[bytes | None]]:
        if self._outage.backlog:
            return self._after_backlog(lambda s: s.read(keys, tags, source), keys, tags)
        return self._server.read(keys, tags, source)

    async def _after_backlog(
        self, read: Step[T], keys: Sequence[str], tags: Sequence[str] = ()
    ) -> T:
        await self._outage.catch_up(self._server, keys, tags)
        return await read(self._server)

    async def fingerprints(self, keys: Sequence[str], source: store.Source) -> list[bytes]:
        if self._outage.backlog:
            await self._outage.catch_up(self._server, keys)
        return await self._server.fingerprints(keys, source)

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
        # Race: a build checks its tags in the same round trip as its commit, while another caller's
        # invalidation of them is still in the backlog. The commit sends the backlog first, but this
        # check would overtake that, and find the old generations. So it waits too.
        # Test: test_who_came_after_an_invalidation_does_not_take_its_result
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

    async def remove_built(self, keys: Sequence[str]) -> None:
        await self._write(keys, lambda s: s.remove_built(keys))

    async def remove_matching(self, pattern: str, batch: int) -> int:
        return await self._change(lambda s: s.remove_matching(pattern, batch))

    async def clear(self) -> None:
        await self._change(lambda s: s.clear())

    async def invalidate_tags(self, tags: Sequence[str], soft: bool) -> None:
        await self._change(lambda s: s.invalidate_tags(tags, soft))

    async def invalidate_tags_starting_with(
        self, prefixes: tuple[str, ...], soft: bool, only: TagFilter = bool
    ) -> None:
        await self._change(lambda s: s.invalidate_tags_starting_with(prefixes, soft, only))

    def forget(self, keys: Iterable[str]) -> None:
        listed = list(keys)
        self._server.forget(listed)
        self._outage.apply(_removing(listed))

    async def _write(self, keys: Collection[str], change: StoreChange[T]) -> T:
        """Write to Redis, and drop the memory's own values for these keys."""
        return await self._change(change, keys, _removing(keys))

    async def _change(
        self,
        change: StoreChange[T],
        keys: Iterable[str] = (),
        in_memory: StoreChange[object] | None = None,
    ) -> T:
        """Make a change in Redis and, whether that works or not, in the memory.

        `in_memory` is what to do to the memory, if that is not the change itself.
        """
        try:
            # Send earlier removals first, or they would arrive later and undo this write.
            if self._outage.backlog:
                await self._outage.catch_up(self._server, keys)
            return await change(self._server)
        except Exception as error:
            if self._server.is_unavailable(error):
                # Turn the memory on now, so that it gets this change. If it came on later, it would
                # start from LOCAL copies that are older than the change.
                self._outage.begin()
            raise
        finally:
            self._outage.apply(in_memory or change)


def _removing(keys: Iterable[str]) -> StoreChange[int]:
    return lambda memory: memory.write(dict.fromkeys(keys, b""), 0)
