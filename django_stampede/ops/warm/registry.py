import asyncio
import inspect
from collections.abc import AsyncIterable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from django.core.cache import DEFAULT_CACHE_ALIAS
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import autodiscover_modules

from django_stampede import conf
from django_stampede.core.lifetimes import Seconds, TtlOrWindows
from django_stampede.core.options import UNSET, JitterArg, make_options, parse_max_lag
from django_stampede.core.tags import Tags, parse_tags
from django_stampede.keying import dotted_name

F = TypeVar("F", bound=Callable[[], Any])
_warmers: dict[str, "Warmer"] = {}


@dataclass(frozen=True)
class Warmer:
    name: str
    function: Callable[[], Any]
    ttl: TtlOrWindows
    cache: str
    jitter: JitterArg
    tags: tuple[str, ...] | Callable[[Any], Tags]
    track: bool
    max_lag: float | None

    def items(self) -> Iterator[Any]:
        """What the function yields, one at a time, whether it is sync or async."""
        produced = self.function()
        if inspect.isawaitable(produced) or isinstance(produced, AsyncIterable):
            yield from _from_async(produced)
        else:
            yield from produced.items() if isinstance(produced, Mapping) else produced


def _from_async(produced: Any) -> Iterator[Any]:
    async def wait_for(pending: Any) -> Any:
        return await pending

    with asyncio.Runner() as runner:
        if inspect.isawaitable(produced):
            yield from runner.run(wait_for(produced))
            return
        items = aiter(produced)
        while (item := runner.run(wait_for(anext(items, UNSET)))) is not UNSET:
            yield item


def warmer(
    ttl: TtlOrWindows,
    *,
    name: str | None = None,
    cache: str = DEFAULT_CACHE_ALIAS,
    jitter: JitterArg = UNSET,
    tags: Tags | Callable[[Any], Tags] = (),
    track: bool = True,
    max_lag: Seconds | None = None,
) -> Callable[[F], F]:
    """Register a function that yields `(key, callback)` pairs for `manage.py warm_cache`."""
    if inspect.isgeneratorfunction(ttl) or inspect.isasyncgenfunction(ttl):
        raise TypeError("@warmer needs a ttl, as in @warmer(ttl=600).")
    make_options(conf.Settings(), "write", ttl, jitter)  # so that a wrong argument raises at import
    checked_tags = tags if callable(tags) else parse_tags(tags)
    tracking = track, parse_max_lag(track, max_lag)

    def register(function: F) -> F:
        new = Warmer(
            name or function.__name__, function, ttl, cache, jitter, checked_tags, *tracking
        )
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
    autodiscover_modules("warmers")
    return _warmers
