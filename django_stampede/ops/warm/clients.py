"""The request headers that warming sends.

A page that varies on Accept or Accept-Encoding has a variant for each value. A warmed variant is
only of use if real browsers ask for it, so warming sends the values that they send.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from django_stampede.hooks.request import meta_name
from django_stampede.ops.warm.urls import BadSource

_CHROME = (
    "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,"
    "*/*;q=0.8,application/signed-exchange;v=b3;q=0.7"
)
_FIREFOX_AND_SAFARI = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"
_FETCH = "*/*"
_ENCODINGS = {"https": ("gzip, deflate, br, zstd", "gzip, deflate, br"), "http": ("gzip, deflate",)}
_HEADER = re.compile(r"([A-Za-z0-9-]+):[ \t]*([\t\x20-\x7e\xa0-\xff]*)")


def parse_headers(lines: Iterable[str]) -> dict[str, str]:
    """Turn the values of `--header` into entries for `request.META`."""
    meta: dict[str, str] = {}
    for line in lines:
        match = _HEADER.fullmatch(line.strip())
        if not match:
            raise BadSource(f'--header {line!r} must be like "Accept: application/json".')
        name, value = match.groups()
        key = meta_name(name)
        if key == "HTTP_HOST":
            raise BadSource("--header cannot set the Host. Put that in the URL or --base-url.")
        if key in meta:
            raise BadSource(f"--header has {name!r} twice. Run once for each value.")
        meta[key] = value
    return meta


def browsers(scheme: str, vary: Collection[str], given: Mapping[str, str]) -> list[dict[str, str]]:
    """The META of each further request that a page with this `vary` needs.

    The request with only the `given` headers has been sent already, and those are never replaced.
    """
    found = [dict(given)]
    choices = {
        "accept": (_CHROME, _FIREFOX_AND_SAFARI, _FETCH),
        "accept-encoding": _ENCODINGS[scheme],
    }
    for name, values in choices.items():
        key = meta_name(name)
        if name in vary and key not in given:
            found = [meta | {key: value} for meta in found for value in values]
    return [meta for meta in found if meta != given]
