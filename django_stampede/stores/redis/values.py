"""Reading and writing values on Redis.

Hits come through `get`, `get_with_clock` and `read`, so these spell out their usual case rather
than calling helpers. Every write and removal also revokes the key's lease. A build that began
before the write then cannot commit over it.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from redis import exceptions

from django_stampede.core import store
from django_stampede.core.entry import GENERATION_SIZE, fingerprint_of
from django_stampede.core.ledger import CLOCK
from django_stampede.core.store import Probe
from django_stampede.runtime.primitives import clock
from django_stampede.stores.redis import scripts
from django_stampede.stores.redis.errors import is_cross_slot, is_migrating
from django_stampede.stores.redis.leases import RedisLeases
from django_stampede.stores.redis.local import LocalTier, expiry
from django_stampede.stores.redis.node import Node
from django_stampede.stores.redis.pools import Pipeline, RedisCommand
from django_stampede.stores.redis.sender import (
    BATCH,
    ScriptCall,
    raise_first_error,
    seconds_left,
    to_ms,
)

# Passing more bytes than this through Lua costs more than a second round trip.
LARGE_VALUE = 50_000


class RedisValues(RedisLeases):
    """The values, read from the LOCAL tier, a replica or the primary."""

    async def get(self, key: str, source: store.Source) -> bytes | None:
        topology = self._topology
        node = topology.replica(key) if source == "replica" else topology.primary(key)
        if source == "local" and (tier := self._servers.tiers.get(node)):
            return tier.get(key) or (await self._read_and_copy(tier, node, [key]))[0]
        return await self._send(node, key, ("GET", key))  # type: ignore[no-any-return]

    async def get_with_clock(self, key: str, source: store.Source) -> Sequence[bytes | None]:
        """The value and the ledger's clock, in one command where one server has both."""
        node = self._topology.only
        clock_key = self._names.clock
        if node and source == "local" and (tier := self._servers.tiers.get(node)):
            if (raw := tier.get(key)) and (time := tier.peek(clock_key)):
                return raw, time
        elif node and not node.enforces_slots:
            try:
                return await self._send(node, key, ("MGET", key, clock_key))  # type: ignore[no-any-return]
            except exceptions.RedisError as error:
                if not (is_cross_slot(error) or is_migrating(error)):
                    raise
        return await self.read((key,), (CLOCK,), source)

    async def read(
        self, keys: Sequence[str], tags: Sequence[str], source: store.Source
    ) -> list[bytes | None]:
        names = [*keys, *map(self._names.tag, tags)]
        node = self._topology.only
        found: list[bytes | None]
        if node and 0 < len(names) <= BATCH:
            if source == "replica" or self._servers.tiers or node.enforces_slots:
                found = await self._read_group(names, source)
            else:
                # The usual hit. `_read_group` would send the same MGET, three calls deeper.
                try:
                    found = await self._send(node, names[0], ("MGET", *names))
                except exceptions.RedisError as error:
                    if not (is_cross_slot(error) or is_migrating(error)):
                        raise
                    found = await self._mget(node, names)
        else:
            self._check_tags(tags)
            by_name: dict[str, bytes | None] = {}
            for group in self._by_node(names):
                by_name.update(zip(group, await self._read_group(group, source), strict=True))
            found = [by_name[name] for name in names]
        # A tag's key also counts its pins, which are no part of the generation.
        for index in range(len(keys), len(names)):
            if raw := found[index]:
                found[index] = raw[:GENERATION_SIZE]
        return found

    async def _read_group(self, keys: list[str], source: store.Source) -> list[bytes | None]:
        """Read keys of one server, taking from its LOCAL tier those that it has."""
        topology = self._topology
        node = topology.replica(keys[0]) if source == "replica" else topology.primary(keys[0])
        if source == "local" and (tier := self._servers.tiers.get(node)):
            found = tier.get_all(keys)
            if absent := [key for key, raw in zip(keys, found, strict=True) if raw is None]:
                read = iter(await self._read_and_copy(tier, node, absent))
                return [next(read) if raw is None else raw for raw in found]
            return found
        return await self._mget(node, keys)

    async def _mget(self, node: Node, keys: list[str]) -> list[bytes | None]:
        replies = await self._multi_key_command(node, "MGET", keys)
        return replies[0] if len(replies) == 1 else [raw for (raw,) in replies]

    async def _read_and_copy(
        self, tier: LocalTier, node: Node, keys: list[str]
    ) -> list[bytes | None]:
        """Read from the server, and keep copies in the LOCAL tier until the keys expire."""
        ticket = tier.expect(keys)
        copies: list[tuple[str, bytes | None, float]] = [(key, None, 0) for key in keys]
        try:
            found = await self._mget(node, keys)
            if ticket and any(found):
                asked_at = clock()
                pttls = await self._for_each(node, "PTTL", keys)
                expiries = [expiry(asked_at, pttl) for pttl in pttls]
                copies = list(zip(keys, found, expiries, strict=True))
        finally:
            if ticket:
                tier.fill(ticket, copies)
        return found

    async def fingerprints(self, keys: Sequence[str], source: store.Source) -> list[bytes]:
        tiers = self._servers.tiers
        if source == "local" and tiers and all(tier.is_live for tier in tiers.values()):
            # Each value comes over once, and later hits find it in the LOCAL tier.
            return list(map(fingerprint_of, await self.read(keys, (), source)))
        node = self._topology.only
        if node and node.is_one_server and 0 < len(keys) <= BATCH:  # the usual hit
            try:
                return await self._run(scripts.FINGERPRINTS, keys, (), node)  # type: ignore[no-any-return]
            except exceptions.RedisError as error:
                if not (is_cross_slot(error) or is_migrating(error)):
                    raise

        def call(group: list[str]) -> ScriptCall:
            return scripts.FINGERPRINTS, group, ()

        return await self._run_for_each_key(list(keys), call)

    async def probe(self, key: str, source: store.Source) -> Probe:
        node = self._topology.replica(key) if source == "replica" else None
        pttl, *raw = await self._run(scripts.PROBE, [key], (), node)
        return Probe(seconds_left(pttl), raw[0] if raw else None)

    async def write(
        self, values: Mapping[str, bytes], ttl: float | None, condition: store.Condition = "always"
    ) -> int:
        # A plain set() or delete() is quicker as plain commands than as a script.
        if len(values) == 1 and ttl is not None and condition == "always":
            ((key, value),) = values.items()
            px = () if ttl == math.inf else ("PX", to_ms(ttl))
            command = ("SET", key, value, *px) if ttl else ("DEL", key)
            # Behind a proxy, a plain DEL of the lease may go to another shard than the one on which
            # the scripts keep it. So this is for one server only.
            if await self._is_one_server():
                return await self._revoke_and_send(key, command)
            if len(value) > LARGE_VALUE:
                return await self._revoke_then_send(key, command)
        script = scripts.WRITE_ONCE if condition == "absent" else scripts.WRITE
        head = self._names.channel, to_ms(ttl), condition
        written = 0

        def call(group: list[str]) -> ScriptCall:
            return script, self._names.with_leases(group), (*head, *map(values.__getitem__, group))

        for group, reply in await self._try_per_group(list(values), call):
            if is_migrating(reply):
                # While a slot migrates, a script can name two keys only if both exist on one node.
                # So revoke the lease and write the value in separate steps.
                for key in group:
                    await super().revoke([key])
                    written += await self._run(script, [key], (*head, values[key]))
            elif isinstance(reply, Exception):
                raise reply
            else:
                written += reply
        return written

    async def revoke(self, keys: Sequence[str]) -> None:
        # The script is given each value's key too, though it leaves the value alone: a proxy picks
        # the shard by the first key, and the lease is on the value's shard.
        def call(group: list[str]) -> ScriptCall:
            args = self._names.channel, "untouched", "always", *[b""] * len(group)
            return scripts.WRITE, self._names.with_leases(group), args

        for group, reply in await self._try_per_group(list(keys), call):
            if is_migrating(reply):
                await super().revoke(group)
            elif isinstance(reply, Exception):
                raise reply

    async def _revoke_and_send(self, key: str, command: RedisCommand) -> int:
        """Delete the lease and then write, in one round trip to one server.

        The lease goes first. Otherwise a build could commit between the two commands, if the write
        happened to leave the very bytes that the build set out to replace.
        """
        node = self._topology.primary(key)
        commands = ("DEL", self._names.lease(key)), command
        try:
            had_lease, written = replies = await self._send(node, key, Pipeline(commands))
        finally:
            self._servers.forget([key])
        if had_lease == 1:
            # The wake-up is only a hint, as waiters also check for themselves.
            with suppress(exceptions.RedisError):
                await self._run(scripts.WAKE, [key], [self._names.channel], node)
        if isinstance(written, Exception):
            node.failed(key, written)
        if isinstance(had_lease, Exception) or isinstance(written, Exception):
            raise_first_error(replies)
        return int(written)

    async def _revoke_then_send(self, key: str, command: RedisCommand) -> int:
        """Like `_revoke_and_send`, in two round trips, which works on any topology."""
        await self.revoke([key])
        try:
            return int(await self._send(self._topology.primary(key), key, command))
        finally:
            self.forget([key])

    async def remove_matching(self, pattern: str, batch: int) -> int:
        names = self._names

        async def revoke(leases: list[str]) -> int:
            await self.revoke([names.leased_key(lease) for lease in leases])
            return len(leases)

        async def remove(keys: list[str]) -> int:
            doomed = (key for key in keys if not key.startswith(names.helpers))
            return await self.write(dict.fromkeys(doomed, b""), 0)

        # Revoke the leases first. A build that commits before the scan reaches its lease then
        # leaves a value, which the second scan finds.
        nodes = await self._transport.offload(self._topology.primaries)
        for node in nodes:
            await self._scan(node, names.lease_pattern(pattern), max(batch, BATCH), revoke)
        return sum([await self._scan(node, pattern, batch, remove) for node in nodes])

    async def clear(self) -> None:
        try:
            for node in await self._transport.offload(self._topology.primaries):
                await self._send_keyless(node, ("FLUSHDB",))
        finally:
            self._servers.forget(None)

    async def increment(self, key: str, delta: int, create: bool) -> int | None:
        try:
            total = await self._run(scripts.INCREMENT, [key], (delta, int(create)))
        except exceptions.ResponseError as error:
            if "integer" in str(error) or "overflow" in str(error):
                raise store.NotAnInteger from error
            raise
        return int(total) if total else None

    async def expire(self, key: str, ttl: float) -> bool:
        command = ("PERSIST", key) if ttl == math.inf else ("PEXPIRE", key, to_ms(ttl))
        try:
            return bool(await self._send(self._topology.primary(key), key, command))
        finally:
            self.forget([key])
