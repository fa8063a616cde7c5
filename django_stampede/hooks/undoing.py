"""Putting a request's session and messages back as they were."""

from copy import deepcopy
from typing import Any

from django.http import HttpRequest

from django_stampede.hooks import private

_SESSION_DATA = "_session_cache"
_MESSAGE_LISTS = ("_queued_messages", "_loaded_data")


class VisitorState:
    """Each hit with holes makes one and few restore it, so making one copies little."""

    def __init__(self, request: HttpRequest) -> None:
        attributes = vars(private.unwrap_drf_request(request))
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
        if self._changed_data is not None:
            self._session[_SESSION_DATA] = self._changed_data
        elif self._session.get("modified"):
            self._session.pop(_SESSION_DATA, None)  # it is loaded again when it is next used
            self._session["modified"] = False
        self._messages.clear()
        self._messages.update(self._messages_before)
