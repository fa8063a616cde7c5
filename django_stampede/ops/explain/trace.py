"""Where a render did each thing. The table of reasons alone decides which of them matter."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal, NamedTuple

from django.contrib.sessions.backends.base import SessionBase
from django.utils.functional import SimpleLazyObject

from django_stampede.core.capture import Capture, open_captures
from django_stampede.core.database import Write
from django_stampede.hooks import private
from django_stampede.hooks.objects import watch_lazy
from django_stampede.hooks.stack import objects_being_memoized
from django_stampede.ops.explain.places import Place, current_place
from django_stampede.pages.headers import parse_list
from django_stampede.visitor.inputs import Input
from django_stampede.visitor.reasons import Finding

Stage = Literal["outer", "shared", "holes"]
_LISTS = {"cache-control": "directive", "vary": "vary"}


class Query(NamedTuple):
    """One statement that the request ran. Its text may hold secrets, and is not kept."""

    place: Place | None
    reads: frozenset[str]
    writes: frozenset[Write]
    captures: Sequence[Capture]  # those that it ran in


class RefusedFragment(NamedTuple):
    name: str
    finding: Finding
    place: Place | None


class Trace:
    """The capture's `Tracer`, and the listener of the tracing patches, for one request."""

    def __init__(self) -> None:
        self.stage: Stage = "outer"
        self.queries: list[Query] = []
        self.new_sessions: list[SessionBase] = []
        self.refused_fragments: list[RefusedFragment] = []
        self.following = ExitStack()  # close it to leave the lazy objects as they were
        self._stored_fragments: set[Capture] = set()
        self._places: dict[Input, dict[Place, None]] = {}
        # By id, each lazy object with the events that its evaluation caused.
        self._lazies: dict[int, set[Input]] = {}

    def places_of(self, *events: Input) -> list[Place]:
        return list(dict.fromkeys(p for event in events for p in self._places.get(event, ())))

    def is_in_stored_fragment(self, query: Query) -> bool:
        return not self._stored_fragments.isdisjoint(query.captures)

    def follow(self, lazy: object, *events: Input) -> None:
        """Report every use of a lazy object: fixing the first only exposes the next."""
        if not issubclass(type(lazy), SimpleLazyObject):
            return
        if id(lazy) not in self._lazies:
            caused = self._lazies[id(lazy)] = set()
            self.following.callback(watch_lazy(lazy, lambda *_: self._note_in_render(*caused)))
        self._lazies[id(lazy)].update(events)

    def _note_in_render(self, *events: Input) -> None:
        if self.stage != "shared":
            return
        for owner in objects_being_memoized():
            if private.is_unevaluated(owner):
                self.follow(owner, *events)
        self._add(*events)

    def _add(self, *events: Input) -> None:
        place = current_place()
        for event in events if place else ():
            assert place
            self._places.setdefault(event, {})[place] = None

    # From the capture

    def note(self, kind: str, name: str = "") -> None:
        self._note_in_render(Input(kind, name))

    def note_statement(self, reads: frozenset[str], writes: frozenset[Write]) -> None:
        # The project's own line in a hole is often just the include around it all.
        place = current_place(prefers_own=self.stage != "holes")
        self.queries.append(Query(place, reads, writes, open_captures.get()))
        for write in writes if self.stage == "shared" else ():
            self._add(Input("write", "the database" if write.table in ("", "*") else write.table))

    def note_fragment(self, name: str, capture: Capture, findings: Sequence[Finding]) -> None:
        if not findings:
            self._stored_fragments.add(capture)
        for finding in findings:
            self.refused_fragments.append(RefusedFragment(name, finding, current_place()))

    # From the tracing patches. What outer layers do to the response counts too.

    def on_cookie(self, name: str) -> None:
        if self.stage != "holes":
            self._add(Input("set-cookie", name))

    def on_header(self, name: str, old: str, new: str) -> None:
        if name == "set-cookie":
            self.on_cookie(new.partition("=")[0].strip())
        elif name in _LISTS and self.stage != "holes":
            for item in parse_list(new).keys() - parse_list(old):
                self._add(Input(_LISTS[name], item.title() if name == "vary" else item))

    def on_new_session(self, session: SessionBase) -> None:
        self.new_sessions.append(session)
