"""The inside of one `{% cache_flexible %}` tag, as `caching.py` needs it."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any, Protocol

from django.contrib.auth.context_processors import PermWrapper
from django.http import HttpRequest
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.template import Context
from django.template.base import FilterExpression, NodeList

from django_stampede.core.capture import Capture, capturing, current_tracer
from django_stampede.fragments.caching import Fragment, SharedOutput
from django_stampede.fragments.effects import (
    export,
    render_noting_effects,
    resolved,
    used_export,
    variables_in,
)
from django_stampede.fragments.processors import note_reads_of_processors, remember_what_they_gave
from django_stampede.holes import giving_up
from django_stampede.holes.collector import (
    HoleCollector,
    collector_for_output,
    note_hole_in_place,
    render_fragment,
)
from django_stampede.holes.filling import Filling
from django_stampede.holes.scope import Scope, request_of
from django_stampede.holes.stored import CannotFill, splice
from django_stampede.holes.tokens import Tokens
from django_stampede.hooks import private
from django_stampede.hooks.context import watching_processor_output
from django_stampede.hooks.objects import unwatched
from django_stampede.hooks.request import watched_drf_request
from django_stampede.keying import dotted_name
from django_stampede.visitor import secrets
from django_stampede.visitor.reasons import REASONS, Finding
from django_stampede.visitor.watch import watch_of


class FragmentNode(Protocol):
    name: str
    nodelist: NodeList
    vary_on: Sequence[FilterExpression]

    @property
    def line(self) -> str: ...


class TemplateBody:
    def __init__(self, node: FragmentNode, context: Context, request: HttpRequest | None) -> None:
        self._node = node
        self._context = context
        self._assigned: Mapping[str, object] = {}  # the variables that its own render set
        self.request: HttpRequest | None = private.unwrap_drf_request(request)
        self.line = node.line
        if self.request:
            remember_what_they_gave(context, self.request)

    def render_in_place(self) -> str:
        effects = render_noting_effects(self._node.nodelist, self._context, {})
        for name, value in effects.assigned.items():
            self._context[name] = resolved(value)
        return effects.text

    def render_shared(self, capture: Capture) -> SharedOutput:
        context = self._context
        stand_ins = self._stand_ins()
        collector = HoleCollector(capture)
        # Only a template that has the request can be given tokens when it is filled.
        request = request_of(context)
        tokens = Tokens(request, collector) if request else None
        with collector, watching_processor_output(context) as looked_up:
            collector.begin_fragment(context, stand_ins)
            effects = render_fragment(
                lambda: render_noting_effects(self._node.nodelist, context, stand_ins)
            )
        if request:
            note_reads_of_processors(context, request, looked_up)
        text, places = collector.markers.cut("".join(effects.text))
        if tokens:
            text, places = tokens.cut(text, places, _token_made_earlier(context))
        self._assigned = effects.assigned
        exports = [name for name in effects.assigned if isinstance(name, str)]
        holes = collector.finish(places)._replace(exports=exports)
        all_text = f"{text} {holes.dumps()}" if holes else text  # an argument may be a secret too
        return SharedOutput(
            Fragment(text, holes),
            keeps_csrf_token=bool(tokens and tokens.hides_csrf) or self._holds_token(all_text),
            keeps_nonce=bool(tokens and tokens.hides_nonce) or self._holds_nonce(all_text),
            has_hole_in_place=collector.has_hole_in_place,
            passed_out=effects.passed_out or used_export(self.line, exports),
            unfillable=collector.unfillable,
        )

    def _stand_ins(self) -> dict[str, object]:
        return stand_ins_for(variables_in(self._context), self.request)

    def _holds_token(self, text: str) -> bool:
        is_own = self.request is not None and secrets.holds_csrf_token(text, self.request)
        return is_own or self._holds_given(text, "csrf_token")

    def _holds_nonce(self, text: str) -> bool:
        is_own = self.request is not None and secrets.holds_nonce(text, self.request)
        return is_own or self._holds_given(text, "csp_nonce")

    def _holds_given(self, text: str, variable: str) -> bool:
        """An inclusion tag's context may have been handed a secret without the request."""
        has_request = getattr(self._context, "request", None) is not None
        return not has_request and secrets.holds_given(text, self._context.get(variable))

    def vary_values(self) -> Sequence[object]:
        context = copy(self._context)
        context.push(self._stand_ins())
        return [expression.resolve(context) for expression in self._node.vary_on]

    def fill(self, fragment: Fragment) -> str:
        holes = fragment.holes
        if not holes:
            return fragment.text
        is_export_used = used_export(self.line, holes.exports)
        if is_export_used and not holes.own:
            raise CannotFill("the page uses a variable that it sets")
        try:
            text = self._with_holes(fragment) if holes.places else fragment.text
        except CannotFill:
            if not holes.own:
                raise
            return self.render_in_place()
        if is_export_used:
            for name, value in self._assigned.items():
                self._context[name] = resolved(value)
        elif holes.exports:
            if not holes.own:
                self._variables_before = variables_in(self._context)
            export(self._context, self.line, holes.exports, partial(self._export, bool(holes.own)))
        return text

    def _export(self, is_own_render: bool, name: str) -> object:
        """The value of a variable that it sets, now that something looks that up."""
        tracer = current_tracer()
        if tracer:
            finding = Finding(REASONS["passes-out"], giving_up.variable(name))
            tracer.note_fragment(self._node.name, Capture("block"), [finding])
        return (self._assigned if is_own_render else self._rendered_variables).get(name)

    def _with_holes(self, fragment: Fragment) -> str:
        filling = Filling(fragment.holes, Scope.of(self._context), self._context)
        if not filling.locations:
            return splice(fragment.text, filling.texts())
        collector = collector_for_output(self._context, filling.locations[0])
        if collector is None:
            note_hole_in_place()
            return splice(fragment.text, filling.texts())
        markers_before = len(collector.markers)
        try:
            return splice(fragment.text, filling.texts(collector))
        except CannotFill:
            collector.markers.forget_after(markers_before)
            raise

    @cached_property
    def _rendered_variables(self) -> Mapping[str, object]:
        """After a hit, render for the variables alone. The text and the holes are dropped."""
        context = copy(self._context)
        context.dicts = [self._variables_before]
        with capturing(Capture("build")) as capture, HoleCollector(capture):
            effects = render_fragment(
                lambda: render_noting_effects(self._node.nodelist, context, {})
            )
        return effects.assigned


def stand_ins_for(variables: Mapping[str, Any], request: HttpRequest | None) -> dict[str, Any]:
    """Watched forms of the variables that hold a part of the request, under whatever name."""
    by_id: dict[int, Any] = watch_of(request).stand_ins() if request else {}
    found = {}
    for name, value in variables.items():
        if id(value) in by_id:
            found[name] = by_id[id(value)]
        elif type(value) is PermWrapper and id(value.user) in by_id:
            found[name] = PermWrapper(by_id[id(value.user)])
        elif name == "request" and dotted_name(type(value)) == "rest_framework.request.Request":
            found[name] = watched_drf_request(value)
    return found


def _token_made_earlier(context: Context) -> list[str]:
    """The template makes its token once, perhaps before the fragment."""
    token = context.get("csrf_token")
    if token is None or private.is_unevaluated(token):
        return []
    with unwatched():
        text = str(token)
    return [text] if len(text) == CSRF_TOKEN_LENGTH and text.isalnum() else []
