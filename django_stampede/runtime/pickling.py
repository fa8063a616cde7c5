"""Pickling a callback's result so that it stores what it seems to.

Three kinds of Django's objects do not, wherever in a value they are:

- A user holds its password hash. That is left out, as by `defer("password")`.
- A `Page` holds its paginator, and so the rows of every page. Their query is stored instead.
- A `RawQuerySet` holds no rows, and would run its query after each hit. Its rows are stored.

Each comes back as an object that behaves as the original did, and the original is left as it was.
Plain `pickle.loads` reads the result.
"""

import io
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from django.core import paginator
from django.db.models import Model, QuerySet
from django.db.models.query import RawQuerySet
from django.db.models.sql.query import RawQuery

from django_stampede.hooks import private

State = dict[str, Any]
# Since Django 6.0, the sync and the async paginator have a common base.
_PAGINATOR: type = getattr(paginator, "BasePaginator", paginator.Paginator)


class Pickled:
    """A value with its bytes. Inside another value, it unpickles as the value itself."""

    __slots__ = ("data", "is_changed", "value")

    def __init__(self, value: object, data: bytes, is_changed: bool) -> None:
        self.value = value
        self.data = data
        self.is_changed = is_changed  # from what `pickle.dumps` gives

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self.data,)


def pickle_result(value: object, protocol: int, request: object = None) -> Pickled:
    """`request` is the one for which the value was built, if any."""
    # `await request.auser()` and Django REST framework give the request's user as a plain row.
    is_of_request = request is not None and any(v is value for v in list(vars(request).values()))
    file = io.BytesIO()
    pickler = _Pickler(file, protocol, spared=None if is_of_request else value)
    pickler.dump(value)
    return Pickled(value, file.getvalue(), pickler.is_changed)


def is_pickled_alike(first: object, second: object) -> bool:
    """Whether their pickles differ at most in which of their equal strings are one object."""
    return _ComparingPickler.dumps(first) == _ComparingPickler.dumps(second)


class _ComparingPickler(pickle.Pickler):
    """It takes all equal strings for one object. Its pickles are only for comparing."""

    @classmethod
    def dumps(cls, value: object) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._strings: dict[str, str] = {}

    def persistent_id(self, value: object) -> str | None:
        return self._strings.setdefault(value, value) if type(value) is str else None


class _Rule(NamedTuple):
    change_state: Callable[[Any, State], State]
    spares_the_result: bool = False  # it applies only to parts of a value
    prepare: Callable[[Any], object] = id


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, protocol: int, spared: object) -> None:
        super().__init__(file, protocol)
        self._protocol = protocol
        self._spared = spared
        self.is_changed = False

    def reducer_override(self, part: Any) -> Any:
        """pickle calls this for each object that is not of a built-in type."""
        kind: type = type(part)  # isinstance() would evaluate a lazy object
        rule = _rule_for(kind)
        if rule is None or (rule.spares_the_result and part is self._spared):
            return NotImplemented
        rule.prepare(part)
        reduced = part.__reduce_ex__(self._protocol)
        if len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced  # its class has its own way to be pickled
        self.is_changed = True
        return (*reduced[:2], rule.change_state(part, reduced[2]), *reduced[3:])


@lru_cache(maxsize=1024)
def _rule_for(kind: type) -> _Rule | None:
    # A callback that returns a user or a paginator alone wants all of it, as a cached
    # authentication backend does. `request.user` is a part: the lazy object is the result.
    if issubclass(kind, Model) and hasattr(kind, "get_session_auth_hash"):
        return _Rule(_without_password, spares_the_result=True)
    if issubclass(kind, _PAGINATOR):
        return _Rule(_without_rows, spares_the_result=True, prepare=_count_rows)
    if issubclass(kind, RawQuerySet):
        return _Rule(lambda rows, state: state, prepare=len)
    if issubclass(kind, RawQuery):
        return _Rule(lambda query, state: state | {"cursor": None})
    return None


def _without_password(user: Model, state: State) -> State:
    if user.pk is None:
        return state  # there is no row to load it from again
    return {name: value for name, value in state.items() if name not in private.PASSWORD_ATTRIBUTES}


def _count_rows(pages: object) -> None:
    """A paginator keeps its count, so that a hit needs no query for it."""
    getattr(pages, "count", None)


def _without_rows(pages: object, state: State) -> State:
    rows = state.get("object_list")
    if isinstance(rows, QuerySet):
        return state | {"object_list": _Unevaluated(rows)}
    return state


class _Unevaluated:
    """Unpickles as a QuerySet that has not run yet."""

    def __init__(self, rows: QuerySet[Any]) -> None:
        self._rows = rows

    def __reduce__(self) -> tuple[object, ...]:
        # A QuerySet runs when asked for its state. An empty one has the same keys, with no query.
        state: Any = self._rows.none().__getstate__()
        return object.__new__, (type(self._rows),), state | vars(self._rows.all())
