"""Seeing which headers, cookies and attributes of one request are read, and uses of its user.

While it is watched, the request is of a subclass, and its mappings are copies that announce each
key that is asked for. Django's own flags would not do: outer middleware may have set them already,
and `session.session_key` or a user that is already loaded sets none.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, cached_property, partial
from inspect import getattr_static
from typing import Any

from django.contrib.sessions.backends.base import SessionBase
from django.http import HttpRequest, QueryDict
from django.http.request import HttpHeaders
from django.utils import functional
from django.utils.functional import SimpleLazyObject

from django_stampede.hooks import objects, private
from django_stampede.hooks.objects import OnUse, Undo, is_unwatched
from django_stampede.hooks.stack import GO_BETWEENS

# In place of a name, where a whole mapping was read.
EVERY = "*"
# Django itself puts these on each request.
STOCK_ATTRIBUTES = frozenset(
    {"GET", "POST", "COOKIES", "META", "FILES", "path", "path_info", "method", "resolver_match"}
    | {"content_type", "content_params", "environ", "scope", "script_name", "body_receive_timeout"}
    | {*private.REQUEST_ATTRIBUTES}
)
# Django works these out from the headers once, and keeps them.
HEADER_MEMOS = ("headers", "accepted_types", "accepted_types_by_precedence", private.HOST_MEMO)
# How our own attributes start, and Python's.
OWN_PREFIXES = ("_stampede_", "stampede_", "__")

_WATCHED = "_stampede_watched_request"
_WAYS_TO_THE_USER = frozenset({"auser", *private.USER_MEMOS})
_OF_THE_URL = frozenset({"GET", "path", "path_info", "resolver_match"})
_OF_THE_BODY = frozenset({"POST", "FILES", "body", "content_type", "content_params"})
_MEMO_TYPES = (cached_property, functional.cached_property)
_OnKey = Callable[[str], object]


def meta_name(header: str) -> str:
    name = header.strip().upper().replace("-", "_")
    return name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"


def header_name(key: str) -> str:
    return key.removeprefix("HTTP_").replace("_", "-").lower()


def as_meta(headers: Mapping[str, str]) -> dict[str, str]:
    return {meta_name(name): value for name, value in headers.items()}


class _WatchedDict(dict[str, Any]):
    """A copy of a dict that announces each key that it is asked for."""

    def __new__(cls, original: Any, on_key: _OnKey | None = None) -> Any:
        # Code that copies a dict by its type, as `dataclasses.asdict` does, gets a plain one.
        return super().__new__(cls) if on_key else dict(original)

    def __init__(self, original: dict[str, Any], on_key: _OnKey) -> None:
        super().__init__(dict.items(original))
        self.original, self.on_key = original, on_key

    def __bool__(self) -> bool:
        return dict.__contains__(self, "REQUEST_METHOD") or len(self) > 0  # META is never empty

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (self.copy(),)

    def write_back(self) -> None:
        if dict.__eq__(self, self.original):
            return
        for key in dict.keys(self.original) - dict.keys(self):
            del self.original[key]
        self.original.update(dict.items(self))


def _announcing(method: str, *, every: bool) -> Callable[..., object]:
    plain = getattr(dict, method)

    def read(self: _WatchedDict, *args: object) -> object:
        if isinstance(key := EVERY if every else args[0], str):
            self.on_key(key)
        return plain(self, *args)

    return read


for _method in ("__getitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(_WatchedDict, _method, _announcing(_method, every=False))
for _method in (
    "__eq__", "__iter__", "__len__", "__ne__", "__or__", "__repr__", "__reversed__", "__ror__",
    "copy", "items", "keys", "popitem", "values",
):  # fmt: skip
    setattr(_WatchedDict, _method, _announcing(_method, every=True))


class _WatchedHeaders(HttpHeaders):
    """Django builds `request.headers` from all of META, which says nothing of what is read."""

    def __init__(self, meta: Mapping[str, str], on_key: _OnKey) -> None:
        super().__init__(meta)
        self._on_key = on_key

    def __getitem__(self, name: str) -> str:
        self._on_key(meta_name(name))
        return super().__getitem__(name)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[type, tuple[dict[str, str]]]:
        return HttpHeaders, (as_meta(self),)

    def __iter__(self) -> Iterator[str]:
        self._on_key(EVERY)
        return super().__iter__()

    def __len__(self) -> int:
        self._on_key(EVERY)
        return super().__len__()

    def __repr__(self) -> str:
        self._on_key(EVERY)
        return super().__repr__()


def _caller_of_getattr() -> str:
    return str(private.current_frame(3).f_globals.get("__name__", ""))


def _announce_all(attributes: dict[str, Any]) -> None:
    """`vars(request)` gives a site's code all of them at once."""
    watched: WatchedRequest | None = attributes.get(_WATCHED)
    if watched and not f"{_caller_of_getattr()}.".startswith(GO_BETWEENS):
        for name in attributes.keys() - STOCK_ATTRIBUTES - {*HEADER_MEMOS}:
            if not name.startswith(OWN_PREFIXES):
                watched.announce(
                    "user" if name == "user" else "attribute", "" if name == "user" else name
                )


def _is_code(base: type, name: str) -> bool:
    """Whether this member of a request's class reads its inputs anew on each use.

    A plain value there is only a default, which middleware may override. A site's cached property
    may have been worked out before the watch began.
    """
    member = getattr_static(base, name)
    if isinstance(member, _MEMO_TYPES):
        return name in HEADER_MEMOS
    return name[0] == "_" or hasattr(member, "__get__")


def watched_drf_request(wrapper: Any) -> object:
    """A twin of Django REST framework's request, which keeps the user and the body for itself."""
    twin: Any = object.__new__(_watched_drf_class(wrapper.__class__))
    twin.__dict__ = vars(wrapper)
    return twin


@cache
def _watched_drf_class(base: Any) -> type:
    def get_attribute(wrapper: object, name: str) -> object:
        if name in ("user", "auth", "data", "POST", "FILES"):
            watched = vars(private.unwrap_drf_request(wrapper)).get(_WATCHED)
            if watched:
                watched.announce("user" if name in ("user", "auth") else "body", "")
        return base.__getattribute__(wrapper, name)

    return type(base.__name__, (base,), {"__getattribute__": get_attribute})


@cache
def _watched_class(base: type) -> type:
    if hasattr(base, _WATCHED):
        return base
    announced = {"user", "session", "method", "__dict__", *_OF_THE_URL, *_OF_THE_BODY}
    not_inputs = STOCK_ATTRIBUTES.union(n for n in dir(base) if _is_code(base, n)) - announced
    get = object.__getattribute__

    def get_attribute(request: HttpRequest, name: str) -> object:
        if name == "__dict__":
            _announce_all(get(request, name))
        if name in not_inputs or name.startswith(OWN_PREFIXES):
            return get(request, name)
        watched: WatchedRequest | None = get(request, _WATCHED)
        if watched is None:
            return get(request, name)
        if name == "user" and get(request, "__dict__").get(name) is None:
            watched.announce("user", "")  # a site's own middleware may give guests none
        if name == "user" or name == "session":
            return watched.watched_form(name, get(request, name))
        if name in _OF_THE_URL:
            return watched.part_of_url(name, get(request, name))
        if name == "content_type" or name == "content_params":
            watched.announce("header", "CONTENT_TYPE")  # scripts send one with a GET too
        if name == "method" or name in _OF_THE_BODY:
            watched.announce("method" if name == "method" else "body", "")
            return get(request, name)
        watched.announce("attribute", name)
        value = get(request, name)
        if name in _WAYS_TO_THE_USER:
            watched.announce("user", "")
        return value

    def set_attribute(request: HttpRequest, name: str, value: object) -> None:
        watched: WatchedRequest | None = get(request, _WATCHED)
        if watched:
            watched.announce("assignment", name)
            value = watched.original_of(value)
        object.__setattr__(request, name, value)

    def headers(request: HttpRequest) -> HttpHeaders:
        watched: WatchedRequest | None = get(request, _WATCHED)
        return watched.headers(request.META) if watched else HttpHeaders(request.META)

    members = {"__getattribute__": get_attribute, "__setattr__": set_attribute}
    names = {"__module__": base.__module__, _WATCHED: None, "headers": cached_property(headers)}
    return type(base.__name__, (base,), members | names)


class WatchedRequest:
    """From now until `undo()`, it tells `on_use` of each read of the request."""

    def __init__(self, request: HttpRequest, on_use: OnUse) -> None:
        self._request = request
        self._on_use = on_use
        self._class: type = type(request)
        self._undos: list[Undo] = []
        # By the id of the user or the session: that object, and what announces its uses.
        self._forms: dict[int, tuple[object, object]] = {}
        self.hidden_headers: Collection[str] = ()  # META keys that the request must seem to lack

        attributes = vars(request)
        self._mappings = {
            "META": _WatchedDict(request.META, partial(self.announce, "header")),
            "COOKIES": _WatchedDict(request.COOKIES, partial(self.announce, "cookie")),
        }
        if attributes.get("environ") is request.META:
            self._mappings["environ"] = self._mappings["META"]
        scope = attributes.get("scope")
        if isinstance(scope, dict):
            self._mappings["scope"] = _WatchedDict(scope, partial(self.announce, "scope"))
        self._earlier = {name: attributes.get(name) for name in ("headers", _WATCHED)}
        attributes.update(self._mappings)
        attributes[_WATCHED] = self

        for name in ("user", "session"):
            self.watched_form(name, attributes.get(name))
        if isinstance(attributes.get("GET"), QueryDict):
            self.part_of_url("GET", attributes["GET"])
        messages = attributes.get(private.MESSAGES)
        if hasattr(messages, "added_new"):
            self._undos.append(objects.watch_messages(messages, on_use))
        request.__class__ = _watched_class(self._class)  # type: ignore[arg-type]

    def undo(self) -> None:
        attributes = vars(self._request)
        self._request.__class__ = self._class
        while self._undos:
            self._undos.pop()()
        self._forms.clear()
        for name, copy in self._mappings.items():
            if attributes.get(name) is copy:
                attributes[name] = copy.original
                copy.write_back()
        self._mappings = {}  # they refer back to this object
        for name, value in self._earlier.items():
            attributes.pop(name, None)
            if value is not None:
                attributes[name] = value

    def announce(self, kind: str, name: str) -> None:
        if not is_unwatched.get():
            self._on_use(kind, name)

    def drop_memos(self) -> None:
        """What was worked out from the headers earlier would not read them again."""
        attributes = vars(self._request)
        for name in HEADER_MEMOS:
            attributes.pop(name, None)
        htmx = attributes.get("htmx")
        for name in list(getattr(htmx, "__dict__", ())):
            if hasattr(getattr(type(htmx), name, None), "func"):  # a cached_property
                delattr(htmx, name)

    def headers(self, meta: dict[str, str]) -> HttpHeaders:
        earlier = self._earlier["headers"]  # outer middleware may have replaced it
        meta = dict(dict.items(meta)) if earlier is None else as_meta(earlier)
        shown = {key: value for key, value in meta.items() if key not in self.hidden_headers}
        return _WatchedHeaders(shown, partial(self.announce, "header"))

    def watched_form(self, kind: str, value: object) -> object:
        """The user or the session, in a form that announces each use."""
        if value is None:
            return None
        if id(value) not in self._forms:
            self._forms[id(value)] = value, self._watch(kind, value)
        return self._forms[id(value)][1]

    def _watch(self, kind: str, value: object) -> object:
        if issubclass(type(value), SessionBase):
            self._undos.append(objects.watch_session(value, self._on_use))
            return value
        # A model's class is not ours to change, so a loaded user gets a lazy object around it.
        lazy = (
            value if issubclass(type(value), SimpleLazyObject) else SimpleLazyObject(lambda: value)
        )
        self._undos.append(objects.watch_lazy(lazy, lambda *_: self._on_use(kind, "")))
        return lazy

    def part_of_url(self, name: str, value: object) -> object:
        if name != "GET":
            # {% url %} only asks the match for its namespace.
            if _caller_of_getattr() != "django.template.defaulttags":
                self.announce("path", "")
        elif not isinstance(value, QueryDict):
            self.announce("query", "")
        elif id(value) not in self._forms:
            self._forms[id(value)] = value, value
            self._undos.append(objects.watch_query(value, self._on_use))
        return value

    def original_of(self, value: object) -> object:
        """Code such as DRF's assigns the user that it has just read."""
        for original, form in list(self._forms.values()):
            if form is value:
                return original
        return value

    def stand_ins(self) -> dict[int, object]:
        """By id, what to use in place of parts of the request that someone took earlier."""
        found: dict[int, object] = {id(copy.original): copy for copy in self._mappings.values()}
        if self._earlier["headers"] is not None:
            found[id(self._earlier["headers"])] = self._request.headers
        for user in private.loaded_users(self._request):
            found[id(user)] = self.watched_form("user", user)
        return found
