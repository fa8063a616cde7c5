"""Pages that differ by header or attribute. The first variant takes the page's own key.

The others' keys derive from what that one varies on. If a page there varies on more, as an htmx
partial may, the next key derives from both.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from django.http import HttpRequest

from django_stampede.keying import digest
from django_stampede.pages.config import meta_name
from django_stampede.pages.record import ATTRIBUTE, Page
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.attributes import describe
from django_stampede.visitor.headers import value_of
from django_stampede.visitor.reads import AttributeRead

MAX_VARIANTS_WITHOUT_HIT = 32
COUNT_VARIANTS_FOR = 600
# By page key: its headers, and the variant that sits there. A request can then go straight on.
_known: BoundedDict[tuple[Sequence[str], str]] = BoundedDict()
# By page key: until when they count, and the hashes of the attribute variants since the last hit.
_without_hit: BoundedDict[tuple[float, set[int]]] = BoundedDict(1024)


class Slot(NamedTuple):
    """Where one request's variant of a page is stored."""

    key: str
    vary: Sequence[str] = ()


def variant_of(
    request: HttpRequest, vary: Sequence[str], read: Mapping[str, AttributeRead] | None = None
) -> str:
    """A name for the request's values of the inputs that a page varies on."""
    return digest(repr(values_of(request, vary, read))) if vary else ""


def values_of(
    request: HttpRequest, vary: Sequence[str], read: Mapping[str, AttributeRead] | None = None
) -> list[tuple[str, object]]:
    """After a render, `read` has the attributes as they were before it."""
    values: list[tuple[str, object]] = []
    for name in vary:
        if name[0] != ATTRIBUTE:
            values.append((name, _normal(name, value_of(request, meta_name(name)))))
        else:
            value = read[name[1:]].value if read else describe(vars(request), name[1:])
            values.append((name, tuple(value)))
    return values


def _normal(header: str, value: object) -> object:
    if header == "accept-encoding" and value and isinstance(value, str):
        return sorted({"".join(coding.split()) for coding in value.lower().split(",")})
    return value


def expected_slot(request: HttpRequest, page_key: str) -> Slot:
    known = _known.get(page_key)
    return _slot(request, page_key, *known) if known else Slot(page_key)


def other_slot(request: HttpRequest, page_key: str, tried: Slot, found: Page) -> Slot | None:
    """Where to look next, if the page that was found is another variant."""
    if not found.vary or variant_of(request, found.vary) == found.variant:
        return None
    if tried.key == page_key:
        _known.put(page_key, (found.vary, found.variant))
        return _slot(request, page_key, found.vary, found.variant)
    return _slot(request, page_key, sorted({*tried.vary, *found.vary}), "")


def admit(request: HttpRequest, page_key: str, slot: Slot) -> bool:
    """False once an attribute seems to differ for each request, as a request id does."""
    attributes = (name[1:].partition(".")[0] for name in slot.vary if name[0] == ATTRIBUTE)
    if slot.key == page_key or vars(request).keys().isdisjoint(attributes):
        return True
    until, stored = _without_hit.get(page_key) or (0.0, set[int]())
    if until < time.time():
        _without_hit.put(page_key, (time.time() + COUNT_VARIANTS_FOR, stored := {hash(page_key)}))
    if len(stored) < MAX_VARIANTS_WITHOUT_HIT:
        stored.add(hash(slot.key))
    return hash(slot.key) in stored


def note_hit(page_key: str) -> None:
    if _without_hit.get(page_key):
        _without_hit.discard(page_key)


def forget(page_key: str) -> None:
    _known.discard(page_key)


def _slot(request: HttpRequest, page_key: str, vary: Sequence[str], taken_by: str) -> Slot:
    variant = variant_of(request, vary)
    return Slot(page_key if variant == taken_by else f"{page_key}.{variant}", vary)
