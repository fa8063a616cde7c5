"""Seeing model instances as their query gives them, and the private parts of an instance."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from typing import Any

from django.db.models import Model
from django.db.models.query import ModelIterable

from django_stampede.hooks import events
from django_stampede.hooks.patching import Patch

_PREFETCHED = "_prefetched_objects_cache"
_BOOKKEEPING = frozenset({"_state", _PREFETCHED, "_django_version"})
_Iterate = Callable[[object], Iterator[Model]]


def _iterate(original: _Iterate) -> _Iterate:
    # For each query and not for each instance, so that rows cost nothing while nobody listens.
    def iterate(iterable: object) -> Iterator[Model]:
        instances = original(iterable)
        for listener in events.instances_loading:
            instances = listener(instances)
        return instances

    return iterate


PATCHES = (Patch(ModelIterable, "__iter__", _iterate),)


def attributes_of(instance: Model) -> dict[str, Any]:
    """Its `__dict__`, without what Django keeps there for itself."""
    return {
        name: value
        for name, value in vars(instance).items()
        if not (name in _BOOKKEEPING or name.startswith("_prefetch_related_val_"))
    }


def snapshot_of(instance: Model) -> Model:
    """A shallow copy that runs none of the model's code, and has caches of its own."""
    twin = object.__new__(type(instance))
    vars(twin).update(vars(instance))
    twin._state = copy(instance._state)
    twin._state.fields_cache = dict(instance._state.fields_cache)
    if _PREFETCHED in vars(twin):
        vars(twin)[_PREFETCHED] = dict(vars(twin)[_PREFETCHED])
    return twin


def related_of(instance: Model) -> Iterable[Any]:
    """What `select_related` has left on it. Unlike `fields_cache`, this makes no empty cache."""
    return vars(instance._state).get("fields_cache", {}).values()  # type: ignore[no-any-return]


def prefetched_of(instance: Model) -> Mapping[str, Any]:
    """The evaluated querysets that `prefetch_related` has left on it."""
    return vars(instance).get(_PREFETCHED, {})  # type: ignore[no-any-return]


def unprefetched(instance: Model, name: str) -> Any:
    """The queryset that one of those stands in for."""
    bare = snapshot_of(instance)
    vars(bare).pop(_PREFETCHED, None)
    if not hasattr(type(bare), name):  # a reverse many-to-many relation has its query name there
        name = bare._meta.get_field(name).get_accessor_name()  # type: ignore[union-attr,assignment]
    return getattr(bare, name).all()


def set_prefetched(instance: Model, name: str, members: list[Any], query: object) -> None:
    """`query` is what further filtering or ordering of the members would start from."""
    queryset = unprefetched(instance, name)
    queryset._result_cache = members
    queryset._prefetch_done = True
    queryset._deferred_filter = None
    queryset._query = query
    vars(instance).setdefault(_PREFETCHED, {})[name] = queryset
