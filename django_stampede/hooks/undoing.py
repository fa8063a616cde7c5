"""Putting a request's attributes, session and messages back as they were."""

from copy import deepcopy
from typing import Any

from django.http import HttpRequest

from django_stampede.hooks import private
from django_stampede.hooks.request import HEADER_MEMOS, OWN_PREFIXES, STOCK_ATTRIBUTES

_SESSION_DATA = "_session_cache"
_MESSAGE_LISTS = ("_queued_messages", "_loaded_data")
_CONTAINERS = frozenset({list, dict, set})
# Django makes these on first use, and a watch may have got hold of them.
_LEFT_AS_THEY_ARE = frozenset({*STOCK_ATTRIBUTES, *HEADER_MEMOS})


class VisitorState:
    """Each hit with holes makes one and few restore it, so making one copies little."""

    def __init__(self, request: HttpRequest) -> None:
        attributes = vars(private.unwrap_drf_request(request))
        self._attributes = attributes
        self._attributes_before = attributes.copy()
        self._containers = [
            (value, value.copy())
            for name, value in attributes.items()
            if type(value) in _CONTAINERS and _is_the_sites(name)
        ]

        self._session: dict[str, Any] = getattr(attributes.get("session"), "__dict__", {})
        self._changed_data = None
        if self._session.get("modified"):
            self._changed_data = deepcopy(self._session.get(_SESSION_DATA, {}))

        self._messages: dict[str, Any] = getattr(attributes.get(private.MESSAGES), "__dict__", {})
        self._messages_before = self._messages.copy()
        for name in _MESSAGE_LISTS:
            if name in self._messages:
                self._messages_before[name] = list(self._messages[name])

    def restore(self) -> None:
        self._restore_attributes()
        if self._changed_data is not None:
            self._session[_SESSION_DATA] = self._changed_data
        elif self._session.get("modified"):
            self._session.pop(_SESSION_DATA, None)  # it is loaded again when it is next used
            self._session["modified"] = False
        self._messages.clear()
        self._messages.update(self._messages_before)

    def _restore_attributes(self) -> None:
        """A tag may have noted there that it has run, and would then print nothing."""
        for name in filter(_is_the_sites, self._attributes.keys() | self._attributes_before.keys()):
            if name in self._attributes_before:
                self._attributes[name] = self._attributes_before[name]
            else:
                del self._attributes[name]
        for container, before in self._containers:
            container.clear()
            if type(container) is list:
                container.extend(before)
            else:
                container.update(before)


def _is_the_sites(attribute: str) -> bool:
    return not (attribute in _LEFT_AS_THEY_ARE or attribute.startswith(OWN_PREFIXES))
