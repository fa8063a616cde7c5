"""What a process does for the ledger when it has Redis back.

After a connection has ended, the server may have been restarted from an older snapshot. Its clock
can then look unchanged, so the ledger is asked before the next hit, and notices the restart.

After an outage, another process may have exited with writes that it could not report. Nobody knows
which tables those were, so all are stamped. The first process to come back does that for all.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from django_stampede.core.ledger import LedgerStore
from django_stampede.runtime.primitives import clock, start_thread

# The processes come back from one outage within this many seconds of each other.
SAME_OUTAGE = 10.0
ATTEMPTS = 10
PAUSE = 0.02


class Doubt(NamedTuple):
    """The mirror cannot be trusted until the ledger has been asked."""

    # Every table must have been stamped since this moment. None if there was no outage.
    outdate_since: float | None

    async def outdate(self, store: LedgerStore) -> bool:
        """True if it fell to this process to stamp every table."""
        if self.outdate_since is None:
            return False
        return await store.outdate_ledger(clock() - self.outdate_since)


class Recovery:
    """One tracker's doubt, from a reconnection until the next answer of the ledger."""

    def __init__(self, sync: Callable[[], object]) -> None:
        self.doubt: Doubt | None = None
        self._sync = sync
        self._lock = threading.Lock()

    def note_reconnect(self, lasted: float | None) -> None:
        with self._lock:
            since = self.doubt.outdate_since if self.doubt else None
            if lasted is not None:
                since = clock() - min(lasted, SAME_OUTAGE)
            self.doubt = Doubt(since)
        if lasted is not None:
            # Processes that did not notice the outage must not wait for this one's next request.
            with suppress(RuntimeError):  # no thread can start at exit
                start_thread("recovery", self._tell_ledger)

    def _tell_ledger(self) -> None:
        for _ in range(ATTEMPTS):
            time.sleep(PAUSE)  # the breaker closes only after its listener has returned
            with suppress(Exception):
                if self.doubt:
                    self._sync()
                return

    def settle(self, doubt: Doubt | None) -> None:
        """The ledger has answered. `doubt` is the one from before it was asked."""
        if doubt:
            with self._lock:
                if self.doubt is doubt:  # a later one needs a later answer
                    self.doubt = None
