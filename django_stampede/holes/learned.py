"""Learned holes on a hit. Nobody wrote them as holes, so each must do just what it would in place.

It sees exactly the variables that it would see there, and passes on those that it sets. Where it
does anything else that the shared text could have depended on, the hit is given up, and the facts
for the next render say why.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import tzinfo
from functools import partial
from typing import Any

from django.db.models import Model
from django.template import Engine, Node
from django.template.base import NodeList
from django.utils import timezone, translation

from django_stampede.holes import arguments, changes, giving_up, locating
from django_stampede.holes.facts import Fact
from django_stampede.holes.giving_up import Attempt, Placeholder
from django_stampede.holes.rows import HoleRows
from django_stampede.holes.scope import Layer, Scope, Surroundings, context_for, render_with
from django_stampede.holes.stored import CannotFill, LearnedHole, LearnedPage
from django_stampede.hooks import instances, private
from django_stampede.hooks.variables import thread_dicts

ABSENT: Any = object()
_CHANGE = "to change what the rest of the page sees"


def name_of(processor: object) -> str:
    named: Any = processor if hasattr(processor, "__qualname__") else type(processor)
    return f"{named.__module__}.{named.__qualname__}"


def layer_with(layers: Sequence[Any], name: object) -> Layer | None:
    """The one in which a look-up would find the name. To a watch, this is no look-up."""
    for layer in reversed(layers):
        if dict.__contains__(layer, name) if isinstance(layer, dict) else name in layer:
            return layer  # type: ignore[no-any-return]
    return None


def peek(layers: Sequence[Any], name: object) -> Any:
    """The value in that layer, unless it is no dict. Each look-up of each miss comes here."""
    for layer in reversed(layers):
        if not isinstance(layer, dict):
            if name in layer:
                break
        elif dict.__contains__(layer, name):
            return dict.__getitem__(layer, name)
    return ABSENT


class LearnedFilling:
    """The learned holes of one response."""

    def __init__(self, page: LearnedPage, scope: Scope, rows: HoleRows, attempt: Attempt) -> None:
        self.facts: set[Fact] = set()  # why the hit was given up
        self._page = page
        self._scope = scope
        self._rows = rows
        self._attempt = attempt
        self._attributes = vars(scope.request)
        self._processed: Mapping[str, object] = {}
        self._exports: dict[tuple[int, str], object] = {}  # by the hole's number, and the name
        self._missing: set[str] = set()  # attributes that the request was asked for, and lacked
        self._blamed = Fact("never", page.name, page.name)  # for what happens now
        self._loaded: dict[int, tuple[Model, dict[str, object], Fact]] = {}
        rows.on_load = self._note_row

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around all of the response's holes."""
        page = self._page
        attributes = self._attributes
        self._attempt.on_need = lambda need: self.facts.add(self._blamed)
        restored = {
            name: arguments.decode(value, self._rows.lazy)
            for name, value in page.request_values.items()
        }
        locale = _active_locale()
        variables = changes.Variables(thread_dicts())
        attributes.update(restored)
        undo = page.request_memos and instances.note_missing(self._scope.request, self._missing)
        try:
            self._read = [attributes.get(name) for name in page.attributes_read]
            contents = [changes.Contents(each) for each in self._read if changes.has_identity(each)]
            processed = self._run_processors(locating.engine_named(page.engine))
            if page.skipped and variables.changed(with_objects=True):
                self._give_up(Fact("never", page.name, page.name))
            states = {name: changes.state_of(processed.get(name)) for name in page.shared_objects}
            yield
            for name, state in states.items():
                if changes.state_of(processed.get(name)) != state:
                    self._give_up(Fact("gives", "", name))
            for row, values, blamed in self._loaded.values():
                if changes.has_changed(row, values):
                    self._give_up(blamed)
            has_changed_thread = _active_locale() != locale or variables.changed()
            if has_changed_thread or any(each.has_changed() for each in contents):
                self._give_up(Fact("never", page.name, page.name))
        except BaseException as error:
            _activate_locale(locale)  # the view is about to run
            if isinstance(error, Exception) and self._attempt.signal is None:
                giving_up.give_up(CannotFill(f"a hole raised {error!r}"))  # the view may catch it
            raise
        finally:
            if undo:
                undo()

    def _run_processors(self, engine: Engine) -> Mapping[str, object]:
        page = self._page
        processed = self._scope.processed(engine)
        for processor, output in self._scope.outputs if page.skipped else ():
            # It may give this visitor a variable that the shared part has done without.
            surprises = [name for name in output if name in page.looked_up]
            if surprises and name_of(processor) in page.skipped:
                self._give_up(*(Fact("gives", name_of(processor), name) for name in surprises))
        self._check_request()
        replaced = {name: Placeholder(giving_up.variable(name)) for name in page.withheld}
        for name, value in page.shared_values.items():
            replaced[name] = arguments.decode(value, arguments.no_row)
        self._processed = {**processed, **replaced} if replaced else processed
        return processed

    def _give_up(self, *facts: Fact) -> None:
        self.facts.update(facts)
        self._attempt.on_need = lambda need: None
        giving_up.give_up_for(_CHANGE)

    def _note_row(self, row: Model) -> None:
        if id(row) not in self._loaded:
            self._loaded[id(row)] = row, vars(row).copy(), self._blamed

    def _check_request(self) -> None:
        attributes = self._attributes
        # What finds a memo missing goes on to make it. Anything else needed the view to set it.
        for name in self._missing.intersection(self._page.request_memos):
            if name not in attributes:
                self._give_up(self._blamed)
        for name, value in zip(self._page.attributes_read, self._read, strict=True):
            if attributes.get(name) is not value:
                self._give_up(self._blamed)

    def render(self, hole: LearnedHole, node: Node, around: Surroundings) -> str:
        self._blamed = never = Fact("never", hole.node, self._page.name)
        self._attempt.on_need = partial(self._note_need, hole)
        context = context_for(self._scope, around)
        if hole.sees_processors:
            private.processor_output(context).update(self._processed)  # type: ignore[union-attr]
        given = dict(around.arguments)
        for name, (kind, *parts) in hole.references.items():
            value = self._REFERENCES[kind](self, *parts)
            if value is not ABSENT:
                given[name] = value
        assigned: Layer = {}
        outer = [*context.dicts[1:], given]
        context.dicts += given, assigned
        layers = context.dicts.copy()
        copies = [dict.copy(layer) for layer in outer]
        containers = [value for value in around.arguments.values() if changes.can_change(value)]
        state = changes.state_of(containers) if containers else None

        text = render_with(context, around, NodeList([node]))

        is_unchanged = (
            len(context.dicts) == len(layers)
            and all(map(_has_same_values, outer, copies))
            and (not containers or changes.state_of(containers) == state)
            and not changes.holds_shared_state(around.render_state)
            and not self._has_run_stateful_tag(around)
            and not changes.has_component(text)
        )
        if not is_unchanged:
            self._give_up(never)
        self._check_request()
        if around.blocks.current is not None:
            del assigned["block"]
        surprises = [name for name in assigned if name not in hole.exports]
        if surprises:
            is_plain = all(type(name) is str for name in surprises)
            self._give_up(*(Fact("sets", hole.node, n) for n in surprises) if is_plain else [never])
        for name in hole.exports:
            self._exports[hole.number, name] = peek(layers, name)
        return text

    def _has_run_stateful_tag(self, around: Surroundings) -> bool:
        """One that the shared part ran too, as through `{{ block.super }}` or an include."""
        shared = self._page.stateful_tags
        if not shared:
            return False
        loops = [layer["forloop"] for layer in around.layers if type(layer) is dict]
        return not changes.tags_with_state_in([*around.render_state, *loops]).isdisjoint(shared)

    def _note_need(self, hole: LearnedHole, need: str) -> None:
        for name in self._page.withheld:
            if need == giving_up.variable(name):
                self.facts.add(Fact("gives", "", name))
                return
        names = [name for name in self._attempt.unstored if need == giving_up.variable(name)]
        self.facts.add(Fact("needs", hole.node, names[0]) if names else self._blamed)

    def _from_processor(self, name: str) -> object:
        return self._processed.get(name, ABSENT)

    def _from_request(self, attribute: str) -> object:
        if attribute and attribute not in self._attributes:
            self._give_up(self._blamed)
        return self._attributes[attribute] if attribute else self._scope.request

    def _from_hole(self, number: int, name: str) -> object:
        return self._exports[number, name]

    _REFERENCES: Mapping[str, Callable[..., object]] = {
        "processor": _from_processor,
        "request": _from_request,
        "hole": _from_hole,
    }


def _active_locale() -> tuple[str | None, tzinfo]:
    return translation.get_language(), timezone.get_current_timezone()


def _activate_locale(locale: tuple[str | None, tzinfo]) -> None:
    language, zone = locale
    if language and language != translation.get_language():
        translation.activate(language)
    if zone != timezone.get_current_timezone():
        timezone.activate(zone)


def _has_same_values(layer: Layer, copy: Layer) -> bool:
    now = dict.items(layer)
    return len(now) == len(copy) and all(copy.get(name, ABSENT) is value for name, value in now)
