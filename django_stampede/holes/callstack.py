"""Where a tag's output is going. Django tells a tag nothing about that, but the call stack does."""

from collections.abc import Callable
from typing import TypeVar

from django.template import Context, Node
from django.template.defaulttags import FilterNode, IfChangedNode
from django.templatetags.cache import CacheNode

from django_stampede.holes.scope import root_of
from django_stampede.hooks import private
from django_stampede.hooks.stack import frames

T = TypeVar("T")
# By name and not by code, as Sentry and others wrap these functions.
_BACKEND = "django.template.backends.django", "Template.render"
_INTO_A_RESPONSE = (
    [_BACKEND, ("django.template.loader", "render_to_string"), ("django.shortcuts", "render")],
    [
        _BACKEND,
        ("django.template.response", "SimpleTemplateResponse.rendered_content"),
        ("django.template.response", "SimpleTemplateResponse.render"),
    ],
)
_STEPS = {step for path in _INTO_A_RESPONSE for step in path}
_NODE, _FILTER = Node.render_annotated.__code__, FilterNode.render.__code__
_CACHE, _IF_CHANGED = CacheNode.render.__code__, IfChangedNode.render.__code__


class UnderFilter(Exception):
    """The output would go straight there, but for the named tag, which works on it."""


def render_fragment(render: Callable[[], T]) -> T:
    """Its frame shows where a fragment begins."""
    return render()


def is_in_djangos_cache_tag() -> bool:
    return any(frame.f_code is _CACHE for _, frame in frames())


def goes_straight(context: Context, *, into_fragment: bool) -> bool:
    """Whether the output goes into the nearest fragment, or else into a response."""
    steps: list[tuple[str, str]] = []
    outermost_node, works_on_it = None, ""
    for module, frame in frames():
        code = frame.f_code
        if code is _NODE:
            outermost_node = frame
        if code is _FILTER:
            works_on_it = "filter"
        elif code is _IF_CHANGED and private.compares_output(frame.f_locals["self"]):
            works_on_it = "ifchanged"
        if (step := (module, code.co_qualname)) in _STEPS:
            steps.append(step)
        if code is render_fragment.__code__ or len(steps) == len(_INTO_A_RESPONSE[0]):
            break
    else:
        return False
    if steps if into_fragment else steps not in _INTO_A_RESPONSE:
        return False
    # A tag may have rendered a template of its own, for who knows what.
    if outermost_node and root_of(outermost_node.f_locals["context"]) is not root_of(context):
        return False
    if works_on_it:
        raise UnderFilter(works_on_it)
    return True
