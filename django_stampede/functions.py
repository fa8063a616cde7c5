"""`@memoize`, which caches a function's results by its arguments.

A call turns its arguments into a key (`keying.py`), along with a closure's variables
(`closures.py`). From there it takes the same path as `cache.remember()` or `cache.flexible()`, and
`localized.py` keeps languages and time zones apart. Each operation is written once, as a coroutine.
A sync caller runs it with `drive()`, which needs no event loop.
"""

import copy
import dataclasses
import functools
import glob
import inspect
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from asgiref.sync import markcoroutinefunction, sync_to_async
from django.core.cache import DEFAULT_CACHE_ALIAS

from django_stampede import conf
from django_stampede.backends import writes
from django_stampede.backends.aliases import get_cache_unless_dummy
from django_stampede.backends.transactions import on_commit
from django_stampede.closures import Closure, closure_of
from django_stampede.conf.lifetimes import Seconds, TtlOrWindows
from django_stampede.core.handle import Handle
from django_stampede.core.options import (
    UNSET,
    JitterArg,
    Options,
    RefreshArg,
    TrackArg,
    WaitArg,
    make_options,
)
from django_stampede.core.tags import Tags, parse_tags
from django_stampede.keying import Unkeyable, digest, dotted_name, spell
from django_stampede.localized import fetch_localized, refresh_localized
from django_stampede.runtime.executors import BLOCKING, drive, is_async

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
CallArgs = tuple[Any, ...]
CallKwargs = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _MemoizeOptions:
    """What `@memoize` was given."""

    key: Callable[..., object] | None
    cache: str
    version: int | None
    fallback: object
    tags: Tags | Callable[..., Tags]
    make_options: Callable[..., Options]  # takes the cache's settings, which are known only later


def _copy_containers(value: Any) -> Any:
    """Copy the lists, dicts, sets and dataclasses in an argument. Other objects stay shared."""
    kind = type(value)
    if kind is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(_copy_containers, value))
    if issubclass(kind, dict | list | set) or dataclasses.is_dataclass(kind):
        return copy.copy(value)
    return value


class _AlreadyDone:
    """Lets callers of a coroutine function write `await f.invalidate()` too."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Memoized(Generic[P, R]):
    """A memoized function. Each method takes the function's own arguments."""

    def __init__(self, function: Callable[P, R], options: _MemoizeOptions, binding: str) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._options = options
        self._binding = binding  # "function", "classmethod" or "staticmethod"
        self._name = dotted_name(function)
        self._signature = inspect.signature(function)
        self._is_async = is_async(function)
        self._bound: tuple[Any, ...] = ()  # a bound method's `self` or `cls`
        # With key=, the caller has said all that the result depends on.
        self._closure: Callable[[], Closure | None] = functools.cache(
            lambda: None if options.key else closure_of(function)
        )
        if self._is_async:
            markcoroutinefunction(self)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Memoized[Concatenate[S, Q], R]", instance: S, owner: type | None = None
    ) -> "Memoized[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if self._binding == "classmethod":
            instance = owner or type(instance)
        if instance is None or self._binding == "staticmethod":
            return self
        # A bound method is a copy of this object that knows its instance.
        method = object.__new__(type(self))
        vars(method).update(vars(self))
        method._bound = (instance,)
        # Templates read a callable's signature to tell a missing argument from an error inside.
        vars(method)["__wrapped__"] = types.MethodType(self._function, instance)
        return method

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run(self._fetch, args, kwargs)  # type: ignore[no-any-return]

    def uncached(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function, and leave the cache alone."""
        return self._callback(args, kwargs)()  # type: ignore[no-any-return]

    def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function and store its result. Readers keep the old one until then."""
        return self._run(self._overwrite, args, kwargs)  # type: ignore[no-any-return]

    async def arefresh(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return await self._perform(self._overwrite, args, kwargs, awaiting=True)

    def invalidate(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Drop the result. It is sync for a coroutine function too, as signal receivers are."""
        drive(self._perform(self._remove, args, kwargs, awaiting=False))
        return _AlreadyDone() if self._is_async else None

    async def ainvalidate(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        await self._perform(self._remove, args, kwargs, awaiting=True)

    def invalidate_all(self) -> Any:
        """Drop the results for all arguments. It scans the cache, so calls pay nothing for it."""
        drive(self._remove_all(awaiting=False))
        return _AlreadyDone() if self._is_async else None

    async def ainvalidate_all(self) -> None:
        await self._remove_all(awaiting=True)

    def _run(
        self, action: Callable[..., Awaitable[Any]], args: CallArgs, kwargs: CallKwargs
    ) -> Any:
        """Return the action's result, or for a coroutine function an awaitable of it."""
        coroutine = self._perform(action, args, kwargs, awaiting=self._is_async)
        return coroutine if self._is_async else drive(coroutine)

    async def _perform(
        self,
        action: Callable[..., Awaitable[Any]],
        args: CallArgs,
        kwargs: CallKwargs,
        awaiting: bool,
    ) -> Any:
        key = self._key((*self._bound, *args), kwargs)
        backend = get_cache_unless_dummy(self._options.cache)
        if backend:
            return await action(backend.handle(awaiting), key, args, kwargs)
        # A DummyCache holds nothing, so just call the function.
        if action == self._remove:
            return None
        callback = self._callback(args, kwargs)
        if not awaiting:
            return callback()
        return await (callback if self._is_async else sync_to_async(callback))()

    def _callback(self, args: CallArgs, kwargs: CallKwargs) -> Callable[[], Any]:
        return functools.partial(self._function, *self._bound, *args, **kwargs)

    def _cached_callback(self, args: CallArgs, kwargs: CallKwargs) -> Callable[[], Any]:
        callback = self._callback(args, kwargs)
        closure = self._closure()
        return closure.watch_first_run(callback, self._is_async) if closure else callback

    def _key(self, args: CallArgs, kwargs: CallKwargs) -> str:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        first_name, first_value = next(iter(bound.arguments.items()), ("", None))
        if first_name == "cls" and not isinstance(first_value, type) and self._is_in_class():
            # Since Python 3.13, an outer @classmethod does not hand the class to our methods.
            raise TypeError(f"{self._name}(): put @memoize above @classmethod, not below it.")
        make_key = self._options.key
        try:
            parts = make_key(*bound.args, **bound.kwargs) if make_key else dict(bound.arguments)
            text = spell(parts)
            closure = self._closure()
            variables = closure and closure.spell()
            if variables:
                text += spell(variables)
            return f"{self._name}:{digest(text)}"
        except Unkeyable as error:
            raise TypeError(
                f"{self._name}(): {error} Give @memoize a key= function that takes the same "
                "arguments and returns plain data."
            ) from None

    def _is_in_class(self) -> bool:
        # Whatever precedes "<locals>." in the name is an enclosing function.
        return "." in self._function.__qualname__.rpartition(">.")[2]

    def _call_options(
        self, handle: Handle, style: str, args: CallArgs, kwargs: CallKwargs
    ) -> Options:
        tags = self._options.tags
        if callable(tags):
            bound = self._signature.bind(*self._bound, *args, **kwargs)
            bound.apply_defaults()
            tags = tags(*bound.args, **bound.kwargs)
        return self._options.make_options(handle.runtime.settings, style, tags=tags)

    async def _fetch(self, handle: Handle, name: str, args: CallArgs, kwargs: CallKwargs) -> Any:
        options = self._call_options(handle, "either", args, kwargs)
        # A stale value, or a tracked one within `max_lag`, is refreshed in the background. By then
        # the caller may have changed the arguments, and the result would not match its key.
        if options.serves_stale or options.tracked:
            args = _copy_containers(args)
            kwargs = _copy_containers(kwargs)
        callback = self._cached_callback(args, kwargs)
        given = self._options
        return await fetch_localized(handle, name, given.version, options, callback, given.fallback)

    async def _overwrite(
        self, handle: Handle, name: str, args: CallArgs, kwargs: CallKwargs
    ) -> Any:
        options = self._call_options(handle, "write", args, kwargs)
        callback = self._cached_callback(args, kwargs)
        return await refresh_localized(handle, name, self._options.version, options, callback)

    async def _remove(self, handle: Handle, name: str, args: CallArgs, kwargs: CallKwargs) -> None:
        key = await handle.key(name, self._options.version)
        await writes.remove(handle, key)

    async def _remove_all(self, awaiting: bool) -> None:
        backend = get_cache_unless_dummy(self._options.cache)
        if backend is None:
            return
        handle = backend.handle(awaiting)
        names = f"{glob.escape(self._name)}:*"
        make_pattern = functools.partial(backend.key_pattern, names, self._options.version)
        pattern = await handle.naming(make_pattern)
        if names not in pattern:
            raise TypeError(
                f"{self._name}.invalidate_all() cannot find its keys, as the cache's KEY_FUNCTION "
                "rewrites them. Give @memoize a tag, and invalidate that."
            )

        def repeat() -> None:
            drive(handle.on(BLOCKING).store.remove_matching(pattern, backend.scan_batch))

        await handle.executor.call(functools.partial(on_commit, repeat))
        await handle.store.remove_matching(pattern, backend.scan_batch)

    def __reduce__(self) -> Any:
        """Pickle by name, as functions and methods are."""
        if self._bound:
            return getattr, (self._bound[0], self._function.__name__)
        return self._function.__qualname__


def memoize(
    ttl: TtlOrWindows,
    *,
    key: Callable[..., object] | None = None,
    cache: str = DEFAULT_CACHE_ALIAS,
    version: int | None = None,
    jitter: JitterArg = UNSET,
    tags: Tags | Callable[..., Tags] = (),
    wait: WaitArg = UNSET,
    fallback: object = UNSET,
    error_ttl: Seconds = 0,
    refresh: RefreshArg = UNSET,
    patience: Seconds = 0,
    track: TrackArg = UNSET,
    max_lag: Seconds | None = None,
) -> Callable[[Callable[P, R]], Memoized[P, R]]:
    """Cache a function's results: as `remember` for one `ttl`, as `flexible` for a pair."""
    if not (key is None or callable(key)):
        raise TypeError(f"key= must be a function of the same arguments, not {key!r}.")
    # `@memoize` without parentheses passes the function as `ttl`. A real ttl function takes one
    # argument, the value.
    if inspect.isfunction(ttl) and ttl.__name__ != "<lambda>" and ttl.__code__.co_argcount != 1:
        raise TypeError("@memoize needs a ttl, as in @memoize(600).")
    options_for = functools.partial(
        make_options,
        ttl=ttl,
        jitter=jitter,
        wait=wait,
        error_ttl=error_ttl,
        refresh=refresh,
        patience=patience,
        track=track,
        max_lag=max_lag,
    )
    # Check the arguments now, so that a wrong one raises at import rather than at the first call.
    options_for(conf.Settings(), "either")
    checked_tags = tags if callable(tags) else parse_tags(tags)
    options = _MemoizeOptions(key, cache, version, fallback, checked_tags, options_for)

    def decorate(function: Callable[P, R]) -> Memoized[P, R]:
        binding = "function"
        if isinstance(function, classmethod | staticmethod):
            binding = type(function).__name__
            function = function.__func__
        if not inspect.isroutine(inspect.unwrap(function)):
            raise TypeError(f"@memoize takes a function, not {function!r}. Put it below @property.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{dotted_name(function)} is a generator. Return a list to memoize it.")
        if function.__name__ == "<lambda>" and key is None:
            raise TypeError("A lambda has no name to be cached under. Use def, or pass key=.")
        return Memoized(function, options, binding)

    return decorate
