"""Finding a request's own secrets in what was rendered for it."""

import re

from django.http import HttpRequest
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.utils.html import escapejs

from django_stampede.hooks.private import csrf_secret, is_unevaluated, unmask_csrf_token, used_nonce

_TOKEN_RUNS = re.compile(rf"[a-zA-Z0-9]{{{CSRF_TOKEN_LENGTH},}}")
# A token can touch other letters, as in "%3D<token>". A longer run is data, such as base64.
_NEIGHBOURS = 32
# A shorter value is too likely to be in a page by chance.
SHORTEST_SECRET = 10


def cookies_shown(text: str, request: HttpRequest) -> set[str]:
    """A cookie can also be read from the raw header, or by outer middleware."""
    cookies = request.COOKIES.items()
    return {name for name, value in cookies if len(value) >= SHORTEST_SECRET and value in text}


def holds_csrf_token(text: str, request: HttpRequest) -> bool:
    if not (secret := csrf_secret(request)):
        return False
    return secret in text or any(
        unmask_csrf_token(run[start : start + CSRF_TOKEN_LENGTH]) == secret
        for run in _TOKEN_RUNS.findall(text)
        if len(run) <= CSRF_TOKEN_LENGTH + _NEIGHBOURS
        for start in range(len(run) - CSRF_TOKEN_LENGTH + 1)
    )


def holds_nonce(text: str, request: HttpRequest) -> bool:
    return bool(nonce := used_nonce(request)) and (nonce in text or escapejs(nonce) in text)


def holds_given(text: str, secret: object) -> bool:
    """Whether a template variable's secret was used. A lazy one is not evaluated to find out."""
    return not is_unevaluated(secret) and bool(secret) and str(secret) in text
