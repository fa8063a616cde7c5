"""Noticing that a template has changed something that another part of it may go on to read."""

import datetime as dt
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from inspect import getattr_static
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from django.db.models import Model
from django.http import HttpRequest
from django.template import Node
from django.template.library import InclusionNode
from django.template.loader_tags import BLOCK_CONTEXT_KEY, ExtendsNode, IncludeNode
from django.utils.functional import LazyObject, Promise

from django_stampede.conf.sources import is_installed
from django_stampede.holes.giving_up import Placeholder
from django_stampede.holes.outline import location_of
from django_stampede.hooks import private
from django_stampede.hooks.instances import plain_state
from django_stampede.hooks.objects import unwatched
from django_stampede.hooks.variables import ThreadDicts, context_names, current_values
from django_stampede.visitor.inputs import is_covered

_DEPTH = 4
_ITEMS_LOOKED_AT = 200
_VALUES = (
    type(None), int, float, str, bytes, Decimal, UUID, Enum, range, dt.date, dt.time, dt.timedelta,
    dt.tzinfo,
)  # fmt: skip
# These are not looked into. Rows and the request have checks of their own.
_BY_IDENTITY = (
    Model, HttpRequest, LazyObject, Promise, Placeholder, type, ModuleType, FunctionType,
    BuiltinFunctionType, MethodType,
)  # fmt: skip
_DJANGOS_KEYS = ("True", "False", "None", BLOCK_CONTEXT_KEY, ExtendsNode.context_key)
_ABSENT = object()
# For each thread-local and context variable: its value, and what is in that.
VariableContents = Mapping[str, tuple[object, object]]


def has_identity(value: object) -> bool:
    """False where two variables may hold the same object by chance, as with a number."""
    return not issubclass(type(value), (*_VALUES, tuple, frozenset))


def can_change(value: object) -> bool:
    return not issubclass(type(value), (*_VALUES, *_BY_IDENTITY))


def state_of(value: object) -> object:
    """Equal to an earlier result only if nothing in the value was seen to change since."""
    with unwatched():
        return _state_of(value, _DEPTH, is_whole=True)


def _state_of(value: Any, depth: int, *, is_whole: bool = False) -> object:
    kind = type(value)  # isinstance() would evaluate a lazy object
    if issubclass(kind, _VALUES):
        return value
    # A dict's items are tuples that are made afresh, so their identity says nothing.
    if (not depth and kind is not tuple) or issubclass(kind, _BY_IDENTITY):
        return id(value)
    items: Iterable[object]
    if issubclass(kind, dict):
        size = dict.__len__(value)
        items = dict.items(value)
    elif issubclass(kind, list | tuple | set | frozenset | deque):
        size = len(value)
        items = value
    elif kind.__dictoffset__:
        return _state_of(object.__getattribute__(value, "__dict__"), depth)
    else:
        return object() if is_whole else id(value)  # an iterator's state cannot be seen
    inner = depth if kind is tuple else depth - 1
    # Race: the container is shared, and another thread adds to it. So go through a copy.
    # Test: test_a_dict_there_may_be_filled_by_another_thread_meanwhile
    return size, [_state_of(item, inner) for item in list(islice(items, _ITEMS_LOOKED_AT))]


def has_changed(row: Model, before: Mapping[str, object]) -> bool:
    """A memo is no change. That is a cached property, or a new name with an underscore."""
    for name, value in vars(row).items():
        earlier = before.get(name, _ABSENT)
        if earlier is value or name.startswith("_"):
            continue
        if earlier is _ABSENT:
            if not _is_property(type(row), name):
                return True
        elif earlier != value:  # reading a file field wraps its name in an equal object
            return True
    return False


def is_container_or_row(value: object) -> bool:
    return issubclass(type(value), (list, dict, set, Model))


class Contents:
    """What a container or a row holds, or which attributes a plain object has."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._before: Any
        if issubclass(type(value), Model):
            self._before = vars(value).copy()
        elif is_container_or_row(value):
            self._before = state_of(value)
        else:
            self._before = _names_in(value)

    def has_changed(self) -> bool:
        value = self._value
        if issubclass(type(value), Model):
            return has_changed(value, self._before)
        now = state_of(value) if is_container_or_row(value) else _names_in(value)
        return bool(now != self._before)


def _names_in(value: object) -> set[str]:
    """Apart from those of cached properties."""
    names = (plain_state(value) or ()) if can_change(value) else ()
    return {name for name in names if not _is_property(type(value), name)}


def _is_property(kind: type, name: str) -> bool:
    member = getattr_static(kind, name, None)
    return hasattr(type(member), "__get__") and type(member) is not FunctionType


class Variables:
    """The site's thread-locals and context variables at one point."""

    def __init__(self, dicts: ThreadDicts) -> None:
        self._dicts = dicts
        self._before = current_values(dicts)

    def changed(self, *, with_objects: bool = False) -> list[str]:
        """Those that were set since. By default, without those that are taken for a cache."""
        names = []
        for name, value in current_values(self._dicts).items():
            is_changed = self._before.get(name) is not value and not is_covered(name)
            if is_changed and (with_objects or not self._is_a_cache(name, value)):
                names.append(name)
        return names

    def _is_a_cache(self, name: str, value: object) -> bool:
        """A package makes a cache or a connection once for each thread, and then leaves it."""
        if issubclass(type(value), Model) or not has_identity(value) or not _is_a_packages(name):
            return False
        is_new_in_a_local = self._before.get(name) is None and name not in context_names().values()
        return is_new_in_a_local or (type(value) in (list, dict, set) and not value)


def variable_contents(dicts: ThreadDicts) -> VariableContents:
    values = current_values(dicts).items()
    return {name: (value, _inside(value)) for name, value in values if not is_covered(name)}


def _inside(value: object) -> object:
    """An object may be a library's large cache, so only its own attributes are looked at."""
    return state_of(value) if is_container_or_row(value) else _state_of(value, 1)


def differing(before: VariableContents, now: VariableContents) -> set[str]:
    """The variables that were set, removed or changed in place in between."""
    names = before.keys() ^ now.keys()
    for name in before.keys() & now.keys():
        if before[name][0] is not now[name][0] or before[name][1] != now[name][1]:
            names.add(name)
    return names


@lru_cache(maxsize=256)
def _is_a_packages(variable: str) -> bool:
    """As opposed to the project's own. A variable's name starts with its module's."""
    path = getattr(sys.modules.get(variable.partition(".")[0]), "__file__", None)
    return path is None or is_installed(path)


def has_component(text: object) -> bool:
    """django-components finishes these in the whole page's text, and adds their CSS and JS."""
    if "django_components" not in sys.modules or not isinstance(text, str):
        return False
    return any(marker in text for marker in private.COMPONENT_MARKERS)


def holds_shared_state(layers: Iterable[Mapping[Any, object]]) -> bool:
    """Whether a tag keeps state in these dicts of the render context, where others can find it."""
    return any(not _is_private_key(key) for layer in layers for key in layer)


def tags_with_state_in(layers: Iterable[Mapping[Any, object]]) -> set[str]:
    """`{% cycle %}`, `{% ifchanged %}` and their like keep state under their own node."""
    nodes = (key for layer in layers for key in layer if isinstance(key, Node))
    # These two only keep their template there.
    return {_name_of(node) for node in nodes if not isinstance(node, IncludeNode | InclusionNode)}


def _name_of(node: Node) -> str:
    token = getattr(node, "token", None)
    return f"{location_of(node)}: {token.contents}" if token else type(node).__name__


def _is_private_key(key: object) -> bool:
    if isinstance(key, str):
        return key in _DJANGOS_KEYS or key.startswith("stampede.")
    return isinstance(key, Node)
