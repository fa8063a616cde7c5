"""What outer middleware put on a request, in a form that two requests can be compared by."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from django.db.models import Model
from django.utils.functional import Promise

from django_stampede.hooks import private
from django_stampede.keying import dotted_name, spell
from django_stampede.pages.config import site_settings

# The key or another rule sees to these.
_COVERED = frozenset(
    {"user", "auser", "session", "LANGUAGE_CODE", "csp_nonce", "csrf_processing_done"}
    | {"is_preview", "current_app", *private.COVERED_ATTRIBUTES}
)


class Attribute(NamedTuple):
    """One attribute's value. Of an "object", only the class can be told."""

    kind: Literal["absent", "lazy", "data", "model", "object"]
    spelled: str = ""


ABSENT = Attribute("absent")
LAZY = Attribute("lazy")
# It starts the name under which a key of the ASGI scope counts as an attribute.
SCOPE = "scope."


def is_covered(name: str) -> bool:
    return name in _COVERED or name in site_settings().shared_attributes


def describe(attributes: Mapping[str, object], name: str) -> Attribute:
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
        return Attribute("model" if isinstance(value, Model) else "data", spell(value))
    except Exception:  # Unkeyable, but also a cycle, or a lazy part that raises
        return Attribute("object", dotted_name(type(value)))
