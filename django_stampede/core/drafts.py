"""From what a callback gave to the entry that is stored."""

import time
from typing import NamedTuple

from django_stampede.core.capture import Capture
from django_stampede.core.entry import STALE_PART, Entry
from django_stampede.core.handle import Runtime
from django_stampede.core.loaders import Draft
from django_stampede.core.options import Options
from django_stampede.core.tags import MAX_TAGS_WITH_INHERITED, UNKNOWN, Snapshot, merge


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
    (fresh, total), flags = draft.lifetime, options.flags
    own = dict.fromkeys((*options.tags, *capture.added_tags), UNKNOWN)
    tags = own | snapshot.for_entries
    if draft.inherits:
        merge(tags, capture.tags.get(runtime, {}))
        if len(tags) > MAX_TAGS_WITH_INHERITED:
            tags, total = own, 0
    # Race: after a soft invalidation the whole is rebuilt first, from a part that is still old.
    if capture.any_stale if draft.inherits else capture.has_outdated_part(runtime, tags):
        fresh, flags = -_stale_for(replaced), flags | STALE_PART
    return Encoded(draft.value, runtime.codec.entry(draft.value, flags, fresh, tags), total, draft)


def _stale_for(replaced: Entry | None) -> float:
    """How long this key has been built from stale parts. The next build waits as long again."""
    if replaced and replaced.flags & STALE_PART and not (replaced.invalid or replaced.outdated):
        return max(time.time() - replaced.fresh_until, 0.001)
    return 0
