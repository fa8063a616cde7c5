"""Which URLs the statistics may list for `warm_cache --popular`, which will request them again."""

import json
import re
from ast import literal_eval
from typing import NamedTuple
from urllib.parse import urlencode

from django.conf import settings
from django.utils import translation

from django_stampede.pages.keys import Address, has_token
from django_stampede.pages.stored import Page
from django_stampede.pages.visit import Visit
from django_stampede.runtime.primitives import BoundedDict

MAX_LISTING = 400  # bytes
_SECRET_PARAMETER = re.compile(
    r"token|secret|signature|password|nonce|(^|[_-])(api)?(key|code|sig|otp|auth)$", re.IGNORECASE
)
_EMAIL = re.compile(r"[^/\s@'\"]@[^/\s@.]+\.\w")  # but not a profile at "/@ann.lee/"
# Long runs with digits that products have and tokens hardly ever: an ISBN, or words around one
# short number, as in "playstation5" and "iphone15promax".
_PRODUCT_NAME = re.compile(
    r"(?<![A-Za-z0-9])(97[89]\d{10}"
    r"|(?=[a-z0-9]{12,20}(?![a-z0-9]))(?=[a-z]*[g-z])(?![a-z0-9]*[^aeiouy\d\W_]{4})"
    r"[a-z]{4,}\d{1,4}[a-z]*)(?![A-Za-z0-9])"
)
# By page key, which stands for the address and the language.
_listings: BoundedDict[str] = BoundedDict()


class Listing(NamedTuple):
    """All that it takes to ask for a page again."""

    scheme: str
    host: str
    script_name: str
    path: str  # decoded, with the script name
    query: str
    language: str  # empty for the site's default

    def dumps(self) -> str:
        return json.dumps(self, ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str) -> "Listing":
        return cls(*json.loads(text))


def listing_for(visit: Visit, page: Page) -> str:
    """Empty unless an anonymous visitor with no cookies may well get the same stored page."""
    visitor = visit.visitor
    if visitor.user is not None or "cookie" in page.vary:
        return ""
    if visitor.has_credentials and (callable(visit.policy.vary_on) or visit.has_own_arguments):
        return ""  # its key may name the visitor
    listing = _listings.get(visit.page_key)
    if listing is None:
        script_name = visit.request.META.get("SCRIPT_NAME", "")
        listing = _listing(visit.address, script_name, translation.get_language())
        _listings.put(visit.page_key, listing)
    return listing


def _listing(address: Address, script_name: str, language: str | None) -> str:
    if len(address.path) + len(address.query) > 2 * MAX_LISTING:
        return ""
    parameters: list[tuple[str, list[str]]] = literal_eval(address.query) if address.query else []
    if any(_SECRET_PARAMETER.search(name) for name, _ in parameters):
        return ""
    if _EMAIL.search(f"{address.path} {address.query}"):
        return ""
    if has_token(address._replace(path=_PRODUCT_NAME.sub("", address.path))):
        return ""
    scheme, host, path, _ = address
    query, mount = urlencode(parameters, doseq=True), script_name.rstrip("/")
    text = Listing(scheme, host, mount, path, query, _unless_default(language)).dumps()
    return text if len(text.encode(errors="replace")) <= MAX_LISTING else ""


def _unless_default(language: str | None) -> str:
    """LocaleMiddleware makes "en" of a LANGUAGE_CODE of "en-us"."""
    default = settings.LANGUAGE_CODE
    return "" if language in (None, default, default.partition("-")[0]) else str(language)
