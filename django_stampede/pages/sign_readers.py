"""Whether the outer layers need a sign that a hit would lack. `signs.py` says what those are.

Mostly they are seen to read it on the miss. But a layer may read it only for some visitors, as one
does that gives staff an edit bar. So a sign is also needed if a middleware's module names it, and
that module has read something of the request which can differ between visitors.
"""

from contextlib import ExitStack
from functools import partial

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase

from django_stampede.hooks import objects
from django_stampede.hooks.stack import calling_line, reading_module
from django_stampede.pages.layer_source import attributes_named, only_cleans_up
from django_stampede.pages.signs import Signs
from django_stampede.visitor.audience import can_differ
from django_stampede.visitor.reads import Reads
from django_stampede.visitor.watch import watch_of


class SignReaders:
    """It watches the outer layers from the hand-over until `watching` is closed."""

    def __init__(
        self, request: HttpRequest, response: HttpResponseBase, signs: Signs, watching: ExitStack
    ) -> None:
        self._signs = signs
        self._read_of_response: set[str] = set()
        self._reads: Reads | None = None
        # For each middleware's module that names lost signs: those, and what it reads.
        self._naming: list[tuple[set[str], Reads]] = []

        watch = watch_of(request)
        if any(name.startswith("response.") for name in signs.lost):
            watching.callback(objects.watch_attributes(response, self._note_read_of_response))
        if signs.written:
            self._reads = watching.enter_context(watch.listening(variables=signs.variables))
        for module, attributes in attributes_named(tuple(settings.MIDDLEWARE)).items():
            named = {name for name in signs.lost if attributes & self._spellings_of(name)}
            if named:
                reads = watching.enter_context(watch.listening(partial(_line_in, module)))
                self._naming.append((named, reads))

    def _spellings_of(self, sign: str) -> set[str]:
        if sign not in self._signs.variables:
            return {sign}
        # A variable is an attribute, as in `_local.scripts`, or else a context variable.
        *_, owner, name = sign.split(".")
        return {f"{owner}.{name}", f"{name}.get"}

    def _note_read_of_response(self, kind: str, name: str) -> None:
        name = f"response.{name}"
        if name in self._signs.lost and calling_line():
            self._read_of_response.add(name)

    def _read_of_request(self) -> set[str]:
        """The signs among its attributes, and among the variables that count as such."""
        names = set()
        for (kind, name), read in self._reads.inputs.items() if self._reads else ():
            if kind != "attribute" or name not in self._signs.written:
                continue
            if name not in self._signs.variables:
                names.add(f"request.{name}")
            elif not only_cleans_up(read.line):
                names.add(name)
        return names

    @property
    def were_told(self) -> bool:
        """Whether they have read anything that the render wrote on the request."""
        return bool(self._read_of_request())

    def lost_signs_needed(self) -> tuple[str, ...]:
        needed = (self._read_of_request() & self._signs.lost) | self._read_of_response
        for named, reads in self._naming:
            # To reset a variable says nothing about the visitor.
            inputs = (each for each in reads.inputs if each.name not in self._signs.variables)
            if any(map(can_differ, inputs)):
                needed |= named
        return tuple(sorted(needed))


def _line_in(module: str) -> str | None:
    return calling_line() if reading_module() == module else None
