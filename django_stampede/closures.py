"""What tells two memoized functions of the same name apart.

A function that is defined inside another has one name, however often that one is called. Its
copies differ in the variables that they closed over, so those go into the key. The same holds for
a decorator's wrapper that is not the only function under its name, and for a bound method's object.
"""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from django.utils.connection import BaseConnectionHandler, ConnectionProxy

from django_stampede.keying import Unkeyable, dotted_name, spell

Spelled = dict[str, str]  # by the variable's name


class Closure:
    """The variables of one function, as they are at each call.

    A variable that the function itself changes, such as a count of its runs, would give each call
    a new key. So one that changes during the first run keeps the value that it had before.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._before_first_run: Spelled | None = None
        self._own_state: Spelled | None = None  # None until the first run has ended

    def spell(self) -> Spelled:
        if self._own_state is None:
            return self._before_first_run or self._spell_now()
        return self._spell_now(self._own_state)

    def watch_first_run(self, callback: Callable[[], Any], is_async: bool) -> Callable[[], Any]:
        if self._own_state is not None:
            return callback

        def run() -> Any:
            before = self._begin_run()
            try:
                return callback()
            finally:
                self._end_run(before)

        async def arun() -> Any:
            before = self._begin_run()
            try:
                return await callback()
            finally:
                self._end_run(before)

        return arun if is_async else run

    def _begin_run(self) -> Spelled:
        before = self._before_first_run = self.spell()
        return before

    def _end_run(self, before: Spelled) -> None:
        if self._own_state is not None:
            return
        after = {}
        for name, value, is_wrappers in _variables(self._function):
            with suppress(Unkeyable):
                after[name] = _spell_variable(value, (self._function,), is_wrappers)
        self._own_state = {name: text for name, text in before.items() if after.get(name) != text}

    def _spell_now(self, known: Spelled | None = None) -> Spelled:
        spelled = dict(known or {})
        for name, value, is_wrappers in _variables(self._function):
            if name in spelled:
                continue
            try:
                spelled[name] = _spell_variable(value, (self._function,), is_wrappers)
            except Unkeyable as error:
                variable = name.lstrip("@")
                raise Unkeyable(f"It closes over the variable {variable!r}. {error}") from None
        return spelled


def closure_of(function: Callable[..., object]) -> Closure | None:
    """None if the function's name says all. Ask at its first call, when that name is bound."""
    is_ambiguous = "<" in function.__qualname__ or _name_is_anothers(function)
    has_cells = any(next(_cells(layer), None) for layer in _layers(function))
    is_bound = any(map(_is_bound, _layers(function)))
    return Closure(function) if is_bound or (is_ambiguous and has_cells) else None


def _name_is_anothers(function: Callable[..., object]) -> bool:
    """As after `double = memoize(60)(times(2)(price))`, whose name is that of `price`."""
    named: Any = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        named = inspect.getattr_static(named, part, None)
    theirs = list(_layers(named))
    return function not in theirs and inspect.unwrap(function) in theirs


def _layers(function: Any) -> Iterator[Any]:
    """Its decorators' wrappers from the outside in, and last the function itself."""
    seen = set()
    while function is not None and id(function) not in seen:
        seen.add(id(function))
        yield function
        function = getattr(function, "__wrapped__", None)


def _is_bound(layer: Any) -> bool:
    is_method = isinstance(layer, MethodType | BuiltinMethodType)
    return is_method and not isinstance(layer.__self__, ModuleType | None)


def _cells(layer: Any) -> Iterator[tuple[str, CellType]]:
    if isinstance(layer, FunctionType | MethodType):
        function: Any = layer
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        # `__class__` is for super(), and the function's name has its class already.
        yield from ((name, cell) for name, cell in cells if name != "__class__")


def _variables(function: Any) -> Iterator[tuple[str, object, bool]]:
    """Each one's name, its value, and whether it is a decorator's."""
    layers = list(_layers(function))
    for depth, layer in enumerate(reversed(layers)):
        prefix = "@" * depth
        if _is_bound(layer):
            yield f"{prefix}self", layer.__self__, False
        for name, cell in _cells(layer):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            # A wrapper holds the next layer, and a recursive function holds itself.
            is_layer = any(value is each for each in layers)
            if not (is_layer or (_is_function(value) and function in _layers(value))):
                yield prefix + name, value, depth > 0


def _is_function(value: object) -> bool:
    # Not isinstance() or getattr(), which would evaluate a lazy object.
    if issubclass(type(value), FunctionType | MethodType | BuiltinMethodType):
        return True
    return callable(value) and inspect.getattr_static(value, "__wrapped__", None) is not None


def _spell_variable(value: Any, path: tuple[object, ...], is_wrappers: bool = False) -> str:
    """Like `spell`, and for code too. `path` has the functions that led here."""
    kind = type(value)
    if any(value is each for each in path):
        return "recursion"
    path = (*path, value)
    if issubclass(kind, ModuleType):
        return f"module({value.__name__})"
    if issubclass(kind, logging.Logger):
        return f"logger({value.name})"
    if issubclass(kind, ConnectionProxy | BaseConnectionHandler):  # imported inside a function
        return dotted_name(kind) + spell([v for v in vars(value).values() if type(v) is str])
    if kind is functools.partial:
        function = _spell_variable(value.func, path)
        return f"partial({function},{spell([value.args, value.keywords])})"
    if _is_function(value):
        return _spell_function(value, path)
    try:
        return spell(value)
    except Unkeyable:
        if not (is_wrappers and hasattr(value, "__dict__")):
            raise
        # A decorator such as `transaction.atomic()` is an object that holds its arguments.
        return dotted_name(kind) + spell(vars(value))
    except RecursionError:
        raise Unkeyable("Data that holds itself cannot be part of a cache key.") from None


def _spell_function(function: Any, path: tuple[object, ...]) -> str:
    parts: list[object] = [dotted_name(function)]
    is_local = "<" in function.__qualname__
    if is_local and isinstance(function, FunctionType):
        # Lambdas share a name, as do the functions of an `if` and its `else`.
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        parts += [_spell_code(function.__code__), [_spell_variable(d, path) for d in defaults]]
    if is_local or _is_bound(function) or _name_is_anothers(function):
        for name, value, is_wrappers in _variables(function):
            parts.append([name, _spell_variable(value, path, is_wrappers)])
    return f"function{spell(parts)}"


def _spell_code(code: CodeType) -> str:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_spell_code(constant))
        else:
            # A set's repr() differs between processes.
            constants.append(spell(constant) if type(constant) is frozenset else repr(constant))
    return spell([code.co_code, code.co_names, constants])
