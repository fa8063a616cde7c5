"""`@warmer`, and the register of the functions that a project has decorated with it."""

import asyncio
import inspect
from collections.abc import AsyncIterable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from django.core.cache import DEFAULT_CACHE_ALIAS
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import autodiscover_modules

from django_stampede import conf
from django_stampede.conf.lifetimes import Seconds, TtlOrWindows
from django_stampede.core.options import UNSET, JitterArg, TrackArg, make_options, parse_max_lag
from django_stampede.core.tags import Tags, parse_tags
from django_stampede.keying import dotted_name

F = TypeVar("F", bound=Callable[[], Any])
_warmers: dict[str, "Warmer"] = {}


@dataclass(frozen=True)
class Warmer:
    """A function that lists keys to warm, and the options to store them with."""

    name: str
    function: Callable[[], Any]
    ttl: TtlOrWindows
    cache: str
    jitter: JitterArg
    tags: tuple[str, ...] | Callable[[Any], Tags]
    track: TrackArg
    max_lag: float | None

    def items(self) -> Iterator[Any]:
        """What the function yields, one at a time, whether it is sync or async."""
        produced = self.function()
        if inspect.isawaitable(produced) or isinstance(produced, AsyncIterable):
            yield from _from_async(produced)
        elif isinstance(produced, Mapping):
            yield from produced.items()
        else:
            yield from produced


def _from_async(produced: Any) -> Iterator[Any]:
    """Iterate over what a coroutine returns or an async generator yields, on a new event loop."""

    # `Runner.run()` takes only coroutines, and `anext()` gives another kind of awaitable.
    async def wait_for(pending: Any) -> Any:
        return await pending

    with asyncio.Runner() as runner:
        if inspect.isawaitable(produced):
            yield from runner.run(wait_for(produced))
            return
        items = aiter(produced)
        while True:
            item = runner.run(wait_for(anext(items, UNSET)))
            if item is UNSET:
                return
            yield item


def warmer(
    ttl: TtlOrWindows,
    *,
    name: str | None = None,
    cache: str = DEFAULT_CACHE_ALIAS,
    jitter: JitterArg = UNSET,
    tags: Tags | Callable[[Any], Tags] = (),
    track: TrackArg = UNSET,
    max_lag: Seconds | None = None,
) -> Callable[[F], F]:
    """Register a function that yields `(key, callback)` pairs for `manage.py warm_cache`."""
    if inspect.isgeneratorfunction(ttl) or inspect.isasyncgenfunction(ttl):
        raise TypeError("@warmer needs a ttl, as in @warmer(ttl=600).")
    # Check the arguments now, so that a wrong one raises at import rather than in a deploy.
    make_options(conf.Settings(), "write", ttl, jitter)
    checked_tags = tags if callable(tags) else parse_tags(tags)
    checked_lag = parse_max_lag(track, max_lag)

    def register(function: F) -> F:
        new = Warmer(
            name=name or function.__name__,
            function=function,
            ttl=ttl,
            cache=cache,
            jitter=jitter,
            tags=checked_tags,
            track=track,
            max_lag=checked_lag,
        )
        # The same function may register twice, if its module is reloaded.
        old = _warmers.get(new.name)
        if old and dotted_name(old.function) != dotted_name(function):
            raise ImproperlyConfigured(
                f"Two warmers are named {new.name!r}: {dotted_name(old.function)} and "
                f"{dotted_name(function)}. Give one of them another with name=."
            )
        _warmers[new.name] = new
        return function

    return register


def discover() -> Mapping[str, Warmer]:
    """Import each app's `warmers.py`, and return all warmers by name."""
    autodiscover_modules("warmers")
    return _warmers
