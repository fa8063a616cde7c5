"""Giving up a hit whose hole needs something that was not stored.

1. Whatever could not be stored is replaced, on a hit, by a `Placeholder`.
2. A use of one raises `GiveUp`, which ends the `Attempt` to fill the holes.
3. The attempt puts the session and the messages back, and the caller renders in full.
4. The process remembers this *need* of that hole, and warns of it. From then on it neither serves
   nor stores an entry that lacks the same thing, so a hole's other effects are repeated only once.
"""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import NoReturn

from django.core.signals import setting_changed
from django.http import HttpRequest

from django_stampede.holes.stored import CannotFill, RowDeleted
from django_stampede.hooks import undoing
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor import advice
from django_stampede.visitor.reasons import REASONS, Finding

# Needs that are not those of a variable or an attribute.
SEKIZAI = "the page's django-sekizai blocks"
COMPONENTS = "the page's list of django-components components"
SHARED_CYCLE = "a {% cycle %} that is also used outside it"

_needs: BoundedDict[frozenset[str]] = BoundedDict()  # by the hole's location
setting_changed.connect(lambda **kwargs: _needs.clear(), weak=False)
_attempt: ContextVar["Attempt | None"] = ContextVar("stampede.attempt", default=None)


def variable(name: str) -> str:
    return f"the variable {name!r}"


def attribute(owner: str, name: str) -> str:
    return f"the attribute {owner}.{name}"


def needs_of(location: str) -> Collection[str]:
    return _needs.get(location) or ()


def note_need(location: str, need: str) -> str:
    """Remember it, and warn once. Gives the words for it in the table of reasons."""
    # Two threads may overwrite each other's need. The next hit that is given up notes it again.
    _needs.put(location, frozenset({*needs_of(location), need}))
    name = f"{location} needs {need}"
    reason = REASONS["unfillable"]
    advice.warn_once(name, Finding(reason, name).fill_in(f"{reason.message} {reason.remedy}"))
    return name


class GiveUp(BaseException):
    """It is no `Exception`, because `{% if %}` and many other tags would swallow that."""

    def __init__(self, error: CannotFill, need: str = "", owner: object = None) -> None:
        super().__init__(error)
        self.error = error
        self.need = need  # "" if the next render may well do without it
        self.owner = owner  # of the rows, if it is about one of them


def give_up(error: CannotFill, need: str = "", owner: object = None) -> NoReturn:
    attempt = _attempt.get()
    if attempt is None:
        raise error
    attempt.signal = GiveUp(error, need, owner)
    raise attempt.signal


def give_up_for(need: str, owner: object = None) -> NoReturn:
    give_up(CannotFill(f"{need} was not stored with the page or fragment"), need, owner)


def give_up_for_row(description: str, owner: object) -> NoReturn:
    give_up(RowDeleted(f"{description} has been deleted"), owner=owner)


class Placeholder:
    """Stands for a value that was not stored. It can be passed around, but not used."""

    __slots__ = ("_reason",)

    def __init__(self, need: str, owner: object = None) -> None:
        object.__setattr__(self, "_reason", (need, owner))

    def _use(self, *args: object, **kwargs: object) -> NoReturn:
        give_up_for(*object.__getattribute__(self, "_reason"))


# Python looks special methods up on the class, past `__getattribute__`.
SPECIAL_METHODS = (
    "getattribute", "setattr", "call", "str", "format", "bool", "hash", "len", "iter", "contains",
    "getitem", "setitem", "int", "float", "index", "neg", "abs", "round", "eq", "ne", "lt", "le",
    "gt", "ge", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "floordiv",
    "rfloordiv", "mod", "rmod", "and", "rand", "or", "ror",
)  # fmt: skip
for _name in SPECIAL_METHODS:
    setattr(Placeholder, f"__{_name}__", vars(Placeholder)["_use"])


class Attempt:
    """Within its block, a `GiveUp` is undone and comes out as `CannotFill`."""

    def __init__(self, request: HttpRequest | None, rows: object) -> None:
        self._request = request
        self._rows = rows
        self._undo: undoing.VisitorState | None = None
        self.signal: GiveUp | None = None
        # Of the hole that is running.
        self.location = ""
        self.unstored: Collection[str] = ()
        self.on_need: Callable[[str], object] | None = None  # a learned hole's needs become facts

    def __enter__(self) -> None:
        if self._undo is None and self._request is not None:
            self._undo = undoing.VisitorState(self._request)
        self._outer = _attempt.get()
        self._token = _attempt.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _attempt.reset(self._token)
        # Not `error`: a tag may have swallowed the signal even so, or have raised another for it.
        signal = self.signal
        if signal is None or not isinstance(error, GiveUp | Exception | None):
            return
        if self._outer and not self._is_about_own_hole(signal):
            self._outer.signal = signal  # this is a fragment inside a hole, and that hole lacks it
            raise signal
        if self._undo:
            self._undo.restore()
        if signal.need and self.on_need:
            self.on_need(signal.need)
        elif signal.need:
            note_need(self.location, signal.need)
        raise signal.error from None

    def _is_about_own_hole(self, signal: GiveUp) -> bool:
        return signal.owner is self._rows or signal.need in map(variable, self.unstored)
