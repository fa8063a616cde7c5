"""Pages that differ by header or attribute. The first variant takes the page's own key.

The others' keys derive from what that one varies on. If a page there varies on more, as an htmx
partial may, the next key derives from both.
"""

from collections.abc import Sequence
from typing import NamedTuple

from django.http import HttpRequest

from django_stampede.hooks.request import meta_name
from django_stampede.keying import digest
from django_stampede.pages.stored import Page
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.attributes import describe_now
from django_stampede.visitor.audience import ATTRIBUTE
from django_stampede.visitor.inputs import ABSENT, Input, Inputs, header_value
from django_stampede.visitor.variants import may_store_variant

# By page key: what it varies on, and which variant is there. So a request can skip that one.
_known: BoundedDict[tuple[Sequence[str], str]] = BoundedDict()


class VariantKey(NamedTuple):
    """Where one request's variant of a page is stored."""

    key: str
    vary: Sequence[str] = ()


def variant_of(request: HttpRequest, vary: Sequence[str], read: Inputs | None = None) -> str:
    """A name for the request's values of the inputs that a page varies on."""
    return digest(repr(values_of(request, vary, read))) if vary else ""


def values_of(
    request: HttpRequest, vary: Sequence[str], read: Inputs | None = None
) -> list[tuple[str, object]]:
    """After a render, `read` has the attributes as they were before it."""
    values: list[tuple[str, object]] = []
    for name in vary:
        if name[0] != ATTRIBUTE:
            values.append((name, _normal(name, header_value(request, meta_name(name)))))
        else:
            value = (
                read[Input("attribute", name[1:])].value
                if read
                else describe_now(request, name[1:])
            )
            values.append((name, tuple(value)))
    return values


def _normal(header: str, value: object) -> object:
    if header == "accept-encoding" and value and isinstance(value, str):
        return sorted({"".join(coding.split()) for coding in value.lower().split(",")})
    return value


def expected_key(request: HttpRequest, page_key: str) -> VariantKey:
    known = _known.get(page_key)
    return _key_for(request, page_key, *known) if known else VariantKey(page_key)


def next_key(
    request: HttpRequest, page_key: str, tried: VariantKey, found: Page
) -> VariantKey | None:
    """Where to look next, if the page that was found is another variant."""
    if not found.vary or variant_of(request, found.vary) == found.variant:
        return None
    if tried.key == page_key:
        _known.put(page_key, (found.vary, found.variant))
        return _key_for(request, page_key, found.vary, found.variant)
    return _key_for(request, page_key, sorted({*tried.vary, *found.vary}), "")


def may_store(request: HttpRequest, page_key: str, variant: VariantKey) -> bool:
    """False once an attribute seems to differ for each request, as a request id does."""
    attributes = (name[1:] for name in variant.vary if name[0] == ATTRIBUTE)
    if variant.key == page_key or all(describe_now(request, name) == ABSENT for name in attributes):
        return True
    return may_store_variant(page_key, variant.key)


def forget(page_key: str) -> None:
    _known.discard(page_key)


def _key_for(request: HttpRequest, page_key: str, vary: Sequence[str], taken_by: str) -> VariantKey:
    variant = variant_of(request, vary)
    return VariantKey(page_key if variant == taken_by else f"{page_key}.{variant}", vary)
