"""Connections that only listen, each kept alive by a thread of its own.

`Subscription` connects, pings when the line is quiet, and connects again after a loss. `Listener`
uses it for wake-ups, and `LocalTier`, in `local.py`, for invalidations.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from redis import Connection, Redis, exceptions

from django_stampede.runtime.primitives import Event, Wakeups, clock, start_thread
from django_stampede.stores.redis.options import relay_in

logger = logging.getLogger("django_stampede")
PING_INTERVAL = 1.0
# A connection can die without an error. If a ping gets no answer for this long, it counts as dead.
SILENCE_LIMIT = 5.0
FIRST_RETRY = 0.1
LONGEST_RETRY = 2.0
# A server that refuses the subscription, as an ACL may, is unlikely to change its mind soon.
RETRY_AFTER_REFUSAL = 60.0


class Subscription:
    """The thread that keeps one listening connection open. `is_live` says if it is working."""

    name: str

    def __init__(self, connect: Callable[[], Redis]) -> None:
        self.is_live = False
        self._connect = connect
        self._started = False
        self._stopped = Event()
        self._starting = threading.Lock()
        self._heard_at = 0.0

    def start(self) -> None:
        if not self._started:
            with self._starting, suppress(RuntimeError):  # no new threads at exit
                if not self._started:
                    start_thread(self.name, self._run)
                    self._started = True

    def stop(self) -> None:
        self._stopped.set()

    def _subscribe(self, connection: Connection) -> None:
        """Set up a new connection, and set `is_live`."""
        raise NotImplementedError

    def _receive(self, connection: Connection) -> None:
        """Wait up to PING_INTERVAL for messages, and handle them."""
        raise NotImplementedError

    def _ping(self, connection: Connection) -> None:
        connection.send_command("PING", check_health=False)

    def _handle(self, payload: Any) -> None:
        """Act on one message."""
        raise NotImplementedError

    def _lost(self, error: Exception | None) -> None:
        """The connection has ended, so messages will be missed. After `stop`, `error` is None."""
        self.is_live = False
        logger.debug("The %s connection was lost: %s", self.name, error)

    def _drain(self, connection: Connection, timeout: float) -> None:
        """Wait up to `timeout` for a first reply, and then handle all that have arrived."""
        while connection.can_read(timeout):
            reply = connection.read_response()
            self._heard_at = clock()
            timeout = 0
            if reply[0] == b"message":
                self._handle(reply[2])

    def _run(self) -> None:
        pause = FIRST_RETRY
        while not self._stopped.is_set:
            client = None
            failure = None
            try:
                client = cast(Any, self._connect())
                self._heard_at = clock()
                self._subscribe(client.connection)
                pause = FIRST_RETRY
                self._listen(client.connection)
            except Exception as error:
                failure = error
            # After stop(), an error is to be expected, and is not worth a warning.
            self._lost(None if self._stopped.is_set else failure)
            if client is not None:
                with suppress(Exception):
                    client.connection.disconnect()
                    client.close()
            refused = isinstance(failure, exceptions.ResponseError)
            self._stopped.block(RETRY_AFTER_REFUSAL if refused else pause)
            pause = min(pause * 2, LONGEST_RETRY)

    def _listen(self, connection: Connection) -> None:
        """Handle messages until it is stopped or its token is renewed. Raises if the line dies."""
        pinged_at = clock()
        relay = relay_in(vars(connection))
        renewals = relay and relay.renewals
        # A subscribed connection cannot take a new token. So return, and `_run` opens a new one.
        while not self._stopped.is_set and renewals == (relay and relay.renewals):
            self._receive(connection)
            now = clock()
            quiet_for = now - self._heard_at
            if now - pinged_at >= PING_INTERVAL and quiet_for >= self._quiet_limit():
                is_unanswered = pinged_at > self._heard_at
                if is_unanswered and quiet_for > SILENCE_LIMIT + self._quiet_limit():
                    raise exceptions.TimeoutError("No answer to PING")
                self._ping(connection)
                pinged_at = now

    def _quiet_limit(self) -> float:
        """How long the connection may be silent before it is pinged."""
        return PING_INTERVAL


class Listener(Subscription):
    """Wakes this process's waiters when any process lets go of a lease, a lock or a permit."""

    name = "listener"

    def __init__(self, connect: Callable[[], Redis], channel: str, wakeups: Wakeups) -> None:
        super().__init__(connect)
        self._channel = channel
        self._wakeups = wakeups

    def _subscribe(self, connection: Connection) -> None:
        connection.send_command("SUBSCRIBE", self._channel)
        connection.read_response()
        self.is_live = True
        # Wake-ups may have been missed until now, so have every waiter check for itself.
        self._wakeups.wake_all()

    def _receive(self, connection: Connection) -> None:
        self._drain(connection, PING_INTERVAL)

    def _handle(self, payload: bytes) -> None:
        self._wakeups.wake([payload.decode(errors="replace")])

    def _lost(self, error: Exception | None) -> None:
        was_live = self.is_live
        super()._lost(error)
        # Waiters chose a long pause because wake-ups were arriving. Have them choose again.
        if was_live:
            self._wakeups.wake_all()

    def _quiet_limit(self) -> float:
        # Waiters also check for themselves, so a dead line only slows them. Pings can be rare.
        return 15.0
