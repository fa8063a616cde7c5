"""Tags on Redis.

A tag's key holds its generation, a random token. An entry stores the generations that its build
started from, and is good only while they are unchanged. To invalidate a tag is to replace its
generation.

A callback may add a tag late, when it is too late to read the generation from before the build. So
each invalidation also leaves a notice: a short-lived key whose remaining time tells when the
invalidation happened.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from redis import RedisError

from django_stampede.core.store import Invalidated, TagFilter
from django_stampede.core.tags import new_generation
from django_stampede.runtime.primitives import clock
from django_stampede.stores.redis import scripts
from django_stampede.stores.redis.errors import ERRORS, explained
from django_stampede.stores.redis.gathering import run_together
from django_stampede.stores.redis.node import Node
from django_stampede.stores.redis.pools import Pipeline
from django_stampede.stores.redis.sender import (
    BATCH,
    ROUNDING,
    ScriptCall,
    Sender,
    raise_first_error,
    to_ms,
)


class RedisTags(Sender):
    """The tags' generations, and the notices of their invalidations."""

    async def pin_tags(self, tags: Sequence[str], ttl: float) -> list[bytes]:
        self._check_tags(tags)
        return await self._update_tags("pin", ttl, {tag: (new_generation(), 0) for tag in tags})

    async def settle_tags(
        self, tags: Mapping[str, bytes], pinned: Iterable[str], ttl: float
    ) -> list[bytes | None]:
        self._check_tags(tags)
        pins = set(pinned)
        args = {tag: (generation, int(tag in pins)) for tag, generation in tags.items()}
        return [generation or None for generation in await self._update_tags("settle", ttl, args)]

    async def invalidate_tags(self, tags: Sequence[str], soft: bool) -> None:
        errors = []
        for node, key, group in self._tags_by_node(tags):
            try:
                await self._invalidate_on(node, key, group, soft)
            # Carry on, so that one server that is down does not spare the tags on the others.
            except ERRORS as error:
                errors.append(error)
        raise_first_error(errors)

    def _tags_by_node(self, tags: Sequence[str]) -> Iterator[tuple[Node, str, list[str]]]:
        """The tags in groups: each with its server, and one key by which to route commands.

        A notice is on the same server as its tag, so a group needs no other server.
        """
        by_key = {self._names.tag(tag): tag for tag in tags}
        for keys in self._by_node(by_key):
            yield self._topology.primary(keys[0]), keys[0], [by_key[key] for key in keys]

    async def _invalidate_on(self, node: Node, key: str, tags: list[str], soft: bool) -> None:
        """Invalidate tags of one server: post their notices, then replace their generations."""
        # Race: an invalidator has replaced the generation, and a build that began earlier then adds
        # the tag. The build would pin the new generation, find no notice, and store old data as
        # current. So the notices go first.
        # Test: test_a_build_that_ends_in_the_middle_of_one_is_not_kept
        if await self._is_one_server():
            # One server runs a pipeline in order, so the two steps can share a round trip.
            both = self._gathered
            steps = both._post_notices(node, key, tags, soft), both._replace_generations(tags, soft)
            replies, _ = await run_together(self._transport, steps)
        else:
            replies = await self._post_notices(node, key, tags, soft)
            await self._replace_generations(tags, soft)
        for reply in replies:
            if isinstance(reply, RedisError):
                raise explained(reply)

    async def _post_notices(
        self, node: Node, key: str, tags: list[str], soft: bool
    ) -> list[object]:
        """Leave a notice for each tag, which lasts as long as a build can. Returns the replies."""
        kept = to_ms(self._servers.longest_build)
        # It names its own lifetime, as the reader may have another MAX_REBUILD.
        token = f"{kept} {os.urandom(8).hex()}"
        notices = (self._names.notice(tag, soft) for tag in tags)
        # EVAL rather than EVALSHA. If the server did not know the script, the notices would be sent
        # again, and would then arrive after the generations were replaced.
        commands = Pipeline(
            ("EVAL", scripts.NOTICE.source, 1, notice, token, kept) for notice in notices
        )
        replies: list[object] = await self._send(node, key, commands)
        self._servers.own_notices.put(token, clock())
        return replies

    async def invalidate_tags_starting_with(
        self, prefixes: tuple[str, ...], soft: bool, only: TagFilter = bool
    ) -> None:
        head = self._names.tag("")

        async def invalidate(keys: list[str]) -> int:
            tags = (key.removeprefix(head) for key in keys)
            chosen = [tag for tag in tags if tag.startswith(prefixes) and only(tag)]
            await self._replace_generations(chosen, soft)
            return 0

        stem = os.path.commonprefix(prefixes)  # noqa: RUF071 - these are not paths
        pattern = re.sub(r"[*?[\\]", r"\\\g<0>", head + stem) + "*"
        errors = []
        for node in await self._transport.offload(self._topology.primaries):
            try:
                node.breaker.check()
                await self._scan(node, pattern, BATCH, invalidate)
            except ERRORS as error:  # carry on, as in `invalidate_tags`
                errors.append(error)
        raise_first_error(errors)

    async def last_invalidated(self, tags: Sequence[str]) -> list[Invalidated]:
        moments = {}
        notice = self._names.notice
        for node, key, group in self._tags_by_node(tags):
            notices = [notice(tag, soft) for tag in group for soft in (False, True)]
            commands = Pipeline((name, each) for each in notices for name in ("PTTL", "GET"))
            replies = raise_first_error(await self._send(node, key, commands))
            for each, pttl, token in zip(notices, replies[::2], replies[1::2], strict=True):
                moments[each] = self._moment_of(pttl, token)
        return [Invalidated(moments[notice(t, False)], moments[notice(t, True)]) for t in tags]

    def _moment_of(self, pttl: int, token: bytes | None) -> float:
        """The latest time, by `clock()`, at which this notice may have been posted."""
        if pttl < 0 or token is None:
            # There is no notice, so any invalidation is older than a notice's lifetime.
            return clock() - self._servers.longest_build
        estimate = clock() - (int(token.split()[0]) - pttl) / 1000 + ROUNDING
        # The server counts whole milliseconds, so the estimate may fall after the start of a build
        # that really came later. For its own notices, this process knows the exact time.
        return min(estimate, self._servers.own_notices.get(token.decode(), math.inf))

    async def _replace_generations(self, tags: Sequence[str], soft: bool) -> None:
        """A soft invalidation renews the soft half of a generation. A hard one deletes the key."""
        if soft:
            await self._update_tags("soften", 0, {tag: (new_generation(), 0) for tag in tags})
            return
        for group in self._by_node(map(self._names.tag, tags)):
            try:
                await self._multi_key_command(self._topology.primary(group[0]), "DEL", group)
            finally:
                self.forget(group)

    async def _update_tags(
        self, action: str, ttl: float, by_tag: Mapping[str, tuple[bytes, int]]
    ) -> list[bytes]:
        """Run `tags.lua`. Each tag comes with a generation, and 1 if the caller has pinned it."""
        by_key = {self._names.tag(tag): args for tag, args in by_tag.items()}

        def call(group: list[str]) -> ScriptCall:
            args = action, to_ms(ttl), *(arg for key in group for arg in by_key[key])
            return scripts.TAGS, group, args

        return await self._run_for_each_key(list(by_key), call)
