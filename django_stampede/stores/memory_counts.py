"""The CountStore protocol in this process's memory."""

import threading
import time
from collections.abc import Mapping, Sequence

from django_stampede.core.counts import Sheet, add_to


class MemoryCounts:
    """Only this process can read them."""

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
