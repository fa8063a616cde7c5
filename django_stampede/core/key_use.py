"""The part of a capture that is about cache keys. `keys_read.py` says what it is for."""

from django_stampede.core.entry import Entry
from django_stampede.core.keys_read import ABSENT, MAX_KEYS, PRESENT, UNKNOWN_VALUE, CacheKey

# Most reads never end up in a tracked entry. So a capture keeps the entries that were read, up to
# this many bytes, and works out their digests only when they are needed.
MAX_KEPT_BYTES = 4_000_000

# What a key held: an entry, or its digest.
Content = Entry | bytes


def _digest(content: Content) -> bytes:
    return content.digest if isinstance(content, Entry) else content


class KeyUse:
    """The keys that were read. Threads and tasks may share it."""

    __slots__ = ("_filled", "_kept_bytes", "_not_inherited", "_seen", "defaults", "has_too_many")

    def __init__(self) -> None:
        self._seen: dict[CacheKey, Content] = {}
        self._filled: set[CacheKey] = set()  # found absent, and then written by this very build
        # Those that a fragment which begins later is not taken to show.
        self._not_inherited: set[CacheKey] = set()
        self._kept_bytes = 0
        # What the caller took in place of a missing key, if a count can start from that.
        self.defaults: dict[CacheKey, bytes] = {}
        self.has_too_many = False

    def __contains__(self, key: object) -> bool:
        return key in self._seen

    def entry_read(self, key: CacheKey) -> Entry | None:
        seen = self._seen.get(key)
        return seen if isinstance(seen, Entry) else None

    @property
    def is_empty(self) -> bool:
        return not (self._seen or self.has_too_many)

    def note_read(self, key: CacheKey, content: Content, *, is_output: bool = False) -> None:
        """`is_output`: it is for a fragment, which other fragments do not show."""
        seen = self._seen.get(key)
        if seen is None and len(self._seen) >= MAX_KEYS:
            self.has_too_many = True
            return
        if seen is None and is_output:
            self._not_inherited.add(key)
        elif not is_output:
            self._not_inherited.discard(key)
        if seen is None and isinstance(content, Entry):
            self._kept_bytes += len(content.raw)
            if self._kept_bytes > MAX_KEPT_BYTES:
                content = content.digest
        seen = self._seen.setdefault(key, content)
        if seen is not content:
            self._seen[key] = _both(seen, content)

    def note_write(self, key: CacheKey, content: Content) -> bool:
        """The build itself wrote the key. True if that changes what it has read."""
        seen = self._seen.get(key)
        if seen is None:
            return False
        # A render that fills a key shows what it put there, as the next one would.
        if seen == ABSENT or (key in self._filled and seen != UNKNOWN_VALUE):
            self._filled.add(key)
            self._seen[key] = _digest(content)
            return False
        if _both(seen, content) != UNKNOWN_VALUE:
            return False
        self._not_inherited.add(key)  # a view's throttle, say, which changes with each request
        return True

    def add(self, other: "KeyUse") -> None:
        """Count the other's reads too."""
        if other.has_too_many:
            self.has_too_many = True
        for key, content in other._seen.copy().items():
            self.note_read(key, content, is_output=key in other._not_inherited)
        self._filled |= other._filled

    def inheritable(self) -> "KeyUse":
        """Those reads that a page or fragment which begins now may go on to show."""
        use = KeyUse()
        use.has_too_many = self.has_too_many
        use._seen = {k: v for k, v in self._seen.copy().items() if k not in self._not_inherited}
        return use

    def digests(self) -> dict[CacheKey, bytes]:
        return {key: _digest(content) for key, content in self._seen.copy().items()}


def _both(first: Content, second: Content) -> Content:
    """What a key must hold for two reads of it to be current."""
    if isinstance(first, Entry) and isinstance(second, Entry) and first.raw == second.raw:
        return first
    if first == PRESENT and second != ABSENT:
        return second
    if second == PRESENT and first != ABSENT:
        return first
    # Race: a writer changes the key between two reads by one build, which shows both values. No
    # one value makes that result current.
    # Test: test_a_page_that_saw_two_values_of_a_key_is_not_kept
    digest = _digest(first)
    return digest if digest == _digest(second) else UNKNOWN_VALUE
