"""A bound on variants, for a request attribute that differs for each request, as an id does."""

import time

from django_stampede.runtime.primitives import BoundedDict

MAX_VARIANTS_WITHOUT_HIT = 32
COUNT_VARIANTS_FOR = 600
# By a page's or fragment's own key: until when they count, and its variants since the last hit.
_without_hit: BoundedDict[tuple[float, set[int]]] = BoundedDict(1024)


def may_store_variant(own_key: str, variant_key: str) -> bool:
    until, stored = _without_hit.get(own_key) or (0.0, set[int]())
    if until < time.time():
        stored = {hash(own_key)}
        _without_hit.put(own_key, (time.time() + COUNT_VARIANTS_FOR, stored))
    if len(stored) < MAX_VARIANTS_WITHOUT_HIT:
        stored.add(hash(variant_key))
    return hash(variant_key) in stored


def note_variant_hit(own_key: str) -> None:
    if _without_hit.get(own_key):
        _without_hit.discard(own_key)
