"""`RedisStore`, and those of its parts that are one script each: locks, ledger and statistics."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from django_stampede.core.counts import MAX_LABELS, Sheet
from django_stampede.core.ledger import CLOCK, STAMPS_PER_SECOND, News, Position, Reconnected
from django_stampede.core.store import Step
from django_stampede.stores.redis import scripts
from django_stampede.stores.redis.errors import ERRORS
from django_stampede.stores.redis.gathering import run_together
from django_stampede.stores.redis.node import Breaker
from django_stampede.stores.redis.sender import BATCH, Sender, to_ms
from django_stampede.stores.redis.tags import RedisTags
from django_stampede.stores.redis.values import RedisValues

T = TypeVar("T")


class RedisLedger(Sender):
    """When each table was last written. The keys share a hash tag, and so a Cluster slot."""

    async def sync_ledger(
        self, known: Position, written: Collection[str], watched: Collection[str]
    ) -> News:
        keys = self._ledger_keys()
        self.check(keys[:1])
        # The random text becomes the ledger's epoch if the script has to start a new ledger.
        args = os.urandom(8).hex(), *known, len(written), *written, *watched
        epoch, stamp, clock, members = await self._run(scripts.LEDGER, keys, args)
        # Members alternate with their scores. A written table's member is "w" and its name.
        pairs = zip(members[::2], members[1::2], strict=True)
        stamps = {name[1:].decode(): int(float(at)) for name, at in pairs if name[:1] == b"w"}
        return News(Position(epoch, int(stamp)), clock, stamps)

    async def outdate_ledger(self, unless_within: float) -> bool:
        keys = self._ledger_keys()
        self.check(keys[:1])
        stamps = int(unless_within * STAMPS_PER_SECOND)
        return bool(await self._run(scripts.OUTDATE, keys, (stamps,)))

    def on_reconnect(self, listener: Reconnected) -> None:
        def if_ledgers_server(breaker: Breaker, lasted: float | None) -> None:
            if breaker is self._topology.primary(self._names.clock).breaker:
                listener(lasted)

        # A cache has one tracker at a time.
        self._topology.down.on_reconnect = if_ledgers_server

    def _ledger_keys(self) -> tuple[str, str, str]:
        ledger = self._names.helpers + CLOCK
        return self._names.clock, ledger, f"{ledger}:time"


class RedisCounts(Sender):
    """The statistics, as a sorted set for each sheet. Sheets may lie on different shards."""

    def _sheet_key(self, sheet: Sheet) -> str:
        return f"{self._names.helpers}stats:{sheet.series}:{sheet.hour}"

    def takes_counts(self, sheet: Sheet) -> bool:
        """False while the sheet's server is known to be down."""
        try:
            self.check([self._sheet_key(sheet)])
        except ERRORS:
            return False
        return True

    async def add_counts(self, sheet: Sheet, counts: Mapping[str, int], ttl: float) -> None:
        key = self._sheet_key(sheet)
        pairs = [
            part for label, n in counts.items() for part in (n, label.encode(errors="replace"))
        ]
        try:
            for at in range(0, len(pairs), 2 * BATCH):
                await self._run(
                    scripts.ADD_COUNTS, [key], (to_ms(ttl), MAX_LABELS, *pairs[at : at + 2 * BATCH])
                )
        finally:
            # This runs on a thread of its own, where no end of a request closes the connection.
            if self._topology.closes_connections:
                self.close_idle()

    async def read_counts(self, sheets: Sequence[Sheet]) -> list[dict[str, int]]:
        keys = [self._sheet_key(sheet) for sheet in sheets]
        self.check(keys)
        return [
            {label.decode(): int(float(n)) for label, n in zip(r[::2], r[1::2], strict=True)}
            for r in await self._run_together([(scripts.READ_COUNTS, [key], ()) for key in keys])
        ]


class RedisLocks(Sender):
    """Named locks. They are stored as redis-py stores its own, so the two exclude each other."""

    async def lock(self, key: str, token: bytes, ttl: float, unique: bool) -> bool:
        action = "take_unique" if unique else "take"
        return await self._lock(key, action, token, 0 if ttl == math.inf else ttl)

    async def unlock(self, key: str, token: bytes | None) -> bool:
        return await self._lock(key, "force" if token is None else "release", token or b"", 0)

    async def extend_lock(self, key: str, token: bytes, ttl: float, replace: bool) -> bool:
        return await self._lock(key, "reset" if replace else "extend", token, ttl)

    async def _lock(self, key: str, action: str, token: bytes, ttl: float) -> bool:
        args = self._names.channel, action, token, to_ms(ttl)
        return bool(await self._run(scripts.LOCK, [key], args))


class RedisStore(RedisValues, RedisTags, RedisLocks, RedisLedger, RedisCounts):
    """The whole store. A cache has two, one with a blocking transport and one with an async one."""

    async def together(self, main: Step[T], /, *others: Step[object]) -> T:
        if not others:
            return await main(self)
        steps = [step(self._gathered) for step in (main, *others)]
        result: T = (await run_together(self._transport, steps))[0]
        return result
