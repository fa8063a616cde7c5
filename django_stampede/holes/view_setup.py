"""What a view sets up for its template. A hit runs holes and processors with no view before them.

So whatever the view leaves on the request is stored with the page. Where that cannot be done, as
for a thread-local, the page gets no learned holes.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from django.core.exceptions import TooManyFieldsSent
from django.http import HttpRequest
from django.utils import timezone, translation

from django_stampede.holes import arguments, changes
from django_stampede.holes.collector import is_on_any_request
from django_stampede.holes.learned import ABSENT
from django_stampede.holes.stored import CannotFill, StoredArgument
from django_stampede.hooks import private
from django_stampede.hooks.objects import unwatched
from django_stampede.visitor.inputs import is_covered
from django_stampede.visitor.watch import watch_of

# Each request has these, so a hit cannot be given the view's.
_DJANGOS_OWN = ("GET", "COOKIES", "META", "path", "path_info", "resolver_match", "user", "session")
_DJANGOS_DICTS = ("GET", "COOKIES", "META")
# A value of these types says what has happened so far, which a memo does not.
_FLAGS = (bool, int, set)


class SetsVariable(CannotFill):
    """A thread-local or a context variable was set, which a hit would not do."""


class _Attributes:
    """Those of a request at one point, apart from Django's own."""

    def __init__(self, request: HttpRequest) -> None:
        self._now = vars(request)
        self.values = self._now.copy()
        self._contents = {
            name: changes.Contents(value)
            for name, value in self.values.items()
            if changes.is_container_or_row(value) and not is_on_any_request(name)
        }

    def changed(self) -> list[str]:
        """Those that have since been set, deleted or changed in place."""
        names = self._now.keys() | self.values.keys()
        return sorted(name for name in names if not is_on_any_request(name) and self._differs(name))

    def _differs(self, name: str) -> bool:
        if self._now.get(name, ABSENT) is not self.values.get(name, ABSENT):
            return True
        return name in self._contents and self._contents[name].has_changed()


class ViewSetup:
    """Make it before the view runs. Its checks raise `CannotFill`."""

    def __init__(self, request: HttpRequest) -> None:
        self._request = request
        # Django parses it on first use. After that, a query of the view's own can be told apart.
        with unwatched(), suppress(TooManyFieldsSent):
            request.GET  # noqa: B018
        self._before_view = self._before_nodes = _Attributes(request)
        self._dicts_before = _djangos_dicts(request)
        self._thread_dicts = watch_of(request).state.dicts
        self._variables = changes.Variables(self._thread_dicts)
        self._in_template: changes.VariableContents = {}
        self._zone = timezone.get_current_timezone()
        self._language: str | None = None  # that the template is rendered in
        self._values: dict[str, StoredArgument] = {}

    def note_view(self, add_row: arguments.AddRow) -> None:
        """Call it as the template's render begins."""
        self._language = translation.get_language()
        for name in self._before_view.changed():
            self._store(name, add_row)
        self._check_djangos_own()
        self.check_variables()
        if timezone.get_current_timezone() != self._zone:
            raise CannotFill("its view activates a time zone")

    def note_processors(self) -> None:
        """Call it once they have run. A hit runs them too, so what they set is not stored."""
        self._before_nodes = _Attributes(self._request)

    def _store(self, name: str, add_row: arguments.AddRow) -> None:
        value = vars(self._request).get(name, ABSENT)
        before = self._before_view.values.get(name)
        is_memo = _is_memo(name, value)
        if not is_memo:
            with suppress(arguments.Unstorable):
                self._values[name] = arguments.encode(value, add_row)
        is_lost = before is not None and name not in self._values
        has_only_grown = is_memo and value is before
        if is_lost and not (has_only_grown or is_covered(name)):
            raise CannotFill(f"its view replaces request.{name}")

    def _check_djangos_own(self) -> None:
        before = self._before_view.values
        for name in _DJANGOS_OWN:
            if name in before and vars(self._request).get(name) is not before[name]:
                raise CannotFill(f"its view replaces request.{name}")
        dicts = _djangos_dicts(self._request)
        for name, items in self._dicts_before.items():
            if dicts[name] != items:
                raise CannotFill(f"its view changes request.{name}")

    def check_variables(self) -> None:
        names = self._variables.changed()
        if names:
            raise SetsVariable(f"it sets the thread-local or context variable {names[0]}")

    def note_end_of_template(self) -> None:
        self._in_template = changes.variable_contents(self._thread_dicts)

    def check_scopes(self) -> None:
        """Call it after the view. A library's cache stays, and a scope has been closed by now."""
        now = changes.variable_contents(self._thread_dicts)
        closed = changes.differing(self._in_template, now).intersection(self._in_template)
        if closed:
            raise SetsVariable(f"it sets the thread-local or context variable {min(closed)}")

    def check_language(self) -> None:
        """Call it after the view. A hit runs the processors in the language that is active then."""
        if translation.get_language() != self._language:
            raise CannotFill("it is rendered in another language than its response has")

    # For the stored page

    def values(self) -> dict[str, StoredArgument]:
        """The attributes that a hit puts on its request."""
        unsteady = self._before_nodes.changed()
        return {name: value for name, value in self._values.items() if name not in unsteady}

    def memos(self) -> list[str]:
        """The other attributes that were set. A hit lacks them, and may make them for itself."""
        stored = self.values()
        changed = self._before_view.changed()
        return [name for name in changed if not (name in stored or is_covered(name))]

    def unsteady(self) -> list[str]:
        """Those that the shared part has changed, so that they differ from hole to hole."""
        before = self._before_nodes.values
        changed = (name for name in self._before_nodes.changed() if name in before)
        return [name for name in changed if not (_is_memo(name, before[name]) or is_covered(name))]

    def not_for_holes_to_change(self, read: Collection[str]) -> list[str]:
        """`read` are the attributes of middleware's that the shared part has read."""
        attributes = vars(self._request)
        public = {name for name in read if not name.startswith("_")}
        new = set(self._before_nodes.changed()) - self._before_nodes.values.keys()
        flags = {name for name in new if name[0] == "_" and type(attributes[name]) in _FLAGS}
        return sorted(public.difference(self._before_view.changed()) | flags | self.values().keys())


def _is_memo(name: str, value: object) -> bool:
    """An object under a name with an underscore is taken for one, which a hit can make again."""
    return name.startswith("_") and changes.has_identity(value) and type(value) not in _FLAGS


def _djangos_dicts(request: HttpRequest) -> dict[str, dict[str, Any]]:
    """Copies, without what a CSRF token leaves there. To a watch, making them is no read."""
    attributes = vars(request)
    copies = {}
    for name in _DJANGOS_DICTS:
        if isinstance(attributes.get(name), dict):
            copies[name] = dict(dict.items(attributes[name]))
            copies[name].pop(private.CSRF_SECRET, None)
            copies[name].pop(private.CSRF_USED, None)
    return copies
