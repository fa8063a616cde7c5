"""Seeing each use of one lazy object, session, message storage or query.

The object is given a subclass of its own class for a while. Unlike a proxy, that also reaches
whoever got hold of it earlier: a template's context, a closure or a thread-local.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import GeneratorType
from typing import Any

from django.contrib.auth import SESSION_KEY

from django_stampede.hooks import private
from django_stampede.hooks.stack import GO_BETWEENS

# Is told the kind of a use, and a name if that kind has one.
OnUse = Callable[[str, str], None]
Undo = Callable[[], None]

_LISTENERS = "_stampede_listeners"
# A lazy object passes `obj.__class__ = ...` on to what it wraps, so this goes around that.
_set_class = vars(object)["__class__"].__set__
_get = object.__getattribute__
is_unwatched: ContextVar[bool] = ContextVar("stampede.unwatched", default=False)


@contextmanager
def unwatched() -> Iterator[None]:
    """For the cache's own look at a request, which is no read by the page."""
    token = is_unwatched.set(True)
    try:
        yield
    finally:
        is_unwatched.reset(token)


class _Listeners(list[OnUse]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()  # a deep copy or a pickle of the object is not watched


def _watch(target: object, subclass_of: Callable[[type], type], on_use: OnUse) -> Undo:
    # There can be several listeners, since a copy of a request shares its user and its session.
    listeners: list[OnUse] = vars(target).setdefault(_LISTENERS, _Listeners())
    listeners.append(on_use)
    if _LISTENERS not in vars(type(target)):
        _set_class(target, subclass_of(type(target)))

    def undo() -> None:
        listeners.remove(on_use)
        if not listeners and _LISTENERS in vars(type(target)):
            _set_class(target, type(target).__base__)
            vars(target).pop(_LISTENERS, None)

    return undo


def _announce(target: object, kind: str, name: str = "") -> None:
    if not is_unwatched.get():
        for on_use in tuple(_get(target, "__dict__").get(_LISTENERS, ())):
            on_use(kind, name)


def _subclass(base: type, members: dict[str, object]) -> type:
    # A session's signature is salted with its class's name, so the names must not change.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, _LISTENERS: ()}
    return type(base.__name__, (base,), members | names)


def _reduce_as_plain(target: object, protocol: int) -> object:
    """For `__reduce_ex__`, so that a copy or a pickle is of the object's own class."""
    base: Any = type(target).__base__
    make, arguments, *rest = base.__reduce_ex__(target, protocol)
    return make, tuple(base if each is type(target) else each for each in arguments), *rest


def watch_lazy(lazy: object, on_use: OnUse) -> Undo:
    """Announces "use", also once the object has been evaluated."""
    return _watch(lazy, _watched_lazy, on_use)


@cache
def _watched_lazy(base: Any) -> type:
    def get_attribute(lazy: object, name: str) -> object:
        if name == "_wrapped":  # whatever is done with a lazy object begins with this
            _announce(lazy, "use")
        return base.__getattribute__(lazy, name)

    return _subclass(base, {"__getattribute__": get_attribute})


def watch_session(session: object, on_use: OnUse) -> Undo:
    """Announces "session-key" for a key that it lacks, "session-change", and else "session"."""
    return _watch(session, _watched_session, on_use)


_BY_KEY = ("get", "has_key", "pop", "__contains__", "__getitem__")
_BY_KEY_ASYNC = ("aget", "ahas_key", "apop")
_SAYS_NOTHING = frozenset({*_BY_KEY, *_BY_KEY_ASYNC, "accessed", "modified"})


@cache
def _watched_session(base: Any) -> type:
    def get_attribute(session: object, name: str) -> object:
        # First, because a template also tries as an attribute each key that it has not found.
        value = base.__getattribute__(session, name)
        if name == "__class__":
            return base
        if name == "__reduce_ex__" or not (name in _SAYS_NOTHING or name.startswith("__")):
            _announce(session, "session")
        return value

    def set_attribute(session: object, name: str, value: object) -> None:
        if name == "modified" and value:
            _announce(session, "session-change")
        base.__setattr__(session, name, value)

    def by_key(method: str) -> Callable[..., object]:
        def ask(session: object, key: object, *args: object, **kwargs: object) -> object:
            # Whoever asks who is logged in would get another answer for a login with no session.
            if isinstance(key, str) and key != SESSION_KEY:
                with unwatched():
                    is_lacking = not base.__contains__(session, key)
                if is_lacking:
                    _announce(session, "session-key", "".join(key))
                    with unwatched():
                        return getattr(base, method)(session, key, *args, **kwargs)
            _announce(session, "session")
            return getattr(base, method)(session, key, *args, **kwargs)

        return ask

    def by_key_async(method: str) -> Callable[..., object]:
        ask = by_key(method.removeprefix("a"))

        async def ask_async(session: object, *args: object, **kwargs: object) -> object:
            with unwatched():
                await base.akeys(session)  # loads it, so that the rest does not block
            return ask(session, *args, **kwargs)

        return ask_async

    members: dict[str, object] = {"__getattribute__": get_attribute, "__setattr__": set_attribute}
    members["__reduce_ex__"] = _reduce_as_plain
    members |= {method: by_key(method) for method in _BY_KEY}
    members |= {method: by_key_async(method) for method in _BY_KEY_ASYNC}
    return _subclass(base, members)


def watch_messages(storage: object, on_use: OnUse) -> Undo:
    """Announces "messages" where they are read, and "message-added"."""
    return _watch(storage, _watched_messages, on_use)


@cache
def _watched_messages(base: Any) -> type:
    def get_attribute(storage: object, name: str) -> object:
        if name in ("_loaded_messages", "_loaded_data", "_queued_messages"):
            _announce(storage, "messages")
        return base.__getattribute__(storage, name)

    def set_attribute(storage: object, name: str, value: object) -> None:
        if name == "added_new" and value:
            _announce(storage, "message-added")
        base.__setattr__(storage, name, value)

    return _subclass(base, {"__getattribute__": get_attribute, "__setattr__": set_attribute})


def watch_attributes(target: object, on_use: OnUse) -> Undo:
    """Announces "attribute" where other code than Django's reads one that the object holds."""
    return _watch(target, _watched_attributes, on_use)


@cache
def _watched_attributes(base: Any) -> type:
    def get_attribute(target: object, name: str) -> object:
        if name == "__class__":
            return base
        if name in _get(target, "__dict__"):
            reader = private.current_frame(1).f_globals.get("__name__", "")
            if not f"{reader}.".startswith(GO_BETWEENS):
                _announce(target, "attribute", name)
        return base.__getattribute__(target, name)

    return _subclass(base, {"__getattribute__": get_attribute, "__reduce_ex__": _reduce_as_plain})


def watch_query(query: object, on_use: OnUse) -> Undo:
    """Announces "query" with a parameter's name, or with none where it is read as a whole."""
    return _watch(query, _watched_query, on_use)


@cache
def _watched_query(base: Any) -> type:
    def announcing(method: str, *, by_name: bool) -> Callable[..., object]:
        def read(query: object, *args: object, **kwargs: object) -> object:
            name = (args[0] if args else kwargs.get("key")) if by_name else ""
            if isinstance(name, str):
                _announce(query, "query", "".join(name))
            with unwatched():  # such methods call each other
                result = getattr(base, method)(query, *args, **kwargs)
                return iter(list(result)) if isinstance(result, GeneratorType) else result

        return read

    def get_attribute(query: object, name: str) -> object:
        # So that a copy is of the plain class.
        return base if name == "__class__" else base.__getattribute__(query, name)

    members: dict[str, object] = {"__getattribute__": get_attribute}
    members["__reduce_ex__"] = _reduce_as_plain
    members |= {method: announcing(method, by_name=True) for method in _QUERY_BY_NAME}
    members |= {method: announcing(method, by_name=False) for method in _QUERY_AS_A_WHOLE}
    return _subclass(base, members)


_QUERY_BY_NAME = ("__getitem__", "__contains__", "get", "getlist")
_QUERY_AS_A_WHOLE = (
    "__copy__", "__deepcopy__", "__eq__", "__iter__", "__len__", "__ne__", "__repr__", "dict",
    "items", "keys", "lists", "urlencode", "values",
)  # fmt: skip
