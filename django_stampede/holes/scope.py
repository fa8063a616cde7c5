"""The context in which a hole runs. Its parts come from the live render, or from a stored hole."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

from django.db.models import Model
from django.http import HttpRequest
from django.template import Context, Engine, RequestContext, Template
from django.template.base import NodeList
from django.template.loader_tags import BLOCK_CONTEXT_KEY

from django_stampede.holes import giving_up
from django_stampede.holes.giving_up import Placeholder
from django_stampede.holes.locating import BlockState
from django_stampede.holes.rows import LazyRow, RowLoader
from django_stampede.hooks import private
from django_stampede.tracking.api import note_read

Layer = dict[Any, Any]  # one of a context's dicts
_SCOPE = "stampede.scope"


def request_of(context: Context) -> HttpRequest | None:
    request: Any = getattr(context, "request", None) or context.get("request")
    return request if hasattr(request, "META") else None


def root_of(context: Context) -> dict[Any, Any]:
    """State that a template shares with all that it extends and includes, and with no other."""
    return context.render_context.dicts[0]


class Scope:
    """What the holes of one response share: the context processors' output, and rows."""

    def __init__(self, request: HttpRequest | None) -> None:
        self.request = request
        self.rows = RowLoader()
        self._processed: dict[Engine, Mapping[str, object]] = {}
        # Each processor that it ran, with its output.
        self.outputs: list[tuple[object, Mapping[str, object]]] = []

    @classmethod
    def of(cls, context: Context) -> "Scope":
        root = root_of(context)
        if _SCOPE not in root:
            root[_SCOPE] = cls(request_of(context))
        scope: Scope = root[_SCOPE]
        output = private.processor_output(context)
        if context.template and output:
            scope._processed.setdefault(context.template.engine, output)
        return scope

    def take_outputs_of(self, other: "Scope") -> None:
        """So that a processor which takes something out of the session runs only once."""
        self._processed.update(other._processed)

    def processed(self, engine: Engine) -> Mapping[str, object]:
        if self.request is None:
            return {}
        if engine not in self._processed:
            output: dict[str, object] = {}
            for processor in engine.template_context_processors:
                self.outputs.append((processor, processor(self.request)))
                output.update(self.outputs[-1][1])
            self._processed[engine] = output
        return self._processed[engine]


class UnstoredLayer(dict[str, object]):
    """The variables that were around a hole. Looking up one that is a placeholder gives up.

    `Context.flatten()` copies them past this class, which is no use of them yet.
    """

    def __getitem__(self, name: str) -> object:
        value = dict.__getitem__(self, name)
        if type(value) is Placeholder and name != "forloop":  # each {% for %} fetches that one
            giving_up.give_up_for(giving_up.variable(name))
        return value


@lru_cache(maxsize=1024)
def placeholders_for(names: tuple[str, ...]) -> Mapping[str, object]:
    return {name: Placeholder(giving_up.variable(name)) for name in names}


class Surroundings(NamedTuple):
    """What a hole takes from the place where it stands."""

    template: Template
    blocks: BlockState
    arguments: Mapping[str, object]
    layers: Sequence[Layer]  # of the context around it
    # Where tags keep their state: the render context's first dict and its last.
    render_state: tuple[Layer, Layer]
    autoescape: bool
    use_l10n: bool | None
    use_tz: bool | None


def _is_row(value: object) -> TypeGuard[Model]:
    return issubclass(type(value), (Model, LazyRow))  # isinstance() would load other lazy objects


def render_in(scope: Scope, around: Surroundings, nodelist: NodeList) -> str:
    """Variables that the nodes set stay inside, as they do in `{% with %}`."""
    context = context_for(scope, around)
    # In a layer of its own, so that a fragment inside sees which of those variables it uses.
    private.add_processor_output(context, dict(scope.processed(around.template.engine)))
    context.dicts.append(dict(around.arguments))
    return render_with(context, around, nodelist)


def context_for(scope: Scope, around: Surroundings) -> Context:
    """It has neither the arguments nor the context processors' variables yet."""
    context = Context() if scope.request is None else RequestContext(scope.request)
    context.autoescape = around.autoescape
    context.use_l10n = around.use_l10n
    context.use_tz = around.use_tz
    context.template = around.template
    context.template_name = around.template.name
    # The context is this hole's alone, so nothing needs to be popped.
    context.dicts += around.layers
    root, state = around.render_state
    root.setdefault(_SCOPE, scope)
    context.render_context.dicts = [root, state]
    context.render_context.template = around.template
    return context


def render_with(context: Context, around: Surroundings, nodelist: NodeList) -> str:
    # A fragment inside may show these rows with no query of its own, so tracking is told of them.
    # One that is still lazy tells when it is used.
    for value in around.arguments.values():
        if _is_row(value) and not private.is_unevaluated(value):
            note_read(value.__class__, value._state.db)

    if around.blocks.versions is None and around.blocks.current is None:
        return nodelist.render(context)
    state = around.render_state[1]
    outer_versions = state.get(BLOCK_CONTEXT_KEY)  # a fragment's holes use the live state
    around.blocks.enter(context)
    try:
        return nodelist.render(context)
    finally:
        if outer_versions is None:
            state.pop(BLOCK_CONTEXT_KEY, None)
        else:
            state[BLOCK_CONTEXT_KEY] = outer_versions
