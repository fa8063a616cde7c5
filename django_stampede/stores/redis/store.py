"""The Store protocol on Redis, for either transport."""

import math
from typing import TypeVar

from django_stampede.core.store import Step
from django_stampede.stores.redis import scripts
from django_stampede.stores.redis.counts import RedisCounts
from django_stampede.stores.redis.gathering import run_together
from django_stampede.stores.redis.ledger import RedisLedger
from django_stampede.stores.redis.sender import Sender, ms
from django_stampede.stores.redis.tags import RedisTags
from django_stampede.stores.redis.values import RedisValues

T = TypeVar("T")


class RedisLocks(Sender):
    async def lock(self, key: str, token: bytes, ttl: float, unique: bool) -> bool:
        action = "take_unique" if unique else "take"
        return await self._lock(key, action, token, 0 if ttl == math.inf else ttl)

    async def unlock(self, key: str, token: bytes | None) -> bool:
        return await self._lock(key, "force" if token is None else "release", token or b"", 0)

    async def extend_lock(self, key: str, token: bytes, ttl: float, replace: bool) -> bool:
        return await self._lock(key, "reset" if replace else "extend", token, ttl)

    async def _lock(self, key: str, action: str, token: bytes, ttl: float) -> bool:
        args = self._names.channel, action, token, ms(ttl)
        return bool(await self._run(scripts.LOCK, [key], args))


class RedisStore(RedisValues, RedisTags, RedisLocks, RedisLedger, RedisCounts):
    async def together(self, main: Step[T], /, *others: Step[object]) -> T:
        if not others:
            return await main(self)
        steps = [step(self._gathered) for step in (main, *others)]
        result: T = (await run_together(self._transport, steps))[0]
        return result
