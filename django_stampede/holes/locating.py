"""Finding a tag again, with the `{% block %}`s around it, in this process's own templates."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from django.template import Context, Engine, Origin, Template, TemplateDoesNotExist, engines
from django.template.base import NodeList
from django.template.loader_tags import BLOCK_CONTEXT_KEY, BlockContext, BlockNode, ExtendsNode

from django_stampede.holes.stored import CannotFill, Inheritance, TemplateSource
from django_stampede.keying import digest

# Keys of a template's `extra_data`.
_DIGEST = "stampede.digest"
_BLOCKS = "stampede.blocks"


class BlockState(NamedTuple):
    """What `{{ block.super }}` and an inner `{% block %}` need."""

    versions: BlockContext | None = None
    current: str | None = None

    @classmethod
    def of(cls, context: Context) -> "BlockState":
        block = context.get("block")
        name = block.name if type(block) is BlockNode else None
        return cls(context.render_context.get(BLOCK_CONTEXT_KEY), name)

    def enter(self, context: Context) -> None:
        if self.versions is not None:
            context.render_context[BLOCK_CONTEXT_KEY] = self.versions
        if self.current is not None:
            context["block"] = block = BlockNode(self.current, NodeList())
            block.context = context


NO_BLOCKS = BlockState()


# Django makes engines and loaders on first use, with no lock. Threads that start together each get
# their own, and go on rendering with it although only the last is kept. So these compare by value.
_options_of = operator.attrgetter(
    *("dirs", "app_dirs", "loaders", "file_charset", "libraries", "builtins"),
    *("context_processors", "debug", "string_if_invalid", "autoescape"),
)


def is_same_engine(one: Engine, other: object) -> bool:
    return type(one) is type(other) and _options_of(one) == _options_of(other)


def is_same_origin(one: Origin, other: Origin) -> bool:
    return one == other or (one.name == other.name and _is_same_loader(one.loader, other.loader))


def _is_same_loader(one: object, other: object) -> bool:
    ours = dict(getattr(one, "__dict__", {}))
    theirs = dict(getattr(other, "__dict__", {}))
    engine = ours.pop("engine", None)
    if type(one) is not type(other) or not isinstance(engine, Engine):
        return False
    return is_same_engine(engine, theirs.pop("engine", None)) and ours == theirs


def engine_alias(engine: Engine) -> str:
    for matches in (operator.is_, is_same_engine):
        for backend in engines.all():
            if matches(engine, getattr(backend, "engine", None)):
                return str(backend.name)
    raise CannotFill("its engine is not in TEMPLATES")


def engine_named(alias: str) -> Engine:
    engine = getattr(engines[alias], "engine", None) if alias in engines.templates else None
    if not isinstance(engine, Engine):
        raise CannotFill(f"there is no template engine {alias!r}")
    return engine


def all_named(engine: Engine, name: str) -> Iterator[Template]:
    """The templates of this name. There are several where one overrides another."""
    skip: list[Origin] = []
    # Not `find_template`: loaders that replace these would cache a wrong answer for our `skip`.
    for loader in engine.template_loaders:
        while True:
            try:
                template = loader.get_template(name, skip=skip)
            except TemplateDoesNotExist:
                break
            if template.origin in skip:  # a loader that ignores `skip`
                break
            skip.append(template.origin)
            yield template


def _memo(template: Any, key: str, compute: Callable[[], Any]) -> Any:
    if key not in template.extra_data:
        template.extra_data[key] = compute()
    return template.extra_data[key]


def source_of(template: Template) -> TemplateSource:
    name = str(template.origin.template_name)
    return name, _memo(template, _DIGEST, lambda: digest(template.source))


def template_from(engine: Engine, origin: Origin) -> Template:
    if isinstance(origin.template_name, str):
        for template in all_named(engine, origin.template_name):
            if is_same_origin(template.origin, origin):
                return template
    raise CannotFill("no loader has its template")


def template_with(engine: Engine, source: TemplateSource) -> Template:
    for template in all_named(engine, source[0]):
        if source_of(template)[1] == source[1]:
            return template
    raise CannotFill(f"{source[0]} has changed")


def _versions(chain: Sequence[Template]) -> BlockContext:
    versions = BlockContext()
    for template in chain:
        versions.add_blocks(_blocks_in(template))
    return versions


def _blocks_in(template: Template) -> Any:
    find = template.nodelist.get_nodes_by_type
    return _memo(template, _BLOCKS, lambda: {n.name: n for n in find(BlockNode)})  # type: ignore[attr-defined]


def inheritance_of(engine: Engine, context: Context) -> Inheritance | None:
    """Where the render stands among its `{% block %}`s. None if it extends nothing."""
    live, current = BlockState.of(context)
    if live is None:
        return None
    origins: Any = context.render_context.get(ExtendsNode.context_key) or ()
    chain = [template_from(engine, origin) for origin in origins]
    whole = _versions(chain).blocks
    # Django takes a block's version off its list while it renders that version.
    entered = {}
    for name in whole.keys() | live.blocks.keys():
        left = [node.origin for node in live.blocks.get(name, ())]
        found = [node.origin for node in whole[name]]
        if len(left) > len(found) or not all(map(is_same_origin, left, found)):
            raise CannotFill("it extends a template that no loader has")
        if len(left) < len(found):
            entered[name] = len(found) - len(left)
    return Inheritance([source_of(template) for template in chain], entered, current)


class Templates:
    """The templates of one response's holes. Each is looked up once."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, ...], Template] = {}

    def find(self, alias: str, source: TemplateSource) -> Template:
        key = (alias, *source)
        if key not in self._found:
            self._found[key] = template_with(engine_named(alias), source)
        return self._found[key]

    def blocks_for(self, alias: str, inheritance: Inheritance | None) -> BlockState:
        if inheritance is None:
            return NO_BLOCKS
        versions = _versions([self.find(alias, source) for source in inheritance.chain])
        for name, count in inheritance.entered.items():
            del versions.blocks[name][-count:]
        return BlockState(versions, inheritance.block)
