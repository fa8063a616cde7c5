"""All that depends on how Django makes CSRF tokens: seeing each being made, and making one quickly.

`get_token` is imported by name all over, so it cannot be wrapped. The function that it calls can.
"""

import re
import secrets
from collections.abc import Callable

from django.http import HttpRequest
from django.middleware import csrf

from django_stampede.hooks import events, private
from django_stampede.hooks.patching import Patch

_LENGTH = csrf.CSRF_SECRET_LENGTH
_ALPHABET = csrf.CSRF_ALLOWED_CHARS.encode()
_WELL_FORMED_SECRET = re.compile(f"[{re.escape(csrf.CSRF_ALLOWED_CHARS)}]{{{_LENGTH}}}")
_TO_NUMBERS = bytes.maketrans(_ALPHABET, bytes(range(len(_ALPHABET))))
_TO_CHARACTERS = bytes(_ALPHABET[byte % len(_ALPHABET)] for byte in range(256))
# These random bytes are dropped, or some characters would be likelier than others.
_UNEVEN_BYTES = bytes(range(256 - 256 % len(_ALPHABET), 256))


def _mask_cipher_secret(original: Callable[[str], str]) -> Callable[[str], str]:
    def mask(secret: str) -> str:
        token = original(secret)
        for listener in events.csrf_token_made:
            listener(token)
        return token

    return mask


PATCHES = (Patch(csrf, "_mask_cipher_secret", _mask_cipher_secret),)


def quick_token(request: HttpRequest) -> str:
    """The same as `get_token`, but for the time it takes. It may announce no event.

    Django asks the system for randomness once for each character of the mask, which makes a page's
    hit an eighth slower. This draws the whole mask at once. Secrets are made by Django alone.
    """
    if private.CSRF_SECRET not in request.META:
        csrf._add_new_csrf_cookie(request)  # type: ignore[attr-defined]
    secret = request.META[private.CSRF_SECRET]
    if not (isinstance(secret, str) and _WELL_FORMED_SECRET.fullmatch(secret)):
        return csrf.get_token(request)
    request.META[private.CSRF_USED] = True
    mask = _random_characters()
    # No byte of the sum reaches 256, so this adds the two character by character.
    total = _as_number(secret.encode()) + _as_number(mask)
    masked = total.to_bytes(_LENGTH).translate(_TO_CHARACTERS)
    return (mask + masked).decode()


def _as_number(characters: bytes) -> int:
    return int.from_bytes(characters.translate(_TO_NUMBERS))


def _random_characters() -> bytes:
    drawn = b""
    while len(drawn) < _LENGTH:
        drawn += secrets.token_bytes(2 * _LENGTH).translate(_TO_CHARACTERS, _UNEVEN_BYTES)
    return drawn[:_LENGTH]
