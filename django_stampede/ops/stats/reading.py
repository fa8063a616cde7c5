"""Fetching the stored statistics of a cache."""

import time
from collections.abc import Sequence

from django.conf import settings

from django_stampede.backends.aliases import runtime_of
from django_stampede.core.counts import HOUR, HOURS_KEPT, Series, Sheet
from django_stampede.runtime.executors import drive
from django_stampede.stores.redis import breaker


class StatsUnavailable(Exception):
    """There are no statistics to show. The message says why, and what to do."""


def counting_aliases() -> list[str]:
    """The caches that have STATS on."""
    runtimes = {alias: runtime_of(alias) for alias in settings.CACHES}
    return [alias for alias, runtime in runtimes.items() if runtime and runtime.counter]


def kept_hours() -> range:
    now = int(time.time() // HOUR)
    return range(now - HOURS_KEPT, now + 1)


def read_sheets(alias: str, series: Sequence[Series], hours: range) -> dict[Sheet, dict[str, int]]:
    if alias not in settings.CACHES:
        raise StatsUnavailable(
            f"No cache is named {alias!r}. The caches are: {', '.join(settings.CACHES)}."
        )
    if (runtime := runtime_of(alias)) is None:
        raise StatsUnavailable(
            f"The cache {alias!r} keeps no statistics, as its BACKEND is not django_stampede's."
        )
    if runtime.counter is None:
        raise StatsUnavailable(
            f'Statistics are off. Set CACHES["{alias}"]["STAMPEDE"]["STATS"] to True, and restart '
            "the site's processes."
        )
    runtime.counter.send()  # so that a process sees what it has just done
    sheets = [Sheet(name, hour) for name in series for hour in hours]
    try:
        found = drive(runtime.stores.blocking.read_counts(sheets))
    except breaker.ERRORS as error:
        raise StatsUnavailable(f"The statistics of {alias!r} cannot be read: {error}") from error
    return dict(zip(sheets, found, strict=True))
