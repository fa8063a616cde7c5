"""The part of a capture that is about holes: those of one page's or one fragment's render."""

from typing import Self

from django.http import HttpRequest
from django.template import Context, TemplateSyntaxError

from django_stampede.core.capture import Capture, current_tracer, innermost_build, open_captures
from django_stampede.holes import callstack
from django_stampede.holes.markers import Markers
from django_stampede.holes.rows import Rows
from django_stampede.holes.stored import VisitCall
from django_stampede.hooks import events, private

_INSTEAD = {"filter": "Move the filter inside the block.", "ifchanged": "Give it variables."}


class HoleCollector:
    """Is open while the render runs. A fragment's has no request."""

    def __init__(self, capture: Capture, request: HttpRequest | None = None) -> None:
        capture.holes = self
        self.request = request
        self.markers = Markers()
        self.rows = Rows()
        self.calls: list[VisitCall] = []
        self.csrf_tokens: set[str] = set()  # those that were made during the render
        self.replaced_tokens: set[str] = set()  # those that a fragment inside has made holes of
        self.has_block_in_place = False  # so the output holds what is one visitor's
        self.is_open = False

    def __enter__(self) -> Self:
        self._was_in_cache_page = self._is_in_cache_page()
        self.is_open = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.is_open = False  # also for a task that the view has left running

    def _is_in_cache_page(self) -> bool:
        return self.request is not None and private.is_for_djangos_page_cache(self.request)

    def takes_holes(self) -> bool:
        """False inside Django's `cache_page`, which would keep a marker."""
        return self.is_open and self._is_in_cache_page() == self._was_in_cache_page

    def is_of(self, request: object) -> bool:
        return self.request is not None and private.unwrap_drf_request(request) is self.request


def open_collectors() -> list[HoleCollector]:
    found = (capture.holes for capture in open_captures.get())
    return [holes for holes in found if isinstance(holes, HoleCollector) and holes.is_open]


def _innermost_collector() -> HoleCollector | None:
    """None in a cached value's callback, which keeps its output whole."""
    capture = innermost_build()
    holes = capture.holes if capture else None
    return holes if isinstance(holes, HoleCollector) and holes.takes_holes() else None


def collector_for_calls(request: object) -> HoleCollector | None:
    collector = _innermost_collector()
    return collector if collector and collector.is_of(request) else None


def collector_for_output(context: Context, where: str) -> HoleCollector | None:
    """The collector to which a block at this point can be deferred, if any."""
    if callstack.is_in_djangos_cache_tag():
        raise TemplateSyntaxError(
            f"{{% nocache %}} in {where} is inside Django's {{% cache %}}, which would keep its "
            "output. Use {% cache_flexible %} there."
        )
    collector = _innermost_collector()
    if collector is None:
        return None
    is_fragment = collector.request is None
    if not (is_fragment or collector.is_of(getattr(context, "request", None))):
        return None
    try:
        return collector if callstack.goes_straight(context, into_fragment=is_fragment) else None
    except callstack.UnderFilter as tag:
        raise TemplateSyntaxError(
            f"{{% nocache %}} in {where} is inside {{% {tag} %}}, which cannot work on "
            "output that is filled in later. " + _INSTEAD[str(tag)]
        ) from None


def note_block_in_place() -> None:
    for collector in open_collectors():
        collector.has_block_in_place = True


def _note_token(token: str) -> None:
    for collector in open_collectors():
        collector.csrf_tokens.add(token)
    tracer = current_tracer()
    if tracer:
        tracer.note("csrf")


events.csrf_token_made.append(_note_token)
