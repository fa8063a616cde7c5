"""From what a callback gave to the entry that is stored."""

import logging
import math
import time
from typing import NamedTuple

from django_stampede.core.capture import Capture, current_request
from django_stampede.core.entry import STALE_PART, Entry
from django_stampede.core.expiry import expiry_in, expiry_tag
from django_stampede.core.handle import Runtime
from django_stampede.core.key_use import KeyUse
from django_stampede.core.keys_read import MAX_KEYS, UNKNOWN_VALUE, CacheKey, KeysRead
from django_stampede.core.loaders import Draft
from django_stampede.core.options import Options
from django_stampede.core.tags import MAX_TAGS_WITH_INHERITED, UNKNOWN, Snapshot, merge
from django_stampede.runtime.primitives import BoundedDict

logger = logging.getLogger("django_stampede")
_warned: BoundedDict[bool] = BoundedDict()


class Encoded(NamedTuple):
    """A value, its entry, and how long that is kept."""

    value: object
    entry: Entry
    ttl: float
    draft: Draft


def encode(
    runtime: Runtime,
    options: Options,
    draft: Draft,
    snapshot: Snapshot,
    capture: Capture,
    replaced: Entry | None,
) -> Encoded:
    """The entry for a draft, with its tags. `replaced` is the entry that it takes the place of."""
    fresh, total = draft.lifetime
    flags = options.flags | draft.flags
    own = dict.fromkeys((*options.tags, *capture.added_tags), UNKNOWN)
    tags = own | snapshot.for_entries
    if draft.inherits:
        merge(tags, capture.tags.get(runtime, {}))
        if len(tags) > MAX_TAGS_WITH_INHERITED:
            tags = own
            total = 0  # it is not stored
    # Race: after a soft invalidation, this build runs before the refresh of a part that it uses.
    # It would be fresh, with the old part in it. So it is stored as stale.
    # Test: test_a_value_built_from_an_outdated_part_catches_up
    has_old_part = capture.any_stale if draft.inherits else capture.has_outdated_part(runtime, tags)
    if has_old_part:
        fresh = -_stale_for(replaced)
        flags |= STALE_PART
    stored = runtime.codec.prepare(draft.value, current_request())
    expiry = expiry_of(capture)
    if expiry < math.inf and draft.tracked:  # a marker shows nothing that could expire
        left = expiry - time.time()
        fresh = min(fresh, left)
        total = min(total, max(left, 0))
        if left <= 0:  # it must be invalid too, or callers who came since would be handed it
            tags[expiry_tag(expiry)] = UNKNOWN
    return Encoded(draft.value, runtime.codec.entry(stored, flags, fresh, tags), total, draft)


def expiry_of(capture: Capture) -> float:
    """The earliest `expires_at()` of a build and of its parts, or infinity."""
    if not (capture.added_tags or capture.tags):
        return math.inf
    of_parts = (tag for tags in list(capture.tags.values()) for tag in list(tags))
    return expiry_in((*capture.added_tags, *of_parts))


def keys_behind(runtime: Runtime, capture: Capture, inherits: bool, name: str) -> KeysRead | None:
    """The cache keys that a tracked result shows. `inherits`: it is a page or a fragment."""
    use = KeyUse()
    head_start = 0.0
    # It may also show what its view had read by the time that it began.
    for outer in capture.around if inherits else ():
        inherited = outer.keys.inheritable() if outer.keys else None
        if inherited and not inherited.is_empty:
            use.add(inherited)
            head_start = max(head_start, capture.database.began - outer.database.began)
    if capture.keys:
        use.add(capture.keys)
    digests = use.digests()
    if inherits:  # it has those parts' tags as its own, and goes stale with them
        for tag in list(capture.tags.get(runtime, ())):
            digests.pop(CacheKey(runtime.alias, tag, is_tag=True), None)
    if use.has_too_many:
        _warn_of_too_many_keys(name)
        digests = {CacheKey(runtime.alias, "too many"): UNKNOWN_VALUE}
    return KeysRead.of(digests, runtime.alias, head_start, inherits) if digests else None


def _warn_of_too_many_keys(name: str) -> None:
    if not _warned.get(name):
        _warned.put(name, True)
        logger.warning(
            "%r reads more than %d cache keys, which is too many to check, so it is never a hit. "
            "Read fewer, or read those that need not end it inside untracked().",
            name,
            MAX_KEYS,
        )


def _stale_for(replaced: Entry | None) -> float:
    """How long this key has been built from stale parts. The next build waits as long again."""
    if replaced and replaced.flags & STALE_PART and not (replaced.invalid or replaced.outdated):
        return max(time.time() - replaced.fresh_until, 0.001)
    return 0
