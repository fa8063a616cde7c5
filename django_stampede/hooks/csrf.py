"""Seeing each CSRF token being made.

`get_token` is imported by name all over, so it cannot be wrapped. The function that it calls can.
"""

from collections.abc import Callable

from django.middleware import csrf

from django_stampede.hooks import events
from django_stampede.hooks.patching import Patch


def _mask_cipher_secret(original: Callable[[str], str]) -> Callable[[str], str]:
    def mask(secret: str) -> str:
        token = original(secret)
        for listener in events.csrf_token_made:
            listener(token)
        return token

    return mask


PATCHES = (Patch(csrf, "_mask_cipher_secret", _mask_cipher_secret),)
