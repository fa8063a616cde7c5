"""The `{% nocache %}` tag."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from django.db.models import Model
from django.template import Context, Node, Template, TemplateSyntaxError
from django.template.base import FilterExpression, NodeList, Parser, Token, TokenType, token_kwargs
from django.template.defaulttags import CycleNode, ResetCycleNode
from django.template.loader_tags import BlockNode
from django.utils import timezone, translation
from django.utils.functional import LazyObject

from django_stampede.holes import arguments, giving_up, locating
from django_stampede.holes.collector import (
    HoleCollector,
    collector_for_output,
    note_hole_in_place,
)
from django_stampede.holes.giving_up import Placeholder
from django_stampede.holes.scope import Layer, Scope, Surroundings, render_in, root_of
from django_stampede.holes.stored import CannotFill, NodeHole, StoredArgument, TemplateSource

_NODES = "stampede.nocache"
_ALWAYS_THERE = frozenset({"True", "False", "None"})
_VISITOR = frozenset({"request", "user"})
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
# A word that is no attribute, filter or keyword.
_VARIABLE = re.compile(r"(?<![\w.|])[^\W\d]\w*(?![\w=])")


class NoCacheNode(Node):
    """Leaves a marker where its output can be put off, and renders in place elsewhere."""

    def __init__(
        self,
        nodelist: NodeList,
        named: Mapping[str, FilterExpression],
        ordinal: int,
        tokens: list[Token],
    ) -> None:
        self.nodelist = nodelist
        self.named = named
        self._ordinal = ordinal  # among the {% nocache %} tags of its template
        self._text = "\n".join(token.contents for token in tokens)
        self._uses_blocks = bool(re.search(r"\bblock\b", self._text))
        is_code = (TokenType.VAR, TokenType.BLOCK)
        self._mentioned = _variables_in(t.contents for t in tokens if t.token_type in is_code)

    @cached_property
    def location(self) -> str:
        line = self.token.lineno if self.token else None
        return f"{self.origin.template_name or self.origin.name!s}, line {line}"

    def render(self, context: Context) -> str:
        assert context.template is not None
        scope = Scope.of(context)
        around = Surroundings(
            context.template,
            locating.BlockState.of(context) if self._uses_blocks else locating.NO_BLOCKS,
            self.resolve(self.named, context, scope),
            context.dicts,
            (root_of(context), context.render_context.dicts[-1]),
            context.autoescape,
            context.use_l10n,
            context.use_tz,
        )
        collector = collector_for_output(context, self.location)
        if collector is None:
            note_hole_in_place()
            return render_in(scope, around, self.nodelist)
        try:
            hole, template = self._locate(context, around)
        except CannotFill:  # a hit could not find it again
            note_hole_in_place()
            return render_in(scope, around, self.nodelist)
        need = self._need_to_stay(template)
        if need:
            note_hole_in_place(unfillable=giving_up.note_need(self.location, need))
            return render_in(scope, around, self.nodelist)
        return self.defer(hole, around, scope, collector, self.named)

    def resolve(self, names: Iterable[str], context: Context, scope: Scope) -> dict[str, object]:
        """The values of these of its arguments."""
        assert context.template is not None
        processed = scope.processed(context.template.engine)
        values = {}
        for name in names:
            expression = self.named[name]
            if expression.token == name and name not in context:
                continue  # a base template also serves views that lack it
            values[name] = expression.resolve(context)
            if scope.request and _is_the_visitor(name, expression, values[name], processed):
                raise self._misuse(
                    f"names {expression.token!r}, which would store one visitor's for all. The "
                    "block gets the request and the context processors' variables by itself."
                )
        return values

    def _misuse(self, problem: str) -> TemplateSyntaxError:
        return TemplateSyntaxError(f"{{% nocache %}} in {self.location} {problem}")

    def _locate(self, context: Context, around: Surroundings) -> tuple[NodeHole, Template]:
        """A hole with no variables yet, and the template that a hit would find the tag in."""
        engine = around.template.engine
        source = locating.source_of(locating.template_from(engine, self.origin))
        template = locating.template_with(engine, source)
        if node_at(template, self._ordinal)._text != self._text:
            raise CannotFill("it has changed since it was compiled")
        return hole_at(context, source, self._ordinal, uses_blocks=self._uses_blocks), template

    def _need_to_stay(self, template: Template) -> str:
        """What the tag shares with the text around it, so that it cannot run after that text."""
        if "addtoblock" in self._mentioned or giving_up.SEKIZAI in giving_up.needs_of(
            self.location
        ):
            return giving_up.SEKIZAI
        if self._mentioned.isdisjoint(("cycle", "resetcycle")):
            return ""
        inside = _cycles_in(node_at(template, self._ordinal).nodelist)
        everywhere = _cycles_in(template.nodelist)
        is_shared = any(everywhere.count(cycle) > inside.count(cycle) for cycle in inside)
        return giving_up.SHARED_CYCLE if is_shared else ""

    def defer(
        self,
        hole: NodeHole,
        around: Surroundings,
        scope: Scope,
        collector: HoleCollector,
        resolved_here: Collection[str],
    ) -> str:
        """Give the collector this hole with its variables, and return its marker.

        `resolved_here` are the arguments that were worked out from `around.layers`.
        """
        # By name, the layer of each variable that a hit will not have.
        layers: dict[str, Layer] = {}
        sees_outer = False
        for layer in around.layers:
            if id(layer) in collector.outer_layers:
                sees_outer = True
                layers = {name: layers[name] for name in layers if name not in layer}
            else:
                layers.update((name, layer) for name in layer if isinstance(name, str))

        outer_arguments = [
            name
            for name in (resolved_here if sees_outer else ())
            if layers.keys().isdisjoint(_variables_in([self.named[name].token]))
        ]
        outer_loop = collector.outer_loop if sees_outer else None
        loop = dict.get(layers.get("forloop", {}), "forloop")
        loops = loops_from(loop, collector.number_of, outer_loop)
        given = {*_ALWAYS_THERE, *scope.processed(around.template.engine), *outer_arguments}
        if loops:
            given.add("forloop")

        stored: dict[str, StoredArgument] = {}
        unstored: dict[str, Any] = {}
        for name, value in around.arguments.items():
            if name in outer_arguments or (name == "forloop" and name in given):
                continue
            try:
                stored[name] = arguments.encode(value, collector.rows.add, may_evaluate=True)
            except arguments.Unnameable:
                unstored[name] = value
            except arguments.Unstorable as error:
                raise self._misuse(
                    f"cannot store {name!r}: {error}. Name what it is made from instead."
                ) from None
        for name in layers.keys() - given - around.arguments.keys():
            value = dict.__getitem__(layers[name], name)
            # Not in a fragment: it has not seen its view run, so the value may be one visitor's.
            if name in self._mentioned and collector.is_page and type(value) is not Placeholder:
                value = layers[name][name]
                with suppress(arguments.Unstorable):
                    stored[name] = arguments.encode(value, collector.rows.add)
                    continue
            # A {% block %} is of no use once it has ended.
            is_block = type(value) is BlockNode
            unstored[name] = Placeholder(giving_up.variable(name)) if is_block else value

        hole = hole._replace(
            arguments=stored,
            unstored=tuple(sorted(unstored)),
            state=collector.number_of(around.render_state[1]),
            loops=loops,
            outer_arguments=outer_arguments if sees_outer else None,
            live_variables=unstored,
        )
        return collector.markers.add(hole, self.location)


def hole_at(
    context: Context, source: TemplateSource, ordinal: int, *, uses_blocks: bool
) -> NodeHole:
    """A hole with no variables yet, for the point that the render has reached."""
    assert context.template is not None
    engine = context.template.engine
    try:
        zone = arguments.encode(timezone.get_current_timezone(), arguments.no_row)
    except arguments.Unstorable:
        raise CannotFill("its time zone is another library's") from None
    return NodeHole(
        engine=locating.engine_alias(engine),
        source=source,
        ordinal=ordinal,
        inheritance=locating.inheritance_of(engine, context) if uses_blocks else None,
        arguments={},
        unstored=(),
        autoescape=context.autoescape,
        use_l10n=context.use_l10n,
        use_tz=context.use_tz,
        language=translation.get_language(),
        zone=zone,
    )


def loops_from(
    loop: Any, number_of: Callable[[Layer], int], until: object = None
) -> list[list[int]]:
    """For `NodeHole.loops`, from the innermost `forloop`."""
    loops = []
    while type(loop) is dict and "revcounter0" in loop and loop is not until:
        loops.append([number_of(loop), loop["counter0"], loop["revcounter0"]])
        loop = loop["parentloop"]
    return loops[::-1]


def _variables_in(code: Iterable[str]) -> frozenset[str]:
    """The words in tags that may be variables. Too many do no harm."""
    return frozenset(_VARIABLE.findall(" ".join(_QUOTED.sub(" ", each) for each in code)))


def _cycles_in(nodelist: NodeList) -> list[Node]:
    """A cycle is there once for each tag that advances or resets it."""
    resets: list[Any] = nodelist.get_nodes_by_type(ResetCycleNode)
    return [*nodelist.get_nodes_by_type(CycleNode), *(reset.node for reset in resets)]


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
    tokens = [token, *ahead[len(parser.tokens) :]]
    parser.delete_first_token()
    nodes = parser.extra_data.setdefault(_NODES, {})
    node = nodes[len(nodes)] = NoCacheNode(nodelist, named, len(nodes), tokens)
    return node
