"""Seeing which attributes of a plain object are used."""

from abc import ABCMeta
from collections.abc import Callable
from functools import cache
from typing import Any

from django_stampede.hooks.objects import Undo, is_unwatched

_set_class = vars(object)["__class__"].__set__
_get = object.__getattribute__
_IS_HEAP_TYPE = 1 << 9
_IS_IMMUTABLE = 1 << 8  # as heap types that are written in C are
_WHOLE_STATE = frozenset({"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"})
_NOT_PLAIN = ("__getattribute__", "__getattr__", "__init_subclass__", "__slots__")
_WATCHED = "_stampede_is_watched"
_MISSING = "_stampede_missing"
# By the object's id, so that its own attributes stay as they are.
_listeners: dict[int, list[Callable[[], None]]] = {}


def plain_state(value: object) -> dict[str, object] | None:
    """Its `__dict__`. None unless all of its state is there."""
    kind: Any = type(value)
    kind = kind.__base__ if _WATCHED in vars(kind) else kind
    # A class that is made in a function may be made anew for each visitor.
    if kind is object or type(kind) not in (type, ABCMeta) or "<locals>" in kind.__qualname__:
        return None
    for base in kind.__mro__[:-1]:
        if base.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE) != _IS_HEAP_TYPE:
            return None
        if any(vars(base).get(name) for name in _NOT_PLAIN):
            return None
    return _get(value, "__dict__") if kind.__dictoffset__ else None


def watch_state(value: object, on_use: Callable[[], None]) -> Undo:
    """For an object with a `plain_state`. Using its class or its methods is no use of that."""
    kind: Any = type(value)
    if id(value) not in _listeners:
        _set_class(value, _watched_class(kind))
    _listeners.setdefault(id(value), []).append(on_use)

    def undo() -> None:
        _listeners[id(value)].remove(on_use)
        if not _listeners[id(value)]:
            del _listeners[id(value)]
            _set_class(value, type(value).__base__)

    return undo


def _announce(value: object) -> None:
    if not is_unwatched.get():
        for on_use in tuple(_listeners.get(id(value), ())):
            on_use()


@cache
def _watched_class(base: Any) -> type:
    def get_attribute(value: object, name: str) -> object:
        if name == "__class__":
            return base
        if name in _WHOLE_STATE or name in _get(value, "__dict__"):
            _announce(value)
        return _get(value, name)

    def set_attribute(value: object, name: str, new: object) -> None:
        _announce(value)
        base.__setattr__(value, name, new)

    members = {"__getattribute__": get_attribute, "__setattr__": set_attribute, _WATCHED: True}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__slots__": ()}
    return type(base)(base.__name__, (base,), members | names)  # type: ignore[no-any-return]


def note_missing(value: object, missing: set[str]) -> Undo:
    """Until the undo, each attribute that the object is asked for and lacks goes into the set."""
    usual: Any = type(value)
    _get(value, "__dict__")[_MISSING] = missing
    _set_class(value, _noting_class(usual))
    return lambda: _set_class(value, usual)


@cache
def _noting_class(base: Any) -> type:
    def get_missing(value: object, name: str) -> object:
        _get(value, "__dict__")[_MISSING].add(name)
        # This raises the error that the object gives, also where it came from a property.
        return getattr(base, "__getattr__", _get)(value, name)

    return type(base.__name__, (base,), {"__getattr__": get_missing, "__module__": base.__module__})
