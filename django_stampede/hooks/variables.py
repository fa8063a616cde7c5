"""Finding a site's thread-locals, asgiref `Local`s and context variables, and their values.

Middleware uses these to pass a tenant or a currency to the view past the request. Python keeps no
list of them, so they are looked for in the imported modules and in the middleware's own objects.
Each is named after where it was found, such as `shop.middleware._local.tenant`, which is the same
in every process. One that only a closure or an instance of middleware holds has no such name.
"""

import contextvars
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from asgiref.local import Local
from django.core.signals import request_started

from django_stampede.hooks import events, private

# It starts the name of a variable that other processes would not know.
UNNAMED = "(unnamed)"
# The variables of these packages are covered by other rules, or feed logs, traces and tests.
_NOT_THE_SITES = frozenset(
    {*sys.stdlib_module_names, "asgiref", "django", "django_redis", "django_stampede", "redis"}
    | {"anyio", "gevent", "numpy", "psycopg", "sniffio", "daphne", "gunicorn", "uvicorn"}
    | {"cachalot"}  # its open transactions, which each query looks at
    | {"ddtrace", "elasticapm", "loguru", "newrelic", "opentelemetry", "sentry_sdk", "structlog"}
    | {"_pytest", "coverage", "debug_toolbar", "execnet", "hypothesis", "pyinstrument", "silk"}
) - {"__main__"}
# The same for context variables that no module holds directly, by the start of their own names.
_NOT_THE_SITES_NAMES = (
    *private.ASGIREF_VARIABLES, "stampede.", "decimal_context", "structlog_", "current_context",
    "datadog_", "numpy.", "current_allocator",
)  # fmt: skip
_MOST_OBJECTS_WALKED = 2000
_MOST_KNOWN = 1000
_SYNC_THREAD = "stampede.thread_locals"

# For each thread-local, its name and one thread's attributes. The dict is the thread's own.
ThreadDicts = list[tuple[str, dict[str, object]]]


class _Index:
    """What has been found so far. Each part is replaced, not changed, so reads need no lock."""

    module_count = 0
    modules: frozenset[str] = frozenset()
    thread_locals: dict[int, tuple[str, threading.local]] = {}
    asgiref_locals: dict[int, tuple[str, Local]] = {}
    context_variables: dict[ContextVar[Any], str] = {}
    ignored: frozenset[ContextVar[Any]] = frozenset()
    # Someone holds the bound `get` of these, through which a read cannot always be seen.
    with_bound_get: frozenset[ContextVar[Any]] = frozenset()
    # By name, the class of what a thread-local's own `__init__` gives each thread.
    made_by_init: dict[str, type] = {}


index = _Index()


def _add(name: str, found: object) -> None:
    """The first name stays. A module comes before those that import from it."""
    kind = type(found)
    if type(found) is partial:
        _add(name, found.func)
    elif kind is BuiltinMethodType:
        variable: Any = found.__self__  # type: ignore[attr-defined]
        if found.__name__ == "get":  # type: ignore[attr-defined]
            index.with_bound_get |= {variable}
        _add(name, variable)
    elif isinstance(found, ContextVar):
        index.context_variables = {found: name} | index.context_variables
    elif issubclass(kind, Local):
        wrapped = private.thread_local_in(found)
        if wrapped is not None:
            _add(name, wrapped)
        else:
            index.asgiref_locals = _with(index.asgiref_locals, name, found)
    elif id(found) not in index.thread_locals:
        if type(kind.__init__) is FunctionType:
            made = {f"{name}.{key}": type(value) for key, value in found.__dict__.copy().items()}
            index.made_by_init = index.made_by_init | made
        index.thread_locals = _with(index.thread_locals, name, found)


def _with(known: dict[int, Any], name: str, local: object) -> dict[int, Any]:
    if id(local) in known or len(known) >= _MOST_KNOWN:
        return known
    return known | {id(local): (name, local)}


def _is_variable(value: object) -> bool:
    kind = type(value)  # isinstance() would evaluate a lazy object
    if kind is partial:
        return _is_variable(value.func)  # type: ignore[attr-defined]
    if kind is BuiltinMethodType:
        return type(value.__self__) is ContextVar  # type: ignore[attr-defined]
    return kind is ContextVar or issubclass(kind, (threading.local, Local))


def _is_the_sites(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] not in _NOT_THE_SITES


def attributes_of(owner: object) -> list[tuple[str, object]]:
    try:
        return list(object.__getattribute__(owner, "__dict__").items())
    except AttributeError:
        return []


def _search_new_modules() -> None:
    modules = sys.modules.copy()
    # One that is still being imported is left for the next request.
    is_complete = True
    searched = set(index.modules)
    for module_name, module in modules.items():
        if module_name in searched:
            continue
        if private.is_being_imported(module):
            is_complete = False
            continue
        searched.add(module_name)
        if _is_the_sites(module_name):
            _search_module(module_name, module)
        else:
            found = {value for _, value in attributes_of(module) if type(value) is ContextVar}
            index.ignored |= found
    index.modules = frozenset(searched)
    index.module_count = len(modules) if is_complete else 0


def _search_module(module_name: str, module: object) -> None:
    """Its globals, and the attributes of its own classes and of the objects that it holds."""
    for name, value in attributes_of(module):
        kind = type(value)
        if _is_variable(value):
            _add(f"{module_name}.{name}", value)
            continue
        if issubclass(kind, type):
            is_searched = getattr(value, "__module__", None) == module_name
        else:
            is_searched = kind.__module__ != "builtins" and _is_the_sites(kind.__module__)
        for inner_name, inner in attributes_of(value) if is_searched else ():
            if _is_variable(inner):
                _add(f"{module_name}.{name}.{inner_name}", inner)


def _search_middleware(chain: object) -> None:
    with _searching:
        _search_new_modules()
        seen: set[int] = set()
        unvisited = [chain]
        while unvisited and len(seen) < _MOST_OBJECTS_WALKED:
            value = unvisited.pop(0)
            if id(value) in seen:
                continue
            seen.add(id(value))
            if _is_variable(value):
                _add(UNNAMED, value)
            else:
                unvisited += _held_by(value)


def _held_by(value: Any) -> Iterator[object]:
    kind = type(value)
    if kind is FunctionType:
        yield from value.__closure__ or ()
    elif kind is CellType:
        yield from private.contents_of(value)
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif kind is partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind is ModuleType:
        return
    elif issubclass(kind, type):
        if _is_the_sites(value.__module__):
            yield from (inner for _, inner in attributes_of(value))
    elif _is_the_sites(kind.__module__):
        yield kind
        yield from (inner for _, inner in attributes_of(value))
    else:  # Django's middleware and asgiref's adapters only lead on to the next layer
        held = dict(attributes_of(value))
        yield from (held[name] for name in ("get_response", "func", "awaitable") if name in held)


_searching = threading.RLock()
events.middleware_loaded.append(_search_middleware)


def _new_lock() -> None:
    global _searching
    _searching = threading.RLock()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_new_lock)


def thread_dicts(scope: object = None) -> ThreadDicts:
    """This thread's, and under ASGI those of the thread that runs the request's sync code."""
    if len(sys.modules) != index.module_count:
        with _searching:
            _search_new_modules()
    dicts: ThreadDicts = [(name, local.__dict__) for name, local in index.thread_locals.values()]
    if type(scope) is dict:
        dicts += scope.pop(_SYNC_THREAD, ())
    return dicts


def add_new_thread_dicts(dicts: ThreadDicts) -> None:
    """Those of modules that were imported since, as a process's first request imports its views."""
    if len(sys.modules) != index.module_count or len(dicts) < len(index.thread_locals):
        names = {name for name, _ in dicts}
        dicts += [each for each in thread_dicts() if each[0] not in names]


def _note_sync_thread(scope: dict[str, object] | None = None, **kwargs: object) -> None:
    # Django calls its own sync receivers on that thread anyway, so this costs no switch to it.
    if scope is not None and index.thread_locals:
        scope[_SYNC_THREAD] = thread_dicts()


request_started.connect(_note_sync_thread)


def current_values(dicts: ThreadDicts) -> Mapping[str, object]:
    """All that the site's variables hold now, by name."""
    values: dict[str, object] = {}
    for name, attributes in dicts:
        if attributes:
            for attribute, value in list(attributes.items()):
                if type(attribute) is str:  # and not one that is listening for reads
                    values[f"{name}.{attribute}"] = value
    for name, local in index.asgiref_locals.values():
        for attribute, value in private.attributes_of_local(local).items():
            values[f"{name}.{attribute}"] = value
    context = contextvars.copy_context()
    if not index.ignored.issuperset(context):
        for variable in set(context) - index.ignored:
            name = _name_of(variable)
            if name:
                values[name] = context[variable]
    return values


def _name_of(variable: ContextVar[Any]) -> str:
    """Empty for one that is not the site's."""
    name = index.context_variables.get(variable)
    if name is None and variable.name.startswith(_NOT_THE_SITES_NAMES):
        if len(index.ignored) < _MOST_KNOWN:
            index.ignored |= {variable}
        return ""
    if name is None:
        name = UNNAMED
        if len(index.context_variables) < _MOST_KNOWN:
            _add(UNNAMED, variable)
    return _context_name(variable, name)


def context_names() -> dict[ContextVar[Any], str]:
    """Each of the site's context variables that has been found, whether it is set or not."""
    found = index.context_variables.items()
    return {var: _context_name(var, name) for var, name in found if var not in index.ignored}


def _context_name(variable: ContextVar[Any], name: str) -> str:
    return f"{UNNAMED}.{variable.name}" if name == UNNAMED else name
