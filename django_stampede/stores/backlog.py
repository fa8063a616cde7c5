"""ON_OUTAGE "memory": keeping the memory in step with this process's writes, and Redis with it."""

import logging
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from redis import exceptions

from django_stampede.core import store
from django_stampede.core.store import Commit, Ending, Step, Store, Terms
from django_stampede.runtime.executors import drive
from django_stampede.runtime.primitives import Event, start_thread
from django_stampede.stores.outage import OutageMemory
from django_stampede.stores.redis.breaker import ERRORS
from django_stampede.stores.redis.store import RedisStore

logger = logging.getLogger("django_stampede")
T = TypeVar("T")
V = TypeVar("V")
MAX_BACKLOG = 100_000
RETRY_INTERVAL = 0.1
# A long backlog is tried less often, as each try looks at all of it.
CHECKED_PER_SECOND = 20_000
Change = Callable[[Store], Awaitable[T]]


class Removal(NamedTuple):
    """A key or a tag to remove from Redis."""

    name: str
    is_tag: bool


def _removals(keys: Iterable[str], tags: Iterable[str] = ()) -> list[Removal]:
    return [*(Removal(key, False) for key in keys), *(Removal(tag, True) for tag in tags)]


class Outage:
    """One process's state from when a call first falls back until Redis has caught up."""

    def __init__(self, server: Any, memory: OutageMemory) -> None:
        self.memory = memory
        # What Redis has yet to hear of. Each has a token, which is new each time it is added.
        self.backlog: dict[Removal, object] = {}
        self._server: RedisStore = server
        self._lock, self._sending = threading.RLock(), threading.Lock()
        self._closed = Event()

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
                start_thread("backlog", self._retry)
                drive(self.memory.clear())
                for values, generations, age in self._server.local_copies():
                    self.memory.start_with(values, generations, age)
                self.memory.is_on = True
            self.backlog.update(dict.fromkeys(removals, object()))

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
        if self._sending.acquire(blocking=False):
            try:
                with suppress(*ERRORS):
                    await self._send(server, filter(self._can_arrive, self.backlog.copy()))
            finally:
                self._sending.release()

    def _can_arrive(self, removal: Removal) -> bool:
        with suppress(*ERRORS):
            self.check(*(([], [removal.name]) if removal.is_tag else ([removal.name], [])))
            return True
        return False

    async def _send(self, server: Store, wanted: Iterable[Removal]) -> None:
        sent = {removal: token for removal in wanted if (token := self.backlog.get(removal))}
        if keys := {name: b"" for name, is_tag in sent if not is_tag}:
            await server.write(keys, 0)
        if tags := [name for name, is_tag in sent if is_tag]:
            await server.invalidate_tags(tags, soft=False)
        with self._lock:
            for removal, token in sent.items():
                # Race: it was added again while these were on their way.
                if self.backlog.get(removal) is token:
                    del self.backlog[removal]

    def close(self) -> None:
        self._closed.set()

    def flush(self) -> None:
        drive(self._send_all(self._server))
        if self.backlog:
            logger.error("%d invalidations never reached Redis.", len(self.backlog))

    def _retry(self) -> None:
        server = self._server
        while not self._closed.block(RETRY_INTERVAL + len(self.backlog) / CHECKED_PER_SECOND):
            with suppress(Exception):
                drive(self._send_all(server))
                if server.has_outage:
                    continue
                drive(server.get(server.permit_key(), "primary"))
                with self._lock:
                    if not self.backlog:
                        # Other processes' invalidations count again, and the memory misses them.
                        self.memory.is_on = False
                        drive(self.memory.clear())
                        return


class Mirrored:
    """A Redis store that sends the backlog first, and repeats each change in the memory."""

    def __init__(self, server: Store, outage: Outage) -> None:
        self._server, self._outage = server, outage
        self.check = server.check

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    async def together(self, main: Step[T], /, *others: Step[object]) -> T:
        def mirrored(step: Step[V]) -> Step[V]:
            return lambda server: step(Mirrored(server, self._outage))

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

    async def _write(self, keys: Collection[str], change: Change[T]) -> T:
        return await self._change(change, keys, _removing(keys))

    async def _change(
        self, change: Change[T], keys: Iterable[str] = (), in_memory: Change[object] | None = None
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


def _removing(keys: Iterable[str]) -> Change[int]:
    return lambda memory: memory.write(dict.fromkeys(keys, b""), 0)
