"""The inside of one `{% cache_flexible %}` tag in a Jinja2 template, as `caching.py` needs it."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from django.contrib.auth.context_processors import PermWrapper
from django.http import HttpRequest
from django.template import engines
from django.utils.functional import Promise
from jinja2 import Undefined
from jinja2.environment import TemplateModule
from jinja2.runtime import Context, Macro

from django_stampede.core.capture import Capture
from django_stampede.fragments.body import stand_ins_for
from django_stampede.fragments.caching import Fragment, SharedOutput
from django_stampede.fragments.effects import sizes_in
from django_stampede.fragments.processors import note_reads_behind
from django_stampede.holes.collector import HoleCollector, note_hole_in_place
from django_stampede.holes.filling import Filling
from django_stampede.holes.scope import Scope
from django_stampede.holes.stored import Holes, splice
from django_stampede.holes.tokens import Tokens
from django_stampede.hooks import private
from django_stampede.hooks.context import LookUps
from django_stampede.visitor import secrets
from django_stampede.visitor.inputs import PROCESSORS_GAVE


class CompiledBlock(NamedTuple):
    """What the extension made of the tag's inside."""

    # It takes a function to give the vary values to, or None to render, and then the variables.
    call: Callable[..., Any]
    variables: dict[str, Any]  # those that it names
    line: str
    uses_other_templates: bool
    namespace_set: str  # an outer namespace() that it assigns to


class JinjaBody:
    def __init__(self, block: CompiledBlock, context: Context, request: HttpRequest | None) -> None:
        self._block = block
        self._context = context
        self.request: HttpRequest | None = private.unwrap_drf_request(request)
        self.line = block.line
        if self.request and self._processors():
            vars(self.request)[PROCESSORS_GAVE] = frozenset(context.parent)

    def render_in_place(self) -> str:
        return str(self._block.call(None, *self._block.variables.values()))

    def render_shared(self, capture: Capture) -> SharedOutput:
        request = self.request
        variables = self._block.variables
        collector = HoleCollector(capture)
        tokens = Tokens(request, collector) if request else None
        sizes = sizes_in(variables)
        with collector:
            self._read_what_cannot_be_watched()
            output = str(self._block.call(None, *self._watched_variables()))
        if request:
            note_reads_behind(self._processors(), self._context.parent, request, self._looked_up())
        text, places = collector.markers.cut(output)
        if tokens:
            text, places = tokens.cut(text, places)
        changed = [name for name, size in sizes_in(variables).items() if size != sizes[name]]
        passed_out = self._block.namespace_set or next(iter(changed), "")

        # With no request, no hole can be made of a token.
        keeps_token = tokens.hides_csrf if tokens else bool(collector.csrf_tokens)
        keeps_nonce = bool(tokens and tokens.hides_nonce)
        if request:
            keeps_token |= secrets.holds_csrf_token(text, request)
            keeps_nonce |= secrets.holds_nonce(text, request)
        return SharedOutput(
            Fragment(text, Holes(places)),
            keeps_csrf_token=keeps_token or self._holds_given(text, "csrf_token"),
            keeps_nonce=keeps_nonce or self._holds_given(text, "csp_nonce"),
            has_hole_in_place=collector.has_hole_in_place,
            passed_out=passed_out and f"the variable {passed_out!r}",
        )

    def _watched_variables(self) -> list[object]:
        variables = self._block.variables
        return list((variables | stand_ins_for(variables, self.request)).values())

    def _sees_all_variables(self) -> bool:
        block = self._block
        return block.uses_other_templates or any(map(_sees_context, block.variables.values()))

    def _processors(self) -> Sequence[Callable[[HttpRequest], Any]]:
        """The context processors of the Django backend that this environment belongs to."""
        for backend in engines.all():
            if getattr(backend, "env", None) is self._context.environment:
                return getattr(backend, "template_context_processors", ())
        return ()

    def _looked_up(self) -> LookUps:
        variables = self._block.variables
        missing = {name for name in variables if issubclass(type(variables[name]), Undefined)}
        found = set(self._context.parent) if self._sees_all_variables() else set()
        return LookUps(found | (variables.keys() - missing), missing)

    def _read_what_cannot_be_watched(self) -> None:
        """An included template or a macro finds its variables by itself, past our watched forms.

        So count each variable that holds a loaded user or the headers as read. A lazy user needs no
        watched form, and is not among them.
        """
        if not self._sees_all_variables():
            return
        for stand_in in stand_ins_for(self._context.get_all(), self.request).values():
            if issubclass(type(stand_in), Mapping):
                list(stand_in)
            else:
                getattr(stand_in.user if type(stand_in) is PermWrapper else stand_in, "pk", None)

    def _holds_given(self, text: str, variable: str) -> bool:
        """A template may have been handed a secret without the request."""
        given = self._context.get(variable)
        # Django's own csrf_token would make a new token each time it is looked at.
        return not issubclass(type(given), Promise | Undefined) and secrets.holds_given(text, given)

    def vary_values(self) -> Sequence[object]:
        found: list[object] = []
        self._block.call(lambda *values: found.extend(values), *self._watched_variables())
        return ["" if issubclass(type(value), Undefined) else value for value in found]

    def fill(self, fragment: Fragment) -> str:
        if not fragment.holes:
            return fragment.text
        filling = Filling(fragment.holes, Scope(self.request))
        if filling.locations:  # a Django template stored it under the same name
            note_hole_in_place()
        return splice(fragment.text, filling.texts())


def _sees_context(value: object) -> bool:
    kind = type(value)  # isinstance() would evaluate a lazy object
    if issubclass(kind, Macro | TemplateModule):
        return True
    return kind is FunctionType and hasattr(value, "jinja_pass_arg")
