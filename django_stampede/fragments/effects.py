"""Noticing that a fragment passes something to the page around it, which a hit would not."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from copy import copy
from itertools import islice

from django.conf import settings
from django.template import Context, TemplateDoesNotExist, TemplateSyntaxError
from django.template.base import Lexer, NodeList, Token, TokenType

from django_stampede.hooks import private

_DEPTH = 3
_VALUES_LOOKED_AT = 100
_INCLUDES_FOLLOWED = 5
_STRINGS = re.compile(r""""[^"]*"|'[^']*'""")


class _SekizaiBlocks(dict[str, object]):
    """django-sekizai drops what a block has already, so a use need not change a size."""

    def __init__(self, blocks: Mapping[str, object]) -> None:
        self._blocks = blocks

    def __missing__(self, name: str) -> object:
        self[name] = self._blocks[name]
        return self[name]


def render_noting_effects(
    nodelist: NodeList, outer: Context, following: Sequence[Token], stand_ins: dict[str, object]
) -> tuple[str, str]:
    """Render a fragment as if it were not cached. Gives its text, and what else left it, if any.

    `following` is the rest of its template. Inside, `stand_ins` hide variables of the same names.
    """
    holder = getattr(settings, "SEKIZAI_VARNAME", "SEKIZAI_CONTENT_HOLDER")
    before = variables_in(outer)
    sizes = sizes_in(before)

    # On a copy: a failed refresh is swallowed, and may have left autoescaping off.
    inner = copy(outer)
    inner.push(stand_ins)
    blocks = _SekizaiBlocks(outer[holder]) if holder in outer else None
    if blocks is not None:
        inner.push({holder: blocks})
    assigned = inner.push()
    text = nodelist.render(inner)

    after = variables_in(outer)
    for name, value in assigned.items():
        outer[name] = value
    changed = [name for name in sizes if list(_sizes(before[name], _DEPTH)) != sizes[name]]
    rebound = [*assigned, *(name for name in before if after.get(name) is not before[name])]
    changed += (name for name in rebound if _is_used(name, following, outer))
    if blocks:
        return text, "a django-sekizai block"
    if any(marker in text for marker in private.COMPONENT_MARKERS):
        return text, "a component"
    return text, f"the variable {changed[0]!r}" if changed else ""


def _is_used(name: object, tokens: Iterable[Token], context: Context, depth: int = 0) -> bool:
    """Whether these tokens read a variable before they set it again."""
    mention = re.compile(rf"(?<![\w.|]){re.escape(str(name))}(?![\w=])")
    for token in tokens:
        if token.token_type not in (TokenType.VAR, TokenType.BLOCK):
            continue
        code = _STRINGS.sub("''", token.contents)
        is_tag = token.token_type is TokenType.BLOCK
        tag, _, arguments = code.partition(" ") if is_tag else ("", "", code)
        read, _, target = f" {arguments}".partition(" as ")
        if mention.search(read) and tag not in ("block", "endblock", "load"):
            return True
        if target.strip() == name:
            return False
        if tag == "include" and not code.endswith(" only"):
            included = _included(token, context) if depth < _INCLUDES_FOLLOWED else None
            if included is None or _is_used(name, included, context, depth + 1):
                return True
    return False


def _included(token: Token, context: Context) -> list[Token] | None:
    """None if it cannot be known which template that is."""
    name = token.split_contents()[1]
    if context.template is None or not _STRINGS.fullmatch(name):
        return None
    try:
        return Lexer(context.template.engine.get_template(name[1:-1]).source).tokenize()
    except (TemplateDoesNotExist, TemplateSyntaxError):
        return None


def variables_in(context: Context) -> dict[str, object]:
    return {name: value for layer in context.dicts for name, value in layer.items()}


def sizes_in(variables: Mapping[str, object]) -> dict[str, list[int]]:
    return {name: list(_sizes(value, _DEPTH)) for name, value in variables.items()}


def _sizes(value: object, depth: int) -> Iterator[int]:
    kind = type(value)  # isinstance() would evaluate a lazy object
    if issubclass(kind, dict) and isinstance(value, dict):
        yield dict.__len__(value)
        for item in islice(dict.values(value), _VALUES_LOOKED_AT) if depth else ():
            yield from _sizes(item, depth - 1)
    elif kind in (list, set, deque) and isinstance(value, Sized):
        yield len(value)
