"""Collecting the holes of one page's or fragment's render, and deciding which can be put off.

A tag can be put off only if its output reaches the response or the fragment unchanged. Django
tells a tag nothing about where its output is going, so that is read from the call stack.
"""

from collections.abc import Callable
from typing import Self, TypeVar

from django.http import HttpRequest
from django.template import Context, Node, TemplateSyntaxError
from django.template.defaulttags import FilterNode, IfChangedNode
from django.templatetags.cache import CacheNode

from django_stampede.core.capture import Capture, current_tracer, innermost_build, open_captures
from django_stampede.holes.markers import Markers
from django_stampede.holes.rows import Rows
from django_stampede.holes.scope import root_of
from django_stampede.holes.stored import VisitCall
from django_stampede.hooks import events, private
from django_stampede.hooks.stack import frames

T = TypeVar("T")

# The calls that lead from a template to a response, innermost first. They are known by name and
# not by their code, because Sentry and others wrap them.
_BACKEND = ("django.template.backends.django", "Template.render")
_WAYS_INTO_A_RESPONSE = (
    [_BACKEND, ("django.template.loader", "render_to_string"), ("django.shortcuts", "render")],
    [
        _BACKEND,
        ("django.template.response", "SimpleTemplateResponse.rendered_content"),
        ("django.template.response", "SimpleTemplateResponse.render"),
    ],
)
_RENDERING_CALLS = {call for way in _WAYS_INTO_A_RESPONSE for call in way}
_ANY_NODE = Node.render_annotated.__code__
_FILTER_TAG = FilterNode.render.__code__
_CACHE_TAG = CacheNode.render.__code__
_IFCHANGED_TAG = IfChangedNode.render.__code__
_REMEDIES = {"filter": "Move the filter inside the block.", "ifchanged": "Give it variables."}


class HoleCollector:
    """The part of a capture that is about holes. It is open while the render runs."""

    def __init__(self, capture: Capture, request: HttpRequest | None = None) -> None:
        capture.holes = self
        self.request = request  # None for a fragment
        self.markers = Markers()
        self.rows = Rows()
        self.calls: list[VisitCall] = []
        self.csrf_tokens: set[str] = set()  # those that were made during the render
        self.replaced_tokens: set[str] = set()  # those that a fragment inside has made holes of
        self.has_hole_in_place = False  # if so, the output holds something of one visitor's
        self.is_open = False

    def __enter__(self) -> Self:
        self._was_in_cache_page = self._is_in_cache_page()
        self.is_open = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.is_open = False  # a task that the view has left running can add no more holes

    def _is_in_cache_page(self) -> bool:
        return self.request is not None and private.is_for_djangos_page_cache(self.request)

    def takes_holes(self) -> bool:
        """False inside Django's `cache_page`, which would store a marker as it is."""
        return self.is_open and self._is_in_cache_page() == self._was_in_cache_page

    def belongs_to(self, request: object) -> bool:
        return self.request is not None and private.unwrap_drf_request(request) is self.request


def open_collectors() -> list[HoleCollector]:
    found = (capture.holes for capture in open_captures.get())
    return [holes for holes in found if isinstance(holes, HoleCollector) and holes.is_open]


def _innermost_collector() -> HoleCollector | None:
    """None in a cached value's callback, whose result is stored whole."""
    capture = innermost_build()
    holes = capture.holes if capture else None
    return holes if isinstance(holes, HoleCollector) and holes.takes_holes() else None


def collector_for_calls(request: object) -> HoleCollector | None:
    """The collector that takes this request's `on_each_visit` calls, if any."""
    collector = _innermost_collector()
    return collector if collector and collector.belongs_to(request) else None


def collector_for_output(context: Context, location: str) -> HoleCollector | None:
    """The collector that takes a tag at this point of the render, if any."""
    if any(frame.f_code is _CACHE_TAG for _, frame in frames()):
        raise TemplateSyntaxError(
            f"{{% nocache %}} in {location} is inside Django's {{% cache %}}, which would keep its "
            "output. Use {% cache_flexible %} there."
        )
    collector = _innermost_collector()
    if collector is None:
        return None
    is_fragment = collector.request is None
    if not (is_fragment or collector.belongs_to(getattr(context, "request", None))):
        return None
    return collector if _output_arrives(context, location, in_fragment=is_fragment) else None


def render_fragment(render: Callable[[], T]) -> T:
    """Call `render`. This function's frame shows on the stack where a fragment begins."""
    return render()


def _output_arrives(context: Context, location: str, *, in_fragment: bool) -> bool:
    """Whether the caller's output goes straight into the nearest fragment, or into a response."""
    calls: list[tuple[str, str]] = []
    outermost_node = None
    changing_tag = ""  # one that works on the text of its children
    for module, frame in frames():
        code = frame.f_code
        if code is _ANY_NODE:
            outermost_node = frame
        elif code is _FILTER_TAG:
            changing_tag = "filter"
        elif code is _IFCHANGED_TAG and private.compares_output(frame.f_locals["self"]):
            changing_tag = "ifchanged"
        elif (module, code.co_qualname) in _RENDERING_CALLS:
            calls.append((module, code.co_qualname))
        if code is render_fragment.__code__ or len(calls) == len(_WAYS_INTO_A_RESPONSE[0]):
            break
    else:
        return False

    arrives = not calls if in_fragment else calls in _WAYS_INTO_A_RESPONSE
    if not arrives:
        return False
    # A tag that renders a template by itself may do anything with the result.
    if outermost_node and root_of(outermost_node.f_locals["context"]) is not root_of(context):
        return False
    if changing_tag:
        raise TemplateSyntaxError(
            f"{{% nocache %}} in {location} is inside {{% {changing_tag} %}}, which cannot work on "
            f"output that is filled in later. {_REMEDIES[changing_tag]}"
        )
    return True


def note_hole_in_place() -> None:
    for collector in open_collectors():
        collector.has_hole_in_place = True


def _note_token(token: str) -> None:
    for collector in open_collectors():
        collector.csrf_tokens.add(token)
    tracer = current_tracer()
    if tracer:
        tracer.note("csrf")


events.csrf_token_made.append(_note_token)
