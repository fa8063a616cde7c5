"""The way in: serve what is fresh, refresh what is stale, and rebuild what is missing."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from django_stampede.core.counts import CountedResult
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import Answer, BatchLoader, Loader, ValueLoader
from django_stampede.core.lookup import Found, Fresh, Missing, Stale, lookup, lookup_many, serve_hit
from django_stampede.core.options import Options
from django_stampede.core.rebuild import rebuild
from django_stampede.core.refresh import refresh, wants_refresh
from django_stampede.runtime.executors import Callback

T = TypeVar("T")
LoadMany = Callable[[list[T]], object]


async def fetch_value(
    handle: Handle,
    key: str,
    name: str,
    options: Options,
    callback: Callback,
    fallback: object,
    make_loader: Callable[[Found], Loader] | None = None,
) -> Any:
    """One value. `key` is its key in the store, and `name` the key as the caller wrote it."""
    found = await lookup(handle, key, name, options)
    counter = handle.runtime.counter
    # These two are short cuts. `resolve` would do the same, but it needs a loader to be made.
    if type(found) is Fresh:
        if counter:
            counter.count_value_hit(name)
        return serve_hit(handle, name, found)
    if type(found) is Stale and not wants_refresh(handle, key, found.entry, options):
        if counter:
            counter.count("values", "stale", str(name))
        return serve_hit(handle, name, found)

    loader = (
        make_loader(found) if make_loader else ValueLoader(key, name, options, callback, fallback)
    )
    answers = await resolve(handle, loader, {key: found})
    return answers[key].value


async def fetch_batch(
    handle: Handle, names: Iterable[T], version: int | None, options: Options, load: LoadMany[T]
) -> dict[T, Any]:
    """Many values, by the names that the caller gave. Those that `load` leaves out are left out."""
    if isinstance(names, str | bytes):
        raise TypeError(f"remember_many() takes a list of keys, not the one key {names!r}.")
    names_by_key = await handle.keys(names, version)
    loader = BatchLoader(names_by_key, options, load)
    found = await lookup_many(handle, loader.names, options)
    answers = await resolve(handle, loader, found)
    return {name: answers[key].value for key, name in names_by_key.items() if key in answers}


async def resolve(handle: Handle, loader: Loader, found: Mapping[str, Found]) -> dict[str, Answer]:
    """From what a lookup found to the caller's answers: refresh, count, serve and rebuild."""
    stale = {key: each.entry for key, each in found.items() if type(each) is Stale}
    # A refresh usually goes to a worker. It gives answers only if this caller waited for it.
    answers = await refresh(handle, loader, stale) if stale else {}

    missing = {}
    for key, each in found.items():
        name = loader.names[key]
        if key in answers:
            count(handle, loader, key, "miss")  # the old value saved this caller nothing
        elif isinstance(each, Missing):
            missing[key] = each.entry
        else:
            count(handle, loader, key, "stale" if key in stale else "hit")
            answers[key] = Answer(serve_hit(handle, name, each), each.entry, "hit")
    try:
        if missing:
            answers |= await rebuild(handle, loader, missing)
    finally:
        for key in missing:
            is_rechecked = key in answers and answers[key].how == "rechecked"
            count(handle, loader, key, "hit" if is_rechecked else "miss")
    return answers


def count(handle: Handle, loader: Loader, key: str, result: CountedResult) -> None:
    """Add one lookup to the statistics, if the cache keeps any."""
    counter = handle.runtime.counter
    if counter:
        counter.count(loader.kind, result, str(loader.names[key]))
