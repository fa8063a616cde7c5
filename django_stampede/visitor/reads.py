"""The part of a capture that is about the visitor: what one build read of its request."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial

from django.conf import settings
from django.http import HttpRequest

from django_stampede.conf.pages import site_settings
from django_stampede.core.capture import Tracer
from django_stampede.hooks import instances, private
from django_stampede.hooks.objects import Undo, unwatched
from django_stampede.hooks.request import EVERY, HEADER_MEMOS, OWN_PREFIXES, STOCK_ATTRIBUTES
from django_stampede.hooks.stack import calling_line, module_reading_request, objects_being_memoized
from django_stampede.visitor.attributes import describe, is_variable, state_if_made_for
from django_stampede.visitor.inputs import (
    BODY,
    HOST,
    METHOD,
    PARAMETER,
    PATH,
    PLAIN_SCOPE_KEYS,
    QUERY,
    SCOPE,
    URL,
    Input,
    Read,
    is_covered,
)
from django_stampede.visitor.summary import summarize

# Gives the line that is reading, or None if the read does not count.
Locate = Callable[[], str | None]
# The keys of an ASGI scope that tell of the visitor, as the META keys that tell the same.
_SCOPE_AS_META = {
    EVERY: EVERY, "headers": EVERY, "client": "REMOTE_ADDR",
    "cookies": "HTTP_COOKIE", "session": "HTTP_COOKIE", "user": "HTTP_COOKIE",
}  # fmt: skip
_SHARED_SCOPE_KEYS = frozenset({*PLAIN_SCOPE_KEYS, "method", "query_string"})
# The keys of META and of the scope that hold a part of the URL.
_AS_URL = {
    **dict.fromkeys(("HTTP_HOST", "SERVER_NAME", "SERVER_PORT", "wsgi.url_scheme"), (HOST,)),
    **dict.fromkeys(("HTTP_X_FORWARDED_HOST", "HTTP_X_FORWARDED_PORT"), (HOST,)),
    **dict.fromkeys(("scheme", "server"), (HOST,)),
    **dict.fromkeys(("REQUEST_METHOD", "method"), (METHOD,)),
    **dict.fromkeys(("CONTENT_TYPE", "CONTENT_LENGTH", "wsgi.input"), (BODY,)),
    **dict.fromkeys(("PATH_INFO", "path", "raw_path"), (PATH,)),
    **dict.fromkeys(("QUERY_STRING", "query_string"), (QUERY,)),
    **dict.fromkeys(("RAW_URI", "REQUEST_URI"), (PATH, QUERY)),
}
_DJANGOS_READERS = ("django.middleware.", "django_stampede.")
_URL_PARTS = {"path": PATH, "method": METHOD, "body": BODY}
# For a build whose key has the URL: it read the query as a whole, with any ignored parameters.
WHOLE_QUERY = Input("scope", "query_string")


def _is_djangos_cookie(kind: str, name: str) -> bool:
    """Tokens are holes and the language is in the key, so no audience minds these cookies."""
    if kind == "cookie":
        return name in (settings.CSRF_COOKIE_NAME, settings.LANGUAGE_COOKIE_NAME)
    return kind == "header" and name == private.CSRF_SECRET


def _is_read_by_django() -> bool:
    """To make a token or to choose the language. Anybody else may print it, or act on it."""
    module = module_reading_request()
    return not module or module.startswith(_DJANGOS_READERS)


def _of_the_site(attributes: Set[str]) -> set[str]:
    """Those of a request's that are neither Django's nor ours, and that no rule covers."""
    names = attributes - STOCK_ATTRIBUTES - {*HEADER_MEMOS}
    return {name for name in names if not (name.startswith(OWN_PREFIXES) or is_covered(name))}


class Reads:
    """Is told of each use of the request from its making on, and keeps the first of each."""

    def __init__(
        self,
        request: HttpRequest,
        variables: Mapping[str, object],
        *,
        varies_on_url: bool = False,
        tracer: Tracer | None = None,
        locate: Locate = calling_line,
    ) -> None:
        """Only a fragment `varies_on_url`. A page's key has it, and a value's is the caller's."""
        self._request = request
        self._varies_on_url = varies_on_url
        self._tracer = tracer
        self._locate = locate
        # What the build itself puts on the request is no input.
        self._before = vars(request).copy()
        self._variables = variables
        self.watched_variables: frozenset[str] = frozenset()
        self._inputs: dict[Input, Read] = {}
        # What logging read does not count, unless it left a memo that the build goes on to use.
        self._logged: dict[Input, Read] = {}
        self._memos: set[int | str] = set()  # objects by their id, and attributes by name
        self._used: set[int | str] = set()
        self._set_unread: set[str] = set()  # attributes that it set without asking for them first
        # Only while it is followed.
        self._on_read: Callable[[Input, Read], None] | None = None
        self._watched_objects: dict[str, Undo] = {}

    @contextmanager
    def followed_by(self, on_read: Callable[[Input, Read], None]) -> Iterator[None]:
        """Tell of each read, and not only of the first. Objects are then watched by attribute."""
        self._on_read = on_read
        try:
            yield
        finally:
            self._on_read = None
            while self._watched_objects:
                self._watched_objects.popitem()[1]()

    @property
    def inputs(self) -> dict[Input, Read]:
        if self._used.isdisjoint(self._memos):
            return self._inputs.copy()
        return self._logged | self._inputs

    def summarize(self) -> bytes:
        return summarize(self._request, self.inputs)

    def note(self, kind: str, name: str = "") -> None:
        if kind == "assignment":
            if self._logged and not self._locate():
                self._memos.add(name)
            if name not in self._used:
                self._set_unread.add(name)
            return
        if kind in _URL_PARTS:
            kind, name = "attribute", _URL_PARTS[kind]
        elif kind == "query":
            kind, name = "attribute", PARAMETER + name if name else QUERY
        if kind == "attribute" and name.startswith(URL) and not self._counts_in_url(name):
            if name == QUERY:
                self._note_first(*WHOLE_QUERY)
            return
        if self._tracer and self._locate():
            self._tracer.note(kind, name)
        if kind == "attribute":
            self._note_attribute(name)
        else:
            self._note_first(kind, name)
        self._tell_follower(Input(kind, name))
        if _is_djangos_cookie(kind, name) and not _is_read_by_django():
            self.note("header", "HTTP_COOKIE")
        if kind in ("header", "scope"):
            for part in _AS_URL.get(name, ()):
                self.note("attribute", part)
            if self._varies_on_url and name in (settings.SECURE_PROXY_SSL_HEADER or ())[:1]:
                self.note("attribute", HOST)
        if kind == "scope" and name in _SCOPE_AS_META:
            self.note("header", _SCOPE_AS_META[name])
        elif kind == "scope" and name not in _SHARED_SCOPE_KEYS:
            self.note("attribute", SCOPE + name)

    def _tell_follower(self, each: Input) -> None:
        on_read = self._on_read
        if on_read and each in self._inputs:
            on_read(each, self._inputs[each])

    def note_whole(self, kind: str, name: str) -> None:
        """A cached part has read this, and any of it if it is an object."""
        self.note(kind, name)
        if kind == "attribute":
            self._note_state_of(name)

    def _note_state_of(self, name: str) -> None:
        each = Input("attribute", name)
        read = self._inputs.get(each)
        if read and read.only_class:
            self._inputs[each] = read._replace(only_class=False)
            self._watched_objects.pop(name, lambda: None)()
            self.note("attribute", name)

    def _counts_in_url(self, name: str) -> bool:
        """A page's key leaves campaign parameters out, so one that is asked for by name counts."""
        if self._varies_on_url:
            return True
        parameter = name.removeprefix(PARAMETER)
        return parameter != name and bool(site_settings().ignore_params.match(parameter))

    def _note_first(self, kind: str, name: str) -> None:
        if (kind, name) not in self._inputs:
            inputs, line = self._reader()
            inputs.setdefault(Input(kind, name), Read(line))

    def _reader(self) -> tuple[dict[Input, Read], str]:
        """Where the present read belongs, and its line."""
        line = self._locate()
        if line:
            return self._inputs, line
        self._memos.update(map(id, objects_being_memoized()))
        return self._logged, "a logging filter or handler"

    def _note_attribute(self, name: str) -> None:
        if name in self._used:
            return
        inputs, line = self._reader()
        if inputs is self._inputs:
            self._used.update((name, id(vars(self._request).get(name, self))))
        if self._was_assigned(name) or is_covered(name):
            return
        value = describe(
            self._request, name, self._variables if is_variable(name) else self._before
        )
        if name == "htmx" and value.kind == "object":  # django-htmx's only wraps headers
            return
        only_class = value.kind == "object" and inputs is self._inputs and self._watch_state(name)
        inputs.setdefault(Input("attribute", name), Read(line, value, only_class))

    def _watch_state(self, name: str) -> bool:
        """False if the attribute's uses cannot be told apart."""
        value = self._before.get(name)
        if self._on_read is None or state_if_made_for(self._request, value) is None:
            return False
        on_use = partial(self._note_state_of, name)
        self._watched_objects[name] = instances.watch_state(value, on_use)
        return True

    def _was_assigned(self, name: str) -> bool:
        return vars(self._request).get(name, self) is not self._before.get(name, self)

    def public_attributes_changed(self) -> list[str]:
        """Of those written, the ones that are no private memo, nor as they were before."""
        changed = []
        with unwatched():
            for name in sorted(self.attributes_written()):
                read = self._inputs.get(Input("attribute", name))
                before = read.value if read else describe(self._request, name, self._before)
                if name[0] != "_" and before != describe(self._request, name, vars(self._request)):
                    changed.append(name)
        return changed

    def attributes_removed(self) -> set[str]:
        return _of_the_site(self._before.keys() - vars(self._request).keys())

    def attributes_assigned(self) -> set[str]:
        """The attributes that the build has set to anything, apart from private memos."""
        own = _of_the_site(vars(self._request).keys())
        changed = {name for name in own if name[0] != "_" and self._was_assigned(name)}
        # Also one that had this value already, as the next visitor's may have another.
        return changed | (own & self._set_unread)

    def is_memo(self, attribute: str) -> bool:
        """Whether a cached property left it, or logging, which may read anything."""
        return attribute in self._memos or hasattr(type(self._request), attribute)

    def attributes_written(self) -> set[str]:
        """Those in which the build has left plain data or a row, for outer middleware to read."""
        attributes = vars(self._request)
        written = set()
        for name in _of_the_site(attributes.keys()):
            read = self._inputs.get(Input("attribute", name))
            # A list or a dict may have been changed in place.
            if self._was_assigned(name) or (read and read.value.kind == "data"):
                with unwatched():
                    now = describe(self._request, name, attributes)
                if now.kind in ("data", "model") and not (read and read.value == now):
                    written.add(name)
        return written
