"""Collecting the holes of one shared render: a page's or a fragment's."""

from contextvars import ContextVar
from typing import Self

from django.http import HttpRequest
from django.template import Context, TemplateSyntaxError

from django_stampede.core.dependencies import current_dependencies
from django_stampede.holes import callstack
from django_stampede.holes.markers import Markers
from django_stampede.holes.rows import Rows
from django_stampede.holes.stored import Call
from django_stampede.hooks import private
from django_stampede.runtime.primitives import restore

_current: ContextVar["Recording | None"] = ContextVar("stampede.recording", default=None)
_INSTEAD = {"filter": "Move the filter inside the block.", "ifchanged": "Give it variables."}


class Recording:
    """Is open while the render runs. A fragment's has no request."""

    def __init__(self, request: HttpRequest | None = None) -> None:
        self.request = request
        self.markers, self.rows = Markers(), Rows()
        self.calls: list[Call] = []
        self.csrf_tokens: set[str] = set()
        self.replaced_tokens: set[str] = set()  # those that a fragment inside has made holes of
        self.has_block_in_place = False  # so the output holds what is one visitor's
        self.has_written = False  # to the database
        self._is_open = False

    def __enter__(self) -> Self:
        self._outer, self._dependencies = _current.get(), current_dependencies.get()
        self._had_page_cache = self._has_page_cache()
        self._is_open = True
        _current.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._is_open = False  # also for a task that the view has left running
        restore(_current, self, self._outer)

    def _has_page_cache(self) -> bool:
        return self.request is not None and private.is_for_djangos_page_cache(self.request)

    def is_innermost_cache(self) -> bool:
        """False inside a cached value's callback or Django's `cache_page`, which keep output."""
        is_own_build = current_dependencies.get() is self._dependencies
        return is_own_build and self._has_page_cache() == self._had_page_cache

    def is_of(self, request: object) -> bool:
        if self.request is None:
            return False
        return request is self.request or private.unwrap_drf_request(request) is self.request


def open_recordings() -> list[Recording]:
    """The innermost first."""
    found, recording = [], _current.get()
    while recording and recording._is_open:
        found.append(recording)
        recording = recording._outer
    return found


def recording_for_calls(request: object) -> Recording | None:
    for recording in open_recordings()[:1]:
        if recording.is_of(request) and recording.is_innermost_cache():
            return recording
    return None


def recording_for_output(context: Context, where: str) -> Recording | None:
    """The recording to which a block at this point can be deferred, if any."""
    if callstack.is_in_djangos_cache_tag():
        raise TemplateSyntaxError(
            f"{{% nocache %}} in {where} is inside Django's {{% cache %}}, which would keep its "
            "output. Use {% cache_flexible %} there."
        )
    for recording in open_recordings()[:1]:
        is_fragment = recording.request is None
        is_ours = is_fragment or recording.is_of(getattr(context, "request", None))
        try:
            if is_ours and recording.is_innermost_cache():
                is_straight = callstack.goes_straight(context, into_fragment=is_fragment)
                return recording if is_straight else None
        except callstack.UnderFilter as tag:
            raise TemplateSyntaxError(
                f"{{% nocache %}} in {where} is inside {{% {tag} %}}, which cannot work on "
                "output that is filled in later. " + _INSTEAD[str(tag)]
            ) from None
    return None


def note_block_in_place() -> None:
    for recording in open_recordings():
        recording.has_block_in_place = True
