"""Seeing reads of the variables that `variables.py` finds. Each is announced by its name.

A site mostly keeps a request id or a trace there, which no page reads. So it is not enough to know
that a variable is set. None of this uses `sys.settrace` or `sys.setprofile`, so debuggers,
profilers and coverage keep working.
"""

import atexit
import ctypes
import gc
import sys
from collections.abc import Collection
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from django_stampede.hooks import events, private
from django_stampede.hooks.objects import is_unwatched, unwatched
from django_stampede.hooks.patching import Patch, PatchSet
from django_stampede.hooks.variables import ThreadDicts, context_names, index

_GET = vars(ContextVar)["get"]


def watch_variables(names: Collection[str], dicts: ThreadDicts, undo: ExitStack) -> list[str]:
    """Until `undo` is closed. Gives the names whose reads cannot be seen, and so are assumed."""
    for local_name, attributes in dicts:
        for name in names:
            owner, _, attribute = name.rpartition(".")
            if owner == local_name:
                undo.callback(attributes.pop, _plant(attributes, attribute, name), None)
    owners = {name.rpartition(".")[0] for name in names}
    for local_name, local in index.asgiref_locals.values():
        if local_name in owners:
            _watch_asgiref_local(local, local_name)

    wanted = {variable: name for variable, name in context_names().items() if name in names}
    if not wanted:
        return []
    _context_names.update(wanted)
    if sys.version_info >= (3, 12):
        return [] if _start_monitoring() else list(wanted.values())
    undo.enter_context(PATCHES.in_place())
    return [name for variable, name in wanted.items() if variable in index.with_bound_get]


def _announce(name: str) -> None:
    if not is_unwatched.get():
        for listener in events.variable_read:
            listener(name)


# A thread-local looks its attributes up in a dict. A key with the same hash that stands before the
# real one is compared on each look-up, whether or not the attribute is set.


class _ListeningKey(str):
    name: str
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if type(other) is str:
            _announce(self.name)
        return other is self


def _plant(attributes: dict[str, object], attribute: str, name: str) -> _ListeningKey:
    key = _ListeningKey(attribute)
    key.name = name
    with unwatched():
        value = attributes.pop(attribute, key)
        attributes[key] = None
        if value is not key:
            attributes[attribute] = value
    return key


# An asgiref `Local` keeps its attributes in a Python object, which is given a subclass for good.


def _watch_asgiref_local(local: object, name: str) -> None:
    storage = private.storage_of_local(local)
    if not hasattr(type(storage), "stampede_name"):
        base: Any = type(storage)
        object.__setattr__(storage, "__class__", _watched_storage(base, name))


@cache
def _watched_storage(base: Any, name: str) -> type:
    def get_attribute(storage: object, attribute: str) -> object:
        _announce(f"{name}.{attribute}")
        return base.__getattr__(storage, attribute)

    return type(base.__name__, (base,), {"__getattr__": get_attribute, "stampede_name": name})


# A context variable is of a C type that has no subclasses.

_context_names: dict[ContextVar[Any], str] = {}  # bounded by the index


def _is_called_by_plumbing() -> bool:
    """asgiref gets every variable each time that it moves a call to another thread."""
    caller: str = private.current_frame(2).f_globals.get("__name__", "")
    return caller.startswith(("asgiref.", "django_stampede."))


def _is_called_by_name(code: CodeType, called: Any) -> bool:
    is_named = type(called) in (BuiltinFunctionType, FunctionType, MethodType, type)
    return is_named and getattr(called, "__name__", "") in code.co_names


@cache
def _start_monitoring() -> bool:
    """On Python 3.12 and later. Each place that calls something else is asked only once."""
    monitoring: Any = vars(sys)["monitoring"]
    free = [tool for tool in (4, 3) if monitoring.get_tool(tool) is None]
    if not free:
        return False

    def on_call(code: CodeType, offset: int, called: object, first_argument: object) -> object:
        if type(called) is partial:
            first_argument = called.args[0] if called.args else monitoring.MISSING
            called = called.func
        is_builtin = type(called) is BuiltinFunctionType
        owner = called.__self__ if is_builtin else None  # type: ignore[attr-defined]
        variable = first_argument if called is _GET else owner
        if type(variable) is ContextVar and (called is _GET or called == variable.get):
            if _is_called_by_plumbing():
                return monitoring.DISABLE
            if variable in _context_names:
                _announce(_context_names[variable])
            return None
        if first_argument is monitoring.MISSING and not _is_called_by_name(code, called):
            return None  # as in `getter()`, which may be a variable's `get` next time
        return monitoring.DISABLE

    monitoring.use_tool_id(free[0], "django-stampede")
    monitoring.register_callback(free[0], monitoring.events.CALL, on_call)
    monitoring.set_events(free[0], monitoring.events.CALL)
    atexit.register(monitoring.set_events, free[0], 0)  # before this module is torn down
    return True


class _ContextVarMethods:
    """On Python 3.11, lets a `Patch` replace a method of `ContextVar`.

    The alternative there, `sys.setprofile`, covers one thread and slows a render several times.
    """

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        methods: dict[str, Any] = gc.get_referents(vars(ContextVar))[0]
        return methods

    def __getattr__(self, name: str) -> object:
        return vars(self)[name]

    def __setattr__(self, name: str, value: object) -> None:
        vars(self)[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(ContextVar))


def _get(variable: ContextVar[Any], *default: object) -> object:
    name = _context_names.get(variable)
    if name and not _is_called_by_plumbing():
        _announce(name)
    return _GET(variable, *default)


PATCHES = PatchSet(Patch(_ContextVarMethods(), "get", lambda original: _get))
