"""The things that can be read of a request, and their values in a form that can be compared."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from django.db.models import Model
from django.http import HttpRequest
from django.utils import timezone, translation
from django.utils.functional import Promise

from django_stampede.conf.pages import Locale, default_locale, site_settings
from django_stampede.hooks import private
from django_stampede.keying import dotted_name, spell


class Input(NamedTuple):
    """One thing that a build asked for, whether the request had it or not."""

    # "user", "session" or "messages"; or with a name "session-key" (one that the session lacks),
    # "cookie", "header" (any key of META), "attribute" or "scope".
    kind: str
    name: str = ""


USER = Input("user")
SESSION = Input("session")
MESSAGES = Input("messages")
# These three are noted in the same way, but are things that the build did.
SESSION_CHANGE = Input("session-change")
MESSAGE_ADDED = Input("message-added")
PERSONAL_PART = Input("personal-part")  # it used a cached value that was built for someone else


class AttributeValue(NamedTuple):
    """What middleware put on the request. Of an "object", only the class can be told."""

    kind: Literal["absent", "lazy", "data", "model", "object"]
    spelled: str = ""


ABSENT = AttributeValue("absent")
LAZY = AttributeValue("lazy")


class Read(NamedTuple):
    """The first read of an input."""

    line: str
    value: AttributeValue = ABSENT  # of an attribute, as it was before the build


Inputs = Mapping[Input, Read]
# It starts the name under which a key of the ASGI scope counts as an attribute.
SCOPE = "scope."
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


def describe(attributes: Mapping[str, object], name: str) -> AttributeValue:
    """`attributes` is `vars(request)`."""
    if name.startswith(SCOPE):
        scope = attributes.get("scope")
        attributes = dict(dict.items(scope)) if isinstance(scope, dict) else {}
        name = name.removeprefix(SCOPE)
    if name not in attributes:
        return ABSENT
    value = attributes[name]
    if private.is_unevaluated(value) or issubclass(type(value), Promise):
        return LAZY
    value = private.unwrap_lazy(value)
    try:
        return AttributeValue("model" if isinstance(value, Model) else "data", spell(value))
    except Exception:  # Unkeyable, but also a cycle, or a lazy part that raises
        return AttributeValue("object", dotted_name(type(value)))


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
