"""The context processors of a render that the learner follows.

One that reads the visitor as it runs is *eager*. A render that defers skips it, and each hit runs
it. The others run in both, so neither may change an object of theirs that the other uses. A plain
value that both use is stored, since the processor may give another each time.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NoReturn

from django_stampede.holes import arguments, changes
from django_stampede.holes.facts import Fact, Facts
from django_stampede.holes.personal import FROM_PROCESSORS, PersonalVariables, Withheld
from django_stampede.holes.scope import Layer
from django_stampede.holes.stored import StoredArgument


class Processors:
    """Each is known by its dotted name. `stop` is called where a withheld variable is used."""

    def __init__(
        self, known: Facts, personal: PersonalVariables, stop: Callable[[], NoReturn]
    ) -> None:
        self._known = known
        self._personal = personal
        self._stop = stop
        self._states: dict[str, object] = {}  # of their variables, as they were given
        self._plain: dict[str, object] = {}  # those of their variables that have no state
        self.skipped: list[str] = []
        self.changed: set[str] = set()  # the variables whose values the shared part has changed

    def is_eager(self, processor: str) -> bool:
        return bool(self._known.about("eager", processor))

    def skip(self, processor: str) -> Layer:
        """What stands in for its output."""
        names = self._known.about("gives", processor)
        self.skipped.append(processor)
        self._personal.add_from_processor(names)
        return self._withheld(names)

    def note_eager(self, processor: str, output: Mapping[str, object]) -> list[Fact]:
        self._personal.add_from_processor([*self._known.about("gives", processor), *output])
        return [Fact("eager", processor), *(Fact("gives", processor, name) for name in output)]

    def note_shared(self, processor: str, output: Mapping[str, object]) -> None:
        if processor.startswith("django."):
            return
        for name, value in output.items():
            if changes.can_change(value):
                self._states[name] = changes.state_of(value)
            elif not changes.has_identity(value):
                self._plain[name] = value

    def begin(self, processed: Layer, *, defers: bool) -> None:
        """They have all run, and `processed` is their layer of the context."""
        self._personal.processed = processed
        kept_for_holes = [name for name in self._known.about("gives", "") if name in processed]
        self._personal.add_from_processor(kept_for_holes)
        if defers:
            processed.update(self._withheld(kept_for_holes))
            processed[FROM_PROCESSORS] = True

    def end(self) -> None:
        for name, state in self._states.items():
            value = self._personal.processed.get(name)
            if type(value) is not Withheld and changes.state_of(value) != state:
                self.changed.add(name)

    def shared_objects(self, looked_up: set[str]) -> list[str]:
        """The variables that the shared part has used, and that a hole could change."""
        return sorted((looked_up & self._states.keys()) - self.changed)

    def shared_values(self, used_by_both: set[str]) -> dict[str, StoredArgument]:
        """Such as a random id, which a label in the shared part and a field in a hole both show."""
        values = {}
        for name in sorted(used_by_both & self._plain.keys()):
            with suppress(arguments.Unstorable):
                if self._personal.processed.get(name) is self._plain[name]:
                    values[name] = arguments.encode(self._plain[name], arguments.no_row)
        return values

    def _withheld(self, names: Collection[str]) -> Layer:
        return {name: Withheld(("processor", name), self._stop) for name in names}
