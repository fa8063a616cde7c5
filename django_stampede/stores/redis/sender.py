"""Grouping keys by server, and running scripts on them."""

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

# Keys in one command, or calls in one pipeline. More would hold up the server's other clients.
BATCH = 1000
PIPELINED_KEYS = 4 * BATCH
# A proxy over two equal shards passes for one server once in 2^31 probes.
PROBE_KEYS = 32
PROBE_INTERVAL = 60.0
# The server's times are cut to milliseconds.
ROUNDING = 0.002
# A script, its keys and its arguments.
ScriptCall = tuple[Script, Sequence[str], Sequence[Any]]


def to_ms(seconds: float | None) -> int | str:
    if not seconds:
        return "keep" if seconds is None else "0"
    return "never" if seconds == math.inf else math.ceil(round(seconds * 1000, 3))


def seconds_left(pttl: int) -> float | None:
    return None if pttl == -2 else math.inf if pttl == -1 else pttl / 1000


def raise_first_error(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


class Sender:
    """What the parts of the store share."""

    def __init__(self, servers: Servers, transport: Transport) -> None:
        self._servers = servers
        self._topology = servers.topology
        self._names = servers.names
        self._transport = transport
        self._send = transport.send

    @cached_property
    def _gathered(self) -> Self:
        """This store, for steps that `run_together` runs."""
        return type(self)(self._servers, GatheringTransport())

    def check(self, keys: Iterable[str]) -> None:
        if self._topology.down:
            for key in keys:
                self._topology.primary(key).breaker.check()

    def _check_tags(self, tags: Iterable[str]) -> None:
        """Callers check their keys' servers, but a tag can be on another."""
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
        """Keys that can go in one script."""
        return _split(keys, self._topology.group)

    async def _probed_groups(self, keys: Collection[str]) -> list[list[str]]:
        """`_groups`, which are larger where an address is known to be one server."""
        for first, *others in self._by_node(keys):
            if others and clock() >= (node := self._topology.primary(first)).probe_due:
                await self._probe_shards(node)
        return self._groups(keys)

    async def _is_one_server(self) -> bool:
        if (node := self._topology.only) and clock() >= node.probe_due:
            await self._probe_shards(node)
        return bool(node and node.is_one_server)

    def _by_node(self, keys: Iterable[str]) -> list[list[str]]:
        """Keys for one `_multi_key_command`."""
        return _split(keys, self._topology.primary)

    async def _multi_key_command(self, node: Node, name: str, keys: Sequence[str]) -> list[Any]:
        """The reply to MGET or DEL. Where the keys cannot go together, a reply for each."""
        if not node.enforces_slots or len(self._groups(keys)) == 1:
            try:
                return [await self._send(node, keys[0], (name, *keys))]
            except exceptions.RedisError as error:
                if is_cross_slot(error):
                    node.enforces_slots = True
                elif not is_migrating(error):
                    raise
        return await self._for_each(node, name, keys)

    async def _for_each(self, node: Node, name: str, keys: Sequence[str]) -> list[Any]:
        return raise_first_error(
            await self._send(node, keys[0], Pipeline((name, key) for key in keys))
        )

    def _run_with_leases(self, script: Script, keys: Sequence[str], args: Sequence[Any]) -> Any:
        return self._run(script, self._names.with_leases(keys), (self._names.channel, *args))

    async def _run_for_each_key(
        self, keys: list[str], call: Callable[[list[str]], ScriptCall]
    ) -> list[Any]:
        """Run a script that has an answer for each key, on as many groups as it takes."""
        answers: dict[str, Any] = {}
        for group, reply in await self._try_per_group(keys, call):
            answers.update(zip(group, *raise_first_error([reply]), strict=True))
        return [answers[key] for key in keys]

    async def _try_per_group(
        self, keys: list[str], call: Callable[[list[str]], ScriptCall]
    ) -> list[tuple[list[str], Any]]:
        """Each group of the keys, with the reply to its call, or the error."""
        if len(keys) == 1:  # the usual case, which is spared the grouping
            try:
                return [(keys, await self._run(*call(keys)))]
            except exceptions.RedisError as error:
                return [(keys, error)]
        groups = await self._probed_groups(keys)
        results: list[tuple[list[str], Any]] = []
        replies = await self._try_together([call(group) for group in groups])
        for group, reply in zip(groups, replies, strict=True):
            if is_cross_slot(reply) and len(group) > 1:  # it became a cluster after the probe
                singles = [[key] for key in group]
                again = await self._try_together([call(single) for single in singles])
                results += zip(singles, again, strict=True)
            else:
                results.append((group, reply))
        return results

    async def _scan(
        self, node: Node, pattern: str, batch: int, act: Callable[[list[str]], Awaitable[int]]
    ) -> int:
        cursor, count = None, 0
        while cursor != 0:
            command = "SCAN", cursor or 0, "MATCH", pattern, "COUNT", batch
            cursor, found = await self._send_keyless(node, command)
            keys = []
            for key in found:
                try:
                    keys.append(key.decode())
                except UnicodeDecodeError:  # another client's, so it has no lease
                    count += await self._send(node, "", ("DEL", key))
            count += await act(keys)
        return count

    async def _send_keyless(self, node: Node, command: RedisCommand) -> Any:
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
        if len(calls) == 1:
            return [await self._run(*calls[0], node)]
        key = calls[0][1][0]
        try:
            commands = (("EVALSHA", s.sha, len(keys), *keys, *args) for s, keys, args in calls)
            replies: list[Any] = await self._send(node, key, Pipeline(commands))
            if unknown := {
                index: ("EVAL", script.source, len(keys), *keys, *args)
                for index, (script, keys, args) in enumerate(calls)
                if isinstance(replies[index], exceptions.NoScriptError)
            }:
                again = await self._send(node, key, Pipeline(unknown.values()))
                for index, reply in zip(unknown, again, strict=True):
                    replies[index] = reply
        finally:
            if written := [key for script, keys, _ in calls if script.writes for key in keys]:
                self.forget(written)
        for index, reply in enumerate(replies):
            if isinstance(reply, exceptions.RedisError):
                node.failed(key, reply)
                replies[index] = explained(reply)
        return replies


def _split(keys: Iterable[str], by: Callable[[str], Hashable]) -> list[list[str]]:
    if len(listed := list(keys)) == 1:
        return [listed]
    groups: dict[Hashable, list[str]] = {}
    for key in listed:
        groups.setdefault(by(key), []).append(key)
    return [g[at : at + BATCH] for g in groups.values() for at in range(0, len(g), BATCH)]


def _batches(indexes: list[int], calls: Sequence[ScriptCall]) -> Iterator[list[int]]:
    batch: list[int] = []
    keys = 0
    for index in indexes:
        if len(batch) == BATCH or keys >= PIPELINED_KEYS:
            yield batch
            batch, keys = [], 0
        batch.append(index)
        keys += len(calls[index][1])
    yield batch
