"""The statistics: counted in each process, and added to the store from a thread.

The store has a few series of labelled counts for each hour.
"""

import logging
import re
import threading
import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Literal, NamedTuple, Protocol
from zlib import crc32

from django_stampede.runtime.executors import drive
from django_stampede.runtime.primitives import Event, clock, start_thread

CountedKind = Literal["pages", "fragments", "values"]
CountedResult = Literal["hit", "stale", "miss", "bypass"]
# docs/stored-format.md lists the labels of each.
Series = Literal["totals", "views", "served", "builds", "microseconds", "tables", "urls"]
HOUR = 3600
HOURS_KEPT = 24  # besides the current one
# A sheet that grows past this is cut to its larger half, which leaves newcomers room to grow.
MAX_LABELS = 4000
SEPARATOR = "\t"

logger = logging.getLogger("django_stampede")
SEND_INTERVAL = 3.0
WARNING_INTERVAL = 600.0
# How many different things are told apart between two sends. The rest still count in the totals.
MAX_DISTINCT = 5000
VALUE_GROUPS = 1024
_KEY_STEM = re.compile(r"[^:\d]{0,200}")

_Label = tuple[CountedKind, CountedResult, str, str, str]  # the arguments of `count`

# False in warming, replays and background refreshes, where no visitor is served.
is_traffic: ContextVar[bool] = ContextVar("stampede.is_traffic", default=True)


class Sheet(NamedTuple):
    """One hour of one series."""

    series: Series
    hour: int  # since 1970

    @property
    def expires_at(self) -> int:
        return (self.hour + 1 + HOURS_KEPT) * HOUR


class CountStore(Protocol):
    """The statistics of one cache."""

    def takes_counts(self, sheet: Sheet) -> bool:
        """False while its server is known to be down."""

    async def add_counts(self, sheet: Sheet, counts: Mapping[str, int], ttl: float) -> None:
        """It is not safe to repeat."""

    async def read_counts(self, sheets: Sequence[Sheet]) -> list[dict[str, int]]: ...


def add_to(sheet: dict[str, int], counts: Mapping[str, int]) -> None:
    """What counts.lua does in Redis."""
    for label, count in counts.items():
        sheet[label] = sheet.get(label, 0) + count
    if len(sheet) > MAX_LABELS:
        for label in sorted(sheet, key=sheet.__getitem__)[: -MAX_LABELS // 2]:
            del sheet[label]


def _group(kind: CountedKind, name: str) -> str:
    """What is taken to cost the same to build: a view, a fragment, or keys that start alike."""
    stem = _KEY_STEM.match(name) if kind == "values" else None
    if stem:
        # Keys have no bound, and can name people.
        name = str(crc32(stem[0].encode(errors="replace")) % VALUE_GROUPS)
    return kind + SEPARATOR + name


class _Batch:
    """What was counted since the last send."""

    def __init__(self) -> None:
        self.value_hits: dict[object, int] = {}
        self.results: dict[_Label, int] = {}
        self.builds: Tally[str] = Tally()
        self.microseconds: Tally[str] = Tally()
        self.tables: Tally[str] = Tally()

    def series(self, minute: int) -> dict[Series, dict[str, int]]:
        found: defaultdict[Series, Tally[str]] = defaultdict(Tally)
        results = Tally(self.results)
        for key, count in list(self.value_hits.items()):
            results["values", "hit", str(key), "", ""] += count
        for (kind, result, name, reason, url), count in results.items():
            found["totals"][SEPARATOR.join((str(minute), kind, result))] += count
            if kind == "pages":
                found["views"][SEPARATOR.join((result, reason, name))] += count
            if url:
                found["urls"][url] += count
            if result in ("hit", "stale"):
                found["served"][_group(kind, name)] += count
        return {
            **found,
            "builds": self.builds,
            "microseconds": self.microseconds,
            "tables": self.tables,
        }


class Counter:
    """One cache's statistics in one process. Its thread runs only while there is news."""

    def __init__(self, store: CountStore) -> None:
        self._store = store
        self._batch = _Batch()
        self._unsent: dict[Sheet, dict[str, int]] = {}
        # Reentrant, as a dropped task counts its request wherever it happens to be collected.
        self._lock = threading.RLock()
        self._sending = threading.Lock()
        self._has_thread = False
        self._has_news = False
        self._closed = Event()
        self._warn_after = 0.0

    def count(
        self, kind: CountedKind, result: CountedResult, name: str, reason: str = "", url: str = ""
    ) -> None:
        """`name` is a page's view, a fragment's name or a value's key."""
        if is_traffic.get():
            try:
                # No lock, which would double the cost: CPython switches no thread in this line.
                self._batch.results[kind, result, name, reason, url] += 1
            except KeyError:
                self._count_new((kind, result, name, reason, url))

    def _count_new(self, label: _Label) -> None:
        with self._lock:
            results = self._batch.results
            if len(results) >= MAX_DISTINCT:
                kind, result, name, reason, _ = label
                label = kind, result, "" if kind == "values" else name, reason, ""
            results.setdefault(label, 0)
            results[label] += 1
            self._send_soon()

    def count_value_hit(self, key: object) -> None:
        """`count` for the cheapest of hits, with no label to build."""
        if is_traffic.get():
            try:
                self._batch.value_hits[key] += 1
            except (KeyError, TypeError):
                self._count_new_value_hit(str(key))

    def _count_new_value_hit(self, key: str) -> None:
        with self._lock:
            hits = self._batch.value_hits
            if len(hits) >= MAX_DISTINCT:
                key = ""
            hits.setdefault(key, 0)
            hits[key] += 1
            self._send_soon()

    def count_build(
        self, kind: CountedKind, name: str, seconds: float, outdated_by: Iterable[str]
    ) -> None:
        """Whoever ran it, warming too, it shows what a hit saves."""
        group = _group(kind, name)
        with self._lock:
            self._batch.builds[group] += 1
            self._batch.microseconds[group] += round(seconds * 1e6)
            self._batch.tables.update(outdated_by)
            self._send_soon()

    def _send_soon(self) -> None:
        self._has_news = True
        if not self._has_thread:
            with suppress(RuntimeError):  # no new threads at exit, which sends for itself
                start_thread("stats", self._run)
                self._has_thread = True

    def _run(self) -> None:
        while not self._closed.block(SEND_INTERVAL):
            with self._lock:
                if not (self._has_news or self._unsent):
                    self._has_thread = False
                    return
            self.send()

    def close(self) -> None:
        self._closed.set()
        self.send()

    def send(self) -> None:
        """Add what has been counted to the store. It never raises."""
        with self._sending:
            try:
                self._take_batch()
                self._send_sheets()
            except Exception as error:
                if clock() >= self._warn_after:
                    self._warn_after = clock() + WARNING_INTERVAL
                    logger.warning("Some cache statistics were lost: %r", error)

    def _take_batch(self) -> None:
        with self._lock:
            batch = self._batch
            self._batch = _Batch()
            self._has_news = False
        hour, second = divmod(int(time.time()), HOUR)
        for series, counts in batch.series(second // 60).items():
            if counts:
                add_to(self._unsent.setdefault(Sheet(series, hour), {}), counts)

    def _send_sheets(self) -> None:
        now = time.time()
        for sheet in list(self._unsent):
            if sheet.hour < now // HOUR - 1:  # a long outage must not fill the memory
                del self._unsent[sheet]
            elif self._store.takes_counts(sheet):
                # After an error they may have been added or not. Better lost than counted twice.
                counts = self._unsent.pop(sheet)
                drive(self._store.add_counts(sheet, counts, sheet.expires_at - now))
