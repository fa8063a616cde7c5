"""A request's time in Django's handler, from before the first middleware until after the last."""

from collections.abc import Awaitable, Callable, Mapping

from django.http import HttpRequest, HttpResponseBase
from django.urls import ResolverMatch

from django_stampede.core.capture import Capture
from django_stampede.hooks import events
from django_stampede.runtime.executors import AWAITING, BLOCKING, Executor, drive
from django_stampede.tracking.listening import keep_reading
from django_stampede.visitor.watch import watch_of

# It is given None where no response leaves, as when the client has hung up.
OnLeave = Callable[[Executor, HttpResponseBase | None], Awaitable[None]]
# On a request: its transit, and None once its response has left.
_TRANSIT = "_stampede_transit"


class Transit:
    """It holds the request's capture, which is around those of all its builds."""

    __slots__ = ("capture", "earlier", "on_leave", "stack", "state", "url_kwargs")

    def __init__(self, request: HttpRequest) -> None:
        self.on_leave: list[OnLeave] = []  # they are called in this order
        self.url_kwargs: Mapping[str, object] | None = None  # before any `process_view` saw them
        self.earlier: Transit | None = vars(request).get(_TRANSIT)  # if it is sent in again
        self.capture = Capture("request")
        self.capture.watch = watch = watch_of(request)
        self.state = watch.state
        self.stack = self.capture.open()


def transit_of(request: HttpRequest) -> Transit | None:
    """None if no handler has the request, or has it still."""
    return vars(request).get(_TRANSIT)


def has_left(request: HttpRequest) -> bool:
    return vars(request).get(_TRANSIT, ()) is None


def entered_unseen(request: HttpRequest) -> bool:
    """Whether it came through a handler that was not patched yet, so that we miss it leaving.

    A request that a test gives straight to a view has not been resolved.
    """
    return _TRANSIT not in vars(request) and request.resolver_match is not None


def _start(request: HttpRequest) -> None:
    transit = Transit(request)
    vars(request)[_TRANSIT] = transit


def _before_url(request: HttpRequest) -> None:
    transit = transit_of(request)
    if transit:
        transit.capture.start_view()


def _note_url(request: HttpRequest, match: ResolverMatch) -> None:
    transit = transit_of(request)
    if transit:
        transit.url_kwargs = match.kwargs.copy()
        transit.capture.keep_reads_of_converters()


def _end(request: HttpRequest, response: HttpResponseBase | None) -> list[OnLeave]:
    transit: Transit = vars(request)[_TRANSIT]
    vars(request)[_TRANSIT] = transit.earlier
    transit.capture.close(transit.stack)
    transit.state.end_of_request()
    if getattr(response, "streaming", False):
        keep_reading(response, transit.capture)
    return transit.on_leave


async def _call_all(
    callbacks: list[OnLeave], executor: Executor, response: HttpResponseBase | None
) -> None:
    if callbacks:
        try:
            await callbacks.pop(0)(executor, response)
        finally:  # other visitors wait for each of them, so a cancellation skips none
            await _call_all(callbacks, executor, response)


def _leave(request: HttpRequest, response: HttpResponseBase | None) -> None:
    callbacks = _end(request, response)
    if callbacks:
        drive(_call_all(callbacks, BLOCKING, response))


async def _leave_async(request: HttpRequest, response: HttpResponseBase | None) -> None:
    callbacks = _end(request, response)
    if callbacks:
        await _call_all(callbacks, AWAITING, response)


events.request_started.append(_start)
events.url_resolving.append(_before_url)
events.url_resolved.append(_note_url)
events.response_leaving.append(_leave)
events.async_response_leaving.append(_leave_async)
