"""What can be told of a template's nodes without running them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from django.template import Engine, Node, Template, TemplateDoesNotExist, TemplateSyntaxError
from django.template import defaulttags as tags
from django.template.base import (
    FilterExpression,
    TextNode,
    Token,
    TokenType,
    Variable,
    VariableNode,
)
from django.template.library import InclusionNode
from django.template.loader_tags import BlockNode, ExtendsNode, IncludeNode
from django.templatetags.i18n import LanguageNode
from django.templatetags.l10n import LocalizeNode
from django.templatetags.tz import LocalTimeNode, TimezoneNode

from django_stampede.holes.locating import source_of
from django_stampede.holes.stored import CannotFill

# These give their children's text on as it is. Any other tag may trim, hash or keep it.
_PASS_TEXT_ON = frozenset(
    {tags.IfNode, tags.ForNode, tags.WithNode, tags.AutoEscapeControlNode}
    | {BlockNode, ExtendsNode, IncludeNode, InclusionNode}
    | {LanguageNode, LocalizeNode, LocalTimeNode, TimezoneNode}
)
# These keep nothing from one of their renders to the next.
STATELESS = _PASS_TEXT_ON | {VariableNode, tags.FirstOfNode, tags.URLNode, tags.LoadNode}
# It has the rest of its template as its children.
_SEKIZAI_BLOCK = "sekizai.templatetags.sekizai_tags", "RenderBlock"
# The modules of objects that hold a tag's parsed arguments.
_ARGUMENT_HOLDERS = ("django.template.smartif", "django.template.defaulttags", "classytags.")
_SETS = re.compile(r"\sas\s+(\w+)(?:\s+silent)?$|\sasvar\s+(\w+)")
_NODES = "stampede.nodes"
_MAX_INCLUDES = 50
_block_variables: WeakKeyDictionary[BlockNode, frozenset[str]] = WeakKeyDictionary()


class Numbering:
    """All the nodes of one compiled template. Another compilation of it has the same numbers."""

    def __init__(self, template: Template) -> None:
        self.nodes: list[Node] = template.nodelist.get_nodes_by_type(Node)
        self.ordinals = {id(node): ordinal for ordinal, node in enumerate(self.nodes)}
        name, digest = source_of(template)
        self.name = f"{name}:{digest[:16]}"
        # Each node's name in the facts, by its id.
        self.names = {node: f"{self.name}:{ordinal}" for node, ordinal in self.ordinals.items()}
        self.outlines: dict[tuple[int, bool], Outline] = {}

    @staticmethod
    def of(template: Any) -> "Numbering":
        if _NODES not in template.extra_data:
            template.extra_data[_NODES] = Numbering(template)
        return template.extra_data[_NODES]  # type: ignore[no-any-return]

    def node_at(self, ordinal: int) -> Node:
        if ordinal >= len(self.nodes):
            raise CannotFill(f"{self.name} has no such tag")
        return self.nodes[ordinal]

    def outline(self, node: Node, engine: Engine, *, with_children: bool) -> "Outline":
        key = id(node), with_children
        if key not in self.outlines:
            self.outlines[key] = outline_of([node], engine, with_children=with_children)
        return self.outlines[key]


def location_of(node: Node) -> str:
    line = node.token.lineno if node.token else None
    return f"{node.origin.template_name or node.origin.name!s}, line {line}"


def passes_text_on(node: Node) -> bool:
    kind = type(node)
    is_sekizai = (kind.__module__, kind.__name__) == _SEKIZAI_BLOCK
    return kind in _PASS_TEXT_ON or is_sekizai or is_block_super(node)


def is_block_super(node: Node) -> bool:
    return type(node) is VariableNode and node.filter_expression.token == "block.super"


def is_cheap(node: Node) -> bool:
    """Whether it is one of Django's own tags, which only print or choose."""
    return type(node) in (VariableNode, tags.IfNode, tags.FirstOfNode, tags.WithNode, tags.ForNode)


def may_keep_state(node: Node) -> bool:
    """False if it is made only of tags that are known to give the same text each time."""
    return not all(
        is_cheap(each) or type(each) is TextNode for each in node.get_nodes_by_type(Node)
    )


def variables_set_by(node: Node) -> set[str]:
    """Those that its source shows it to set, in any branch, for the nodes that follow it."""
    if type(node) is tags.IfNode:
        return {name for child in node.nodelist for name in variables_set_by(child)}
    is_tag = node.token is not None and node.token.token_type is TokenType.BLOCK
    found = _SETS.search(node.token.contents) if node.token and is_tag else None
    return {found[1] or found[2]} if found and type(node) is not tags.WithNode else set()


class Outline(NamedTuple):
    """The source of some nodes, and of the templates that they include by name."""

    variables: frozenset[str]
    blocks: frozenset[str]  # the names of the {% block %}s
    cycles: tuple[tags.CycleNode, ...]  # once for each tag that advances or resets one
    has_language_tag: bool


def outline_of(nodes: Iterable[Node], engine: Engine, *, with_children: bool = True) -> Outline:
    variables: set[str] = set()
    blocks = set()
    cycles = []
    has_language_tag = False
    included: set[str] = set()
    waiting = [(node, True) for node in nodes]  # each with whether it is in the first template
    seen = set()
    while waiting:
        node, is_own = waiting.pop()
        if isinstance(node, tags.CycleNode) and is_own:
            cycles.append(node)
        if id(node) in seen:
            continue
        seen.add(id(node))
        has_language_tag |= isinstance(node, LanguageNode)
        if isinstance(node, BlockNode) and is_own:
            blocks.add(node.name)
        for part in _parts_of(list(vars(node).values())):
            if isinstance(part, str):
                variables.add(part)
            elif with_children:
                waiting.append((part, is_own))
        name = _name_included_by(node) if with_children else None
        if name and name not in included and len(included) < _MAX_INCLUDES:
            included.add(name)
            waiting += ((child, False) for child in _nodes_of(name, engine))
    return Outline(frozenset(variables), frozenset(blocks), tuple(cycles), has_language_tag)


def variables_in_block(block: BlockNode, engine: Engine) -> frozenset[str]:
    if block not in _block_variables:
        _block_variables[block] = outline_of([block], engine).variables
    return _block_variables[block]


def _parts_of(value: Any, depth: int = 0) -> Iterator[str | Node]:
    """The variables and the nodes in what a tag has parsed."""
    kind = type(value)  # isinstance() would evaluate a lazy object
    parts: Iterable[object] = ()
    if issubclass(kind, Node):
        yield value
    elif issubclass(kind, Variable):
        yield from (value.lookups or ())[:1]
    elif issubclass(kind, Token):  # {% blocktranslate %} keeps its variables so
        if value.token_type is TokenType.VAR and value.contents.isidentifier():
            yield value.contents
    elif issubclass(kind, FilterExpression):
        parts = value.var, [arguments for _, arguments in value.filters]
    elif issubclass(kind, list | tuple):
        parts = value
    elif issubclass(kind, dict):
        parts = value.values()
    elif kind.__module__.startswith(_ARGUMENT_HOLDERS):
        parts = getattr(value, "__dict__", {}).values()
    for part in parts if depth < 50 else ():
        yield from _parts_of(part, depth + 1)


def _name_included_by(node: Node) -> str | None:
    if type(node) is not IncludeNode or node.isolated_context or node.template.filters:
        return None
    return node.template.var if isinstance(node.template.var, str) else None


def _nodes_of(name: str, engine: Engine) -> list[Node]:
    try:
        return list(getattr(engine.get_template(name), "nodelist", ()))
    except (TemplateDoesNotExist, TemplateSyntaxError):
        return []
