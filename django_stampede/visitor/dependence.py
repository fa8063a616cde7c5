"""From what a render read to what its page depends on."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache

from django.conf import settings
from django.core.signals import setting_changed

from django_stampede.hooks import private
from django_stampede.pages.config import header_name, meta_name, site_settings
from django_stampede.pages.record import ATTRIBUTE
from django_stampede.visitor.attributes import Attribute, is_covered
from django_stampede.visitor.reads import EVERY, Reads
from django_stampede.visitor.watch import CONDITIONS

# The key holds these, or they are the same for each request that is rendered for the cache.
_SHARED = frozenset(
    {"HTTP_HOST", "SERVER_NAME", "SERVER_PORT", "SCRIPT_NAME", "PATH_INFO", "QUERY_STRING"}
    | {"RAW_URI", "REQUEST_URI", "REQUEST_METHOD", "SERVER_PROTOCOL", "SERVER_SOFTWARE"}
    | {"GATEWAY_INTERFACE", "CONTENT_TYPE", "CONTENT_LENGTH", "HTTP_TRANSFER_ENCODING"}
    | {*CONDITIONS, private.CSRF_SECRET, private.CSRF_USED}
)
# The starts of headers that select a presentation. The forwarded ones are here for sites whose
# settings do not put them into the key.
PRESENTATION = (
    "HTTP_ACCEPT", "HTTP_X_REQUESTED_WITH", "HTTP_HX_", "HTTP_TURBO_FRAME", "HTTP_X_INERTIA",
    "HTTP_X_FORWARDED_HOST", "HTTP_X_FORWARDED_PORT", "HTTP_X_FORWARDED_PROTO",
)  # fmt: skip
_CLIENT_ADDRESS = ("REMOTE_ADDR", "REMOTE_HOST", "REMOTE_PORT")


@dataclass
class Dependence:
    """The inputs that matter. Each maps to the line that read it."""

    # Each value gets a page of its own. Named as in `Page.vary`.
    variant: dict[str, str] = field(default_factory=dict)
    # META keys. The page is for requests that lack them.
    absent: dict[str, str] = field(default_factory=dict)
    # META keys that differ for everyone.
    personal: dict[str, str] = field(default_factory=dict)
    # Request attributes that may be one visitor's, such as a basket. They count where holes are.
    objects: dict[str, str] = field(default_factory=dict)

    @property
    def reasons(self) -> tuple[str, ...]:
        found = ("header" if key == EVERY else "client-address" for key in self.personal)
        return tuple(dict.fromkeys(found))


@cache
def _shared_keys() -> frozenset[str]:
    keyed = {
        "HTTP_X_FORWARDED_HOST": settings.USE_X_FORWARDED_HOST,
        "HTTP_X_FORWARDED_PORT": settings.USE_X_FORWARDED_PORT,
        (settings.SECURE_PROXY_SSL_HEADER or [""])[0]: True,
    }
    return _SHARED.union(filter(keyed.get, keyed), site_settings().ignore_headers)


setting_changed.connect(lambda **kwargs: _shared_keys.cache_clear(), weak=False)


def is_shared(key: str) -> bool:
    return key in _shared_keys() or key.startswith("wsgi.")


def _is_site(value: Attribute) -> bool:
    return value.spelled.startswith(("sites.Site(", "wagtailcore.Site("))


def dependence_of(reads: Reads, keyed: Reads, vary: Collection[str]) -> Dependence:
    """`keyed` is what `vary_on` read, and `vary` the headers that the response names."""
    found = Dependence()
    declared = {*map(meta_name, vary), *site_settings().vary_headers}
    for key, line in reads.meta.items():
        if is_shared(key) or key in keyed.meta:
            continue
        if key == EVERY or key in _CLIENT_ADDRESS:
            found.personal[key] = line
        elif key in declared or key.startswith(PRESENTATION):
            found.variant[header_name(key)] = line
        else:
            found.absent[key] = line
    for name, (value, line) in reads.attributes.items():
        # An object counts by its class alone, which still tells it from None. A lazy value's own
        # reads are seen, but the next request may have a plain one.
        if not (is_covered(name) or name in keyed.attributes):
            found.variant[ATTRIBUTE + name] = line
            if value.kind == "object" or (value.kind == "model" and not _is_site(value)):
                found.objects[name] = line
    return found
