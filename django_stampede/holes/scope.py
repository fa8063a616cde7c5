"""What the inside of a `{% nocache %}` can see. It is the same whether it is deferred or not."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeGuard

from django.db.models import Model
from django.http import HttpRequest
from django.template import Context, Engine, RequestContext, Template
from django.template.base import NodeList

from django_stampede.holes.locating import BlockState
from django_stampede.holes.rows import LazyRow, Rows
from django_stampede.hooks import private
from django_stampede.tracking.api import note_read

_SCOPE = "stampede.scope"


def request_of(context: Context) -> HttpRequest | None:
    request: Any = getattr(context, "request", None) or context.get("request")
    return request if hasattr(request, "META") else None


def root_of(context: Context) -> dict[Any, Any]:
    """State that a template shares with all that it extends and includes, and with no other."""
    return context.render_context.dicts[0]


class Scope:
    """What the holes of one response share: the context processors' output, and rows."""

    def __init__(self, request: HttpRequest | None, rows: Rows | None = None) -> None:
        self.request = request
        self.rows = rows or Rows()
        self._processed: dict[Engine, Mapping[str, object]] = {}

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

    def processed(self, engine: Engine) -> Mapping[str, object]:
        if self.request is None:
            return {}
        if engine not in self._processed:
            output: dict[str, object] = {}
            for processor in engine.template_context_processors:
                output.update(processor(self.request))
            self._processed[engine] = output
        return self._processed[engine]


class _Unnamed(dict[str, object]):
    """Notes a look-up and does not raise, as `{% if %}` would swallow that."""

    def __init__(self, names: Collection[str], used: list[str]) -> None:
        super().__init__()
        self._names = names
        self._used = used
        if "forloop" in names:  # each {% for %} fetches it, for its parentloop
            self["forloop"] = _UnnamedLoop(used)

    def __contains__(self, name: object) -> bool:
        if name in self._names and name != "forloop":
            self._used.append(str(name))
        return super().__contains__(name)


class _UnnamedLoop(dict[str, object]):
    """Stands for an outer `forloop`."""

    def __init__(self, used: list[str]) -> None:
        super().__init__()
        self._used = used

    def __missing__(self, name: str) -> str:
        self._used.append("forloop")
        return ""


class Surroundings(NamedTuple):
    """What a block takes from the place where it stands."""

    template: Template
    blocks: BlockState
    values: Mapping[str, object]
    unnamed: Collection[str]
    autoescape: bool
    use_l10n: bool | None
    use_tz: bool | None


def _is_row(value: object) -> TypeGuard[Model]:
    return issubclass(type(value), (Model, LazyRow))  # isinstance() would load other lazy objects


def render_in(scope: Scope, around: Surroundings, nodelist: NodeList) -> tuple[str, list[str]]:
    """The output, and the outer variables that it used without naming them."""
    context = Context() if scope.request is None else RequestContext(scope.request)
    context.autoescape = around.autoescape
    context.use_l10n = around.use_l10n
    context.use_tz = around.use_tz
    context.template = around.template
    context.template_name = around.template.name
    root_of(context)[_SCOPE] = scope
    used: list[str] = []
    if around.unnamed:
        context.dicts.append(_Unnamed(around.unnamed, used))
    context.dicts.append({**scope.processed(around.template.engine), **around.values})
    # A fragment inside may show these rows with no query of its own, so tracking is told of them.
    for row in {id(value): value for value in around.values.values() if _is_row(value)}.values():
        note_read(row.__class__, row._state.db)
    # The context is this block's alone, so nothing needs to be popped.
    context.render_context.template = around.template
    context.render_context.dicts.append({})
    around.blocks.enter(context)
    return nodelist.render(context), used
