"""The in-process tier: copies of one server's strings, dropped when CLIENT TRACKING says so."""

import logging
import math
import select
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from cachetools import LRUCache
from redis import Connection, Redis

from django_stampede.hooks import private
from django_stampede.runtime.primitives import ITEM_OVERHEAD, clock
from django_stampede.stores.redis.pubsub import PING_INTERVAL, Subscription

logger = logging.getLogger("django_stampede")
# A copy is its bytes, when it must go, its size, and when it expires on the server.
LocalCopy = tuple[bytes, float, int, float]


class LocalTier(Subscription):
    """One server's copies, and the connection that says when to drop them."""

    name = "tracking"

    def __init__(
        self, connect: Callable[[], Redis], prefix: str, max_bytes: int, max_age: float
    ) -> None:
        super().__init__(connect)
        self._prefix = prefix
        self._max_age = max_age
        self._copies: LRUCache[str, LocalCopy] = LRUCache(max_bytes, getsizeof=lambda copy: copy[2])
        # The copies from when the connection was lost, and when it was last heard from.
        self._last: tuple[dict[str, LocalCopy], float] = {}, 0.0
        self._fills: dict[str, object] = {}  # keys being read, and by which read
        self._lock = threading.Lock()
        self._connection: Any = None
        self._poll: Callable[[int], object] = bool
        self._error: Exception | None = None
        self._has_warned = False

    def get(self, key: str) -> bytes | None:
        with self._lock:
            # A listener thread can lag far behind busy ones, so each read looks at the socket.
            if self.is_live and self._poll(0):
                self._catch_up()
            try:
                raw, expires, _, _ = self._copies[key]
            except KeyError:
                return None
        return raw if expires > clock() else None

    def get_all(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self.get(keys[0]), *map(self.peek, keys[1:])]

    def peek(self, key: str) -> bytes | None:
        """Like `get`, for a caller that has just looked at the socket."""
        with self._lock:
            try:
                raw, expires, _, _ = self._copies[key]
            except KeyError:
                return None
        return raw if expires > clock() else None

    def expect(self, keys: Iterable[str]) -> object | None:
        """Call before reading. An invalidation from here on cancels the fill that follows."""
        self.start()
        with self._lock:
            if not self.is_live:
                return None
            ticket = object()
            self._fills.update((key, ticket) for key in keys if key.startswith(self._prefix))
            return ticket

    def fill(self, ticket: object, found: Iterable[tuple[str, bytes | None, float]]) -> None:
        """End a read. Each key comes with its bytes, and when they expire on the server."""
        with self._lock:
            for key, raw, expires in found:
                if self._fills.get(key) is not ticket:
                    continue
                del self._fills[key]
                if raw is not None:
                    drop_at, size = min(expires, clock() + self._max_age), len(raw) + len(key)
                    with suppress(ValueError):  # larger than the whole tier
                        self._copies[key] = raw, drop_at, size + ITEM_OVERHEAD, expires

    def forget(self, keys: Iterable[str] | None) -> None:
        with self._lock:
            self._drop(keys)

    def last_known(self) -> tuple[list[tuple[str, bytes, float]], float]:
        """For an outage: the copies with their ttls, and how long ago they were last current."""
        with self._lock:
            if self.is_live:
                self._catch_up()
            copies, heard_at = (dict(self._copies), self._heard_at) if self.is_live else self._last
            now, current = clock(), (item for item in copies.items() if item[1][1] > heard_at)
            return [(key, copy[0], copy[3] - now) for key, copy in current], now - heard_at

    def _stop_trusting(self) -> None:
        last = (dict(self._copies), self._heard_at) if self.is_live else self._last
        self._drop(None)
        self.is_live, self._last = False, last

    def _drop(self, keys: Iterable[str] | None) -> None:
        if keys is None:
            self._copies.clear()
            self._fills.clear()
            self._last = {}, 0.0
        for key in keys or ():
            self._last[0].pop(key, None)
            self._copies.pop(key, None)
            self._fills.pop(key, None)

    def _handle(self, payload: list[bytes] | None) -> None:
        self._drop(None if payload is None else [key.decode(errors="replace") for key in payload])

    def _catch_up(self) -> None:
        try:
            self._drain(self._connection, 0)
        except BaseException as error:
            self._stop_trusting()
            if not isinstance(error, Exception):
                raise
            self._error = error

    def _subscribe(self, connection: Connection) -> None:
        # Redirected to itself, so the tracking cannot end without this connection ending too.
        connection.send_command("CLIENT", "ID")
        own_id = connection.read_response()
        prefix = ("PREFIX", self._prefix) if self._prefix else ()
        connection.send_command("CLIENT", "TRACKING", "ON", "REDIRECT", own_id, "BCAST", *prefix)
        connection.read_response()
        connection.send_command("SUBSCRIBE", "__redis__:invalidate")
        connection.read_response()
        poller = select.poll()
        poller.register(private.socket_of(connection), select.POLLIN)
        with self._lock:
            self._drop(None)
            self._connection, self._poll, self.is_live = connection, poller.poll, True

    def _receive(self, connection: Connection) -> None:
        # Keeps the server's buffer short while nobody reads. Readers do not depend on it.
        self._stopped.block(PING_INTERVAL / 10)
        with self._lock:
            if self.is_live:
                self._catch_up()
            if not self.is_live:
                raise self._error or ConnectionError("A read was interrupted")

    def _ping(self, connection: Connection) -> None:
        with self._lock:
            if self.is_live:  # on a closed connection, redis-py would quietly open an untracked one
                super()._ping(connection)

    def _lost(self, error: Exception | None) -> None:
        with self._lock:
            self._stop_trusting()
        if error is not None and not self._has_warned:
            self._has_warned = True
            logger.warning("LOCAL is off for as long as CLIENT TRACKING does not work: %s", error)


def expiry(asked_at: float, pttl: int) -> float:
    return math.inf if pttl == -1 else asked_at + pttl / 1000
