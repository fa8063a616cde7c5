"""Seeing which of the context processors' variables a part of a template looks up."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from django.template import Context

from django_stampede.hooks import private


class LookUps(NamedTuple):
    """The names that were looked for among the context processors' variables."""

    found: set[str]
    missing: set[str]


class _NotingLayer(dict[str, object]):
    """Variables that note each use of one of the `given`, and each name that they lack."""

    def __init__(
        self, variables: Mapping[str, object], given: Mapping[str, object], looked_up: LookUps
    ) -> None:
        super().__init__(variables)
        self.given = given
        self.looked_up = looked_up

    def __getitem__(self, name: str) -> object:
        value = super().__getitem__(name)
        if self.given.get(name, self) is value:
            self.looked_up.found.add(name)
        return value

    def __contains__(self, name: object) -> bool:
        is_there = super().__contains__(name)
        if not is_there and isinstance(name, str):
            self.looked_up.missing.add(name)
        return is_there

    def get(self, name: str, default: object = None) -> object:
        return self[name] if name in self else default  # noqa: SIM401


@cache
def _with_noting_copies(base: Any) -> type:
    def flatten(context: Context) -> dict[str, object]:
        """Tags render other templates with such a copy."""
        flat: dict[str, object] = base.flatten(context)
        for layer in context.dicts:
            if isinstance(layer, _NotingLayer):
                return _NotingLayer(flat, layer.given, layer.looked_up)
        return flat

    return type(base.__name__, (base,), {"flatten": flatten, "stampede_is_noting": True})


@contextmanager
def watching_processor_output(context: Context) -> Iterator[LookUps]:
    looked_up = LookUps(set(), set())
    output = private.processor_output(context)
    if output is None:
        yield looked_up
        return
    index = next(n for n, layer in enumerate(context.dicts) if layer is output)
    usual: Any = type(context)
    context.dicts[index] = _NotingLayer(output, dict(output), looked_up)
    if not hasattr(usual, "stampede_is_noting"):
        context.__class__ = _with_noting_copies(usual)
    try:
        yield looked_up
    finally:
        context.__class__ = usual
        # A tag such as {% cycle as %} assigns to whichever layer has the name.
        output.update(dict.items(context.dicts[index]))
        context.dicts[index] = output
