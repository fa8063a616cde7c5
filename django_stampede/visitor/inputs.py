"""The things that can be read of a request."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from django.http import HttpRequest
from django.utils import timezone, translation

from django_stampede.conf.pages import Locale, default_locale, site_settings
from django_stampede.hooks import private


class Input(NamedTuple):
    """One thing that a build asked for, whether the request had it or not."""

    # "user", "session" or "messages"; or with a name "session-key" (one that the session lacks),
    # "cookie", "header" (any key of META), "attribute", "scope" or "variable" (one that a fragment
    # looked for, and no context processor gave).
    kind: str
    name: str = ""


USER = Input("user")
SESSION = Input("session")
MESSAGES = Input("messages")
SESSION_IS_MODIFIED = Input("session-is-modified")  # before a fragment began
# These three are noted in the same way, but are things that the build did.
SESSION_CHANGE = Input("session-change")
MESSAGE_ADDED = Input("message-added")
PERSONAL_PART = Input("personal-part")  # it used a cached value that was built for someone else


class AttributeValue(NamedTuple):
    """What middleware put on the request. Of an "object", only the class can be told."""

    kind: Literal["absent", "lazy", "data", "model", "object"]
    spelled: str = ""  # of a lazy one, what it was given


ABSENT = AttributeValue("absent")
LAZY = AttributeValue("lazy")


class Read(NamedTuple):
    """The first read of an input."""

    line: str
    value: AttributeValue = ABSENT  # of an attribute, as it was before the build
    only_class: bool = False  # of an object: none of its own attributes was used


Inputs = Mapping[Input, Read]
# Other things count as attributes too, under names with a dot: keys of the ASGI scope, parts of the
# URL, and with any other start a thread-local or a context variable.
SCOPE = "scope."
URL = "url."
PATH = "url.path"
HOST = "url.host"
QUERY = "url.query"
PARAMETER = "url.query."
METHOD = "url.method"
BODY = "url.body"
# What a class-based view had put on itself before it came to a decorated method.
VIEW_STATE = "_view_state"
# On a request: the names that the context processors gave to its last template with a fragment.
PROCESSORS_GAVE = "_stampede_processors_gave"
# The keys of an ASGI scope that are the same for every visitor of a URL.
PLAIN_SCOPE_KEYS = (
    "type", "asgi", "http_version", "scheme", "path", "raw_path", "root_path", "server",
    "extensions",
)  # fmt: skip
CONDITIONS = (
    "HTTP_IF_MATCH", "HTTP_IF_MODIFIED_SINCE", "HTTP_IF_NONE_MATCH", "HTTP_IF_UNMODIFIED_SINCE",
)  # fmt: skip
# The key or another rule sees to these attributes.
_COVERED = frozenset(
    {"user", "auser", "session", "LANGUAGE_CODE", "csp_nonce", "csrf_processing_done"}
    | {"is_preview", "current_app", *private.COVERED_ATTRIBUTES}
)


def is_covered(attribute: str) -> bool:
    return attribute in _COVERED or attribute in site_settings().shared_attributes


def header_value(request: HttpRequest, key: str) -> object:
    """What a view could read under this META key. None if the request lacks it.

    Middleware may replace `request.headers`, which then says something else than META.
    """
    value = request.META.get(key)
    headers = vars(request).get("headers")
    if headers is None or not key.startswith("HTTP_"):
        return value
    other = headers.get(key.removeprefix("HTTP_").replace("_", "-"))
    return value if other == value else (value, other)


def active_locale() -> Locale:
    """The language and the time zone, which are in the key of every page and fragment."""
    language, zone = default_locale()
    if private.has_activated_language():
        language = translation.get_language()
    if private.has_activated_zone():
        zone = str(timezone.get_current_timezone())
    return language, zone
