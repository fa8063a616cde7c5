"""The variables of a watched render that are one visitor's, or that a hit gets anew.

A variable is *personal* if an eager context processor gives it, or a hole sets it. Whatever looks
one up is a hole too. In a render that puts holes off it has no value, and a `Withheld` stands in.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, NoReturn

from django.http import HttpRequest

from django_stampede.holes import changes
from django_stampede.holes.collector import is_on_any_request
from django_stampede.holes.giving_up import SPECIAL_METHODS
from django_stampede.holes.learned import ABSENT, layer_with
from django_stampede.holes.scope import Layer
from django_stampede.hooks import private
from django_stampede.visitor.inputs import is_covered

# Says where a hit finds a value: with a processor, on the request, or among a hole's exports.
Reference = Sequence[Any]
# Among the processors' variables. It goes wherever all of those go, also into a flattened copy.
FROM_PROCESSORS = "stampede.processors"


class Withheld:
    """Stands for a personal value. It can be passed around, and any use of it calls `on_use`."""

    __slots__ = ("_on_use", "_reference")

    def __init__(self, reference: Reference, on_use: Callable[[], NoReturn]) -> None:
        object.__setattr__(self, "_reference", reference)
        object.__setattr__(self, "_on_use", on_use)

    def _use(self, *args: object, **kwargs: object) -> NoReturn:
        object.__getattribute__(self, "_on_use")()
        raise AssertionError


for _name in SPECIAL_METHODS:
    setattr(Withheld, f"__{_name}__", vars(Withheld)["_use"])


class PersonalVariables:
    """Those of one render."""

    def __init__(self, request: HttpRequest) -> None:
        self._request = request
        self.attributes_before = vars(request).copy()  # as middleware left them
        self.attributes_read: set[str] = set()
        self.processed: Layer = {}
        self.names: set[str] = set()  # those that are personal somewhere
        self.from_processors: set[str] = set()  # those that an eager one gives to anybody
        self._exports: dict[tuple[int, str], tuple[Layer, object]] = {}  # by the layer's id

    def add_from_processor(self, names: Collection[str]) -> None:
        self.from_processors.update(names)
        self.names.update(names)

    def add_export(self, layer: Layer, name: str) -> None:
        self.names.add(name)
        self._exports[id(layer), name] = layer, dict.get(layer, name, ABSENT)

    def is_personal(self, layers: Sequence[Any], name: str) -> bool:
        if name not in self.names:
            return False
        found = layer_with(layers, name)
        value = dict.__getitem__(found, name) if isinstance(found, dict) else ABSENT
        if type(value) is Withheld:
            return True
        if name in self.from_processors and self.processed.get(name, self) is value:
            return True  # also in a copy of the context
        for layer in reversed(layers):
            # The hole or the processor may have left it out, for this visitor only.
            if self._exports.get((id(layer), name), (None, self))[1] is dict.get(
                layer if isinstance(layer, dict) else {}, name, ABSENT
            ):
                return True
            if layer is self.processed and name in self.from_processors:
                return True
            if layer is found:
                break
        return False

    def reference_to(self, variable: str, value: object) -> Reference | None:
        """None for a value that a hit does not have by itself."""
        if type(value) is Withheld:
            return object.__getattribute__(value, "_reference")  # type: ignore[no-any-return]
        if value is self._request:
            return "request", ""
        if not changes.has_identity(value):
            return None
        if self.processed.get(variable, self) is value:
            return "processor", variable
        for name in _names_of(value, self.processed):
            return "processor", name
        for name in _names_of(value, self.attributes_before):
            if self._may_be_from_request(name):
                return "request", name
        return None

    def _may_be_from_request(self, name: str) -> bool:
        """If not, the view has it from elsewhere, and other requests may have another there."""
        is_unwatched = is_covered(name) or is_on_any_request(name) or name == private.MESSAGES
        return is_unwatched or name in self.attributes_read


def _names_of(value: object, named: Layer) -> Iterator[str]:
    """Each hole asks this of each variable around it, so the loop is not in Python."""
    return compress(named, map(partial(operator.is_, value), named.values()))


def variables_in(layers: Sequence[Any]) -> dict[Any, Any] | None:
    """None if a layer may hold more than can be seen."""
    if not all(isinstance(layer, dict) and _is_plain(type(layer)) for layer in layers):
        return None
    return {name: value for layer in layers for name, value in dict.items(layer)}


def _is_plain(kind: type) -> bool:
    is_ours = kind.__module__.startswith("django_stampede.")
    return is_ours or all(
        getattr(kind, name) is getattr(dict, name) for name in ("__contains__", "__getitem__")
    )
