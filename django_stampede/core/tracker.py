"""What the core asks of whatever makes entries follow the database."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from django_stampede.core.database import DatabaseUse
from django_stampede.core.entry import Entry
from django_stampede.core.ledger import LedgerStore
from django_stampede.core.tables_read import TablesRead


class LedgerAtStart(Protocol):
    """The ledger as it was before a callback ran."""

    began: float

    def tables_read(
        self, use: DatabaseUse, around: Sequence[DatabaseUse], name: str, inherits: bool
    ) -> TablesRead | None:
        """None if the build read no table. `inherits`: it may show what was read `around` it."""

    def is_private(self, tables_read: TablesRead) -> bool:
        """Whether the build may have seen rows that its caller has not committed."""

    def recheck(self, entries: Collection[TablesRead]) -> Mapping[TablesRead, TablesRead]:
        """Each as of now, if all their queries give the same rows. Otherwise it is empty."""


class Tracker(Protocol):
    """Judges one cache's entries by the ledger."""

    def is_current(self, tables_read: TablesRead, clock: bytes | None) -> bool:
        """True where that is plain with no round trip. `clock` was read during this call."""

    async def judge(
        self, store: LedgerStore, entries: Sequence[Entry], clock: bytes | None
    ) -> list[Entry]:
        """The entries as the ledger leaves them. It is asked only if `clock` has moved."""

    async def has_changed(self, store: LedgerStore, tables_read: TablesRead) -> bool:
        """Whether one of its tables was written since, and no lag allows for that."""

    def outdated_by(self, tables_read: TablesRead) -> tuple[str, ...]:
        """The tables that were written since, as far as this process has heard."""

    def has_pending_writes(self, tables_read: TablesRead | None = None) -> bool:
        """Whether the caller's open transactions have written its tables, or with None any."""

    def depend_on(self, tables_read: TablesRead) -> None:
        """The caller got such an entry."""

    async def record(self, store: LedgerStore, max_lag: float | None) -> LedgerAtStart:
        """Take the ledger's stamp before a callback runs."""

    async def start_ledger(self, store: LedgerStore) -> None:
        """What a view or a warmer has read before there is a ledger cannot be kept."""

    def shut_down(self) -> None: ...
