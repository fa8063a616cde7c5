"""Whether the keys that an entry was built from still hold what they did.

The values stay where they are. The store gives a fingerprint of each, which for a plain value is
its digest. A value with a trailer gets a new fingerprint with every write, even of the same value.
So a process reads such a value once after each write, and remembers its digest.
"""

from collections.abc import Sequence

from django_stampede.core.entry import MAGIC, Entry
from django_stampede.core.handle import Handle
from django_stampede.core.keys_read import ABSENT, PRESENT, UNKNOWN_VALUE, KeysOfCache, KeysRead
from django_stampede.core.store import Source, Step, Store
from django_stampede.runtime.primitives import BoundedDict

# By the fingerprint of a value with a trailer, in hex.
_digests: BoundedDict[bytes] = BoundedDict(16_384)


class KeyCheck:
    """Of the keys in one cache. Its `steps` can travel with the read of the entry itself."""

    def __init__(self, expected: KeysOfCache, source: Source) -> None:
        self.expected = expected
        self._source = source
        self._fingerprints: Sequence[bytes] = []
        self._generations: Sequence[bytes | None] = []

    @property
    def steps(self) -> list[Step[None]]:
        return [self._read_keys, self._read_tags] if self.expected.tags else [self._read_keys]

    async def _read_keys(self, store: Store) -> None:
        self._fingerprints = await store.fingerprints(self.expected.keys, self._source)

    async def _read_tags(self, store: Store) -> None:
        self._generations = await store.read((), self.expected.tags, self._source)

    async def passes(self, store: Store) -> bool:
        """Call it once the steps have run."""
        expected = self.expected
        if self._generations != expected.generations:
            return False
        if self._fingerprints == expected.digests:  # the usual case, where all are plain values
            return True
        to_read = {}
        found = zip(expected.keys, expected.digests, self._fingerprints, strict=True)
        for key, digest, fingerprint in found:
            if fingerprint == digest or (digest == PRESENT and fingerprint != ABSENT):
                continue
            if digest in (ABSENT, UNKNOWN_VALUE) or not fingerprint.endswith(MAGIC):
                return False
            known = _digests.get(fingerprint.hex())
            if known is None:
                to_read[key] = digest
            elif known != digest:
                return False
        if not to_read:
            return True
        values = await store.read(list(to_read), (), self._source)
        return list(map(_remember_digest, values)) == list(to_read.values())


def _remember_digest(raw: bytes | None) -> bytes:
    if raw is None:
        return ABSENT
    entry = Entry(raw)
    digest = entry.digest
    _digests.put(entry.fingerprint.hex(), digest)
    return digest


async def keys_are_unchanged(
    handle: Handle, keys_read: KeysRead, source: Source, sent_already: KeyCheck | None = None
) -> bool:
    """`sent_already` is a check whose steps went with the read, in case it is the right one."""
    for expected in keys_read.caches:
        if sent_already and sent_already.expected == expected:
            is_unchanged = await sent_already.passes(handle.store)
        elif expected.alias:
            is_unchanged = await _check_other_cache(handle, expected, source)
        else:
            is_unchanged = await _check(handle.store, expected, source)
        if not is_unchanged:
            return False
    return True


async def _check(store: Store, expected: KeysOfCache, source: Source) -> bool:
    store.check(expected.keys)
    check = KeyCheck(expected, source)
    await store.together(*check.steps)
    return await check.passes(store)


async def _check_other_cache(handle: Handle, expected: KeysOfCache, source: Source) -> bool:
    runtime = handle.runtime.find_cache(expected.alias)
    if runtime is None:  # this process has other settings than the one that built the entry
        return False
    store = runtime.stores.blocking if handle.executor.blocks else runtime.stores.awaiting
    try:
        return await _check(store, expected, source)
    except Exception as error:
        if not store.is_unavailable(error):
            raise
    # That cache is away, so compare with what a render would find there now.
    return await _check(runtime.fallback.blocking, expected, source)
