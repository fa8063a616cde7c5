"""The inside of one `{% cache_flexible %}` tag, as `caching.py` needs it."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Protocol

from django.contrib.auth.context_processors import PermWrapper
from django.http import HttpRequest
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.template import Context
from django.template.base import FilterExpression, NodeList, Token

from django_stampede.core.capture import Capture
from django_stampede.fragments.caching import Fragment, SharedOutput
from django_stampede.fragments.effects import render_noting_effects, variables_in
from django_stampede.fragments.processors import note_reads_of_processors
from django_stampede.holes.collector import (
    HoleCollector,
    collector_for_output,
    note_hole_in_place,
    render_fragment,
)
from django_stampede.holes.filling import Filling
from django_stampede.holes.rows import Rows
from django_stampede.holes.scope import Scope, request_of
from django_stampede.holes.stored import Holes, splice
from django_stampede.holes.tokens import Tokens
from django_stampede.hooks import private
from django_stampede.hooks.context import watching_processor_output
from django_stampede.hooks.objects import unwatched
from django_stampede.visitor import secrets
from django_stampede.visitor.watch import watch_of


class FragmentNode(Protocol):
    nodelist: NodeList
    vary_on: Sequence[FilterExpression]
    following: Sequence[Token]  # the rest of its template

    @property
    def line(self) -> str: ...


class TemplateBody:
    def __init__(self, node: FragmentNode, context: Context, request: HttpRequest | None) -> None:
        self._node = node
        self._context = context
        self._rows = Rows()  # those that its own render gave to holes
        self.request: HttpRequest | None = private.unwrap_drf_request(request)
        self.line = node.line

    def render_in_place(self) -> str:
        return self._render({})[0]

    def _render(self, stand_ins: dict[str, object]) -> tuple[str, str]:
        node = self._node
        return render_noting_effects(node.nodelist, self._context, node.following, stand_ins)

    def render_shared(self, capture: Capture) -> SharedOutput:
        context = self._context
        collector = HoleCollector(capture)
        # Only a template that has the request can be given tokens when it is filled.
        request = request_of(context)
        tokens = Tokens(request, collector) if request else None
        with collector, watching_processor_output(context) as looked_up:
            output, passed_out = render_fragment(lambda: self._render(self._stand_ins()))
        if request:
            note_reads_of_processors(context, request, looked_up)
        text, places = collector.markers.cut("".join(output))
        if tokens:
            text, places = tokens.cut(text, places, _token_made_earlier(context))
        self._rows = collector.rows
        holes = Holes(places)
        all_text = f"{text} {holes.dumps()}" if holes else text  # an argument may be a secret too
        return SharedOutput(
            Fragment(text, holes),
            keeps_csrf_token=bool(tokens and tokens.hides_csrf) or self._holds_token(all_text),
            keeps_nonce=bool(tokens and tokens.hides_nonce) or self._holds_nonce(all_text),
            has_hole_in_place=collector.has_hole_in_place,
            passed_out=passed_out,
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
        if not fragment.holes:
            return fragment.text
        scope = Scope.of(self._context)
        scope.rows.loaded.update(self._rows.loaded)
        filling = Filling(fragment.holes, scope)
        if filling.locations:
            collector = collector_for_output(self._context, filling.locations[0])
            if collector:
                return splice(fragment.text, filling.defer_to(collector))
            note_hole_in_place()
        return splice(fragment.text, filling.texts())


def stand_ins_for(variables: Mapping[str, Any], request: HttpRequest | None) -> dict[str, Any]:
    """Watched forms of the variables that hold a part of the request, under whatever name."""
    by_id: dict[int, Any] = watch_of(request).stand_ins() if request else {}
    found = {}
    for name, value in variables.items():
        if id(value) in by_id:
            found[name] = by_id[id(value)]
        elif type(value) is PermWrapper and id(value.user) in by_id:
            found[name] = PermWrapper(by_id[id(value.user)])
    return found


def _token_made_earlier(context: Context) -> list[str]:
    """The template makes its token once, perhaps before the fragment."""
    token = context.get("csrf_token")
    if token is None or private.is_unevaluated(token):
        return []
    with unwatched():
        text = str(token)
    return [text] if len(text) == CSRF_TOKEN_LENGTH and text.isalnum() else []
