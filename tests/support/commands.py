"""Stepping in between two commands of one call."""

from django_stampede.stores.redis.node import Node
from django_stampede.stores.redis.pools import Pipeline
from django_stampede.stores.redis.scripts import CLAIM


def before_command(monkeypatch, matches, step):
    """Run `step` once, before a sync caller sends the first command that matches."""
    execute, steps = Node.execute, [step]

    def stepping_in(node, key, command, resend=True):
        commands = command if type(command) is Pipeline else [command]
        if not (steps and any(found := list(map(matches, commands)))):
            return execute(node, key, command, resend)
        at = found.index(True)  # a pipeline is not atomic
        head = execute(node, key, Pipeline(commands[:at])) if at else []
        steps.pop()()
        if not at:
            return execute(node, key, command, resend)
        return head + execute(node, key, Pipeline(commands[at:]))

    monkeypatch.setattr(Node, "execute", stepping_in)
    return lambda: not steps


def before_a_resent_claim(monkeypatch, step):
    """As after a restart, when the server has learnt the other scripts again."""
    monkeypatch.setattr(CLAIM, "sha", "0" * 40)
    return before_command(monkeypatch, lambda command: command[1] == CLAIM.source, step)


def before_reply(monkeypatch, matches, step):
    """Run `step` once, while the reply to the first command that matches is on its way."""
    execute, steps = Node.execute, [step]

    def stepping_in(node, key, command, resend=True):
        reply = execute(node, key, command, resend)
        if steps and any(map(matches, command if type(command) is Pipeline else [command])):
            steps.pop()()
        return reply

    monkeypatch.setattr(Node, "execute", stepping_in)
    return lambda: not steps


def sent_to_servers_known_down(monkeypatch):
    """A list of such commands by sync callers. To a hung server, each would cost a timeout."""
    execute, sent = Node.execute, []

    def noting(node, key, command, resend=True):
        if node.breaker.error:
            sent.append(command)
        return execute(node, key, command, resend)

    monkeypatch.setattr(Node, "execute", noting)
    return sent


def is_claim(command):
    return command[1] == CLAIM.sha
