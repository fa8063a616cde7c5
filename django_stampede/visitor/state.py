"""State that is passed to the view past the request: in thread-locals and context variables.

It counts as attributes of the request, under dotted names. But libraries also keep caches and
connections in such variables, which must not cost a site its hits. So a variable counts only if
middleware has been seen to set it, or if it holds plain data that no view left there.

A read can be seen only of a variable that is known by then. So a page or fragment lists those that
were watched while it was built, and is a miss to a request that has any other.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from uuid import UUID

from django.db.models import Model
from django.http import HttpRequest

from django_stampede.hooks.variable_reads import watch_variables
from django_stampede.hooks.variables import context_names, current_values, thread_dicts
from django_stampede.visitor.inputs import is_covered

_MOST_NAMES = 256
_PLAIN = (str, int, float, bytes, UUID, Model)
_MISSING = object()


class _Names:
    """What this process has learned. The sets are replaced, never changed."""

    set_by_middleware: frozenset[str] = frozenset()
    left_by_views: frozenset[str] = frozenset()


_names = _Names()


def learn_of(names: Iterable[str]) -> None:
    """Watch these from now on, also in requests that lack them."""
    if len(_names.set_by_middleware) < _MOST_NAMES:
        _names.set_by_middleware = _names.set_by_middleware.union(names)


class RequestState:
    """Make it on the thread where the request enters."""

    __slots__ = ("_at_entry", "_at_view", "_dicts", "before_view")

    def __init__(self, request: HttpRequest) -> None:
        self._dicts = thread_dicts(vars(request).get("scope"))
        self._at_entry = current_values(self._dicts)
        self._at_view: Mapping[str, object] | None = None
        self.before_view: Mapping[str, object] = {}  # what counts of that

    def now(self) -> Mapping[str, object]:
        """The variables that count, with their values."""
        values = current_values(self._dicts)
        return values and self._counting(values)

    def _counting(self, values: Mapping[str, object]) -> dict[str, object]:
        counting = {}
        for name, value in values.items():
            is_new = value is not self._at_entry.get(name, _MISSING)
            # A wrapper around Django's handler sets its own before the request enters.
            is_plain = issubclass(type(value), _PLAIN) and name not in _names.left_by_views
            if (is_new or is_plain or name in _names.set_by_middleware) and not is_covered(name):
                counting[name] = value
        return counting

    def end_of_middleware(self) -> Mapping[str, object]:
        """What counts, where the outer layers have had their say and the view has not."""
        values = self._at_view = current_values(self._dicts)
        if values:
            values = self._counting(values)
            # A thread keeps a value for its next request, where setting it again shows no change.
            if not _names.set_by_middleware.issuperset(values):
                learn_of(values)
        self.before_view = values
        return values

    def end_of_request(self) -> None:
        if self._at_view is None:  # middleware has answered
            self.end_of_middleware()
            return
        new = current_values(self._dicts).keys() - self._at_view.keys()
        if new and len(_names.left_by_views) < _MOST_NAMES:
            _names.left_by_views |= new

    def watch(
        self, present: Iterable[str], undo: ExitStack, is_replay: bool
    ) -> tuple[frozenset[str], list[str]]:
        """Gives the names that are watched, and those of them that must count as read."""
        names = _names.set_by_middleware.union(present)
        if is_replay:
            # It has not come through the server's own wrappers, whose variables visitors will have.
            names = names.union(context_names().values())
        return names, watch_variables(names, self._dicts, undo) if names else []
