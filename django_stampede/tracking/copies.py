"""When the two things changed that a process keeps of the database: its catalog, and the `Site`.

No entry stands between those copies and the code that uses them, so no stamp outdates them. Instead
each reply from the ledger is searched for writes to them, by any process, and the times go here.
"""

import math

from django_stampede.runtime.primitives import ForkSafeLock


class LatestMoment:
    """A time by `clock()` that only moves forward."""

    def __init__(self) -> None:
        self.at = -math.inf
        self._lock = ForkSafeLock()

    def advance(self, moment: float) -> None:
        with self._lock.current:
            self.at = max(self.at, moment)


# A copy that was read before this may be old.
schema_changed = LatestMoment()
sites_changed = LatestMoment()
# `sites_changed` accounts for every write that was reported before this.
sites_checked = LatestMoment()
