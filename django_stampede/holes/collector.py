"""Collecting the holes of one page's or fragment's render, and deciding which can be put off.

A tag can be put off only if its output reaches the response or the fragment unchanged. Django
tells a tag nothing about where its output is going, so that is read from the call stack.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Self, TypeVar

from django.db.models import Model
from django.http import HttpRequest
from django.template import Context, Template, TemplateSyntaxError
from django.template.context import RenderContext
from django.template.defaulttags import FilterNode, IfChangedNode
from django.templatetags.cache import CacheNode

from django_stampede.core.capture import Capture, current_tracer, innermost_build, open_captures
from django_stampede.holes import giving_up
from django_stampede.holes.differences import RowRecorder
from django_stampede.holes.markers import Markers
from django_stampede.holes.rows import unstored_in
from django_stampede.holes.scope import Layer, Scope, root_of
from django_stampede.holes.stored import HoleAt, Holes, NodeHole, OwnRender, VisitCall
from django_stampede.hooks import events, private
from django_stampede.hooks.request import HEADER_MEMOS, OWN_PREFIXES, STOCK_ATTRIBUTES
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
_FILTER_TAG = FilterNode.render.__code__
_CACHE_TAG = CacheNode.render.__code__
_IFCHANGED_TAG = IfChangedNode.render.__code__
# What a view may set on the request, and a hit has without it.
_ON_ANY_REQUEST = frozenset(
    {*STOCK_ATTRIBUTES, *HEADER_MEMOS, "user", "auser", "auth", "encoding", private.CSRF_CHECKED}
)
_REMEDIES = {"filter": "Move the filter inside the block.", "ifchanged": "Give it variables."}


class HoleCollector:
    """The part of a capture that is about holes. It is open while the render runs."""

    def __init__(self, capture: Capture, request: HttpRequest | None = None) -> None:
        capture.holes = self
        self.request = request  # None for a fragment
        self.markers = Markers()
        self.rows = RowRecorder()
        self.own_scope = Scope(request)  # for filling the response that it renders
        self.calls: list[VisitCall] = []
        self.csrf_tokens: set[str] = set()  # those that were made during the render
        self.replaced_tokens: set[str] = set()  # those that a fragment inside has made holes of
        self.has_hole_in_place = False  # if so, the output holds something of one visitor's
        self.unfillable = ""  # which hole needs what, if a hit could not fill them all
        self.is_open = False
        # A fragment's hit has the context around it, so these variables need not be stored.
        self.outer_layers: set[int] = set()  # by their ids
        self.outer_loop: object = None
        self._numbered: dict[int, tuple[int, Layer]] = {}  # by their ids
        self._templates: dict[int, Callable[[], str]] = {}  # with holes, by the id of the context

    @property
    def is_page(self) -> bool:
        return self.request is not None

    def begin_fragment(self, context: Context, stand_ins: Layer) -> None:
        self.outer_layers = {id(layer) for layer in (*context.dicts, stand_ins)}
        self.outer_loop = context.get("forloop")
        self.number_of(context.render_context.dicts[-1])  # a hit has the live one as number 0

    def number_of(self, state: Layer) -> int:
        """A name for a dict in which tags keep their state, so that holes share it on a hit too."""
        return self._numbered.setdefault(id(state), (len(self._numbered), state))[0]

    def note_template(self, template: Template, context: Context) -> None:
        self.own_scope.take_outputs_of(Scope.of(context))
        self._templates.setdefault(id(context), partial(_render_again, template, context))

    def finish(self, places: Sequence[HoleAt], *, may_be_stored: bool = True) -> Holes:
        """After the render, with the places that were cut out of its text. It may make queries."""
        rows = self.rows.finish() if self.rows and may_be_stored else []
        renders = list(self._templates.values())
        own = OwnRender(self.rows.snapshots, renders[0] if len(renders) == 1 else None)
        holes = Holes(places, self.calls, rows, own=own)
        if self.request is not None and (self.markers or self.calls):
            now = vars(self.request)
            holes = holes._replace(
                request_attributes=sorted(_set_since(self._attributes_before, now)),
                sets_csrf_cookie=private.CSRF_CHECKED in now.keys() - self._attributes_before,
            )
        locations = self.markers.location_of()
        of_tags = [locations[id(hole)] for _, hole in places if isinstance(hole, NodeHole)]
        self.unfillable = self.unfillable or need_unmet_by(holes, of_tags)
        return holes

    def __enter__(self) -> Self:
        self._attributes_before = {} if self.request is None else vars(self.request).copy()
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


def _render_again(template: Template, context: Context) -> str:
    context.render_context = RenderContext()  # the first render's has its tags' state
    return template.render(context)


def is_on_any_request(attribute: str) -> bool:
    return attribute in _ON_ANY_REQUEST or attribute.startswith(OWN_PREFIXES)


def _set_since(before: dict[str, object], now: dict[str, object]) -> Iterator[str]:
    """The attributes that a view has set on the request for others to read.

    Their values are never stored, since one may be a memo of something personal. A name with an
    underscore is taken for a memo that makes itself, and an absent one reads as None or False.
    """
    for name, value in now.items():
        is_for_others = not (is_on_any_request(name) or name.startswith("_"))
        is_as_absent = name not in before and (value is None or value is False)
        if is_for_others and not is_as_absent and before.get(name, now) is not value:
            yield name


def need_unmet_by(holes: Holes, locations: Sequence[str]) -> str:
    """Which of these holes is known to need what they lack, if any. `locations` are the tags'."""
    everywhere = (*locations, *(call.location for call in holes.calls))
    if not any(map(giving_up.needs_of, everywhere)):
        return ""
    lacking = unstored_in(holes.rows) | {giving_up.SEKIZAI, giving_up.COMPONENTS}
    lacking.update(giving_up.attribute("request", name) for name in holes.request_attributes)
    unstored = [hole.unstored for _, hole in holes.places if isinstance(hole, NodeHole)]
    for location, names in zip_longest(everywhere, unstored, fillvalue=()):
        for need in sorted(giving_up.needs_of(str(location))):
            if need in lacking or need in map(giving_up.variable, names):
                return f"{location} needs {need}"
    return ""


def open_collectors() -> list[HoleCollector]:
    found = []
    for capture in open_captures.get():
        if isinstance(capture.holes, HoleCollector) and capture.holes.is_open:
            found.append(capture.holes)
    return found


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
    if collector.is_page and not collector.belongs_to(getattr(context, "request", None)):
        return None
    return collector if _output_arrives(collector, context, location) else None


def renders_response(collector: HoleCollector, request: object) -> bool:
    """Whether the template that the caller is in is the body of this collector's page."""
    if _innermost_collector() is not collector or not collector.belongs_to(request):
        return False
    calls = []
    for module, frame in frames():
        if (module, frame.f_code.co_qualname) in _RENDERING_CALLS:
            calls.append((module, frame.f_code.co_qualname))
        if len(calls) == len(_WAYS_INTO_A_RESPONSE[0]):
            break
    return calls in _WAYS_INTO_A_RESPONSE


def render_fragment(render: Callable[[], T]) -> T:
    """Call `render`. This function's frame shows on the stack where a fragment begins."""
    return render()


def _output_arrives(collector: HoleCollector, context: Context, location: str) -> bool:
    """Whether the caller's output goes straight into the nearest fragment, or into a response."""
    calls: list[tuple[str, str]] = []
    outermost_node = None
    backend_call = None
    changing_tag = ""  # one that works on the text of its children
    for module, frame in frames():
        code = frame.f_code
        if code.co_name == "render_annotated":
            outermost_node = frame
        elif code is _FILTER_TAG:
            changing_tag = "filter"
        elif code is _IFCHANGED_TAG and private.compares_output(frame.f_locals["self"]):
            changing_tag = "ifchanged"
        elif (module, code.co_qualname) in _RENDERING_CALLS:
            calls.append((module, code.co_qualname))
            backend_call = backend_call or frame
        if code is render_fragment.__code__ or len(calls) == len(_WAYS_INTO_A_RESPONSE[0]):
            break
    else:
        return False

    arrives = calls in _WAYS_INTO_A_RESPONSE if collector.is_page else not calls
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
    if backend_call:
        variables = backend_call.f_locals
        collector.note_template(variables["self"].template, variables["context"])
    return True


def note_hole_in_place(unfillable: str = "") -> None:
    """With `unfillable`, it should have been a hole, and so no page may keep its output either."""
    for collector in open_collectors():
        collector.has_hole_in_place = True
        collector.unfillable = collector.unfillable or unfillable


def _note_loading(instances: Iterator[Model]) -> Iterator[Model]:
    for collector in open_collectors():
        instances = collector.rows.note_loading(instances)
    return instances


def _note_token(token: str) -> None:
    for collector in open_collectors():
        collector.csrf_tokens.add(token)
    tracer = current_tracer()
    if tracer:
        tracer.note("csrf")


events.csrf_token_made.append(_note_token)
events.instances_loading.append(_note_loading)
