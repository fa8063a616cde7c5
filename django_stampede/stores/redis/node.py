"""One Redis address: a bound on the commands that are under way, and a memory of its outage.

A server that hangs would cost every caller a socket timeout. So the first failure opens the node's
breaker. Callers who check the breaker then fail at once, until a thread finds that the server
answers again.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from redis import exceptions

from django_stampede.runtime.executors import drive
from django_stampede.runtime.primitives import FairSemaphore, Wait, block, clock, start_thread
from django_stampede.signals import Emitter
from django_stampede.stores.redis.errors import ERRORS, is_cross_slot, is_outage, is_refusal
from django_stampede.stores.redis.pools import Pool, RedisCommand

logger = logging.getLogger("django_stampede")
RECOVERY_CHECK_INTERVAL = 0.1
REFUSAL_LOG_INTERVAL = 60.0


class OpenBreakers(set["Breaker"]):
    """Those of one cache's servers that are down."""

    # It is given a breaker and how long that was open, or None if only a connection had ended.
    on_reconnect: Callable[["Breaker", float | None], None] | None = None


class Breaker:
    """A circuit breaker. While the server is down it is open, and a thread looks for its return."""

    def __init__(self, name: str, emit: Emitter, down: OpenBreakers) -> None:
        self.error: BaseException | None = None
        self.opened_at = -math.inf
        self._name = name
        self._emit = emit
        # The open breakers of the whole cache. While it is empty, a hit need check none of them.
        self._down = down
        self._lock = threading.Lock()
        self._probing = False
        self._refusal_logged = -math.inf

    def check(self, since: float = -math.inf) -> None:
        """Raise if the server is known to be down, unless it went down before `since`."""
        if (error := self.error) is not None and self.opened_at >= since:
            raise exceptions.ConnectionError(f"Redis at {self._name} is down: {error}")

    def record(self, error: BaseException, probe: Callable[[], object]) -> None:
        """Take note of a command's error. `probe` sends a harmless command to the same server."""
        if is_outage(error):
            self._open(error, probe)
        elif is_refusal(error) and clock() > self._refusal_logged + REFUSAL_LOG_INTERVAL:
            self._refusal_logged = clock()
            logger.warning("Redis at %s refuses commands: %s", self._name, error)

    def _open(self, error: BaseException, probe: Callable[[], object]) -> None:
        with self._lock:
            if self.error is not None:
                return
            if not self._probing:
                try:
                    start_thread("probe", lambda: self._probe(probe))
                except RuntimeError:
                    # No thread can start at exit. Nothing would close the breaker, so leave it.
                    return
                self._probing = True
            self.error = error
            self.opened_at = clock()
            self._down.add(self)
        logger.error("Redis at %s is down: %s", self._name, error)
        self._emit("outage", None, error=error)

    def close(self, *, recovered: bool = True) -> None:
        """End the outage. Without `recovered`, the cache is being discarded, so nobody is told."""
        with self._lock:
            if self.error is None:
                return
            if recovered:  # before any caller is let through
                self.note_reconnect(clock() - self.opened_at)
            self.error = None
            self._down.discard(self)
        if recovered:
            lasted = clock() - self.opened_at
            logger.info("Redis at %s is back after %.1f s.", self._name, lasted)
            self._emit("recovered", None, lasted)

    def note_reconnect(self, lasted: float | None = None) -> None:
        """Whatever answers now may have been restarted, and lost what it was told."""
        if self._down.on_reconnect:
            self._down.on_reconnect(self, lasted)

    def _probe(self, probe: Callable[[], object]) -> None:
        """Ask the server until it answers. Any answer ends the outage, even an error."""
        while True:
            time.sleep(RECOVERY_CHECK_INTERVAL)
            with self._lock:
                if self.error is None:
                    self._probing = False
                    return
            try:
                probe()
            except Exception as error:
                if is_outage(error):
                    continue
            with suppress(Exception):
                self.close()


class ConnectionLimits(NamedTuple):
    """How many commands may be under way, and how long one more waits for its turn."""

    connections: int
    pool_timeout: float


async def queue_for(
    turns: FairSemaphore, wait: Wait, limits: ConnectionLimits, breaker: Breaker
) -> None:
    """Wait for a free connection. The caller must release `turns` after its command."""
    queued = clock()
    if not await turns.acquire(wait, limits.pool_timeout):
        raise exceptions.MaxConnectionsError(
            f"All {limits.connections} Redis connections stayed busy for {limits.pool_timeout:g} "
            "s. Raise max_connections in CONNECTION_POOL_KWARGS."
        )
    try:
        # If the server went down while this caller queued, give up now. Otherwise each wave of
        # queued callers would sit through a timeout of its own.
        breaker.check(since=queued)
    except BaseException:
        turns.release()
        raise


class Node:
    """One address. Behind it is a server, or a cluster or a proxy that looks like one."""

    # Whether it refuses a command whose keys are in several Cluster slots.
    enforces_slots = False
    # Whether one server is behind the address, so that a script may take any keys. It is False
    # until a probe has shown that.
    is_one_server = False
    # When to probe for that again, by `clock()`.
    probe_due = -math.inf

    def __init__(self, pool: Pool, limits: ConnectionLimits, breaker: Breaker) -> None:
        self.pool = pool
        self.limits = limits
        self.breaker = breaker
        pool.on_reconnect = breaker.note_reconnect
        self._turns = FairSemaphore(limits.connections)

    def execute(self, key: str, command: RedisCommand, resend: bool = True) -> Any:
        """Send a command and block for its reply. `key` routes it, where that is needed."""
        if not self._turns.take():
            drive(queue_for(self._turns, block, self.limits, self.breaker))
        try:
            reply = self.pool.send(key, command, resend)
        except ERRORS as error:
            self.failed(key, error)
            raise
        finally:
            self._turns.release()
        if self.breaker.error is not None:
            self.breaker.close()
        return reply

    def failed(self, key: str, error: BaseException) -> None:
        """Learn from a command's error: the server may be down, or may have become a Cluster."""
        if is_cross_slot(error):
            self.is_one_server = False
        self.breaker.record(error, lambda: self.pool.send(key, ("EXISTS", key), resend=True))
