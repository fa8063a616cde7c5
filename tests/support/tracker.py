"""What the tests know of the tracker's private state."""

from contextlib import contextmanager
from unittest import mock

from django_stampede.core.capture import Capture, capturing
from django_stampede.core.entry import Entry
from django_stampede.core.lease import Lease
from django_stampede.core.ledger import CLOCK
from django_stampede.runtime.executors import drive
from django_stampede.tracking.recording import TrackedBuild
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
    sent, store = [], cache.handle().store._server
    send = store._send

    def counted(node, key, command, *args):
        sent.append(command[0])
        return send(node, key, command, *args)

    with mock.patch.object(store, "_send", counted):
        yield sent


def stamp_after_the_callback():
    """Take each entry's stamp after its callback, and not before it."""
    original = TrackedBuild.tables_read

    def stamped_late(self, *args, **kwargs):
        tables_read, tracker = original(self, *args, **kwargs), self._cache
        now = drive(tracker._sync(tracker._store))[1].position.stamp
        return tables_read and tables_read._replace(as_of=now)

    TrackedBuild.tables_read = stamped_late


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
    """A leader stops at the given gate before its claim, so others can join before its run."""
    gate, claim = Loader(held=True), Lease.claim

    def held(lease, *args, **kwargs):
        if lease.handle.runtime is cache.handle().runtime:
            gate()
        return claim(lease, *args, **kwargs)

    with mock.patch.object(Lease, "claim", held):
        yield gate


def tracker_of(cache):
    return cache.handle().runtime.tracker


def tables_read_by(cache, key):
    """What the stored entry keeps about the database."""
    raw = cache.client.get_client().get(cache.make_key(key))
    return Entry(raw).tables_read


def sync_mirror(cache):
    """It also sends the backlog."""
    tracker = tracker_of(cache)
    drive(tracker._sync(tracker._store))


def after_next_look_at_mirror(cache, step):
    """Run `step` once, just after the tracker has taken the mirror's snapshot."""
    mirror, steps = tracker_of(cache)._mirror, [step]

    class Gated(type(mirror)):
        def __getattribute__(self, name):
            found = super().__getattribute__(name)
            if name == "snapshot" and steps:
                steps.pop()()
            return found

    mirror.__class__ = Gated
