"""`{% cache_flexible %}` for Jinja2. It needs the `jinja2` extra.

The tag compiles to a call block. Jinja2 binds a template's variables before the block runs, so each
name that the block uses is made one of its parameters. `fragments/jinja_body.py` can then call it
with watched forms of the request's parts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from jinja2 import TemplateRuntimeError, Undefined, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context

from django_stampede import conf
from django_stampede.backends.aliases import get_cache_unless_dummy
from django_stampede.conf.lifetimes import parse_lifetime
from django_stampede.fragments.caching import fragment_options, serve_fragment
from django_stampede.fragments.jinja_body import CompiledBlock, JinjaBody
from django_stampede.fragments.tag import OPTIONS
from django_stampede.runtime.executors import drive
from django_stampede.visitor.identity import reason_for_preview
from django_stampede.visitor.inputs import active_locale
from django_stampede.visitor.watch import current_request

__all__ = ["StampedeExtension"]

_USAGE = (
    "The form is {% cache_flexible fresh, total, 'name'[, vary ...][, using='alias']"
    "[, jitter='10%'][, tags=tags] %} ... {% endcache_flexible %}. It also takes track=False or "
    "max_lag=30."
)
# Given this parameter, the block passes its vary values to it instead of rendering.
_COLLECT = "_stampede_collect"
# The compiler makes these itself, and they hold nothing of the request.
_SPECIAL_NAMES = frozenset({"loop", "self", "super", _COLLECT})
_OTHER_TEMPLATES = nodes.Include, nodes.Import, nodes.FromImport, nodes.Block


class StampedeExtension(Extension):
    """Adds `{% cache_flexible 60, 600, 'card', product %}...{% endcache_flexible %}`."""

    tags = {"cache_flexible"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        positional, options = _parse_arguments(parser)
        body = parser.parse_statements(("name:endcache_flexible",), drop_needle=True)

        collect = nodes.Name(_COLLECT, "load")
        collecting = nodes.ExprStmt(nodes.Call(collect, positional[3:], [], None, None))
        block = nodes.If(collect, [collecting], [], body)
        names = sorted(set(_names_in(block, "load")) - _SPECIAL_NAMES)
        namespaces = {ref.name for ref in block.find_all(nodes.NSRef)}
        outer_namespaces = namespaces - set(_names_in(block, "store"))
        facts = (
            f"{parser.filename or parser.name or '<template>'}:{line}",
            any(block.find(kind) for kind in _OTHER_TEMPLATES),
            min(outer_namespaces, default=""),
        )
        variables = [nodes.Pair(nodes.Const(name), nodes.Name(name, "load")) for name in names]
        arguments = [
            nodes.DerivedContextReference(),
            nodes.List(positional),
            nodes.Dict([nodes.Pair(nodes.Const(name), value) for name, value in options.items()]),
            nodes.Dict(variables),
            nodes.Const(facts),
        ]
        # Jinja2 allows a parameter named "caller" only if it has a default.
        parameters = [nodes.Name(name, "param") for name in (_COLLECT, *names)]
        defaults = [nodes.Const(None) for _ in parameters]
        call = self.call_method("_render", arguments)
        return nodes.CallBlock(call, parameters, defaults, [block]).set_lineno(line)

    def _render(
        self,
        context: Context,
        positional: Sequence[Any],
        options: Mapping[str, Any],
        variables: dict[str, Any],
        facts: tuple[str, bool, str],
        caller: Callable[..., Any],
    ) -> Any:
        """In an async environment it returns a coroutine, which Jinja2 awaits."""
        if not self.environment.is_async:
            return _serve(context, positional, options, CompiledBlock(caller, variables, *facts))

        async def call_block(*args: object) -> object:
            return await caller(*args)

        # Judging a fragment may load the user or the session, which must not block the loop. The
        # block itself goes back to the loop.
        block = CompiledBlock(async_to_sync(call_block), variables, *facts)
        return sync_to_async(_serve)(context, positional, options, block)


def _names_in(node: nodes.Node, use: str) -> Iterator[str]:
    return (name.name for name in node.find_all(nodes.Name) if name.ctx == use)


def _parse_arguments(parser: Parser) -> tuple[list[nodes.Expr], dict[str, nodes.Expr]]:
    stream = parser.stream
    positional: list[nodes.Expr] = []
    options: dict[str, nodes.Expr] = {}
    while stream.current.type != "block_end":
        if (positional or options) and not stream.skip_if("comma"):
            parser.fail(f"cache_flexible needs commas between its arguments. {_USAGE}")
        if not (stream.current.type == "name" and stream.look().type == "assign"):
            positional.append(parser.parse_expression())
            continue
        name = next(stream).value
        stream.expect("assign")
        if name not in OPTIONS:
            hint = conf.suggest(name, OPTIONS)
            parser.fail(f"cache_flexible has no option {name!r}.{hint} {_USAGE}")
        if name in options:
            parser.fail(f"cache_flexible was given {name!r} twice. {_USAGE}")
        options[name] = parser.parse_expression()
    if len(positional) < 3:
        parser.fail(f"cache_flexible needs two times and a name. {_USAGE}")
    fresh, total = positional[:2]
    if isinstance(fresh, nodes.Const) and isinstance(total, nodes.Const):
        try:
            parse_lifetime((conf.from_text(fresh.value), conf.from_text(total.value)))
        except (TypeError, ValueError) as error:
            parser.fail(f"{error} {_USAGE}")
    return positional, options


def _serve(
    context: Context, positional: Sequence[Any], options: Mapping[str, Any], block: CompiledBlock
) -> str:
    fresh, total, name, *vary_on = map(_defined, positional)
    given = {option: _defined(value) for option, value in options.items()}
    if not (isinstance(name, str) and name):
        raise TemplateRuntimeError(f"A fragment's name must be a string, in quotes. {_USAGE}")
    backend = get_cache_unless_dummy(given.get("using"))
    request = _defined(context.get("request"))
    if not hasattr(request, "META"):
        request = current_request()
    make_body = partial(JinjaBody, block, context, request)
    if backend is None or (request is not None and reason_for_preview(request)):
        return make_body().render_in_place()

    handle = backend.handle()
    windows = conf.from_text(fresh), conf.from_text(total)
    try:
        parsed = fragment_options(handle, name, windows, vary_on, given)
    except (TypeError, ValueError) as error:
        raise TemplateRuntimeError(f"In the fragment {name!r}: {error} {_USAGE}") from error
    return drive(serve_fragment(handle, handle, name, parsed, active_locale(), request, make_body))


def _defined(value: Any) -> Any:
    """A missing variable is "", as in Django. With StrictUndefined, it raises."""
    return str(value) if issubclass(type(value), Undefined) else value
