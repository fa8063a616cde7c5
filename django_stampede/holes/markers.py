"""What stands for a block in the output, from its tag until the shared render has ended."""

import re
import secrets
from functools import cache

from django.core.exceptions import ImproperlyConfigured
from django.template import TemplateSyntaxError
from django.utils.crypto import salted_hmac

from django_stampede.holes.stored import Block, HoleAt

# Escaping, stripping tags, wrapping lines or changing case alters this, and so is noticed.
_END = "<i> &\"'\nEnd"


@cache
def _site_prefix() -> str:
    """Tells a marker of any render from text that a visitor sent. Digits survive most filters."""
    try:
        return str(
            int.from_bytes(salted_hmac("stampede.marker", "", algorithm="sha256").digest()[:12])
        )
    except ImproperlyConfigured:  # there is no SECRET_KEY
        return str(secrets.randbits(96))


def refuse_kept_markers(content: bytes) -> None:
    """For a response that was not rendered for the cache, and so can have none of its own."""
    if _site_prefix().encode() in content:
        Markers().cut(content.decode("latin-1"))


class Markers:
    """The markers of one render."""

    def __init__(self) -> None:
        self._prefix = _site_prefix()
        self._made: dict[str, tuple[Block, str]] = {}
        self.lost: set[str] = set()  # where the blocks are whose markers went elsewhere

    def __bool__(self) -> bool:
        return bool(self._made)

    def add(self, block: Block, where: str) -> str:
        marker = f"{self._prefix}{secrets.randbits(96)}x{where.encode().hex()}x{_END}"
        self._made[marker] = block, where
        return marker

    def cut(self, text: str, *, may_be_lost: bool = False) -> tuple[str, list[HoleAt]]:
        """The text without the markers, and where they stood."""
        if not (self._made or self._prefix in text):
            return text, []
        first, *rest = re.split(rf"({self._prefix}\d+x[0-9a-f]*x{re.escape(_END)})", text)
        parts, offset, found = [first], len(first), rest[::2]
        places: list[HoleAt] = []
        for marker, after in zip(found, rest[1::2], strict=True):
            if marker not in self._made:
                raise self._kept(marker)
            places.append((offset, self._made[marker][0]))
            parts.append(after)
            offset += len(after)
        for marker in self._made.keys() - set(found):
            if not may_be_lost:
                raise self._changed(self._made[marker][1])
            self.lost.add(self._made[marker][1])
        if self._prefix in (text := "".join(parts)):
            raise self._changed(self._where(text))
        return text, places

    def scrub(self, text: str) -> str:
        """For an error page, which may quote markers in any form."""
        ours = "|".join(marker.partition("x")[0] for marker in self._made) or "(?!)"
        return re.sub(rf"(?:{ours})(?!x[0-9a-f]*x{re.escape(_END)})", "", text)

    def _where(self, text: str) -> str:
        found = re.search(rf"{self._prefix}\d+x((?:[0-9a-f]{{2}})+)x", text, re.IGNORECASE)
        return bytes.fromhex(found[1]).decode(errors="replace") if found else "a template"

    def _changed(self, where: str) -> TemplateSyntaxError:
        return TemplateSyntaxError(
            f"The output of {{% nocache %}} in {where} was changed or dropped on its way out. "
            "It is filled in last, so no filter, tag or view can work on it. Move that work "
            "inside the block."
        )

    def _kept(self, marker: str) -> TemplateSyntaxError:
        return TemplateSyntaxError(
            f"Another cache has kept the output of {{% nocache %}} in {self._where(marker)} from "
            "an earlier render. Use {% cache_flexible %} or @cache_flexible there instead."
        )
