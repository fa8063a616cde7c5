"""Running an entry's holes for one visitor."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import tzinfo
from functools import cached_property, partial
from typing import Any

import django
from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.template import Context, Node
from django.utils import timezone, translation
from django.utils.html import escapejs

from django_stampede.holes import arguments, calls, changes, giving_up, locating
from django_stampede.holes.collector import HoleCollector, need_unmet_by
from django_stampede.holes.facts import Fact
from django_stampede.holes.giving_up import Attempt, Placeholder
from django_stampede.holes.learned import LearnedFilling
from django_stampede.holes.node import node_at
from django_stampede.holes.outline import Numbering, location_of
from django_stampede.holes.rows import HoleRows
from django_stampede.holes.scope import (
    Layer,
    Scope,
    Surroundings,
    UnstoredLayer,
    placeholders_for,
    render_in,
    root_of,
)
from django_stampede.holes.stored import CannotFill, Holes, KnownText, NodeHole, Token
from django_stampede.holes.tokens import token_for
from django_stampede.hooks import private

# Gives a hole's text. With a collector, a tag's text is its marker in the render around.
_MakeText = Callable[[HoleCollector | None], str]
_ABSENT = object()
_NO_CHANGE = nullcontext()
_LOOPS_HAVE_LENGTH = django.VERSION >= (6, 0)


class Filling:
    """Holes, with their code found. Making one runs nothing, and may raise `CannotFill`."""

    def __init__(self, holes: Holes, scope: Scope, context: Context | None = None) -> None:
        """For a fragment, `context` is the one around it."""
        self.holes = holes
        self._scope = scope
        self._context = context
        self._templates = locating.Templates()
        self._rows = HoleRows(holes, scope.rows)
        # Tags keep their state in these, by the numbers of `NodeHole.state` and `loops`.
        self._root: Layer = root_of(context) if context else {}
        self._states: dict[int, Layer] = {0: context.render_context.dicts[-1]} if context else {}
        self._usual_locale: object = None  # a hole's, once it has proved to be the request's
        self.locations: list[str] = []  # of the tags
        self._texts = [(offset, self._maker_of(hole)) for offset, hole in holes.places]
        self._functions = [calls.find(call.module, call.name) for call in holes.calls]
        for call in holes.calls:
            arguments.decode(["list", *call.arguments], self._rows.lazy)  # to load them together
        self._learned: LearnedFilling | None = None
        if self.may_block:
            self._attempt = Attempt(scope.request, self._rows)
            if holes.learned:
                self._learned = LearnedFilling(holes.learned, scope, self._rows, self._attempt)
            unmet = "" if holes.own else need_unmet_by(holes, self.locations)
            if unmet:
                raise CannotFill(unmet)

    @property
    def may_block(self) -> bool:
        return bool(self.locations or self._functions or self.holes.learned)

    @property
    def facts(self) -> Collection[Fact]:
        """What a hit that was given up has shown of its learned holes."""
        return self._learned.facts if self._learned else ()

    def texts(self, collector: HoleCollector | None = None) -> Sequence[tuple[int, str]]:
        """Each hole's offset and text. Raises `CannotFill` if the hit has to be given up.

        With a collector, the tags are handed on to it, and their texts are its markers.
        """
        if not (self.locations or self._learned):
            return [(offset, make(None)) for offset, make in self._texts]
        with self._attempt, self._learned.running() if self._learned else _NO_CHANGE:
            if self.holes.request_attributes and not self.holes.own:
                with self._request_without_view():
                    return [(offset, make(collector)) for offset, make in self._texts]
            return [(offset, make(collector)) for offset, make in self._texts]

    def call(self, request: HttpRequest, response: HttpResponseBase) -> None:
        """Make the `on_each_visit` calls. A deleted row gives up the hit before the first."""
        if not self._functions:
            return
        with self._attempt, self._request_without_view():
            ready = []
            for call, function in zip(self.holes.calls, self._functions, strict=True):
                args = arguments.decode(["list", *call.arguments], self._rows.loaded)
                ready.append(partial(self._call, call.location, function, request, response, *args))
            calls.run(request, ready)

    def _call(self, location: str, function: calls.Function, *args: object) -> None:
        self._attempt.location = location
        self._attempt.on_need = None
        calls.blocking(function)(*args)

    @contextmanager
    def _request_without_view(self) -> Iterator[None]:
        """Within the block, the request has placeholders for what the view would have set on it."""
        names = () if self.holes.own else self.holes.request_attributes
        attributes = vars(self._scope.request)
        before = {name: attributes.get(name, _ABSENT) for name in names}
        # Some of them are the context processors' work, and those do run on a hit.
        for _, hole in self.holes.places if names else ():
            if isinstance(hole, NodeHole):
                self._scope.processed(self._templates.find(hole.engine, hole.source).engine)
        for name, value in before.items():
            if attributes.get(name, _ABSENT) is value:
                attributes[name] = Placeholder(giving_up.attribute("request", name))
        try:
            yield
        finally:
            for name, value in before.items():
                if arguments.is_placeholder(attributes.get(name)):
                    del attributes[name]
                    if value is not _ABSENT:
                        attributes[name] = value

    def _maker_of(self, hole: NodeHole | Token | KnownText) -> _MakeText:
        if isinstance(hole, KnownText):
            return lambda collector: hole.text
        return self._tag(hole) if isinstance(hole, NodeHole) else self._token(hole)

    # Tags

    def _tag(self, hole: NodeHole) -> _MakeText:
        template = self._templates.find(hole.engine, hole.source)
        node: Node
        if hole.learned:
            node = Numbering.of(template).node_at(hole.ordinal)
        else:
            node = node_at(template, hole.ordinal)
        self.locations.append(location_of(node))
        lazy_row = self._rows.lazy
        values = {name: arguments.decode(each, lazy_row) for name, each in hole.arguments.items()}
        blocks = self._templates.blocks_for(hole.engine, hole.inheritance)
        return partial(self._run_tag, hole, self.locations[-1], node, template, blocks, values)

    def _run_tag(
        self,
        hole: NodeHole,
        location: str,
        node: Any,
        template: Any,
        blocks: locating.BlockState,
        values: dict[str, object],
        collector: HoleCollector | None,
    ) -> str:
        scope = self._scope
        self._attempt.location = location
        self._attempt.on_need = None
        self._attempt.unstored = hole.unstored
        processed = scope.processed(template.engine)  # in the request's own language
        with self._locale_of(hole):
            if hole.outer_arguments and self._context:
                values |= node.resolve(hole.outer_arguments, self._context, scope)
            state = {} if hole.state is None else self._states.setdefault(hole.state, {})
            around = Surroundings(
                template, blocks, values, self._layers_of(hole), (self._root, state),
                hole.autoescape, hole.use_l10n, hole.use_tz,
            )  # fmt: skip
            if hole.learned and self._learned:
                return self._learned.render(hole.learned, node, around)
            if collector:
                marker: str = node.defer(hole, around, scope, collector, hole.outer_arguments or ())
                return marker
            text = render_in(scope, around, node.nodelist)
        # A page's {% render_block %} has long been rendered. A fragment's is still to come.
        if "sekizai" in sys.modules and not self._context and processed.get(sekizai_variable()):
            giving_up.give_up_for(giving_up.SEKIZAI)
        if not self._context and changes.has_component(text):
            giving_up.give_up_for(giving_up.COMPONENTS)
        return text

    def _locale_of(self, hole: NodeHole) -> AbstractContextManager[None]:
        if self._usual_locale == (hole.language, hole.zone):  # asking Django is slow
            return _NO_CHANGE
        zone = arguments.decode(hole.zone, arguments.no_row)
        if (
            hole.language != translation.get_language()
            or zone is not timezone.get_current_timezone()
        ):
            return _in_locale(hole.language, zone)
        self._usual_locale = hole.language, hole.zone
        return _NO_CHANGE

    def _layers_of(self, hole: NodeHole) -> list[Layer]:
        outer = self._context if hole.outer_arguments is not None else None
        layers = list(outer.dicts) if outer else []
        if hole.unstored:
            layers.append(UnstoredLayer(hole.live_variables or placeholders_for(hole.unstored)))
        if hole.loops:
            loop = outer.get("forloop", {}) if outer else {}
            for number, before, after in hole.loops:
                parent = loop
                loop = self._states.setdefault(number, {})  # {% ifchanged %} keeps its state here
                loop.update(
                    parentloop=parent, counter0=before, counter=before + 1, revcounter0=after,
                    revcounter=after + 1, first=before == 0, last=after == 0,
                )  # fmt: skip
                if _LOOPS_HAVE_LENGTH:
                    loop["length"] = before + after + 1
            layers.append({"forloop": loop})
        return layers

    # Tokens

    def _token(self, kind: Token) -> _MakeText:
        request = self._scope.request
        if request is None:
            raise CannotFill("there is no request to take a token from")
        if kind == "csrf":
            return lambda collector: self._csrf_token
        nonce = private.lazy_nonce(request)
        if nonce is None:
            raise CannotFill("the request has no CSP nonce")
        return lambda collector: escapejs(str(nonce)) if kind == "nonce-js" else str(nonce)

    @cached_property
    def _csrf_token(self) -> str:
        return token_for(self._scope.request)  # type: ignore[arg-type]


@contextmanager
def _in_locale(language: str | None, zone: tzinfo) -> Iterator[None]:
    with translation.override(language), timezone.override(zone):
        yield


def sekizai_variable() -> str:
    return getattr(settings, "SEKIZAI_VARNAME", "SEKIZAI_CONTENT_HOLDER")
