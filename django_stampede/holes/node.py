"""The `{% nocache %}` tag."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from django.conf import settings
from django.db.models import Model
from django.template import Context, Node, Template, TemplateSyntaxError
from django.template.base import FilterExpression, NodeList, Parser, Token, token_kwargs
from django.utils import timezone, translation
from django.utils.functional import LazyObject

from django_stampede.holes import arguments, locating
from django_stampede.holes.collector import collector_for_output, note_hole_in_place
from django_stampede.holes.rows import Rows
from django_stampede.holes.scope import Scope, Surroundings, render_in
from django_stampede.holes.stored import CannotFill, NodeHole

_NODES = "stampede.nocache"
_ALWAYS_THERE = frozenset({"True", "False", "None"})
_VISITOR = frozenset({"request", "user"})


class NoCacheNode(Node):
    """Leaves a marker where its output can be deferred, and renders in place elsewhere."""

    def __init__(
        self, nodelist: NodeList, named: Mapping[str, FilterExpression], ordinal: int, text: str
    ) -> None:
        self.nodelist = nodelist
        self._named = named
        self._ordinal = ordinal  # among the {% nocache %} tags of its template
        self._text = text
        self._uses_blocks = bool(re.search(r"\bblock\b", text))

    @cached_property
    def location(self) -> str:
        line = self.token.lineno if self.token else None
        return f"{self.origin.template_name or self.origin.name!s}, line {line}"

    def render(self, context: Context) -> str:
        assert context.template is not None
        scope = Scope.of(context)
        around = self._surroundings(context, context.template, scope)
        collector = collector_for_output(context, self.location)
        if collector:
            with suppress(CannotFill):  # it could not be found again
                block = self._describe(context, around, collector.rows)
                return collector.markers.add(block, self.location)
        note_hole_in_place()
        return self.render_inside(scope, around)

    def render_inside(self, scope: Scope, around: Surroundings) -> str:
        output, unnamed = render_in(scope, around, self.nodelist)
        if unnamed:
            raise self._misuse(
                f"uses the outer variable {unnamed[0]!r}, which it cannot see. "
                f"Name it: {{% nocache {' '.join([*self._named, unnamed[0]])} %}}."
            )
        return output

    def _misuse(self, problem: str) -> TemplateSyntaxError:
        return TemplateSyntaxError(f"{{% nocache %}} in {self.location} {problem}")

    def _surroundings(self, context: Context, template: Template, scope: Scope) -> Surroundings:
        processed = scope.processed(template.engine)
        values = {}
        for name, expression in self._named.items():
            if expression.token == name and name not in context:
                continue  # a base template also serves views that lack it
            values[name] = expression.resolve(context)
            if scope.request and _is_the_visitor(name, expression, values[name], processed):
                raise self._misuse(
                    f"names {expression.token!r}, which would store one visitor's for all. The "
                    "block gets the request and the context processors' variables by itself."
                )
        blocks = locating.BlockState.of(context) if self._uses_blocks else locating.NO_BLOCKS
        unnamed: set[Any] = set()
        if settings.DEBUG:
            unnamed = context.flatten().keys() - {*_ALWAYS_THERE, *processed, *values}
            unnamed -= {"block"} if locating.BlockState.of(context).current else set()
        state = context.autoescape, context.use_l10n, context.use_tz
        return Surroundings(template, blocks, values, sorted(map(str, unnamed)), *state)

    def _describe(self, context: Context, around: Surroundings, rows: Rows) -> NodeHole:
        engine = around.template.engine
        source = locating.source_of(locating.template_from(engine, self.origin))
        if node_at(locating.template_with(engine, source), self._ordinal)._text != self._text:
            raise CannotFill("it has changed since it was compiled")
        inheritance = locating.inheritance_of(engine, context) if self._uses_blocks else None
        encoded = {}
        for name, value in around.values.items():
            try:
                encoded[name] = arguments.encode(value, rows)
            except arguments.Unstorable as error:
                raise self._misuse(
                    f"cannot store {name!r}: {error}. Name what it is made from instead."
                ) from None
        try:
            zone = arguments.encode(timezone.get_current_timezone(), rows)
        except arguments.Unstorable:
            raise CannotFill("its time zone is another library's") from None
        return NodeHole(
            locating.engine_alias(engine),
            source,
            self._ordinal,
            inheritance,
            encoded,
            list(around.unnamed),
            around.autoescape,
            around.use_l10n,
            around.use_tz,
            translation.get_language(),
            zone,
        )


def _is_the_visitor(
    name: str, expression: FilterExpression, value: object, processed: Mapping[str, object]
) -> bool:
    if name in _VISITOR or name in processed:
        return True
    start = (getattr(expression.var, "lookups", None) or ("",))[0]
    if start in _VISITOR or start in processed:
        return True
    # Under another name. Identity says nothing about a number or a string.
    has_identity = issubclass(type(value), Model | LazyObject)
    return has_identity and any(value is given for given in processed.values())


def node_at(template: Any, ordinal: int) -> NoCacheNode:
    node: NoCacheNode | None = template.extra_data.get(_NODES, {}).get(ordinal)
    if node is None:
        raise CannotFill(f"{template.origin.template_name} has no such tag")
    return node


def parse_nocache(parser: Parser, token: Token) -> NoCacheNode:
    """Render the enclosed part for each visitor, also in a cached page or fragment."""
    named: dict[str, FilterExpression] = {}
    for bit in token.split_contents()[1:]:
        pair = token_kwargs([bit], parser)
        if bit.isidentifier():
            named[bit] = parser.compile_filter(bit)
        elif pair:
            named |= pair
        else:
            origin: Any = parser.origin
            raise TemplateSyntaxError(
                f"{{% nocache %}} in {origin and origin.template_name}, line {token.lineno} takes "
                f"names and name=value, as in {{% nocache product size=item.size %}}, not {bit!r}."
            )
    ahead: list[Any] = list(parser.tokens)  # the last one is next
    nodelist = parser.parse(("endnocache",))
    text = "\n".join(inner.contents for inner in (token, *ahead[len(parser.tokens) :]))
    parser.delete_first_token()
    nodes = parser.extra_data.setdefault(_NODES, {})
    node = nodes[len(nodes)] = NoCacheNode(nodelist, named, len(nodes), text)
    return node
