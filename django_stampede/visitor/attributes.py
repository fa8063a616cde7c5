"""The values of a request's attributes, and of what counts as one, in a form to compare."""

import datetime as dt
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from decimal import Decimal
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from django.contrib.sessions.backends.base import SessionBase
from django.core.exceptions import TooManyFieldsSent
from django.db.models import FileField, Model
from django.http import HttpRequest
from django.utils.functional import LazyObject, Promise, SimpleLazyObject

from django_stampede.hooks import instances, private
from django_stampede.hooks.objects import unwatched
from django_stampede.hooks.variables import UNNAMED
from django_stampede.keying import Unkeyable, digest, dotted_name, spell
from django_stampede.visitor.inputs import (
    ABSENT,
    BODY,
    HOST,
    LAZY,
    METHOD,
    PARAMETER,
    PATH,
    QUERY,
    SCOPE,
    URL,
    AttributeValue,
)

# On a request: its watch.
WATCH = "_stampede_watch"
_DEEPEST_CLOSURE = 8
_NAME_OF_CODE = re.compile(r"<code [\w-]+>")
_FIELD_VALUES = frozenset(
    {bool, int, float, str, list, dict, Decimal, UUID, dt.date, dt.time, dt.datetime, dt.timedelta}
)


def is_variable(attribute: str) -> bool:
    return "." in attribute and not attribute.startswith((SCOPE, URL))


def describe(request: HttpRequest, name: str, attributes: Mapping[str, object]) -> AttributeValue:
    """`attributes` has the request's, or for a variable's name the variables' values."""
    if name.startswith(URL):
        with unwatched():
            return _describe_url(request, name)
    if name.startswith(SCOPE):
        scope = attributes.get("scope")
        attributes = dict(dict.items(scope)) if isinstance(scope, dict) else {}
        name = name.removeprefix(SCOPE)
    if name not in attributes:
        return ABSENT
    if name.startswith(UNNAMED):
        return AttributeValue("object")
    return describe_value(request, attributes[name])


def _describe_url(request: HttpRequest, name: str) -> AttributeValue:
    if name == PATH:
        return AttributeValue("data", request.path)
    if name == HOST:
        keys = "HTTP_HOST", "HTTP_X_FORWARDED_HOST", "HTTP_X_FORWARDED_PORT"
        host = [request.META.get(key) for key in keys]
        # The server's own name differs between hosts, and counts only where the client sent none.
        server = None if host[0] else [request.META.get(f"SERVER_{n}") for n in ("NAME", "PORT")]
        return AttributeValue("data", repr((request.scheme, host, server)))
    if name == METHOD:
        return AttributeValue("data", request.method or "")
    if name == BODY:
        is_empty = request.META.get("CONTENT_LENGTH") in (None, "", "0")
        return (
            ABSENT if is_empty and request.method in ("GET", "HEAD") else AttributeValue("object")
        )
    try:
        parameters = dict(dict.items(request.GET))  # middleware may have changed them
    except TooManyFieldsSent:
        return AttributeValue("object")
    if name == QUERY:
        return AttributeValue("data", repr((request.META.get("QUERY_STRING", ""), parameters)))
    values = parameters.get(name.removeprefix(PARAMETER))
    return AttributeValue("data", repr(values)) if values else ABSENT


def describe_value(request: HttpRequest, value: object) -> AttributeValue:
    if _is_watched_anyway(request, value):
        return LAZY
    if private.is_unevaluated(value) or issubclass(type(value), Promise):
        try:
            return AttributeValue("lazy", _spell_given(request, private.given_to_lazy(value)))
        except Exception:
            return AttributeValue("object", dotted_name(type(value)))
    value = private.unwrap_lazy(value)
    try:
        if isinstance(value, Model):
            return AttributeValue("model", _spell_row(request, value))
        return AttributeValue("data", spell(value))
    except Exception:  # Unkeyable, but also a cycle, or a lazy part that raises
        # With its attributes' names, as a page may rely on one being absent.
        names = " ".join(sorted(state_if_made_for(request, value) or ()))
        return AttributeValue("object", f"{dotted_name(type(value))} {names}".strip())


def state_if_made_for(request: HttpRequest, value: object) -> Mapping[str, object] | None:
    """The attributes of a plain object that holds this request, such as a pricing strategy.

    Any other object may be one of several that middleware chooses from. Then which one it is tells
    of the visitor, and no watch can see `is`.
    """
    state = instances.plain_state(value) or {}
    held = (each for each in state.values() if issubclass(type(each), HttpRequest))
    return state if any(_is_watched_anyway(request, each) for each in held) else None


def _spell_row(request: HttpRequest, row: Model) -> str:
    """With its fields, which middleware may have changed, and whose query no entry depends on."""
    attributes = vars(row)
    fields = []
    for field in row._meta.concrete_fields:
        value = attributes.get(field.attname)
        # Reading a file field replaces its name with an object.
        if type(value) in _FIELD_VALUES and not isinstance(field, FileField):
            with suppress(Unkeyable):
                fields.append((field.attname, spell(value)))
    return f"{spell(row)} {digest(repr(fields))}{added_to(request, row)}"


def added_to(request: HttpRequest, row: object) -> str:
    """What middleware has put on a row or a user, beside its fields, memos and functions.

    It raises `Unkeyable` if that cannot be compared between requests.
    """
    kind = type(row)
    added = []
    for name, value in list(getattr(row, "__dict__", {}).items()):
        is_own = name[0] == "_" or hasattr(getattr(kind, name, None), "__get__")
        if is_own or value is None:
            continue
        if private.is_unevaluated(value):
            closed_over = _spell_given(request, private.given_to_lazy(value), owner=row)
            added += [f" {name}={closed_over}"] if closed_over else []
        elif not callable(value):
            added.append(f" {name}={spell(value)}")
    return "".join(sorted(added))


def _is_watched_anyway(request: HttpRequest, value: object) -> bool:
    """The request, and those of its parts whose uses are seen under any name."""
    if issubclass(type(value), HttpRequest):
        return vars(value).get(WATCH) is vars(request).get(WATCH)  # true of a copy too
    is_watched_in_place = issubclass(type(value), (SimpleLazyObject, SessionBase))
    own = vars(request)
    return is_watched_in_place and (value is own.get("user") or value is own.get("session"))


def _spell_given(request: HttpRequest, given: Any, depth: int = 0, owner: object = None) -> str:
    """What a lazy object closed over, such as a cookie that middleware had read. It may raise.

    Modules, classes and middleware are the same for each request, and are left out. Of one that
    was put on a row or a user, its `owner`, only the data counts.
    """
    kind = type(given)
    parts: Iterable[object]
    if depth > _DEEPEST_CLOSURE:
        raise Unkeyable("It closes over too much.")
    if kind is FunctionType:
        cells = zip(given.__code__.co_freevars, given.__closure__ or (), strict=True)
        held = [v for name, c in cells if name != "get_response" for v in private.contents_of(c)]
        defaults = *(given.__defaults__ or ()), *(given.__kwdefaults__ or {}).values()
        parts = [each for each in (*held, *defaults) if each is not given]
    elif kind is partial:
        parts = given.func, *given.args, *given.keywords.values()
    elif kind is MethodType or kind is BuiltinMethodType:
        parts = (given.__self__,)
    elif kind is tuple:
        parts = given
    elif kind is ContextVar:
        parts = (given.get(None),)
    elif kind is ModuleType or issubclass(kind, type) or _is_middleware(given) or _is(owner, given):
        return ""
    else:
        value = describe_value(request, given)
        if value.kind == "object":
            raise Unkeyable(value.spelled)
        return value.spelled
    spelled = [_spell_given(request, part, depth + 1, owner) for part in parts]
    function = given.__func__ if kind is MethodType else given
    if owner is None and type(function) is FunctionType:  # middleware may choose among several
        spelled.append(_name_of_code(str(function.__module__), function.__code__))
    return ",".join(spelled) if any(spelled) else ""


def _is(owner: object, given: object) -> bool:
    return owner is not None and private.unwrap_lazy(given) is owner


@lru_cache(maxsize=256)
def _name_of_code(module: str, code: CodeType) -> str:
    """The same in every process. Two lambdas may share a line, so it has their columns."""
    if module.startswith("django."):
        return ""
    return f"<code {digest(repr([module, code.co_qualname, *code.co_positions()]))}>"


def is_lazy_without_data(value: AttributeValue) -> bool:
    """Whether it closed over nothing, so that it is most likely the same in each request."""
    return value.kind == "lazy" and not _NAME_OF_CODE.sub("", value.spelled).strip(",")


def _is_middleware(value: object) -> bool:
    return not issubclass(type(value), LazyObject) and "get_response" in getattr(
        value, "__dict__", ()
    )


def describe_now(request: HttpRequest, name: str) -> AttributeValue:
    attributes = vars(request)
    if is_variable(name):
        watch = attributes.get(WATCH)
        return describe(request, name, watch.state.now() if watch else {})
    return describe(request, name, attributes)
