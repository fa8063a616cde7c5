"""With AUTO_HOLES, asking the session for a key that it lacks says little about the visitor."""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.contrib.auth import SESSION_KEY
from django.utils.functional import SimpleLazyObject

_BY_KEY = frozenset({"get", "has_key", "pop"})
_BY_KEY_ASYNC = frozenset({"aget", "ahas_key", "apop"})


class WatchedSession(SimpleLazyObject):  # type: ignore[type-arg]
    """Calls `lacked` with such keys. For any other use it calls `consult` for the session."""

    def __init__(
        self, session: object, consult: Callable[[], object], lacked: Callable[[str], None]
    ) -> None:
        super().__init__(consult)
        vars(self).update(_watched=session, _consult=consult, _lacked=lacked)

    def __getattr__(self, name: str) -> Any:
        if name in _BY_KEY:
            return partial(self._ask, name)
        if name in _BY_KEY_ASYNC:
            return partial(self._aask, name)
        if not hasattr(type(self._watched), name) and name not in vars(self._watched):
            raise AttributeError(name)
        return super().__getattr__(name)

    # A template looks at these two, and for an attribute, once it has not found a key.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._watched)

    def __dir__(self) -> list[str]:
        return dir(self._watched)

    def __contains__(self, key: object) -> bool:
        return bool(self._ask("__contains__", key))

    def __getitem__(self, key: object) -> Any:
        return self._ask("__getitem__", key)

    def _ask(self, method: str, key: object, *args: object, **kwargs: object) -> Any:
        session = self._watched
        accessed = session.accessed
        try:
            self._note(key, key in session)
            return getattr(session, method)(key, *args, **kwargs)
        finally:
            session.accessed = accessed

    async def _aask(self, method: str, key: object, *args: object, **kwargs: object) -> Any:
        session = self._watched
        accessed = session.accessed
        await session.akeys()  # loads it, so that the rest does not block
        session.accessed = accessed
        return self._ask(method.removeprefix("a"), key, *args, **kwargs)

    def _note(self, key: object, is_there: bool) -> None:
        # Whoever asks who is logged in would get another answer for a login without a session.
        if is_there or key == SESSION_KEY or not isinstance(key, str):
            self._consult()
        else:
            self._lacked("".join(key))
