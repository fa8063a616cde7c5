"""Turning arguments into a key that is unambiguous, and the same in every process.

`spell()` writes a value out as text, and `digest()` shortens that text. `repr()` and `hash()` would
not do: the first can be the same for different objects, and the second differs between processes.
Stored keys depend on the exact text, so a change here makes existing entries unreachable.
"""

import dataclasses
import datetime
import hashlib
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, router
from django.db.models import Model
from django.utils.functional import Promise

_BY_REPR = frozenset({type(None), bool, int, float, str, bytes})


class Unkeyable(TypeError):
    """A value is not plain data, so no key can be sure to identify it."""


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=20).hexdigest()


def dotted_name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


def spell(value: Any) -> str:
    """Text that two values share only if they are the same data of the same type."""
    if type(value) in _BY_REPR:
        return repr(value)
    # For a lazy object such as `request.user`, `__class__` and isinstance() see what it wraps,
    # while type() sees the wrapper.
    kind = value.__class__
    if isinstance(value, Enum):
        return f"{dotted_name(kind)}({spell(value.value)})"
    if issubclass(type(value), str):
        # Reduce a subclass to its text, so that a SafeString has the key of the plain string.
        return repr("".join(str.__str__(value))) + _own_state(value, str)
    if isinstance(value, str | Promise):
        return repr("".join(str(value)))  # a lazy string has the key of its current text
    if isinstance(value, Model):
        return _spell_model(value)
    if isinstance(value, list | tuple):
        state = _own_state(value, list if isinstance(value, list) else tuple)
        return f"{dotted_name(kind)}[{','.join(map(spell, value))}]{state}"
    if isinstance(value, set | frozenset):
        return f"{kind.__name__}[{','.join(sorted(map(spell, value)))}]"
    if issubclass(type(value), dict):
        return _spell_dict(value)
    if isinstance(value, datetime.datetime | datetime.time):
        return f"time({value.isoformat()!r},{str(value.tzinfo)!r})"
    if isinstance(value, datetime.date):
        return f"date({value.isoformat()!r})"
    if isinstance(value, Decimal | UUID | datetime.timedelta):
        return repr(value)
    if isinstance(value, type):
        return f"class({dotted_name(value)})"
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return f"{dotted_name(kind)}{spell(fields)}"
    if dotted_name(kind) == "django.contrib.auth.models.AnonymousUser":
        return "AnonymousUser"
    raise Unkeyable(f"A {kind.__name__} cannot be part of a cache key.")


def _spell_dict(value: dict[object, object]) -> str:
    # Call dict.items(), because a QueryDict's own items() gives only the last value of each key.
    pairs = sorted(f"{spell(k)}:{spell(v)}" for k, v in dict.items(value))
    # If a class has its own __eq__, as OrderedDict does, the order of the keys may matter too.
    # Counter has one, but is known to ignore the order.
    state = "" if isinstance(value, Counter) else _own_state(value, dict)
    order = spell(list(value)) if state else ""
    return "{" + ",".join(pairs) + "}" + state + order


def _own_state(value: object, base: type) -> str:
    """Spell the class and attributes of a subclass whose own `__eq__` may compare them."""
    kind: type = value.__class__
    if kind.__eq__ is base.__eq__:
        return ""
    with suppress(Unkeyable):
        return f"<{dotted_name(kind)}{spell(getattr(value, '__dict__', None))}>"
    return f"<{dotted_name(kind)}>"


def _spell_model(instance: Model) -> str:
    label = instance._meta.label
    if instance.pk is None:
        raise Unkeyable(f"An unsaved {label} has no primary key to be part of a cache key.")
    pk = instance.pk
    if not isinstance(pk, tuple):
        pk = instance._meta.pk.to_python(pk)  # Model(pk="7") is the row Model(pk=7)
    # Name the database that the row is written to, so that it has the same key when it was read
    # from a replica.
    database = router.db_for_write(instance.__class__, instance=instance)
    return f"{label}({spell(pk)})" + ("" if database == DEFAULT_DB_ALIAS else f"@{database!r}")
