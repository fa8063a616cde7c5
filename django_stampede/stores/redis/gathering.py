"""Running several store calls side by side, so that their commands share round trips.

A miss claims a lease, pins its tags and reads the ledger. Each of these is written as an ordinary
coroutine that awaits its replies. `run_together` runs each until it wants to send a command, sends
all those commands as one pipeline, and resumes each with its reply. That needs no event loop, so it
serves sync callers too.
"""

from collections.abc import Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from django_stampede.stores.redis.node import Node
from django_stampede.stores.redis.pools import Pipeline, RedisCommand
from django_stampede.stores.redis.transport import Transport

T = TypeVar("T")
RunningStep = Coroutine[Any, Any, Any]


@dataclass(slots=True)
class _Request:
    """A command that a step wants sent. Awaiting it hands control back to `run_together`."""

    node: Node
    key: str
    command: RedisCommand

    @property
    def commands(self) -> Sequence[RedisCommand]:
        return self.command if type(self.command) is Pipeline else [self.command]

    def __await__(self) -> Generator["_Request", Any, Any]:
        return (yield self)


class GatheringTransport(Transport):
    """Sends nothing itself, and hands each command to `run_together`.

    A pipeline may be sent again as a whole, so every command must be safe to repeat.
    """

    async def send(self, node: Node, key: str, command: RedisCommand, resend: bool = True) -> Any:
        assert resend
        return await _Request(node, key, command)

    async def offload(self, work: Callable[[], T]) -> T:
        raise NotImplementedError


async def run_together(transport: Transport, running: Sequence[RunningStep]) -> list[Any]:
    """Run the steps, and return their results. If any fails, the others still run to the end."""
    outcomes: dict[RunningStep, Any] = dict.fromkeys(running)
    # What to resume each unfinished step with. None starts it.
    replies = dict(outcomes)
    try:
        while replies:
            by_node: dict[Node, dict[RunningStep, _Request]] = {}
            for step, reply in replies.items():
                resume = step.throw if isinstance(reply, Exception) else step.send
                try:
                    request = resume(reply)
                except StopIteration as finished:
                    outcomes[step] = finished.value
                except Exception as error:
                    outcomes[step] = error
                else:
                    by_node.setdefault(request.node, {})[step] = request
            replies = {}
            for requests in by_node.values():
                answers = await _send(transport, list(requests.values()))
                replies.update(zip(requests, answers, strict=True))
    finally:
        for step in running:
            step.close()
    for outcome in outcomes.values():
        if isinstance(outcome, Exception):
            raise outcome
    return list(outcomes.values())


async def _send(transport: Transport, requests: list[_Request]) -> list[Any]:
    """Send requests to one node in one round trip. Returns each one's reply, or its error."""
    node = requests[0].node
    key = requests[0].key
    try:
        if len(requests) == 1:
            return [await transport.send(node, key, requests[0].command)]
        commands = Pipeline(command for request in requests for command in request.commands)
        flat = iter(await transport.send(node, key, commands))
    except Exception as error:
        return [error] * len(requests)
    replies: list[Any] = []
    for request in requests:
        if type(request.command) is Pipeline:
            replies.append([next(flat) for _ in request.commands])
        else:
            reply = next(flat)
            replies.append(reply)
            if isinstance(reply, Exception):
                node.failed(request.key, reply)
    return replies
