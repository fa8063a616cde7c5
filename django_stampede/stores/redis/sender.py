"""Getting a command on many keys to the servers that have them.

What may share a command depends on what is behind an address. One server takes any keys together. A
Cluster takes only keys of one slot. A proxy over shards splits plain commands, but silently gives a
whole script to one shard. So scripts go out one key at a time until `_probe_shards` has shown that
an address is one server.
"""

import math
import os
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

from redis import exceptions

from django_stampede.runtime.primitives import clock
from django_stampede.stores.redis import scripts
from django_stampede.stores.redis.errors import (
    ERRORS,
    UnsupportedServer,
    explained,
    is_cross_slot,
    is_migrating,
    is_outage,
    is_refusal,
)
from django_stampede.stores.redis.gathering import GatheringTransport
from django_stampede.stores.redis.node import Node
from django_stampede.stores.redis.pools import Pipeline, RedisCommand
from django_stampede.stores.redis.scripts import Script
from django_stampede.stores.redis.servers import Servers
from django_stampede.stores.redis.transport import Transport

# The most keys in one command, and calls in one pipeline. More would hold up the server's other
# clients.
BATCH = 1000
# A pipeline is cut once its calls have this many keys in all.
PIPELINED_KEYS = 4 * BATCH
# With this many keys, a proxy over two equal shards passes for one server once in 2^31 probes.
PROBE_KEYS = 32
PROBE_INTERVAL = 60.0
# The most that a difference of two server times can be off, as each is cut to milliseconds.
ROUNDING = 0.002
# A script, its keys and its arguments.
ScriptCall = tuple[Script, Sequence[str], Sequence[Any]]


def to_ms(seconds: float | None) -> int | str:
    """A ttl as the scripts take it: milliseconds, "never", "0" to remove, or "keep" for None."""
    if not seconds:
        return "keep" if seconds is None else "0"
    # Round up, so that a tiny ttl is no removal, but first round away the float's own error.
    return "never" if seconds == math.inf else math.ceil(round(seconds * 1000, 3))


def seconds_left(pttl: int) -> float | None:
    """A PTTL reply in seconds: None if there is no such key, and infinity if it never expires."""
    return None if pttl == -2 else math.inf if pttl == -1 else pttl / 1000


def raise_first_error(replies: list[Any]) -> list[Any]:
    """A pipeline's replies, provided that none is an error."""
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


class Sender:
    """The base of the store's parts: it groups keys, runs scripts and knows the servers' health."""

    def __init__(self, servers: Servers, transport: Transport) -> None:
        self._servers = servers
        self._topology = servers.topology
        self._names = servers.names
        self._transport = transport
        self._send = transport.send

    @cached_property
    def _gathered(self) -> Self:
        """A twin of this store whose commands wait for `run_together` to send them."""
        return type(self)(self._servers, GatheringTransport())

    def check(self, keys: Iterable[str]) -> None:
        if self._topology.down:
            for key in keys:
                self._topology.primary(key).breaker.check()

    def _check_tags(self, tags: Iterable[str]) -> None:
        """Raise if a tag's server is down. Callers check only the servers of their keys."""
        if self._topology.down and not self._topology.only:
            self.check(map(self._names.tag, tags))

    def is_unavailable(self, error: BaseException) -> bool:
        return is_outage(error) or is_refusal(error)

    def listen(self, key: str) -> bool:
        return self._servers.listen(key)

    @property
    def last_change(self) -> object:
        return Servers.last_change

    def forget(self, keys: Iterable[str]) -> None:
        self._servers.forget(keys)

    def close_idle(self) -> None:
        self._topology.close_idle()

    def _groups(self, keys: Iterable[str]) -> list[list[str]]:
        """Split the keys into groups that can each go in one script."""
        return _split(keys, self._topology.group)

    async def _probed_groups(self, keys: Collection[str]) -> list[list[str]]:
        """Like `_groups`, after probing any address where that could make the groups larger."""
        for first, *others in self._by_node(keys):
            if others and clock() >= (node := self._topology.primary(first)).probe_due:
                await self._probe_shards(node)
        return self._groups(keys)

    async def _is_one_server(self) -> bool:
        """Whether a single server, and no proxy over shards, has every key of this cache."""
        if (node := self._topology.only) and clock() >= node.probe_due:
            await self._probe_shards(node)
        return bool(node and node.is_one_server)

    def _by_node(self, keys: Iterable[str]) -> list[list[str]]:
        """Split the keys by server, into groups of at most BATCH."""
        return _split(keys, self._topology.primary)

    async def _multi_key_command(self, node: Node, name: str, keys: Sequence[str]) -> list[Any]:
        """Send MGET or DEL. Returns a list: of one reply or, if it was split, one for each key."""
        if not node.enforces_slots or len(self._groups(keys)) == 1:
            try:
                return [await self._send(node, keys[0], (name, *keys))]
            except exceptions.RedisError as error:
                if is_cross_slot(error):
                    # A Cluster behind one address. Remember that, so as not to fail again.
                    node.enforces_slots = True
                elif not is_migrating(error):
                    raise
        return await self._for_each(node, name, keys)

    async def _for_each(self, node: Node, name: str, keys: Sequence[str]) -> list[Any]:
        """Send the command once for each key, all in one round trip."""
        return raise_first_error(
            await self._send(node, keys[0], Pipeline((name, key) for key in keys))
        )

    def _run_with_leases(self, script: Script, keys: Sequence[str], args: Sequence[Any]) -> Any:
        """Run a script that takes each key with its lease, and the wake-up channel first."""
        return self._run(script, self._names.with_leases(keys), (self._names.channel, *args))

    async def _run_for_each_key(
        self, keys: list[str], call: Callable[[list[str]], ScriptCall]
    ) -> list[Any]:
        """Run a script that answers for each key, on as many groups as it takes."""
        answers: dict[str, Any] = {}
        for group, reply in await self._try_per_group(keys, call):
            answers.update(zip(group, *raise_first_error([reply]), strict=True))
        return [answers[key] for key in keys]

    async def _try_per_group(
        self, keys: list[str], call: Callable[[list[str]], ScriptCall]
    ) -> list[tuple[list[str], Any]]:
        """Run `call(group)` for each group of the keys. Pairs each with its reply or error."""
        # The usual case needs no grouping.
        if len(keys) == 1:
            try:
                return [(keys, await self._run(*call(keys)))]
            except exceptions.RedisError as error:
                return [(keys, error)]
        groups = await self._probed_groups(keys)
        results: list[tuple[list[str], Any]] = []
        replies = await self._try_together([call(group) for group in groups])
        for group, reply in zip(groups, replies, strict=True):
            # The address has become a Cluster since it was probed. Send the keys one by one.
            if is_cross_slot(reply) and len(group) > 1:
                singles = [[key] for key in group]
                again = await self._try_together([call(single) for single in singles])
                results += zip(singles, again, strict=True)
            else:
                results.append((group, reply))
        return results

    async def _scan(
        self, node: Node, pattern: str, batch: int, act: Callable[[list[str]], Awaitable[int]]
    ) -> int:
        """Call `act` on each batch of the node's keys that match, and add up what it returns."""
        cursor = None
        count = 0
        while cursor != 0:
            command = "SCAN", cursor or 0, "MATCH", pattern, "COUNT", batch
            cursor, found = await self._send_keyless(node, command)
            keys = []
            for key in found:
                try:
                    keys.append(key.decode())
                except UnicodeDecodeError:
                    # Our keys are text. So another client wrote this one, and it has no lease.
                    count += await self._send(node, "", ("DEL", key))
            count += await act(keys)
        return count

    async def _send_keyless(self, node: Node, command: RedisCommand) -> Any:
        """Send SCAN or FLUSHDB. A proxy hangs up on these, which must not pass for an outage."""
        try:
            return await self._send(node, "", command)
        except exceptions.ConnectionError as error:
            if node.enforces_slots or await self._probe_shards(node):
                raise
            raise UnsupportedServer(
                f"The server is a proxy over several shards, and hung up on {command[0]}. So "
                "delete_pattern(), invalidate_pages() and clear() cannot work. Use tags, or raise "
                "VERSION."
            ) from error

    async def _probe_shards(self, node: Node) -> bool:
        """Find out whether one server is behind the address.

        A proxy gives a whole script to its first key's shard, with no error. So write some keys
        by a script, and see whether a plain command, which a proxy does split, finds them all.
        """
        node.probe_due = clock() + PROBE_INTERVAL
        keys = [f"{self._names.helpers}probe:{os.urandom(12).hex()}" for _ in range(PROBE_KEYS)]
        commands = ("EVAL", scripts.MARK.source, len(keys), *keys), ("DEL", *keys)
        try:
            marked, found = await self._send(node, keys[0], Pipeline(commands))
        except BaseException:
            node.probe_due = -math.inf
            raise
        node.is_one_server = bool(marked == 0 and found == len(keys))
        return node.is_one_server

    async def _run(
        self, script: Script, keys: Sequence[str], args: Sequence[Any], node: Node | None = None
    ) -> Any:
        """Run a script on its first key's primary, or on `node`. Its source is sent if need be."""
        key = keys[0]
        node = node or self._topology.primary(key)
        try:
            try:
                command = "EVALSHA", script.sha, len(keys), *keys, *args
                return await self._send(node, key, command, script.resend)
            except exceptions.NoScriptError:
                command = "EVAL", script.source, len(keys), *keys, *args
                return await self._send(node, key, command, script.resend)
        except exceptions.ResponseError as error:
            if (refusal := explained(error)) is error:
                raise
            raise refusal from error
        finally:
            if script.writes:
                self._servers.forget(keys)

    async def _run_together(self, calls: Sequence[ScriptCall]) -> list[Any]:
        """The replies to calls that are safe to send twice, in one round trip per server.

        A call that must be sent again runs after those that followed it. One that fails does
        not hold back the others: the first error is raised once all have been tried.
        """
        return raise_first_error(await self._try_together(calls))

    async def _try_together(self, calls: Sequence[ScriptCall]) -> list[Any]:
        """Like `_run_together`, but a call that fails has its error in place of a reply."""
        by_node: dict[Node, list[int]] = {}
        for index, (_, keys, _) in enumerate(calls):
            by_node.setdefault(self._topology.primary(keys[0]), []).append(index)
        replies: dict[int, Any] = {}
        for node, indexes in by_node.items():
            try:
                for batch in _batches(indexes, calls):
                    answers = await self._run_on(node, [calls[index] for index in batch])
                    replies.update(zip(batch, answers, strict=True))
            except ERRORS as error:
                replies = dict.fromkeys(indexes, error) | replies
        return [replies[index] for index in range(len(calls))]

    async def _run_on(self, node: Node, calls: Sequence[ScriptCall]) -> list[Any]:
        """Run the calls in one pipeline, and in a second one those whose script was unknown."""
        if len(calls) == 1:
            return [await self._run(*calls[0], node)]
        key = calls[0][1][0]
        try:
            commands = (("EVALSHA", s.sha, len(keys), *keys, *args) for s, keys, args in calls)
            replies: list[Any] = await self._send(node, key, Pipeline(commands))
            unknown = {
                index: ("EVAL", script.source, len(keys), *keys, *args)
                for index, (script, keys, args) in enumerate(calls)
                if isinstance(replies[index], exceptions.NoScriptError)
            }
            if unknown:
                again = await self._send(node, key, Pipeline(unknown.values()))
                for index, reply in zip(unknown, again, strict=True):
                    replies[index] = reply
        finally:
            written = [key for script, keys, _ in calls if script.writes for key in keys]
            if written:
                self.forget(written)
        for index, reply in enumerate(replies):
            if isinstance(reply, exceptions.RedisError):
                node.failed(key, reply)
                replies[index] = explained(reply)
        return replies


def _split(keys: Iterable[str], by: Callable[[str], Hashable]) -> list[list[str]]:
    """Group the keys for which `by` gives the same answer, with at most BATCH in a group."""
    listed = list(keys)
    if len(listed) == 1:
        return [listed]
    groups: dict[Hashable, list[str]] = {}
    for key in listed:
        groups.setdefault(by(key), []).append(key)
    return [g[at : at + BATCH] for g in groups.values() for at in range(0, len(g), BATCH)]


def _batches(indexes: list[int], calls: Sequence[ScriptCall]) -> Iterator[list[int]]:
    """Cut the calls at these indexes into pipelines of bounded size."""
    batch: list[int] = []
    keys = 0
    for index in indexes:
        if len(batch) == BATCH or keys >= PIPELINED_KEYS:
            yield batch
            batch = []
            keys = 0
        batch.append(index)
        keys += len(calls[index][1])
    yield batch
