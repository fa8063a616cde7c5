"""The way in: serve what is fresh, refresh what is stale, and rebuild what is missing."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from django_stampede.core.counts import CountedResult
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import BatchLoader, Loader, ValueLoader
from django_stampede.core.lookup import Found, Fresh, Missing, Stale, lookup, lookup_many, serve_hit
from django_stampede.core.options import Options
from django_stampede.core.rebuild import rebuild
from django_stampede.core.refresh import refresh, wants_refresh
from django_stampede.runtime.executors import Callback

T = TypeVar("T")
LoadMany = Callable[[list[T]], object]


async def fetch_value(
    handle: Handle, key: str, name: str, options: Options, callback: Callback, fallback: object
) -> Any:
    found = await lookup(handle, key, name, options)
    if type(found) is Fresh or (
        type(found) is Stale and not wants_refresh(handle, key, found.entry, options)
    ):
        if counter := handle.runtime.counter:
            if type(found) is Fresh:
                counter.count_value_hit(name)
            else:
                counter.count("values", "stale", str(name))
        return serve_hit(handle, name, found)  # without the cost of making a loader
    loader = ValueLoader(key, name, options, callback, fallback)
    return (await _resolve(handle, loader, {key: found}))[key]


async def fetch_batch(
    handle: Handle, names: Iterable[T], version: int | None, options: Options, load: LoadMany[T]
) -> dict[T, Any]:
    if isinstance(names, str | bytes):
        raise TypeError(f"remember_many() takes a list of keys, not the one key {names!r}.")
    loader = BatchLoader(by_key := await handle.keys(names, version), options, load)
    values = await _resolve(handle, loader, await lookup_many(handle, loader.names, loader.options))
    return {name: values[key] for key, name in by_key.items() if key in values}


def result_of(found: Found, is_refreshed: bool) -> CountedResult:
    """For the statistics. A caller who waits for a refresh has gained nothing by the old value."""
    if is_refreshed or isinstance(found, Missing):
        return "miss"
    return "stale" if type(found) is Stale else "hit"


async def _resolve(handle: Handle, loader: Loader, found: Mapping[str, Found]) -> dict[str, Any]:
    stale = {key: hit.entry for key, hit in found.items() if isinstance(hit, Stale)}
    answers = await refresh(handle, loader, stale) if stale else {}
    if counter := handle.runtime.counter:
        for key, each in found.items():
            counter.count("values", result_of(each, key in answers), str(loader.names[key]))
    values = {
        key: serve_hit(handle, loader.names[key], hit)
        for key, hit in found.items()
        if not (isinstance(hit, Missing) or key in answers)
    }
    if missing := {key: miss.entry for key, miss in found.items() if isinstance(miss, Missing)}:
        answers |= await rebuild(handle, loader, missing)
    return values | {key: answer.value for key, answer in answers.items()}
