"""Whether the outer layers need a sign that a hit would lack. `signs.py` says what those are.

Mostly they are seen to read it on the miss. But a layer may read it only for some visitors, as one
does that gives staff an edit bar. So a sign is also needed if a middleware's code names it, and a
layer has asked who the visitor is.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.utils.module_loading import import_string

from django_stampede.hooks import objects
from django_stampede.hooks.stack import calling_line, reading_line, reading_module
from django_stampede.pages.signs import Signs
from django_stampede.visitor.attributes import is_variable
from django_stampede.visitor.audience import can_differ
from django_stampede.visitor.reads import Reads
from django_stampede.visitor.watch import watch_of

_STOCK = ("django.", "django_stampede.")
# These run before the view, or as a part of its render.
_EARLIER_HOOKS = frozenset(
    {"process_request", "process_view", "process_exception", "process_template_response"}
)


class SignReaders:
    """It watches the outer layers from the hand-over until `watching` is closed."""

    def __init__(
        self, request: HttpRequest, response: HttpResponseBase, signs: Signs, watching: ExitStack
    ) -> None:
        self._signs = signs
        self._read_of_response: set[str] = set()
        self._reads: Reads | None = None
        self._reads_by_the_site: Reads | None = None
        named = _named_by(tuple(settings.MIDDLEWARE))
        self._named = {name for name in signs.lost if not named.isdisjoint(_spellings_of(name))}

        watch = watch_of(request)
        if any(name.startswith("response.") for name in signs.lost):
            watching.callback(objects.watch_attributes(response, self._note_read_of_response))
        if signs.written:
            listening = watch.listening(reading_line, variables=signs.variables)
            self._reads = watching.enter_context(listening)
        if self._named:
            self._reads_by_the_site = watching.enter_context(watch.listening(_sites_module))

    def _note_read_of_response(self, kind: str, name: str) -> None:
        name = f"response.{name}"
        if name in self._signs.lost and calling_line():
            self._read_of_response.add(name)

    def _read_of_request(self) -> set[str]:
        """Its attributes, and the variables that count as such."""
        inputs = self._reads.inputs if self._reads else {}
        return {each.name for each in inputs if each.kind == "attribute"} & self._signs.written

    @property
    def were_told(self) -> bool:
        """Whether they have read anything that the render wrote on the request."""
        return bool(self._read_of_request())

    def lost_signs_needed(self) -> tuple[str, ...]:
        read = {n if is_variable(n) else f"request.{n}" for n in self._read_of_request()}
        needed = (read & self._signs.lost) | self._read_of_response
        if self._reads_by_the_site and any(map(can_differ, self._reads_by_the_site.inputs)):
            needed |= self._named
        return tuple(sorted(needed))


def _sites_module() -> str | None:
    module = reading_module()
    return None if module.startswith(_STOCK) or not calling_line() else module


def _spellings_of(sign: str) -> tuple[str, str]:
    """As an attribute, such as `_local.scripts`, and as a context variable."""
    *_, owner, name = sign.split(".")
    return f"{owner}.{name}", f"{name}.get"


@lru_cache(maxsize=1)
def _named_by(middleware: tuple[str, ...]) -> frozenset[str]:
    """Each `name.attribute` that the modules of this middleware read."""
    modules = set()
    for each in map(import_string, middleware):
        modules |= {getattr(base, "__module__", "") for base in getattr(each, "__mro__", [each])}
    named: set[str] = set()
    for module in modules:
        if not module.startswith(_STOCK):
            with suppress(KeyError, OSError, TypeError, SyntaxError):  # it has no source
                named.update(_attributes_read(ast.parse(inspect.getsource(sys.modules[module]))))
    return frozenset(named)


def _attributes_read(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if name in _EARLIER_HOOKS:
            return
        case ast.Attribute(ast.Name(owner), attribute, ast.Load()):
            yield f"{owner}.{attribute}"
        case ast.Call(ast.Name("getattr" | "hasattr"), [ast.Name(owner), ast.Constant(text), *_]):
            yield f"{owner}.{text!s}"
    for child in ast.iter_child_nodes(node):
        yield from _attributes_read(child)
