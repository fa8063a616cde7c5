"""The Store protocol on Redis, for either transport."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from django_stampede.core.tags import new_generation
from django_stampede.stores.redis import scripts
from django_stampede.stores.redis.counts import RedisCounts
from django_stampede.stores.redis.ledger import RedisLedger
from django_stampede.stores.redis.sender import Call, Sender, ms
from django_stampede.stores.redis.values import RedisValues


class RedisTags(Sender):
    async def pin_tags(self, tags: Sequence[str], ttl: float) -> list[bytes]:
        return await self._update_tags("pin", ttl, {tag: (new_generation(), 0) for tag in tags})

    async def settle_tags(
        self, tags: Mapping[str, bytes], pinned: Iterable[str], ttl: float
    ) -> list[bytes | None]:
        pins = set(pinned)
        args = {tag: (generation, int(tag in pins)) for tag, generation in tags.items()}
        return [generation or None for generation in await self._update_tags("settle", ttl, args)]

    async def invalidate_tags(self, tags: Sequence[str], soft: bool) -> None:
        if soft:
            await self._update_tags("soften", 0, {tag: (new_generation(), 0) for tag in tags})
            return
        for group in self._by_node(map(self._names.tag, tags)):
            try:
                await self._with_keys(self._topology.primary(group[0]), "DEL", group)
            finally:
                self.forget(group)

    async def _update_tags(
        self, action: str, ttl: float, by_tag: Mapping[str, tuple[Any, int]]
    ) -> list[bytes]:
        by_key = {self._names.tag(tag): args for tag, args in by_tag.items()}

        def call(group: list[str]) -> Call:
            args = action, ms(ttl), *(arg for key in group for arg in by_key[key])
            return scripts.TAGS, group, args

        return await self._answers(list(by_key), call)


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
    pass
