"""Signs: what a render leaves on its request or its response, for outer middleware to read.

A view may set `request.is_premium` for a paywall. A hit skips the view, so a sign that is a flag, a
number or a short text is stored with the page, and set again. Any other is lost on a hit. So is an
attribute's removal, and whatever is left in a thread-local or a context variable. A page is not
stored if an outer layer needs a lost sign: see `sign_readers.py`.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from django.core.signals import setting_changed
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from django_stampede.holes import changes
from django_stampede.hooks import private
from django_stampede.hooks.request import OWN_PREFIXES
from django_stampede.hooks.variables import ThreadDicts
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.inputs import ABSENT, AttributeValue, Input
from django_stampede.visitor.reads import Reads

LONGEST_TEXT = 256
# Among a stored page's attributes: the signs for its request.
_OF_THE_REQUEST = "_stampede_of_the_request"
_NOT_MADE_YET = ABSENT, AttributeValue("data", "None")
# By view and variable: the plain value that a render was last seen to leave there.
_flags_left: BoundedDict[object] = BoundedDict()
_NONE_LEFT = object()
setting_changed.connect(lambda **kwargs: _flags_left.clear(), weak=False)


class Signs(NamedTuple):
    """One render's."""

    stored: Mapping[str, object]  # as a page's attributes
    written: set[str]  # all the request's attributes that it changed, and the variables
    variables: set[str]
    lost: set[str]  # each is `request.NAME`, `response.NAME` or a variable's name


class VariableSigns:
    """What one render leaves in thread-locals and context variables. Make it before the render."""

    def __init__(self, view: str, dicts: ThreadDicts) -> None:
        self._view = view
        self._dicts = dicts
        self._before = changes.variable_contents(dicts)

    def changed(self) -> set[str]:
        now = changes.variable_contents(self._dicts)
        names = changes.differing(self._before, now)
        for name, (value, _) in now.items():
            if changes.has_identity(value):
                continue
            # To set a flag again that the thread has kept from the last visit shows no change.
            key = f"{self._view} {name}"
            if name in names:
                _flags_left.put(key, value)
            elif _flags_left.get(key, _NONE_LEFT) is value:
                names.add(name)
        return names


def signs_of(
    request: HttpRequest, response: HttpResponseBase, reads: Reads, variables: set[str]
) -> Signs:
    """`variables` are the thread-locals and context variables that the render has changed."""
    written = reads.attributes_written() | reads.attributes_assigned()
    removed = reads.attributes_removed()
    on_request = {name: vars(request)[name] for name in written if not reads.is_memo(name)}
    on_response = {
        name: value
        for name, value in vars(response).items()
        if name not in _usual_attributes() and not name.startswith(OWN_PREFIXES)
    }

    for_request = _storable(on_request)
    # With only some of these, a hit would pass for a kind of response that it is not.
    own = on_response.keys() - private.RENDERING_ATTRIBUTES
    stored = _storable({name: on_response[name] for name in own})
    lost = {f"response.{name}" for name in on_response.keys() - stored.keys()}
    if for_request:
        stored[_OF_THE_REQUEST] = for_request
    unstored = on_request.keys() - for_request.keys()
    lost |= {f"request.{name}" for name in unstored if not _is_private_memo(name, reads)}
    lost |= {f"request.{name}" for name in removed}
    return Signs(stored, written | removed | variables, variables, lost | variables)


@cache
def _usual_attributes() -> frozenset[str]:
    """Those that any response has, or that are stored by another rule."""
    return frozenset({*vars(HttpResponse()), *private.RESPONSE_ATTRIBUTES})


def _is_private_memo(name: str, reads: Reads) -> bool:
    """The render looked for it, found none and made it. So can whoever reads it on a hit."""
    read = reads.inputs.get(Input("attribute", name))
    return name[0] == "_" and read is not None and read.value in _NOT_MADE_YET


def _storable(attributes: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if _can_be_stored(value)}


def _can_be_stored(value: Any) -> bool:
    """In a form that every serializer gives back unchanged."""
    if type(value) is str:
        return len(value) <= LONGEST_TEXT and value.isprintable()
    return value is None or type(value) is bool or (type(value) is int and abs(value) < 2**53)


def set_on_request(request: HttpRequest, response: HttpResponseBase) -> None:
    """`response` is a stored page's."""
    vars(request).update(vars(response).pop(_OF_THE_REQUEST, ()))
