"""Seeing which headers, cookies and attributes of a request are read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, cached_property
from inspect import getattr_static
from typing import Any, Self

from django.http import HttpRequest
from django.http.request import HttpHeaders

from django_stampede.hooks import private
from django_stampede.pages.config import meta_name
from django_stampede.pages.explainer import OnRead
from django_stampede.pages.flags import INPUT_WATCH, PREFIXES
from django_stampede.pages.scope import REPLAYED_KEYS
from django_stampede.visitor.attributes import SCOPE, Attribute, describe, is_covered
from django_stampede.visitor.headers import as_meta
from django_stampede.visitor.reads import (
    EVERY,
    AttributeRead,
    Reads,
    objects_being_memoized,
    reading_line,
)

Note = Callable[[str], object]
# What Django itself puts on each request.
_OWN_ATTRIBUTES = frozenset(
    {"GET", "POST", "COOKIES", "META", "FILES", "path", "path_info", "method", "resolver_match"}
    | {"content_type", "content_params", "environ", "scope", "script_name", "body_receive_timeout"}
    | {*private.REQUEST_ATTRIBUTES}
)
_MEMOS = ("accepted_types", "accepted_types_by_precedence")
# The keys of an ASGI scope that tell of the visitor, as the META keys that tell the same.
_SCOPE_AS_META = {
    EVERY: EVERY, "headers": EVERY, "client": "REMOTE_ADDR",
    "cookies": "HTTP_COOKIE", "session": "HTTP_COOKIE", "user": "HTTP_COOKIE",
}  # fmt: skip


class _WatchedDict(dict[str, Any]):
    """A copy of a dict that notes each key that it is asked for."""

    def __new__(cls, original: Any, note: Note | None = None) -> Any:
        # Code that copies a dict by its type, as `dataclasses.asdict` does, gets a plain one.
        return super().__new__(cls) if note else dict(original)

    def __init__(self, original: dict[str, Any], note: Note) -> None:
        super().__init__(dict.items(original))
        self.original, self.note = original, note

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


def _noting(method: str, *, every: bool) -> Callable[..., object]:
    plain = getattr(dict, method)

    def read(self: _WatchedDict, *args: object) -> object:
        if isinstance(key := EVERY if every else args[0], str):
            self.note(key)
        return plain(self, *args)

    return read


for _method in ("__getitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(_WatchedDict, _method, _noting(_method, every=False))
for _method in (
    "__eq__", "__iter__", "__len__", "__ne__", "__or__", "__repr__", "__reversed__", "__ror__",
    "copy", "items", "keys", "popitem", "values",
):  # fmt: skip
    setattr(_WatchedDict, _method, _noting(_method, every=True))


class _WatchedHeaders(HttpHeaders):
    """Django builds `request.headers` from all of META, which says nothing of what is read."""

    def __init__(self, meta: Mapping[str, str], note: Note) -> None:
        super().__init__(meta)
        self._note = note

    def __getitem__(self, name: str) -> str:
        self._note(meta_name(name))
        return super().__getitem__(name)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[type, tuple[dict[str, str]]]:
        return HttpHeaders, (as_meta(self),)

    def __iter__(self) -> Iterator[str]:
        self._note(EVERY)
        return super().__iter__()

    def __len__(self) -> int:
        self._note(EVERY)
        return super().__len__()

    def __repr__(self) -> str:
        self._note(EVERY)
        return super().__repr__()


@cache
def _watched_class(base: type) -> type:
    if hasattr(base, INPUT_WATCH):
        return base
    # A plain value on the class is only a default, which middleware may override.
    methods = (n for n in dir(base) if n[0] == "_" or hasattr(getattr_static(base, n), "__get__"))
    own, get = _OWN_ATTRIBUTES.union(methods), object.__getattribute__

    def get_attribute(request: HttpRequest, name: str) -> object:
        if (
            name not in own
            and not name.startswith(PREFIXES)
            and (watch := get(request, INPUT_WATCH))
        ):
            watch.note_attribute(name)
        return get(request, name)

    def set_attribute(request: HttpRequest, name: str, value: object) -> None:
        if watch := get(request, INPUT_WATCH):
            watch.note_assignment(name)
        object.__setattr__(request, name, value)

    def headers(request: HttpRequest) -> HttpHeaders:
        watch: InputWatch | None = get(request, INPUT_WATCH)
        return watch.headers(request.META) if watch else HttpHeaders(request.META)

    members = {"__getattribute__": get_attribute, "__setattr__": set_attribute}
    names = {"__module__": base.__module__, INPUT_WATCH: None, "headers": cached_property(headers)}
    return type(base.__name__, (base,), members | names)


class InputWatch:
    """While it lasts, the request is of a subclass, and its mappings are copies that take notes."""

    def __init__(
        self,
        request: HttpRequest,
        locate: Callable[[], str | None] = reading_line,
        hidden: Collection[str] = (),
        on_read: OnRead | None = None,
    ) -> None:
        """`hidden` are the META keys of headers that the request must seem to lack."""
        self._locate, self._hidden, self._on_read = locate, hidden, on_read
        self.reads = Reads()
        self._request, self._attributes = request, vars(request)
        self._class: type = type(request)
        # What logging read does not count, unless it left a memo that the render goes on to use.
        self._logged = Reads()
        self._memos: set[int | str] = set()  # objects by their id, and attributes by name
        self._used: set[int | str] = set()

    def __enter__(self) -> Self:
        request, attributes = self._request, self._attributes
        self._stand_ins = {
            "META": _WatchedDict(request.META, self._note_meta),
            "COOKIES": _WatchedDict(request.COOKIES, self._note_cookie),
        }
        if attributes.get("environ") is request.META:
            self._stand_ins["environ"] = self._stand_ins["META"]
        if isinstance(scope := attributes.get("scope"), dict):
            self._stand_ins["scope"] = _WatchedDict(scope, self._note_scope)
        self._before = attributes.copy()
        self._drop_memos()
        attributes.update(self._stand_ins, **{INPUT_WATCH: self})
        request.__class__ = _watched_class(self._class)
        return self

    def __exit__(self, *exc_info: object) -> None:
        attributes, before = self._attributes, self._before
        self._request.__class__ = self._class
        if not self._used.isdisjoint(self._memos):
            self.reads.meta = self._logged.meta | self.reads.meta
            self.reads.attributes = self._logged.attributes | self.reads.attributes
        for name, stand_in in self._stand_ins.items():
            if attributes.get(name) is stand_in:
                attributes[name] = stand_in.original
                stand_in.write_back()
        for name in ("headers", INPUT_WATCH):
            attributes.pop(name, None)
            if name in before:
                attributes[name] = before[name]

    def _drop_memos(self) -> None:
        """What was worked out from the headers earlier would not read them again."""
        for name in ("headers", *_MEMOS):
            self._attributes.pop(name, None)
        if (htmx := self._attributes.get("htmx")) is not None:
            for name in list(getattr(htmx, "__dict__", ())):
                if hasattr(getattr(type(htmx), name, None), "func"):  # a cached_property
                    delattr(htmx, name)

    def headers(self, watched: dict[str, str]) -> HttpHeaders:
        earlier = self._before.get("headers")  # outer middleware may have replaced it
        meta = dict(dict.items(watched)) if earlier is None else as_meta(earlier)
        shown = {key: value for key, value in meta.items() if key not in self._hidden}
        return _WatchedHeaders(shown, self._note_meta)

    def _reader(self) -> tuple[Reads, str]:
        """Where the present read belongs, and its line."""
        if line := self._locate():
            return self.reads, line
        self._memos.update(map(id, objects_being_memoized()))
        return self._logged, "a logging filter or handler"

    def _note_cookie(self, name: str) -> None:
        self.reads.cookies.add(name)
        if self._on_read:
            self._on_read("cookie", name)

    def _note_meta(self, key: str) -> None:
        if self._on_read and self._locate():
            self._on_read("meta", key)
        if key not in self.reads.meta:
            reads, line = self._reader()
            reads.meta.setdefault(key, line)

    def _note_scope(self, key: str) -> None:
        if self._locate():
            self.reads.scope.add(key)
        if key in _SCOPE_AS_META:
            self._note_meta(_SCOPE_AS_META[key])
        elif key not in REPLAYED_KEYS:
            self.note_attribute(SCOPE + key)

    def note_assignment(self, name: str) -> None:
        if (self._logged.meta or self._logged.attributes) and not self._locate():
            self._memos.add(name)

    def note_attribute(self, name: str) -> None:
        if self._on_read and self._locate():
            self._on_read("attribute", name)
        if name in self._used:
            return
        reads, line = self._reader()
        if reads is self.reads:
            self._used.update((name, id(self._attributes.get(name, self))))
        if self._was_assigned(name):
            return
        # Describing the user or the session would be a read of its own.
        value = Attribute("object") if is_covered(name) else describe(self._before, name)
        if not (name == "htmx" and value.kind == "object"):  # django-htmx's only wraps headers
            reads.attributes.setdefault(name, AttributeRead(value, line))

    def _was_assigned(self, name: str) -> bool:
        return self._attributes.get(name, self) is not self._before.get(name, self)

    def note_writes(self) -> None:
        """Call it once the watch is over."""
        for name in self._attributes.keys() - _OWN_ATTRIBUTES:
            if is_covered(name) or name.startswith(PREFIXES) or name in _MEMOS:
                continue
            read = self.reads.attributes.get(name)
            if self._was_assigned(name) or (read and read.value.kind == "data"):
                now = describe(self._attributes, name)
                if now.kind in ("data", "model") and not (read and read.value == now):
                    self.reads.written.add(name)
