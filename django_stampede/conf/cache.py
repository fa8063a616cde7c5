"""The `STAMPEDE` setting of one cache."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from django_stampede.conf.parsing import (
    Jitter,
    count,
    count_or_none,
    duration,
    flag,
    from_text,
    functions,
    load,
    one_of,
    option,
    parse_jitter,
    positive,
    strings,
    wait_limit,
)

Carrier = Callable[[], AbstractContextManager[Any]]
REFRESH_MODES = ("background", "inline")


@dataclass(frozen=True)
class LocalSettings:
    max_bytes: int = option(64_000_000, count)
    max_age: float = option(60.0, positive)


def _local(value: object, name: str) -> LocalSettings | None:
    return None if value is None or value is False else load(LocalSettings, value, name)


def _lags(value: object, name: str) -> tuple[tuple[str, float], ...]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict of names to seconds, not {value!r}.")
    return tuple((key, duration(from_text(lag), f"{name}[{key!r}]")) for key, lag in value.items())


@dataclass(frozen=True)
class TrackSettings:
    """Its labels are looked up later, when the models have been loaded."""

    ignore: tuple[str, ...] = option((), strings)
    max_lag: tuple[tuple[str, float], ...] = option((), _lags)
    replica_lag: tuple[tuple[str, float], ...] = option((), _lags)


def _track(value: object, name: str) -> TrackSettings | None:
    return None if value is None or value is False else load(TrackSettings, value, name)


@dataclass(frozen=True, eq=False)
class Settings:
    lease: float = option(5.0, positive)
    max_rebuild: float = option(300.0, positive)
    wait: float = option(20.0, lambda value, name: wait_limit(from_text(value), name))
    jitter: Jitter = option(Jitter(), parse_jitter)
    refresh: str = option("background", partial(one_of, REFRESH_MODES))
    workers: int = option(4, count)
    max_queue: int = option(1000, partial(count, least=0))
    carry: tuple[Carrier, ...] = option((), functions)
    on_outage: str = option("compute", partial(one_of, ("compute", "memory", "raise")))
    outage_ttl: float = option(30.0, positive)
    max_concurrent_rebuilds: int | None = option(None, count_or_none)
    local: LocalSettings | None = option(None, _local)
    track: TrackSettings | None = option(None, _track)
    stats: bool = option(False, flag)
