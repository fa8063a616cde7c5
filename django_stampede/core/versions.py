"""What a run starts from: its tags' generations and the ledger's stamp, from before its callback.

Race: a tag is invalidated, or a table written, while the callback runs. The result carries the
versions, so it is invalid as soon as it is stored. One that is taken early only errs on that side.
"""

from contextlib import suppress

from django_stampede.core.handle import Runtime
from django_stampede.core.options import Options
from django_stampede.core.store import Step, Store
from django_stampede.core.tags import Snapshot
from django_stampede.core.tracker import LedgerAtStart
from django_stampede.runtime.primitives import clock


def pin_time(runtime: Runtime) -> float:
    return runtime.settings.max_rebuild + runtime.settings.lease


class VersionsAtStart:
    """It is taken by running its `steps`. These can travel with a claim, and never raise."""

    def __init__(self, runtime: Runtime, options: Options, *, with_tags: bool) -> None:
        self._runtime, self._options = runtime, options
        self.began = clock()
        self.snapshot = Snapshot()
        self.ledger: LedgerAtStart | None = None
        self.error: Exception | None = None
        self._with_tags = with_tags

    @property
    def steps(self) -> list[Step[None]]:
        """Those that are still to run."""
        steps: list[Step[None]] = []
        if self._with_tags and self._options.tags and not self.snapshot.generations:
            steps.append(self._pin_tags)
        if self._options.tracked and self.ledger is None:
            steps.append(self._read_ledger)
        return steps

    async def take(self, store: Store) -> "VersionsAtStart":
        if not self.error and (steps := self.steps):
            await store.together(*steps)
        return self

    def drop_stamp(self) -> None:
        self.ledger = None

    async def discard(self, store: Store) -> None:
        with suppress(Exception):  # the pins will lapse
            await self.snapshot.settle(store, (), 0)

    async def _pin_tags(self, store: Store) -> None:
        try:
            self.snapshot = await Snapshot.take(store, self._options.tags, pin_time(self._runtime))
        except Exception as error:
            self.error = error

    async def _read_ledger(self, store: Store) -> None:
        try:
            if tracker := self._runtime.tracker:
                self.ledger = await tracker.record(store, self._options.max_lag)
        except Exception as error:
            self.error = error
