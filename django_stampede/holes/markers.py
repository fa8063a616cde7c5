"""Markers stand for holes in a render's output, from each tag until the render has ended.

A marker is the site's prefix, a random number, the tag's location in hex, and a fixed ending.
"""

import re
import secrets
from functools import cache
from itertools import islice
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.template import TemplateSyntaxError
from django.utils.crypto import salted_hmac

from django_stampede.holes.stored import HoleAt, NodeHole

# Escaping, stripping tags, wrapping lines or changing case alters this, and so is noticed.
_END = "<i> &\"'\nEnd"
_AFTER_THE_NUMBER = rf"x[0-9a-f]*x{re.escape(_END)}"


@cache
def _site_prefix() -> str:
    """A secret, so that no visitor can forge a marker. It is digits, which survive most filters."""
    try:
        secret = salted_hmac("stampede.marker", "", algorithm="sha256").digest()
    except ImproperlyConfigured:  # there is no SECRET_KEY
        return str(secrets.randbits(96))
    return str(int.from_bytes(secret[:12]))


def refuse_kept_markers(content: bytes) -> None:
    """Raise if a response that was not rendered for the cache holds an earlier render's marker."""
    if _site_prefix().encode() in content:
        Markers().cut(content.decode("latin-1"))


class _Marked(NamedTuple):
    hole: NodeHole
    location: str


class Markers:
    """The markers of one render."""

    def __init__(self) -> None:
        self._prefix = _site_prefix()
        self._made: dict[str, _Marked] = {}
        self.lost: set[str] = set()  # the locations of tags whose markers are not in the output

    def __len__(self) -> int:
        return len(self._made)

    def forget_after(self, count: int) -> None:
        """The markers that were made after the first so many will not be in the output."""
        self._made = dict(islice(self._made.items(), count))

    def location_of(self) -> dict[int, str]:
        """By the id of each hole."""
        return {id(marked.hole): marked.location for marked in self._made.values()}

    def add(self, hole: NodeHole, location: str) -> str:
        marker = f"{self._prefix}{secrets.randbits(96)}x{location.encode().hex()}x{_END}"
        self._made[marker] = _Marked(hole, location)
        return marker

    def cut(self, text: str, *, may_be_lost: bool = False) -> tuple[str, list[HoleAt]]:
        """The text without the markers, and the offsets in it of their holes."""
        if not (self._made or self._prefix in text):
            return text, []
        # Text and markers alternate in this list.
        pieces = re.split(rf"({self._prefix}\d+{_AFTER_THE_NUMBER})", text)
        texts = pieces[::2]
        found = pieces[1::2]

        places: list[HoleAt] = []
        offset = 0
        for text_before, marker in zip(texts, found, strict=False):
            if marker not in self._made:
                raise _kept_error(self._location_in(marker))
            offset += len(text_before)
            places.append((offset, self._made[marker].hole))

        for marker in self._made.keys() - set(found):
            if not may_be_lost:
                raise _changed_error(self._made[marker].location)
            self.lost.add(self._made[marker].location)
        shared = "".join(texts)
        if self._prefix in shared:
            raise _changed_error(self._location_in(shared))
        return shared, places

    def scrub(self, text: str) -> str:
        """Remove altered copies of our markers. An error page may quote them in any form."""
        if not self._made:
            return text
        numbers = "|".join(marker.partition("x")[0] for marker in self._made)
        return re.sub(rf"(?:{numbers})(?!{_AFTER_THE_NUMBER})", "", text)

    def _location_in(self, text: str) -> str:
        found = re.search(rf"{self._prefix}\d+x((?:[0-9a-f]{{2}})+)x", text, re.IGNORECASE)
        return bytes.fromhex(found[1]).decode(errors="replace") if found else "a template"


def _changed_error(location: str) -> TemplateSyntaxError:
    return TemplateSyntaxError(
        f"The output of {{% nocache %}} in {location} was changed or dropped on its way out. "
        "It is filled in last, so no filter, tag or view can work on it. Move that work "
        "inside the block."
    )


def _kept_error(location: str) -> TemplateSyntaxError:
    return TemplateSyntaxError(
        f"Another cache has kept the output of {{% nocache %}} in {location} from "
        "an earlier render. Use {% cache_flexible %} or @cache_flexible there instead."
    )
