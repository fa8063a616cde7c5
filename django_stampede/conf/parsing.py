"""Checking single settings and arguments. Each parser takes a value, and its name for the error."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import field, fields
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

T = TypeVar("T")
# Redis refuses an expiry that overflows; no cache entry needs more than a century.
LONGEST_DURATION = 100 * 365 * 86400


class InvalidSettings(ImproperlyConfigured):
    def __init__(self, name: str, problems: list[str]) -> None:
        self.problems = [f"{name}: {problem}" for problem in problems]
        super().__init__(" ".join(self.problems))


class Jitter(NamedTuple):
    seconds: float = 0.0
    fraction: float = 0.0


def seconds(value: object, name: str) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}.")
    if not abs(value) <= LONGEST_DURATION:
        raise ValueError(f"{name} must be a finite time of at most 100 years, not {value!r}.")
    return float(value)


def duration(value: object, name: str) -> float:
    if (result := seconds(value, name)) < 0:
        raise ValueError(f"{name} must not be negative, but is {value!r}.")
    return result


def wait_limit(value: object, name: str) -> float:
    return math.inf if value is None or value == math.inf else duration(value, name)


def from_text(value: object) -> object:
    """A number that came as a string, as it does from the environment or a template."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def parse_jitter(value: object, name: str = "jitter") -> Jitter:
    if value is None:
        return Jitter()
    if isinstance(value, str) and value.strip().endswith("%"):
        percent = from_text(value.strip()[:-1])
        if not isinstance(percent, float) or not 0 <= percent < math.inf:
            raise ValueError(f'{name} must be a percentage such as "10%", not {value!r}.')
        return Jitter(fraction=percent / 100)
    if isinstance(number := from_text(value), str):
        raise ValueError(f'{name} must be seconds or a percentage such as "10%", not {value!r}.')
    amount = duration(number, name)
    if 0 < amount < 1 and not isinstance(value, timedelta):
        raise ValueError(
            f"{name}={value!r} could mean seconds or a share of the TTL. "
            f'Write "{amount * 100:g}%" or timedelta(seconds={amount:g}).'
        )
    return Jitter(seconds=amount)


def one_of(choices: tuple[str, ...], value: object, name: str) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = " or ".join(map(repr, choices))
        raise ValueError(f"{name} must be {listed}, not {value!r}.{suggest(value, choices)}")
    return value


def suggest(word: object, known: tuple[str, ...]) -> str:
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""


def strings(value: object, name: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set | frozenset) or not all(
        isinstance(item, str) for item in value
    ):
        raise TypeError(f"{name} must be a list of strings, not {value!r}.")
    return tuple(value)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def positive(value: object, name: str) -> float:
    if (result := seconds(from_text(value), name)) < 0.001:
        raise ValueError(f"{name} must be above 0, not {value!r}.")
    return result


def count(value: object, name: str, least: int = 1) -> int:
    number = from_text(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or number % 1 != 0:
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}.")
    return int(number)


def count_or_none(value: object, name: str) -> int | None:
    return None if value is None else count(value, name)


def functions(value: object, name: str) -> tuple[Callable[..., Any], ...]:
    try:
        found = tuple(import_string(path) for path in strings(value, name))
    except ImportError as error:
        raise ValueError(f"{name} names something that cannot be imported: {error}.") from error
    if not all(map(callable, found)):
        raise TypeError(f"{name} must name functions, but {value!r} does not.")
    return found


def patterns(value: object, name: str) -> tuple[re.Pattern[str], ...]:
    items = list(value) if isinstance(value, list | tuple) else value
    if isinstance(items, list) and all(isinstance(item, re.Pattern | str) for item in items):
        try:
            return tuple(map(re.compile, items))
        except re.error as error:
            raise ValueError(
                f"{name} has a bad regular expression, {error.pattern!r}: {error}."
            ) from error
    raise TypeError(f"{name} must be a list of regular expressions, not {value!r}.")


def option(default: T, parse: Callable[[Any, str], T]) -> T:
    """A dataclass field that `load` fills from the key of the same name in upper case."""
    return field(default=default, metadata={"parse": parse})


def load(shape: type[T], given: object, name: str) -> T:
    """Build a settings dataclass, or raise with every problem at once."""
    if not isinstance(given, Mapping):
        raise InvalidSettings(name, [f"must be a dict, not {given!r}."])
    parsers = {f.name.upper(): f.metadata["parse"] for f in fields(shape)}  # type: ignore[arg-type]
    values, problems = {}, []
    for key, value in given.items():
        if key not in parsers:
            hint = suggest(key, tuple(parsers)) or f" The keys are {', '.join(parsers)}."
            problems.append(f"unknown key {key!r}.{hint}")
            continue
        try:
            values[key.lower()] = parsers[key](value, key)
        except InvalidSettings as error:
            problems += error.problems
        except (TypeError, ValueError) as error:
            problems.append(str(error))
    if problems:
        raise InvalidSettings(name, problems)
    return shape(**values)
