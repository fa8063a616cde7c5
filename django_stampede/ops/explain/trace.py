"""Where a render did each thing. The rules alone decide which of those things matter."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from django.contrib.sessions.backends.base import SessionBase

from django_stampede.hooks import private
from django_stampede.ops.explain.places import Place, current_place, enclosing_parts
from django_stampede.pages.explainer import ReadKind
from django_stampede.tracking.statements import Write, classify
from django_stampede.visitor.reads import objects_being_memoized

# What a layer can do to a response. It counts outside the shared part too.
ResponseKind = Literal["set-cookie", "directive", "vary"]
EventKind = Literal[
    ReadKind, ResponseKind, "csrf", "nonce", "read-messages", "add-message", "change-session"
]
Event = tuple[EventKind, str]
Stage = Literal["outer", "shared", "holes"]


@dataclass
class Query:
    """One statement that the request ran. Its text may hold secrets, and is not kept."""

    place: Place | None
    reads: frozenset[str]
    writes: frozenset[Write]
    innermost: Place | None  # whether or not it is the project's own
    parts: frozenset[str]  # of templates, as `enclosing_parts` names them
    is_in_fragment: bool = False  # in one that would be stored


class Trace:
    """The events and queries of one request."""

    def __init__(self) -> None:
        self.stage: Stage = "outer"
        self.queries: list[Query] = []
        self.parts: dict[str, str] = {}  # by the line of an event, what its hole would take in
        self.new_sessions: list[SessionBase] = []
        self._places: dict[Event, dict[Place, None]] = {}
        # By id, each lazy object with the events that its evaluation caused.
        self._lazies: dict[int, tuple[object, set[Event]]] = {}

    def places_of(self, *events: Event) -> list[Place]:
        return list(dict.fromkeys(p for event in events for p in self._places.get(event, ())))

    def note(self, kind: EventKind, name: str = "") -> None:
        if self.stage == "shared":
            self._note_in_render({(kind, name)})

    def note_on_response(self, kind: ResponseKind, name: str) -> None:
        if self.stage != "holes":
            self._add({(kind, name)})

    def follow(self, lazy: object, *events: Event) -> None:
        """Each use of it counts as these events. Were its first use a hole, the next would be."""
        self._lazies.setdefault(id(lazy), (lazy, set()))[1].update(events)

    def note_use(self, lazy: object) -> None:
        if self.stage == "shared" and (followed := self._lazies.get(id(lazy))):
            self._note_in_render(followed[1].copy())

    def note_query(self, execute: Callable[..., object], sql: object, *rest: object) -> object:
        """An execute wrapper."""
        if statements := [each for each in classify(str(sql)) if not each.control]:
            reads = frozenset(table for each in statements for table in each.reads)
            writes = frozenset(write for each in statements for write in each.writes)
            # The project's own line in a hole is often just the include around it all.
            innermost = current_place(prefers_own=False)
            place = innermost if self.stage == "holes" else current_place()
            parts = frozenset(enclosing_parts().values())
            self.queries.append(Query(place, reads, writes, innermost, parts))
        return execute(sql, *rest)

    def _note_in_render(self, events: set[Event]) -> None:
        for owner in objects_being_memoized():
            if private.is_unevaluated(owner):
                self.follow(owner, *events)
        self._add(events)

    def _add(self, events: set[Event]) -> None:
        if place := current_place():
            if place.kind == "template" and (line := str(place)) not in self.parts:
                self.parts[line] = enclosing_parts().get(line, line)
            for event in events:
                self._places.setdefault(event, {})[place] = None


current_trace: ContextVar[Trace | None] = ContextVar("stampede.trace", default=None)
