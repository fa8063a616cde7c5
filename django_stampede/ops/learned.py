"""The learned holes that each view's hits run, for the admin page."""

from collections import defaultdict

from django.template import Engine, engines

from django_stampede.backends.aliases import get_cache_unless_dummy
from django_stampede.conf.pages import site_settings
from django_stampede.holes.facts import Facts, FactStore
from django_stampede.holes.locating import all_named
from django_stampede.holes.outline import Numbering, location_of
from django_stampede.runtime.executors import drive


def holes_by_view() -> dict[str, list[str]]:
    """Each as a template and a line, or as the name of a context processor."""
    found = defaultdict(set)
    for kind, view, name in _facts().all:
        location = _location_of(name) if kind == "runs" else None
        if location:
            found[view].add(location)
    return {view: sorted(found[view]) for view in sorted(found)}


def _facts() -> Facts:
    backend = get_cache_unless_dummy(site_settings().cache)
    if backend is None or not site_settings().learn_holes:
        return Facts()
    return drive(drive(FactStore.of(backend.handle())).load())


def _location_of(name: str) -> str | None:
    """None for a node of a template that has changed since."""
    if ":" not in name:
        return f"the context processor {name}"
    numbered, _, ordinal = name.rpartition(":")
    for engine in (getattr(backend, "engine", None) for backend in engines.all()):
        if not isinstance(engine, Engine):
            continue
        for template in all_named(engine, numbered.rpartition(":")[0]):
            numbering = Numbering.of(template)
            if numbering.name == numbered:
                return location_of(numbering.node_at(int(ordinal)))
    return None
