"""A connection that only listens, kept alive by a thread of its own."""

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
# A connection can die with no error. After this long without a word, it is taken as dead.
SILENCE_LIMIT = 5.0
FIRST_RETRY = 0.1
LONGEST_RETRY = 2.0
RETRY_AFTER_REFUSAL = 60.0


class Subscription:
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
        raise NotImplementedError

    def _receive(self, connection: Connection) -> None:
        """Wait up to PING_INTERVAL for messages, and handle them."""
        raise NotImplementedError

    def _ping(self, connection: Connection) -> None:
        connection.send_command("PING", check_health=False)

    def _handle(self, payload: Any) -> None:
        raise NotImplementedError

    def _lost(self, error: Exception | None) -> None:
        self.is_live = False
        logger.debug("The %s connection was lost: %s", self.name, error)

    def _drain(self, connection: Connection, timeout: float) -> None:
        while connection.can_read(timeout):
            reply, self._heard_at, timeout = connection.read_response(), clock(), 0
            if reply[0] == b"message":
                self._handle(reply[2])

    def _run(self) -> None:
        pause = FIRST_RETRY
        while not self._stopped.is_set:
            client, failure = None, None
            try:
                client = cast(Any, self._connect())
                self._heard_at = clock()
                self._subscribe(client.connection)
                pause = FIRST_RETRY
                self._listen(client.connection)
            except Exception as error:
                failure = error
            self._lost(None if self._stopped.is_set else failure)  # once stopped, it is no news
            if client is not None:
                with suppress(Exception):
                    client.connection.disconnect()
                    client.close()
            refused = isinstance(failure, exceptions.ResponseError)
            self._stopped.block(RETRY_AFTER_REFUSAL if refused else pause)
            pause = min(pause * 2, LONGEST_RETRY)

    def _listen(self, connection: Connection) -> None:
        pinged_at = clock()
        relay = relay_in(vars(connection))
        renewals = relay and relay.renewals
        # A subscribed connection cannot take a new token, so a new connection does.
        while not self._stopped.is_set and renewals == (relay and relay.renewals):
            self._receive(connection)
            now = clock()
            if now - pinged_at >= PING_INTERVAL and now - self._heard_at >= self._quiet_limit():
                if (
                    pinged_at > self._heard_at
                    and now - self._heard_at > SILENCE_LIMIT + self._quiet_limit()
                ):
                    raise exceptions.TimeoutError("No answer to PING")
                self._ping(connection)
                pinged_at = now

    def _quiet_limit(self) -> float:
        """How long it may be quiet before it is asked whether it is still there."""
        return PING_INTERVAL


class Listener(Subscription):
    """Wakes this process's waiters when a lease or lock is let go anywhere."""

    name = "listener"

    def __init__(self, connect: Callable[[], Redis], channel: str, wakeups: Wakeups) -> None:
        super().__init__(connect)
        self._channel = channel
        self._wakeups = wakeups

    def _subscribe(self, connection: Connection) -> None:
        connection.send_command("SUBSCRIBE", self._channel)
        connection.read_response()
        self.is_live = True
        self._wakeups.wake_all()  # anything may have been missed until now

    def _receive(self, connection: Connection) -> None:
        self._drain(connection, PING_INTERVAL)

    def _handle(self, payload: bytes) -> None:
        self._wakeups.wake([payload.decode(errors="replace")])

    def _lost(self, error: Exception | None) -> None:
        was_live = self.is_live
        super()._lost(error)
        if was_live:
            self._wakeups.wake_all()

    def _quiet_limit(self) -> float:
        return 15.0  # waiters also look for themselves, so a dead line only slows them
