"""The LOCAL tier: copies of one server's values in this process.

With CLIENT TRACKING, Redis announces every change to a key with our prefix, and the copy is
dropped. Three things keep a copy from outliving its value:

- Each read first takes in the announcements that have arrived on the socket.
- A change that is announced while a value is being read cancels the copy of that value.
- If the connection is lost, all copies go, and none is made until it is back.
"""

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
# A value's bytes, when to drop them, their size, and when the value expires on the server. It is a
# plain tuple because each hit unpacks one.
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
        # The copies as they were when the connection was lost, and when it was last heard from.
        # Only ON_OUTAGE "memory" uses them.
        self._last: tuple[dict[str, LocalCopy], float] = {}, 0.0
        # The keys that are being read from the server, each with the ticket of its latest read.
        self._fills: dict[str, object] = {}
        self._lock = threading.Lock()
        self._connection: Any = None
        # Tells whether the socket has something to read. `bool(0)` says no until there is a socket.
        self._poll: Callable[[int], object] = bool
        self._error: Exception | None = None
        self._has_warned = False

    def get(self, key: str) -> bytes | None:
        """The key's copy, or None."""
        with self._lock:
            # Busy threads can keep the listening thread waiting for long, so each read looks at the
            # socket itself.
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
        """Like `get`, but it skips the socket. Use it only straight after a `get`."""
        with self._lock:
            try:
                raw, expires, _, _ = self._copies[key]
            except KeyError:
                return None
        return raw if expires > clock() else None

    def expect(self, keys: Iterable[str]) -> object | None:
        """Announce a read of these keys from the server. Returns a ticket for `fill`.

        A change to a key from now on cancels its ticket. None means that no copies can be made now.
        """
        self.start()
        with self._lock:
            if not self.is_live:
                return None
            ticket = object()
            self._fills.update((key, ticket) for key in keys if key.startswith(self._prefix))
            return ticket

    def fill(self, ticket: object, found: Iterable[tuple[str, bytes | None, float]]) -> None:
        """End a read, and keep what its ticket still covers: each key with its bytes and expiry."""
        with self._lock:
            for key, raw, expires in found:
                if self._fills.get(key) is not ticket:
                    continue
                del self._fills[key]
                if raw is not None:
                    drop_at = min(expires, clock() + self._max_age)
                    size = len(raw) + len(key) + ITEM_OVERHEAD
                    with suppress(ValueError):  # the value is larger than the whole tier
                        self._copies[key] = raw, drop_at, size, expires

    def forget(self, keys: Iterable[str] | None) -> None:
        """Drop these keys' copies, or all if None, without waiting for the server to say so."""
        with self._lock:
            self._drop(keys)

    def last_known(self) -> tuple[list[tuple[str, bytes, float]], float]:
        """For an outage: the copies with their ttls, and how long ago they were last good."""
        with self._lock:
            if self.is_live:
                self._catch_up()
            copies, heard_at = (dict(self._copies), self._heard_at) if self.is_live else self._last
            now = clock()
            current = [
                (key, raw, expires - now)
                for key, (raw, drop_at, _, expires) in copies.items()
                if drop_at > heard_at
            ]
            return current, now - heard_at

    def _stop_trusting(self) -> None:
        """Changes will go unheard from now on, so set the copies aside."""
        last = (dict(self._copies), self._heard_at) if self.is_live else self._last
        self._drop(None)
        self.is_live = False
        self._last = last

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
        """The payload lists the keys that have changed. It is None after a flush."""
        self._drop(None if payload is None else [key.decode(errors="replace") for key in payload])

    def _catch_up(self) -> None:
        """Take in the announcements that have arrived. The caller holds the lock."""
        try:
            self._drain(self._connection, 0)
        except BaseException as error:
            self._stop_trusting()
            if not isinstance(error, Exception):
                raise
            # The listening thread raises it, and connects again.
            self._error = error

    def _subscribe(self, connection: Connection) -> None:
        # The announcements are redirected to this same connection. With a second one, the tracking
        # could end while the listening one still seemed healthy.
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
            self._connection = connection
            self._poll = poller.poll
            self.is_live = True

    def _receive(self, connection: Connection) -> None:
        # Readers take in announcements themselves. This only keeps them from piling up on the
        # server while nobody reads.
        self._stopped.block(PING_INTERVAL / 10)
        with self._lock:
            if self.is_live:
                self._catch_up()
            if not self.is_live:
                raise self._error or ConnectionError("A read was interrupted")

    def _ping(self, connection: Connection) -> None:
        with self._lock:
            # On a closed connection, redis-py would quietly open a new one that has no tracking.
            if self.is_live:
                super()._ping(connection)

    def _lost(self, error: Exception | None) -> None:
        with self._lock:
            self._stop_trusting()
        if error is not None and not self._has_warned:
            self._has_warned = True
            logger.warning("LOCAL is off for as long as CLIENT TRACKING does not work: %s", error)


def expiry(asked_at: float, pttl: int) -> float:
    """When a key expires by `clock()`, given its PTTL and the time just before that was asked."""
    return math.inf if pttl == -1 else asked_at + pttl / 1000
