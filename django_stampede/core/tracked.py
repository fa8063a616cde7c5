"""A build's dealings with its cache's tracker. Without one, each of them does nothing."""

from contextlib import AbstractContextManager, nullcontext

from django_stampede.core.footprint import Footprint
from django_stampede.core.ledger import LedgerStore
from django_stampede.core.tracker import Recording, Tracker


class TrackedRun:
    """What one run of a callback read from the database."""

    def __init__(self) -> None:
        self.footprint: Footprint | None = None
        self.is_private = False  # it may have seen rows that its caller has not committed
        self.is_overtaken = False
        self._recording: Recording | None = None

    def start(self, recording: Recording | None) -> None:
        self._recording = recording

    def recording(self) -> AbstractContextManager[object]:
        return self._recording.active() if self._recording else nullcontext()

    def end(self, name: str, inherits: bool) -> None:
        if recording := self._recording:
            self.footprint = recording.footprint(name, inherits)
            self.is_private = bool(self.footprint and recording.is_private(self.footprint))

    @property
    def head_start(self) -> float:
        return self.footprint.head_start if self.footprint else 0.0

    async def check(self, tracker: Tracker | None, store: LedgerStore) -> bool:
        """Ask the ledger whether it is still current."""
        if self.footprint and tracker:
            self.is_overtaken = await tracker.has_changed(store, self.footprint)
        return not self.is_overtaken
