"""Running holes for one visitor."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial

from django.db.models import Model
from django.http import HttpRequest, HttpResponseBase
from django.utils import timezone, translation
from django.utils.html import escapejs

from django_stampede.holes import arguments, calls, locating
from django_stampede.holes.collector import HoleCollector
from django_stampede.holes.node import NoCacheNode, node_at
from django_stampede.holes.rows import LazyRow, RowKey
from django_stampede.holes.scope import Scope, Surroundings
from django_stampede.holes.stored import CannotFill, Holes, NodeHole, Token
from django_stampede.holes.tokens import token_for
from django_stampede.hooks import private


class Filling:
    """Holes, with their code found. Making one runs nothing, and may raise `CannotFill`."""

    def __init__(self, holes: Holes, scope: Scope) -> None:
        self.holes = holes
        self._scope = scope
        self._templates = locating.Templates()
        self._lazy_rows: dict[RowKey, object] = {}
        self._deleted: RowKey | None = None
        self.locations: list[str] = []  # of the tags
        self._texts = [
            (offset, self._block(hole) if isinstance(hole, NodeHole) else self._token(hole))
            for offset, hole in holes.places
        ]
        self._functions = [calls.find(call.module, call.name) for call in holes.calls]
        for call in holes.calls:
            arguments.decode(["list", *call.arguments], self._lazy_row)

    @property
    def may_block(self) -> bool:
        return bool(self.locations or self._functions)

    def texts(self) -> Sequence[tuple[int, str]]:
        """Raises `CannotFill` if one of them needs a row that has been deleted."""
        try:
            return [(offset, make()) for offset, make in self._texts]
        finally:
            # A tag such as {% if %} may have swallowed the error, or raised another for it.
            if self._deleted:
                raise self._outdated(self._deleted)

    def defer_to(self, collector: HoleCollector) -> Sequence[tuple[int, str]]:
        """Like `texts`, with a marker for each block."""
        # Loaded now: once the enclosing render has ended, a deleted row cannot make a miss.
        collector.rows.loaded.update({key: self._row(key) for key in self._lazy_rows})
        locations = iter(self.locations)
        return [
            (
                at,
                collector.markers.add(hole, next(locations))
                if isinstance(hole, NodeHole)
                else make(),
            )
            for (at, hole), (_, make) in zip(self.holes.places, self._texts, strict=True)
        ]

    def call(self, request: HttpRequest, response: HttpResponseBase) -> None:
        """Raises `CannotFill` before the first call, if at all."""
        given = [arguments.decode(["list", *c.arguments], self._row) for c in self.holes.calls]
        if given:
            calls.run(request, response, list(zip(self._functions, given, strict=True)))

    def _outdated(self, key: RowKey) -> CannotFill:
        return CannotFill(f"{key.model._meta.label} {key.pk} has been deleted")

    def _row(self, key: RowKey) -> Model:
        row = self._scope.rows.get(key)
        if row is None:
            self._deleted = key
            raise self._outdated(key)
        return row

    def _lazy_row(self, key: RowKey) -> object:
        if key not in self._lazy_rows:
            self._scope.rows.expect(key)
            row = self._scope.rows.loaded.get(key)
            self._lazy_rows[key] = LazyRow(key, partial(self._row, key)) if row is None else row
        return self._lazy_rows[key]

    def _block(self, block: NodeHole) -> Callable[[], str]:
        template = self._templates.find(block.engine, block.source)
        node = node_at(template, block.ordinal)
        self.locations.append(node.location)
        values = {n: arguments.decode(v, self._lazy_row) for n, v in block.arguments.items()}
        blocks = self._templates.blocks_for(block.engine, block.inheritance)
        state = block.autoescape, block.use_l10n, block.use_tz
        around = Surroundings(template, blocks, values, block.unnamed, *state)
        return partial(self._render, node, around, block)

    def _render(self, node: NoCacheNode, around: Surroundings, block: NodeHole) -> str:
        self._scope.processed(around.template.engine)  # in the request's own language
        zone = arguments.decode(block.zone, self._row)
        has_own_language = block.language != translation.get_language()
        has_own_zone = zone is not timezone.get_current_timezone()
        if not (has_own_language or has_own_zone):
            return node.render_inside(self._scope, around)
        with ExitStack() as stack:
            if has_own_language:
                stack.enter_context(translation.override(block.language))
            if has_own_zone:
                stack.enter_context(timezone.override(zone))
            return node.render_inside(self._scope, around)

    def _token(self, kind: Token) -> Callable[[], str]:
        request = self._scope.request
        if request is None:
            raise CannotFill("there is no request to take a token from")
        if kind == "csrf":
            return lambda: self._csrf_token
        nonce = private.lazy_nonce(request)
        if nonce is None:
            raise CannotFill("the request has no CSP nonce")
        return lambda: escapejs(str(nonce)) if kind == "nonce-js" else str(nonce)

    @cached_property
    def _csrf_token(self) -> str:
        return token_for(self._scope.request)  # type: ignore[arg-type]
