"""One watch for each request. It tells the builds that are open of each read of that request."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.http import HttpRequest

from django_stampede.core.capture import Capture, current_capture, open_captures
from django_stampede.hooks import events, private
from django_stampede.hooks.request import WatchedRequest
from django_stampede.hooks.stack import calling_line
from django_stampede.hooks.variables import context_names
from django_stampede.runtime.primitives import ForkSafeLock
from django_stampede.visitor.attributes import WATCH
from django_stampede.visitor.inputs import PERSONAL_PART
from django_stampede.visitor.reads import Locate, Reads
from django_stampede.visitor.state import RequestState
from django_stampede.visitor.summary import load_summary, values_digest

# On a request that the cache has made up. It is public, so that other middleware can tell.
REPLAY = "stampede_replay"
# The tasks and threads of one request can start and end builds in any order.
_changing = ForkSafeLock()


class RequestWatch:
    """The core's `VisitorWatch`. The request is changed only while somebody listens."""

    __slots__ = ("_is_kept_open", "_listeners", "_watched", "request", "state")

    def __init__(self, request: HttpRequest) -> None:
        self.request = request
        self.state = RequestState(request)
        self._watched: WatchedRequest | None = None
        self._is_kept_open = False
        # Each with the capture that must be open for it to hear of a read. None hears of all.
        self._listeners: tuple[tuple[Reads, Capture | None], ...] = ()

    @contextmanager
    def watching(self, capture: Capture, *, varies_on_url: bool = False) -> Iterator[Reads]:
        """For a value or a fragment, beside which other tasks of the request may be running."""
        with self._listening(capture, varies_on_url=varies_on_url) as reads:
            capture.watch = self
            capture.visitor = reads
            yield reads

    @contextmanager
    def watching_page(self, capture: Capture, hidden_headers: Collection[str]) -> Iterator[Reads]:
        """For a page, which depends on whatever is read of its request meanwhile."""
        with self._listening(None, tracer=capture.tracer) as reads:
            assert self._watched
            capture.watch = self
            capture.visitor = reads
            watched = self._watched
            watched.hidden_headers = hidden_headers
            try:
                yield reads
            finally:
                watched.hidden_headers = ()

    @contextmanager
    def listening(
        self,
        locate: Locate = calling_line,
        *,
        varies_on_url: bool = False,
        variables: Collection[str] = (),
    ) -> Iterator[Reads]:
        """For code that is no build, such as a `vary_on` function.

        `variables` are watched even if they would not count as inputs.
        """
        with self._listening(None, variables, locate=locate, varies_on_url=varies_on_url) as reads:
            yield reads

    @contextmanager
    def _listening(
        self, capture: Capture | None, also: Collection[str] = (), **options: Any
    ) -> Iterator[Reads]:
        state = self.state
        # Race: a worker refreshes a value, while the request's thread has gone on to another
        # request. That thread's variables are not the worker's to read or to rearrange.
        # Test: test_a_refresh_leaves_the_requests_thread_alone
        if self._is_kept_open and _is_in_background(capture):
            state = RequestState(self.request)
        variables = state.now()
        reads = Reads(self.request, variables, **options)
        with _changing.current:
            self._start().drop_memos()
            self._listeners += ((reads, capture),)
        try:
            with ExitStack() as undo:
                is_replay = REPLAY in vars(self.request)
                reads.watched_variables, assumed = state.watch([*variables, *also], undo, is_replay)
                for name in assumed:
                    reads.note("attribute", name)
                yield reads
        finally:
            with _changing.current:
                self._listeners = tuple(each for each in self._listeners if each[0] is not reads)
                if self._watched and not (self._listeners or self._is_kept_open):
                    self._watched.undo()
                    self._watched = None

    def _start(self) -> WatchedRequest:
        if self._watched is None:
            self._watched = WatchedRequest(self.request, self.note)
        return self._watched

    def keep_open(self) -> None:
        # A worker must not swap the request's META while its own thread is writing to it.
        with _changing.current:
            self._is_kept_open = True
            self._start()

    def needs_own_thread(self, summary: bytes) -> bool:
        read = {each.name for each in load_summary(summary).inputs if each.kind == "attribute"}
        # Context variables are carried to a worker.
        return bool(read.intersection(self.state.now()).difference(context_names().values()))

    def stand_ins(self) -> dict[int, object]:
        return self._watched.stand_ins() if self._watched else {}

    def _hearing(self) -> list[Reads]:
        """The listeners that a read by the caller counts for."""
        captures = open_captures.get()
        if not (captures and captures[-1].watch is self):
            # A thread that was started without its caller's context could be working for any.
            return [reads for reads, _ in self._listeners]
        return [reads for reads, needed in self._listeners if needed is None or needed in captures]

    def note(self, kind: str, name: str) -> None:
        for reads in self._hearing():
            reads.note(kind, name)

    def add_part(self, summary: bytes) -> None:
        hearing = self._hearing()
        if not hearing:
            return
        part = load_summary(summary)
        inputs = list(part.inputs)
        if values_digest(self.request, part.inputs) not in (part.before, part.after):
            inputs.append(PERSONAL_PART)
        for reads in hearing:
            for kind, name in inputs:
                reads.note_whole(kind, name)


def _is_in_background(capture: Capture | None) -> bool:
    captures = (*open_captures.get(), capture)
    return any(each and each.build and each.build.in_background for each in captures)


def watch_of(request: HttpRequest) -> RequestWatch:
    request = private.unwrap_drf_request(request)
    watch: RequestWatch | None = vars(request).get(WATCH)
    if watch is None or watch.request is not request:  # a copy of a request has the original's
        watch = vars(request)[WATCH] = RequestWatch(request)
    return watch


def current_request() -> HttpRequest | None:
    capture = current_capture()
    watch = capture.watch if capture else None
    return watch.request if isinstance(watch, RequestWatch) else None


def _on_variable_read(name: str) -> None:
    capture = current_capture()
    if capture and isinstance(capture.watch, RequestWatch):
        capture.watch.note("attribute", name)


def _on_view_starting() -> None:
    capture = current_capture()
    if capture and isinstance(capture.watch, RequestWatch):
        capture.watch.state.end_of_middleware()


events.variable_read.append(_on_variable_read)
events.view_starting.append(_on_view_starting)
