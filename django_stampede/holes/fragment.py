"""Holes in a fragment: taking them out of its render, and putting them back for each reader."""

from collections.abc import Callable
from typing import NamedTuple

from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.template import Context

from django_stampede.holes.callstack import render_fragment
from django_stampede.holes.filling import Filling
from django_stampede.holes.recording import (
    Recording,
    note_block_in_place,
    recording_for_output,
)
from django_stampede.holes.rows import Rows
from django_stampede.holes.scope import Scope, request_of
from django_stampede.holes.stored import Holes, Outdated, splice
from django_stampede.holes.tokens import Tokens
from django_stampede.hooks import private
from django_stampede.pages.config import site_settings

FORMAT = 2


class Fragment(NamedTuple):
    """A fragment's output, without its holes."""

    text: str
    holes: Holes = Holes()
    is_personal: bool = False
    rows: Rows | None = None  # those of its own render

    @property
    def all_text(self) -> str:
        """With the holes' arguments, which could hold a secret too."""
        return f"{self.text} {self.holes.dumps()}" if self.holes else self.text

    def to_stored(self) -> object:
        return [FORMAT, self.text, self.holes.dumps()] if self.holes else self.text

    @classmethod
    def from_stored(cls, value: object) -> "Fragment":
        match value:
            case str():
                return cls(value)
            case [version, str(text), str(holes)] if version == FORMAT:
                return cls(text, Holes.loads(holes))
        raise Outdated("it is no fragment")


def record(context: Context, render: Callable[[], str]) -> Fragment:
    request, recording = request_of(context), Recording()
    tokens = Tokens(request, recording) if request and site_settings().auto_holes else None
    with recording:
        output = "".join(render_fragment(render))
    text, places = recording.markers.cut(output)
    if tokens:
        text, places = tokens.cut(text, places, _token_in(context))
    hides_a_token = bool(tokens and (tokens.hides_csrf or tokens.hides_nonce))
    is_personal = recording.has_block_in_place or hides_a_token
    return Fragment(text, Holes(places), is_personal, recording.rows)


def _token_in(context: Context) -> list[str]:
    """The template makes its token once, perhaps before the fragment."""
    token = context.get("csrf_token")
    if token is None or private.is_unevaluated(token):
        return []
    return [text] if len(text := str(token)) == CSRF_TOKEN_LENGTH and text.isalnum() else []


def output_of(fragment: Fragment, context: Context) -> str:
    """Its blocks become those of the page or fragment around it, or else are run now."""
    if not fragment.holes:
        return fragment.text
    scope = Scope.of(context)
    scope.rows.loaded.update(fragment.rows.loaded if fragment.rows else {})
    filling = Filling(fragment.holes, scope)
    if filling.wheres:
        if recording := recording_for_output(context, filling.wheres[0]):
            return splice(fragment.text, filling.defer_to(recording))
        note_block_in_place()
    return splice(fragment.text, filling.texts())
