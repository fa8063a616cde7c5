"""What has been learned of a site's templates. All workers keep it in one entry of the cache.

A fact only proposes a hole, so one that is wrong or lost costs renders and never a wrong page.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from django_stampede.conf.pages import site_settings
from django_stampede.core.entry import UNTIMED, Entry, fingerprint_of
from django_stampede.core.handle import Handle
from django_stampede.core.reader import decode, read_entry
from django_stampede.runtime.primitives import BoundedDict

KEPT_UNUSED_FOR = 7 * 24 * 3600
# Past this the oldest go, which are mostly about templates that have changed since.
MAX_FACTS = 10_000
_MERGE_TRIES = 8
_KEY = "stampede.holes"

FactKind = Literal[
    "hole",  # the node reads the visitor: in all pages, or in those of the template in `detail`
    "never",  # the node or processor cannot be put off in the pages of the template in `detail`
    "needs",  # the node looks up the outer variable in `detail`
    "sets",  # the node sets the variable in `detail` for what follows it
    "eager",  # the context processor reads the visitor
    "gives",  # it gives the variable in `detail`; with no subject, any does, and only holes use it
    "runs",  # for the admin page: the view's hits run the node or processor in `detail`
]


class Fact(NamedTuple):
    """A node is named by its template's name, a digest of that source, and its ordinal there."""

    kind: FactKind
    subject: str
    detail: str = ""


class Facts:
    """Facts by their subject. They are never changed."""

    def __init__(self, facts: Iterable[Fact] = ()) -> None:
        self.all = dict.fromkeys(facts)  # the oldest first
        self._details: dict[tuple[str, str], set[str]] = defaultdict(set)
        for kind, subject, detail in self.all:
            self._details[kind, subject].add(detail)

    def about(self, kind: FactKind, subject: str) -> Collection[str]:
        """The details."""
        return self._details.get((kind, subject), ())

    def merged(self, more: Iterable[Fact]) -> "Facts":
        return Facts([*{**self.all, **dict.fromkeys(sorted(more))}][-MAX_FACTS:])


NO_FACTS = Facts()
# By storage key: the facts that this process saw there last, and the fingerprint of their entry.
_last_seen: BoundedDict[tuple[Facts, bytes]] = BoundedDict(64)


class FactStore:
    """One cache's facts. While its server is away, each process goes on with its own."""

    def __init__(self, handle: Handle, key: str) -> None:
        self._handle = handle
        self._key = key

    @classmethod
    async def of(cls, handle: Handle) -> "FactStore":
        return cls(handle, await handle.key(_KEY + site_settings().key_suffix))

    @property
    def last_seen(self) -> Facts:
        return _last_seen.get(self._key, (NO_FACTS, b""))[0]

    async def load(self) -> Facts:
        """For a render that uses them, which keeps them from expiring."""
        try:
            if await self._read():
                await self._handle.store.expire(self._key, KEPT_UNUSED_FOR)
        except Exception as error:
            if not self._handle.store.is_unavailable(error):
                raise
        return self.last_seen

    async def add(self, facts: Collection[Fact]) -> None:
        handle = self._handle
        try:
            # Race: two workers have each read the facts, and add their own. A write applies only
            # to the bytes that were read, so the later one reads again.
            # Test: test_what_two_workers_learn_at_once_is_all_kept
            for _ in range(_MERGE_TRIES):
                entry = await self._read()
                if all(fact in self.last_seen.all for fact in facts):
                    return
                merged = self.last_seen.merged(facts)
                raw = handle.runtime.codec.entry(list(map(list, merged.all)), UNTIMED).raw
                if_unchanged = entry.fingerprint if entry else "absent"
                if await handle.store.write({self._key: raw}, KEPT_UNUSED_FOR, if_unchanged):  # type: ignore[arg-type]
                    _last_seen.put(self._key, (merged, fingerprint_of(raw)))
                    return
        except Exception as error:
            if not handle.store.is_unavailable(error):
                raise
        _last_seen.put(self._key, (self.last_seen.merged(facts), b""))

    async def _read(self) -> Entry | None:
        self._handle.store.check([self._key])
        entry = await read_entry(self._handle, self._key)
        if entry is None:
            _last_seen.discard(self._key)
        elif entry.fingerprint != _last_seen.get(self._key, (NO_FACTS, b""))[1]:
            stored = decode(self._handle, entry, _KEY)
            rows = stored if isinstance(stored, list) else ()
            facts = (Fact(*row) for row in rows if isinstance(row, list) and len(row) == 3)
            _last_seen.put(self._key, (Facts(facts), entry.fingerprint))
        return entry
