"""What the tests know of the tracker's private state."""

from contextlib import contextmanager
from unittest import mock

from django_stampede.core.capture import Capture, capturing
from django_stampede.core.lease import Lease
from django_stampede.core.ledger import CLOCK
from django_stampede.runtime.executors import drive
from django_stampede.tracking.recording import Recorded
from tests.support.callers import Loader


def ledger_keys(cache):
    """The clock's and the ledger's."""
    helpers = f"{cache.key_prefix}:stampede:"
    return f"{helpers}tag:{CLOCK}", helpers + CLOCK


def unsent_tables(cache):
    return set(cache.handle().runtime.tracker._backlog.tables)


def stop_retries(monkeypatch):
    monkeypatch.setattr("django_stampede.tracking.backlog.UnsentTables._retry", lambda self: None)


@contextmanager
def commands_sent(cache):
    """Gives a list that gets the name of each command that the cache sends."""
    sent, store = [], cache.handle().store
    send = store._send

    def counted(node, key, command, *args):
        sent.append(command[0])
        return send(node, key, command, *args)

    with mock.patch.object(store, "_send", counted):
        yield sent


def remove_the_fence():
    """Take each entry's stamp after its callback, as a tracker without a fence would."""
    fenced = Recorded.tables_read

    def unfenced(self, *args, **kwargs):
        tables_read, tracker = fenced(self, *args, **kwargs), self._cache
        now = drive(tracker._sync(tracker._store))[1].position.stamp
        return tables_read and tables_read._replace(as_of=now)

    Recorded.tables_read = unfenced


def as_request(function):
    """Its reads are then kept as a view's are."""

    def run():
        with capturing(Capture("request")):
            return function()

    return run


@contextmanager
def waits_held(cache):
    """A caller who is about to wait for another process stops at the given gate instead."""
    gate = Loader(False, held=True)
    with mock.patch.object(cache.handle().store, "listen", gate):
        yield gate


@contextmanager
def claims_held(cache):
    """A leader stops at the given gate before she claims, so others can join before her run."""
    gate, claim = Loader(held=True), Lease.claim

    def held(lease, *args, **kwargs):
        if lease.handle.runtime is cache.handle().runtime:
            gate()
        return claim(lease, *args, **kwargs)

    with mock.patch.object(Lease, "claim", held):
        yield gate
