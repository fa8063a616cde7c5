"""State that is passed to the view past the request: in thread-locals and context variables.

It counts as attributes of the request, under dotted names. But libraries also keep caches and
connections in such variables, which must not cost a site its hits. So a variable does not count if
a view left it there, or if it is an object from before any request, until middleware changes it.

A read can be seen only of a variable that is known by then. So a page or fragment lists those that
were watched while it was built, and is a miss to a request that has any other.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any
from uuid import UUID

from django.db.models import Model
from django.http import HttpRequest

from django_stampede.hooks import events
from django_stampede.hooks.variable_reads import watch_variables
from django_stampede.hooks.variables import (
    add_new_thread_dicts,
    attributes_of,
    context_names,
    current_values,
    index,
    thread_dicts,
)
from django_stampede.visitor.inputs import is_covered

_MOST_NAMES = 256
_MOST_ITEMS_COMPARED = 32
_PLAIN = (str, int, float, bytes, UUID, Model)
_MISSING = object()


class _Names:
    """What this process has learned. The sets are replaced, never changed."""

    set_by_middleware: frozenset[str] = frozenset()
    watched_by_others: frozenset[str] = frozenset()
    left_by_views: frozenset[str] = frozenset()
    at_start_up: Mapping[str, object] | None = None


_names = _Names()


def learn_of(names: Iterable[str]) -> None:
    """Watch these from now on, also in requests that lack them."""
    if len(_names.watched_by_others) < _MOST_NAMES:
        _names.watched_by_others = _names.watched_by_others.union(names)


def _note_start_up(chain: object) -> None:
    if _names.at_start_up is None:
        _names.at_start_up = current_values(thread_dicts())


events.middleware_loaded.append(_note_start_up)


def _is_a_librarys(name: str, value: object) -> bool:
    """Of a value from before the request. If not, a wrapper around Django may have set it."""
    if name in _names.left_by_views:
        return True
    if issubclass(type(value), _PLAIN):
        return False
    is_from_start_up = value is (_names.at_start_up or {}).get(name, _MISSING)
    return is_from_start_up or type(value) is index.made_by_init.get(name)


def _contents(value: Any) -> list[int]:
    """Enough to tell that a container or an object has been changed in place."""
    kind = type(value)  # isinstance() would evaluate a lazy object
    items: Iterable[object]
    if issubclass(kind, dict):
        size, items = dict.__len__(value), dict.values(value)
    elif kind is list or kind is set:
        size, items = len(value), value
    else:
        size, items = 0, [item for _, item in attributes_of(value)]
    return [size, *map(id, islice(items, _MOST_ITEMS_COMPARED))]


class RequestState:
    """Make it on the thread where the request enters."""

    __slots__ = ("_at_view", "_for_fragments", "_of_libraries", "dicts")

    def __init__(self, request: HttpRequest) -> None:
        # The thread-locals of each thread that runs this request's code.
        self.dicts = thread_dicts(vars(request).get("scope"))
        # Those that do not count, with their values and contents as the request entered.
        self._of_libraries: dict[str, tuple[object, list[int]]] = {}
        for name, value in current_values(self.dicts).items():
            if name not in _names.set_by_middleware and _is_a_librarys(name, value):
                self._of_libraries[name] = value, _contents(value)
        self._at_view: Collection[str] | None = None
        self._for_fragments: Collection[str] | None = None

    def now(self) -> Mapping[str, object]:
        """The variables that count, with their values."""
        values = self._values()
        return values and self._counting(values)

    def _values(self) -> Mapping[str, object]:
        add_new_thread_dicts(self.dicts)
        return current_values(self.dicts)

    def _counting(self, values: Mapping[str, object]) -> dict[str, object]:
        counting = {}
        for name, value in values.items():
            is_a_librarys = value is self._of_libraries.get(name, (_MISSING,))[0]
            if not (is_a_librarys or is_covered(name)):
                counting[name] = value
        return counting

    def end_of_middleware(self) -> Collection[str]:
        """What counts, where the outer layers have had their say and the view has not."""
        values = self._values()
        self._at_view = tuple(values)
        if not values:
            return ()
        for name, (value, contents) in list(self._of_libraries.items()):
            if _contents(value) != contents:
                del self._of_libraries[name]
        names = tuple(self._counting(values))
        # A thread keeps a value for its next request, where setting it again shows no change.
        known = _names.set_by_middleware
        if not known.issuperset(names) and len(known) < _MOST_NAMES:
            _names.set_by_middleware = known.union(names)
        return names

    def for_fragments(self) -> Collection[str]:
        """What counts at the request's first fragment, which a view's decorators may have set."""
        if self._for_fragments is None:
            self._for_fragments = tuple(self.now())
        return self._for_fragments

    def end_of_request(self) -> None:
        if self._at_view is None:  # middleware has answered
            self.end_of_middleware()
        values = self._values()
        if values and len(_names.left_by_views) < _MOST_NAMES:
            new = values.keys() - (self._at_view or ())
            if not new <= _names.left_by_views:
                _names.left_by_views |= new
        # A value that has been replaced may be the thread's last request. If each request kept
        # the one before it, none would ever be freed.
        for name, (value, _) in list(self._of_libraries.items()):
            if values.get(name, _MISSING) is not value:
                del self._of_libraries[name]

    def watch(
        self, present: Iterable[str], undo: ExitStack, is_replay: bool
    ) -> tuple[frozenset[str], list[str]]:
        """Gives the names that are watched, and those of them that must count as read."""
        names = _names.set_by_middleware.union(_names.watched_by_others, present)
        if is_replay:
            # It has not come through the server's own wrappers, whose variables visitors will have.
            names = names.union(context_names().values())
        return names, watch_variables(names, self.dicts, undo) if names else []
