"""Running several steps side by side, so that their commands share round trips."""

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
    """A step waits for this command's reply."""

    node: Node
    key: str
    command: RedisCommand

    @property
    def commands(self) -> Sequence[RedisCommand]:
        return self.command if type(self.command) is Pipeline else [self.command]

    def __await__(self) -> Generator["_Request", Any, Any]:
        return (yield self)


class GatheringTransport(Transport):
    """Hands each command to `run_together`. Only those that are safe to repeat may take it."""

    async def send(self, node: Node, key: str, command: RedisCommand, resend: bool = True) -> Any:
        assert resend
        return await _Request(node, key, command)

    async def offload(self, work: Callable[[], T]) -> T:
        raise NotImplementedError


async def run_together(transport: Transport, all_steps: Sequence[RunningStep]) -> list[Any]:
    """Each one's result. They are all run to their end before the first one's error is raised."""
    outcomes: dict[RunningStep, Any] = dict.fromkeys(all_steps)
    replies = dict(outcomes)
    try:
        while replies:
            by_node: dict[Node, dict[RunningStep, _Request]] = {}
            for steps, reply in replies.items():
                try:
                    request = (steps.throw if isinstance(reply, Exception) else steps.send)(reply)
                except StopIteration as finished:
                    outcomes[steps] = finished.value
                except Exception as error:
                    outcomes[steps] = error
                else:
                    by_node.setdefault(request.node, {})[steps] = request
            replies = {}
            for requests in by_node.values():
                answers = await _send(transport, list(requests.values()))
                replies.update(zip(requests, answers, strict=True))
    finally:
        for steps in all_steps:
            steps.close()
    for outcome in outcomes.values():
        if isinstance(outcome, Exception):
            raise outcome
    return list(outcomes.values())


async def _send(transport: Transport, requests: list[_Request]) -> list[Any]:
    """For each request to one node, its reply or its error."""
    node, key = requests[0].node, requests[0].key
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
            replies.append(reply := next(flat))
            if isinstance(reply, Exception):
                node.failed(request.key, reply)
    return replies
