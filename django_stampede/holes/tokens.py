"""CSRF tokens and CSP nonces: cutting them out of a shared text, and making a visitor's own."""

import base64
import re
from collections.abc import Iterable, Sequence

from django.http import HttpRequest
from django.middleware.csrf import get_token
from django.utils.html import escapejs

from django_stampede.holes.collector import HoleCollector, open_collectors
from django_stampede.holes.stored import HoleAt, Token
from django_stampede.hooks import private
from django_stampede.hooks.csrf import quick_token


def token_for(request: HttpRequest) -> str:
    """The CSRF token that fills a hole."""
    # A render for the cache must hear of each token that is made inside it, and hears of Django's.
    return get_token(request) if open_collectors() else quick_token(request)


class Tokens:
    """The tokens of one render. Make it before the render, and call `cut` afterwards."""

    def __init__(self, request: HttpRequest, collector: HoleCollector) -> None:
        self._request = request
        self.made = collector.csrf_tokens
        self._replaced = collector.replaced_tokens
        self._secret = private.csrf_secret(request)
        self._had_nonce = bool(private.used_nonce(request))
        # Whether one was used where no hole can be made of it.
        self.hides_csrf = False
        self.hides_nonce = False

    @property
    def were_used(self) -> bool:
        return bool(self.made or private.used_nonce(self._request))

    def cut(
        self, text: str, places: Sequence[HoleAt], made_before: Iterable[str] = ()
    ) -> tuple[str, list[HoleAt]]:
        """The text without its tokens, and their places among the given ones."""
        # Only tokens that we saw being made. A visitor could post their own inside a link,
        # and a hole there would send them the token of everyone who follows it.
        secret = private.csrf_secret(self._request)
        shown = {
            token
            for token in self.made.union(made_before)
            if token in text and private.unmask_csrf_token(token) == secret
        }
        kinds: dict[str, Token] = dict.fromkeys(shown, "csrf")
        nonce = private.used_nonce(self._request)
        if nonce:
            kinds[escapejs(nonce)] = "nonce-js"
            kinds[nonce] = "nonce"
        text, places = _cut(text, places, kinds)
        was_rotated = self._secret not in (None, secret)
        is_missing = not self.made <= shown | self._replaced
        self.hides_csrf = was_rotated or is_missing or _is_disguised(shown | self.made, text)
        for outer in open_collectors():
            outer.replaced_tokens |= shown | self._replaced
        if nonce:
            is_shown = any(kind in ("nonce", "nonce-js") for _, kind in places)
            self.hides_nonce = not (is_shown or self._had_nonce) or _is_disguised([nonce], text)
        return text, places


def _cut(text: str, places: Sequence[HoleAt], kinds: dict[str, Token]) -> tuple[str, list[HoleAt]]:
    if not kinds:
        return text, list(places)
    pattern = re.compile("|".join(map(re.escape, kinds)))
    spans = [(at, at, hole) for at, hole in places]
    spans += [(found.start(), found.end(), kinds[found[0]]) for found in pattern.finditer(text)]
    parts = []
    merged = []
    position = 0  # in the text as it was
    length = 0  # of the text that is kept
    for start, end, hole in sorted(spans, key=lambda span: span[:2]):
        parts.append(text[position:start])
        length += len(parts[-1])
        merged.append((length, hole))
        position = end
    return "".join((*parts, text[position:])), merged


def _is_disguised(tokens: Iterable[str], text: str) -> bool:
    """Whether the text holds an altered copy of a token, such as a part or an encoding of it."""
    forms: list[str] = []
    for token in tokens:
        forms += token[:16], token[-16:], token.encode().hex()
        # Base64 depends on where in the data the token stands.
        forms += (base64.b64encode(token[start:][:18].encode()).decode() for start in range(3))
    lowered = text.lower() if forms else ""
    return any(form.lower() in lowered for form in forms)
