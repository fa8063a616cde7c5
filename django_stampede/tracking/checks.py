from collections.abc import Iterator

from django.conf import settings
from django.core.checks import CheckMessage, Error

from django_stampede import conf
from django_stampede.tracking.listening import tracked_aliases
from django_stampede.tracking.policy import TrackPolicy


def check_tracking(**kwargs: object) -> list[CheckMessage]:
    return [
        Error(problem, id="stampede.E009")
        for alias in tracked_aliases()
        for problem in _wrong_labels(alias)
    ]


def _wrong_labels(alias: str) -> Iterator[str]:
    name = f'CACHES["{alias}"]["STAMPEDE"]["TRACK"]'
    try:
        given = conf.load(conf.TrackSettings, settings.CACHES[alias]["STAMPEDE"]["TRACK"], name)
    except conf.InvalidSettings:
        return  # E001 has them
    yield from (f"{name}: {problem}" for problem in TrackPolicy(given).problems)
