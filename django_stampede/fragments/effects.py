"""Noticing that a fragment passes something to the page around it, which a hit would not.

Most such effects show as soon as the fragment has been rendered, and it is then not stored. A
variable that it sets, an *export*, matters only if something looks it up later. So the fragment is
stored with its exports' names, and the context is made to report each look-up of one. The first
look-up keeps the fragment out of the cache from then on. If it comes after a hit, the fragment is
rendered there and then for its variables.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from copy import copy
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from django.core.signals import setting_changed
from django.template import Context
from django.template.base import NodeList
from django.template.context import ContextDict
from django.utils.functional import SimpleLazyObject

from django_stampede.holes import giving_up
from django_stampede.holes.filling import sekizai_variable
from django_stampede.hooks import private
from django_stampede.runtime.primitives import BoundedDict

_DEPTH = 3
_VALUES_LOOKED_AT = 100
# By the fragment's place in its template, the exports that this process has seen being looked up.
_used_exports: BoundedDict[frozenset[str]] = BoundedDict()
setting_changed.connect(lambda **kwargs: _used_exports.clear(), weak=False)


class Effects(NamedTuple):
    text: str
    passed_out: str  # what else left the fragment, if anything
    assigned: Mapping[str, object]  # the variables that it set


class _SekizaiBlocks(dict[str, object]):
    """django-sekizai drops what a block has already, so a use need not change a size."""

    def __init__(self, blocks: Mapping[str, object]) -> None:
        self._blocks = blocks

    def __missing__(self, name: str) -> object:
        self[name] = self._blocks[name]
        return self[name]


def render_noting_effects(
    nodelist: NodeList, outer: Context, stand_ins: dict[str, object]
) -> Effects:
    """Render a fragment as if it were not cached. `stand_ins` hide variables of the same names."""
    holder = sekizai_variable()
    before = variables_in(outer)
    sizes = sizes_in(before)

    # On a copy: a failed refresh is swallowed, and may have left autoescaping off.
    inner = copy(outer)
    inner.dicts.append(stand_ins)
    blocks = _SekizaiBlocks(outer[holder]) if holder in outer else None
    if blocks is not None:
        inner.push({holder: blocks})
    assigned = inner.push()
    text = nodelist.render(inner)

    changed = [name for name in sizes if list(_sizes(before[name], _DEPTH)) != sizes[name]]
    # Some tags set a variable further out than in the context's last dict.
    after = variables_in(outer)
    changed += (name for name in after if before.get(name, after) is not after[name])
    passed_out = giving_up.variable(changed[0]) if changed else ""
    if blocks:
        passed_out = "a django-sekizai block"
    elif any(marker in text for marker in private.COMPONENT_MARKERS):
        passed_out = "a component"
    return Effects(text, passed_out, dict(assigned))


def used_export(place: str, names: Collection[str]) -> str:
    """One of these that is known to be looked up, in words. Empty if there is none."""
    used = (_used_exports.get(place) or frozenset()).intersection(names)
    return giving_up.variable(min(used)) if used else ""


def export(
    context: Context, place: str, names: Collection[str], get: Callable[[str], object]
) -> None:
    """Set these variables. `get` gives the value of each when it is first looked up."""

    def value_of(name: str) -> object:
        # Two threads may overwrite each other's name. The next look-up notes it again.
        _used_exports.put(place, frozenset({*(_used_exports.get(place) or ()), name}))
        return resolved(get(name))

    layer = context.dicts[-1]
    if isinstance(layer, ContextDict):
        layer.__class__ = _ExportingLayer  # others hold this very dict
    else:
        layer = context.dicts[-1] = _ExportingLayer.holding(layer, context)
    for name in names:
        layer[name] = _Export(partial(value_of, name))


class _Export(SimpleLazyObject):  # type: ignore[type-arg]
    """A look-up gets the value itself. Only a copy of the context, as by `flatten()`, has this."""


def resolved(value: object) -> object:
    return private.evaluate_lazy(value) if type(value) is _Export else value


class _ExportingLayer(ContextDict):
    @classmethod
    def holding(cls, variables: Mapping[str, object], context: Context) -> "_ExportingLayer":
        layer = cls.__new__(cls)  # ContextDict() would push itself
        layer.update(variables.items())
        layer.context = context
        return layer

    def __getitem__(self, name: str) -> Any:
        return resolved(super().__getitem__(name))


def variables_in(context: Context) -> dict[str, object]:
    return {name: value for layer in context.dicts for name, value in layer.items()}


def sizes_in(variables: Mapping[str, object]) -> dict[str, list[int]]:
    return {name: list(_sizes(value, _DEPTH)) for name, value in variables.items()}


def _sizes(value: object, depth: int) -> Iterator[int]:
    kind = type(value)  # isinstance() would evaluate a lazy object
    if issubclass(kind, dict) and isinstance(value, dict):
        yield dict.__len__(value)
        for item in islice(dict.values(value), _VALUES_LOOKED_AT) if depth else ():
            yield from _sizes(item, depth - 1)
    elif kind in (list, set, deque) and isinstance(value, Sized):
        yield len(value)
