"""What the memory store keeps for the whole cache: permits, the ledger and the statistics."""

import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from django_stampede.core.counts import Sheet, add_to
from django_stampede.core.ledger import (
    HAS_MARKS,
    MARK_SEPARATOR,
    STAMPS_PER_SECOND,
    UNMARKED,
    News,
    Position,
    Reconnected,
)
from django_stampede.core.store import PermitTerms
from django_stampede.runtime.primitives import BoundedDict, Wakeups, clock


class MemoryPermits:
    """The permits of MAX_CONCURRENT_REBUILDS. It follows `redis/lua/permits.lua`."""

    def __init__(self, wakeups: Wakeups) -> None:
        self.wakeups = wakeups
        self._mutex = threading.RLock()
        # When each holder's permit lapses, by token.
        self._holders: dict[str, float] = {}
        # Each waiter's rank and time of arrival, by token. The lowest pair is served first.
        self._queue: dict[str, tuple[int, float]] = {}
        # Tokens that were returned lately, so that a late renewal does not bring one back.
        self._returned: BoundedDict[bool] = BoundedDict()

    def permit_key(self) -> str:
        return ""

    async def ask_for_permit(self, permit: PermitTerms) -> float:
        with self._mutex:
            self._returned.discard(permit.token)
            if permit.token not in self._holders:
                self._queue.setdefault(permit.token, (permit.rank, clock() - permit.age))
            self._grant(permit)
            return 0 if permit.token in self._holders else permit.lease / 3

    async def return_permit(self, permit: PermitTerms) -> None:
        with self._mutex:
            self._returned.put(permit.token, True)
            self._holders.pop(permit.token, None)
            self._queue.pop(permit.token, None)
            self._grant(permit)

    async def renew_permits(self, permits: Sequence[PermitTerms]) -> None:
        with self._mutex:
            held = (permit for permit in permits if not self._returned.get(permit.token))
            self._holders.update((permit.token, clock() + permit.lease) for permit in held)

    def _grant(self, terms: PermitTerms) -> None:
        """Drop the permits that have lapsed, and give the free ones to the first in the queue."""
        now = clock()
        self._holders = {token: lapses for token, lapses in self._holders.items() if lapses > now}
        while self._queue and len(self._holders) < terms.limit:
            token = self._next_waiter(is_last=len(self._holders) == terms.limit - 1)
            if token is None:
                return
            del self._queue[token]
            self._holders[token] = now + terms.lease
            self.wakeups.wake([token])

    def _next_waiter(self, *, is_last: bool) -> str | None:
        """By rank, then by how few its view holds, then by arrival."""
        held = Counter(token.partition("@")[2] for token in self._holders)
        places = []
        for token, (rank, arrived) in self._queue.items():
            view = token.partition("@")[2]
            if not (is_last and view and held[view]):
                places.append((rank, held[view], arrived, token))
        return min(places)[-1] if places else None

    async def count_processes(self, token: str, ttl: float) -> int:
        return 1


class MemoryLedger:
    """When each table was last written. It follows `redis/lua/ledger.lua`.

    On Redis, a hit reads a small clock key to learn whether it must ask the ledger. Asking this one
    costs no round trip, so it keeps no clock.
    """

    def __init__(self) -> None:
        self._position = Position(os.urandom(8).hex().encode())
        # The stamp of each table's last write. The dict is kept in the order of the stamps.
        self._written: dict[str, int] = {}
        self._ledger_lock = threading.Lock()

    async def sync_ledger(
        self, known: Position, written: Collection[str], watched: Collection[str]
    ) -> News:
        with self._ledger_lock:
            epoch, last = self._position
            stamp = max(int(clock() * STAMPS_PER_SECOND), last + 1)
            self._position = Position(epoch, stamp)
            # The stamps are kept in order, so here a write without marks stamps "!" at once.
            unmarked = [
                f"{name}{MARK_SEPARATOR}{UNMARKED}"
                for name in written
                if MARK_SEPARATOR not in name
                and f"{name}{MARK_SEPARATOR}{HAS_MARKS}" not in written
            ]
            for name in (*written, *unmarked):
                self._written.pop(name, None)
                self._written[name] = stamp
            # A caller who knows another epoch knows nothing of this ledger, and gets all of it.
            since = known.stamp if known.epoch == epoch else 0
            news = {}
            for table, at in reversed(self._written.items()):
                if at <= since:
                    break
                news[table] = at
            return News(self._position, b"", news)

    async def outdate_ledger(self, unless_within: float) -> bool:
        return False  # this ledger loses no report

    def on_reconnect(self, listener: Reconnected) -> None:
        """It is never away."""


class MemoryCounts:
    """The statistics. Only this process can read them, so `cache_stats` in a shell sees none."""

    def __init__(self) -> None:
        self._sheets: dict[Sheet, dict[str, int]] = {}
        self._sheets_lock = threading.Lock()

    def takes_counts(self, sheet: Sheet) -> bool:
        return True

    async def add_counts(self, sheet: Sheet, counts: Mapping[str, int], ttl: float) -> None:
        with self._sheets_lock:
            for expired in [known for known in self._sheets if known.expires_at <= time.time()]:
                del self._sheets[expired]
            add_to(self._sheets.setdefault(sheet, {}), counts)

    async def read_counts(self, sheets: Sequence[Sheet]) -> list[dict[str, int]]:
        with self._sheets_lock:
            return [dict(self._sheets.get(sheet, {})) for sheet in sheets]

    def _clear_counts(self) -> None:
        with self._sheets_lock:
            self._sheets.clear()
