"""Whether a node can stand alone as a hole, and describing it for a hit to run."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from django.db.models import Model
from django.template import Context, Node, Template
from django.template.base import FilterExpression
from django.template.library import InclusionNode
from django.template.loader_tags import BLOCK_CONTEXT_KEY, BlockNode
from django.utils.functional import Promise
from django.utils.safestring import SafeData

from django_stampede.holes import arguments, changes, locating, outline
from django_stampede.holes.collector import HoleCollector
from django_stampede.holes.learned import ABSENT, layer_with
from django_stampede.holes.node import hole_at, loops_from
from django_stampede.holes.outline import Numbering
from django_stampede.holes.personal import FROM_PROCESSORS, PersonalVariables, Reference
from django_stampede.holes.scope import root_of
from django_stampede.holes.stored import CannotFill, NodeHole, StoredArgument
from django_stampede.hooks.stack import running_code

_ALWAYS_THERE = {"True": True, "False": False, "None": None}
_RESOLVING = FilterExpression.resolve.__code__


class Candidate(NamedTuple):
    """A node at one point of a render."""

    node: Node
    template: Template  # that it is in
    context: Context
    variables: dict[Any, Any]  # those around it, before it ran

    @property
    def numbering(self) -> Numbering:
        return Numbering.of(self.template)


def why_text_may_change(around: Sequence[Node]) -> str:
    """Empty if the caller's output goes through all these nodes as it is."""
    for node in around:
        if not outline.passes_text_on(node):
            return f"the tag around it at {outline.location_of(node)} may work on its text"
    # A filter, a condition or an inclusion tag's function can render nodes too.
    functions = {
        getattr(node.func, "__code__", None) for node in around if type(node) is InclusionNode
    }
    running = running_code()
    if any(function in running for function in functions):
        return "a tag's function renders it"
    resolving = running.count(_RESOLVING)
    return "its text is a value" if resolving != sum(map(outline.is_block_super, around)) else ""


def variables_named_by(candidate: Candidate) -> tuple[set[str], bool]:
    """The variables in its source, and whether it has a `{% block %}`. Raises if it has state."""
    node, template, context, variables = candidate
    found = candidate.numbering.outline(node, template.engine, with_children=True)
    names = set(found.variables)
    block = variables.get("block")
    blocks = set(found.blocks)
    if "block" in names and type(block) is BlockNode:
        blocks.add(block.name)
    versions: Any = context.render_context.get(BLOCK_CONTEXT_KEY)
    if blocks and versions:
        for other in (each for name in blocks for each in versions.blocks.get(name, ())):
            names |= outline.variables_in_block(other, template.engine)

    if found.cycles:
        everywhere = outline.outline_of(template.nodelist, template.engine).cycles
        for cycle in found.cycles:
            if everywhere.count(cycle) > found.cycles.count(cycle):
                raise CannotFill("it shares a {% cycle %} with other tags")
            if cycle.variable_name and not {"forloop", cycle.variable_name}.isdisjoint(variables):
                raise CannotFill("its {% cycle %} sets a variable for other tags")
    return names, bool(found.blocks)


def describe(
    candidate: Candidate,
    needs: Collection[str],
    has_blocks: bool,
    personal: PersonalVariables,
    collector: HoleCollector | None,
) -> tuple[NodeHole, dict[str, Reference], bool]:
    """The hole, its references, and whether it sees the processors' variables.

    With no collector it is only tried. It raises `CannotFill` if the node cannot stand alone.
    """
    node, template, context, variables = candidate
    render_state = root_of(context), context.render_context.dicts[-1]
    if changes.holds_shared_state(render_state):
        raise CannotFill("another tag keeps state that it may use")
    source = locating.source_of(template)
    locating.template_with(template.engine, source)
    is_in_block = type(variables.get("block")) is BlockNode
    needs_block = is_in_block and "block" in needs
    ordinal = candidate.numbering.ordinals[id(node)]
    hole = hole_at(context, source, ordinal, uses_blocks=has_blocks or needs_block)
    if needs_block and hole.inheritance is None:
        raise CannotFill("it needs the {% block %} around it")

    loops = loops_from(variables.get("forloop"), collector.number_of if collector else id)
    sees_processors = FROM_PROCESSORS in variables
    stored: dict[str, StoredArgument] = {}
    references: dict[str, Reference] = {}
    unstored = []
    for name, value in variables.items():
        is_given = sees_processors and personal.processed.get(name, ABSENT) is value
        is_given |= _ALWAYS_THERE.get(name, ABSENT) is value
        is_given |= name == "forloop" and bool(loops)
        is_given |= name == "block" and is_in_block and hole.inheritance is not None
        if is_given and not _shadows_processor(candidate, name, personal):
            continue
        if not isinstance(name, str):
            raise CannotFill("a variable around it has no name")
        reference = personal.reference_to(name, value)
        if reference:
            references[name] = reference
        elif collector is None and personal.is_personal(context.dicts, name):
            continue  # a hit has it from a processor or an earlier hole
        elif name in needs or (collector and _is_saved_row(value)):
            stored[name] = _encode(candidate, name, collector)
        else:
            unstored.append(name)

    state = collector.number_of(render_state[1]) if collector else None
    hole = hole._replace(arguments=stored, unstored=tuple(unstored), state=state, loops=loops)
    return hole, references, sees_processors


def _shadows_processor(candidate: Candidate, name: str, personal: PersonalVariables) -> bool:
    """Whether the view or a tag has set it, to what a processor happens to give as well."""
    if name not in personal.processed or changes.has_identity(candidate.variables[name]):
        return False
    return layer_with(candidate.context.dicts, name) is not personal.processed


def _is_saved_row(value: Any) -> bool:
    return issubclass(type(value), Model) and value.pk is not None and not value._state.adding


def _encode(candidate: Candidate, name: str, collector: HoleCollector | None) -> StoredArgument:
    value = candidate.variables[name]
    try:
        if issubclass(type(value), Promise):
            node, template = candidate.node, candidate.template
            found = candidate.numbering.outline(node, template.engine, with_children=True)
            if found.has_language_tag:
                raise CannotFill(f"it may translate {name!r} into another language")
            if collector is None:  # in a visitor's render, nothing is evaluated for our sake
                return None
            value = _text_of(value)
        return arguments.encode(value, collector.rows.add if collector else id)
    except (TypeError, RecursionError):
        raise CannotFill(f"it needs {name!r}, which is neither plain data nor a row") from None


def _text_of(lazy: Any) -> str:
    """It raises `TypeError` unless the lazy value stands for plain text."""
    if isinstance(str(lazy), SafeData):  # only some filters would take it for safe
        raise TypeError
    return lazy + ""  # type: ignore[no-any-return]
