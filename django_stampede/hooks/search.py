"""Seeing each search of a Haystack or Wagtail index, which may run no SQL."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

from django.apps import apps
from django.db.models import Model

from django_stampede.hooks import events
from django_stampede.hooks.patching import Patch, PatchSet

_Method = Callable[..., Any]
_ModelsOf = Callable[[Any], Iterable[type[Model]]]
_HAYSTACKS = "get_count", "get_results", "get_facet_counts", "get_spelling_suggestion", "get_stats"


def _announcing(models_of: _ModelsOf, original: _Method) -> _Method:
    def search(query: object, *args: object, **kwargs: object) -> object:
        for listener in events.index_searched:
            listener(partial(models_of, query))
        return original(query, *args, **kwargs)

    return search


def _haystack_models(query: Any) -> Iterable[type[Model]]:
    index = import_module("haystack").connections[query._using].get_unified_index()
    return query.models or index.get_indexed_models()  # type: ignore[no-any-return]


def _wagtail_models(results: Any) -> Iterable[type[Model]]:
    compiler = results.query_compiler  # None in empty results
    searched = compiler.queryset.model if compiler else ()
    return [model for model in apps.get_models() if issubclass(model, searched)]


def _patches() -> Iterator[Patch]:
    if apps.is_installed("haystack"):
        query = import_module("haystack.backends").BaseSearchQuery
        for name in _HAYSTACKS:
            yield Patch(query, name, partial(_announcing, _haystack_models))
    if apps.is_installed("wagtail.search"):
        results = import_module("wagtail.search.backends.base").BaseSearchResults
        for name in ("results", "count"):
            yield Patch(results, name, partial(_announcing, _wagtail_models))


@cache
def search_patches() -> PatchSet:
    return PatchSet(*_patches())


def install() -> None:
    if apps.models_ready:
        search_patches().apply()


def uninstall() -> None:
    if search_patches.cache_info().currsize:
        search_patches().remove()
