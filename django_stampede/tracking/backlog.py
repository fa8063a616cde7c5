"""The written tables that could not be reported to the ledger, because Redis was away."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress

from django_stampede.runtime.retrying import RetrySet

logger = logging.getLogger("django_stampede")
FIRST_RETRY = 0.05
LONGEST_RETRY = 1.0


class UnsentTables(RetrySet[str]):
    """Holds the tables' names rather than each write, so the schema bounds its size."""

    def __init__(self, send: Callable[[], object]) -> None:
        """`send` reports the tables to the ledger, inside `sending()`."""
        super().__init__("ledger")
        # A copy of the backlog that is replaced and never changed, so a hit reads it with no lock.
        self.tables: dict[str, object] = {}
        self._send = send

    def add(self, tables: Iterable[str], error: BaseException) -> None:
        """Keep tables whose report failed with `error`. Only the first failure is logged."""
        with self._lock:
            self._add(tables)
            self.tables = self.backlog.copy()
            if self._is_retrying:
                return
            with suppress(RuntimeError):  # the process is exiting, and `close` makes a last attempt
                self._start_retrying()
        logger.warning("Could not report a write to the cache, and will keep trying: %r", error)

    def sending(self) -> AbstractContextManager[Iterable[str]]:
        """Give the tables to report, and drop them unless the block raises."""
        return self._sending(self.tables)

    def close(self, *, last_attempt: bool = True) -> None:
        """End the thread, and make one last attempt unless that would hang."""
        super().close()
        try:
            if self.tables and not last_attempt:
                raise TimeoutError("Redis never answered.")
            self._attempt()
        except Exception as error:
            names = ", ".join(sorted(self.tables))
            logger.error("Entries built from %s may be old until they expire: %r", names, error)

    def _attempt(self) -> bool:
        if self.tables:
            self._send()
        return True

    def _pause(self, attempts: int) -> float:
        return min(FIRST_RETRY * 2.0 ** min(attempts, 20), LONGEST_RETRY)

    def _drop(self, sent: dict[str, object]) -> None:
        with self._lock:
            super()._drop(sent)
            self.tables = self.backlog.copy()
