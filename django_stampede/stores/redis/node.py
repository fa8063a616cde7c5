"""Telling a server in trouble from a mistake in the call or the settings."""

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


class Breaker:
    """Remembers that a server is down, and probes it from a thread so that no caller has to."""

    def __init__(self, name: str, emit: Emitter, down: set["Breaker"]) -> None:
        self.error: BaseException | None = None
        self.opened_at = -math.inf
        self._name = name
        self._emit = emit
        self._down = down  # the cache's open breakers
        self._lock = threading.Lock()
        self._probing = False
        self._refusal_logged = -math.inf

    def check(self, since: float = -math.inf) -> None:
        if (error := self.error) is not None and self.opened_at >= since:
            raise exceptions.ConnectionError(f"Redis at {self._name} is down: {error}")

    def record(self, error: BaseException, probe: Callable[[], object]) -> None:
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
                except RuntimeError:  # at exit; with nothing to close it, it must stay closed
                    return
                self._probing = True
            self.error, self.opened_at = error, clock()
            self._down.add(self)
        logger.error("Redis at %s is down: %s", self._name, error)
        self._emit("outage", None, error=error)

    def close(self, *, recovered: bool = True) -> None:
        with self._lock:
            if self.error is None:
                return
            self.error = None
            self._down.discard(self)
        if recovered:
            lasted = clock() - self.opened_at
            logger.info("Redis at %s is back after %.1f s.", self._name, lasted)
            self._emit("recovered", None, lasted)

    def _probe(self, probe: Callable[[], object]) -> None:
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
    queued = clock()
    if not await turns.acquire(wait, limits.pool_timeout):
        raise exceptions.MaxConnectionsError(
            f"All {limits.connections} Redis connections stayed busy for {limits.pool_timeout:g} "
            "s. Raise max_connections in CONNECTION_POOL_KWARGS."
        )
    try:
        breaker.check(since=queued)  # those ahead timed out; do not repeat it wave after wave
    except BaseException:
        turns.release()
        raise


class Node:
    """One address. Behind it is a server, or a cluster or a proxy that looks like one."""

    # Whether it refuses a command whose keys are in several Cluster slots.
    enforces_slots = False
    # Whether a script reaches all its keys, and when to ask again. Until known, it does not.
    is_one_server = False
    probe_due = -math.inf

    def __init__(self, pool: Pool, limits: ConnectionLimits, breaker: Breaker) -> None:
        self.pool = pool
        self.limits = limits
        self.breaker = breaker
        self._turns = FairSemaphore(limits.connections)

    def execute(self, key: str, command: RedisCommand, resend: bool = True) -> Any:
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
        if is_cross_slot(error):
            self.is_one_server = False
        self.breaker.record(error, lambda: self.pool.send(key, ("EXISTS", key), resend=True))
