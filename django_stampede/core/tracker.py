"""What the core asks of whatever makes entries follow the database."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from django_stampede.core.entry import Entry
from django_stampede.core.footprint import Footprint
from django_stampede.core.ledger import LedgerStore


class Recording(Protocol):
    """What one build reads from the database."""

    def active(self) -> AbstractContextManager[object]:
        """What is read inside counts for this build."""

    def footprint(self, name: str, inherits: bool) -> Footprint | None:
        """None if it read nothing. `inherits`: it may show what its view read before it."""

    def is_private(self, footprint: Footprint) -> bool:
        """Whether it may have seen rows that its caller has not committed."""


class Tracker(Protocol):
    """Judges one cache's entries by the ledger."""

    def is_current(self, footprint: Footprint, clock: bytes | None) -> bool:
        """True where that is plain with no round trip. `clock` was read during this call."""

    async def judge(
        self, store: LedgerStore, entries: Sequence[Entry], clock: bytes | None
    ) -> list[Entry]:
        """The entries as the ledger leaves them. It is asked only if `clock` has moved."""

    async def has_changed(self, store: LedgerStore, footprint: Footprint) -> bool:
        """Whether one of its tables was written since, and no lag allows for that."""

    def outdated_by(self, footprint: Footprint) -> tuple[str, ...]:
        """The tables that were written since, as far as this process has heard."""

    def has_pending_writes(self, footprint: Footprint | None = None) -> bool:
        """Whether the caller's open transactions have written its tables, or with None any."""

    def depend_on(self, footprint: Footprint) -> None:
        """The caller got such an entry."""

    async def record(self, store: LedgerStore, max_lag: float | None) -> Recording:
        """Take the ledger's stamp before a callback runs."""

    def ignore(self) -> Recording:
        """The recording of a build that is not tracked."""

    async def start_ledger(self, store: LedgerStore) -> None:
        """What a view or a warmer has read before there is a ledger cannot be kept."""

    def shut_down(self) -> None: ...
