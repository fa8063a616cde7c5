"""The CSRF token that fills a hole.

Django's `get_token` asks the system for randomness once per character, which is a quarter of a
hit. This makes the same kind of token from one draw. Secrets are still made by Django alone.
"""

import re
import secrets

from django.http import HttpRequest
from django.middleware.csrf import CSRF_ALLOWED_CHARS, CSRF_SECRET_LENGTH, get_token

from django_stampede.holes.collector import open_collectors
from django_stampede.hooks import private

_ALPHABET = CSRF_ALLOWED_CHARS.encode()
_SECRET = re.compile(f"[{re.escape(CSRF_ALLOWED_CHARS)}]{{{CSRF_SECRET_LENGTH}}}")
_TO_NUMBERS = bytes.maketrans(_ALPHABET, bytes(range(len(_ALPHABET))))
_TO_CHARACTERS = bytes(_ALPHABET[byte % len(_ALPHABET)] for byte in range(256))
# With these, some characters would be likelier than others.
_UNEVEN_BYTES = bytes(range(256 - 256 % len(_ALPHABET), 256))


def token_for(request: HttpRequest) -> str:
    secret = request.META.get(private.CSRF_SECRET)
    # A shared render must hear of each token that is made inside it, and hears of Django's.
    if open_collectors() or not (isinstance(secret, str) and _SECRET.fullmatch(secret)):
        return get_token(request)
    request.META[private.CSRF_USED] = True
    mask = _random_characters()
    # No byte of the sum reaches 256, so this adds the two character by character.
    total = _as_number(secret.encode()) + _as_number(mask)
    return (mask + total.to_bytes(CSRF_SECRET_LENGTH).translate(_TO_CHARACTERS)).decode()


def _as_number(characters: bytes) -> int:
    return int.from_bytes(characters.translate(_TO_NUMBERS))


def _random_characters() -> bytes:
    drawn = b""
    while len(drawn) < CSRF_SECRET_LENGTH:
        drawn += secrets.token_bytes(2 * CSRF_SECRET_LENGTH).translate(
            _TO_CHARACTERS, _UNEVEN_BYTES
        )
    return drawn[:CSRF_SECRET_LENGTH]
