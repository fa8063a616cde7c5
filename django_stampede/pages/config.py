"""How one view's pages are cached: the decorator's arguments, or the middleware's `TTL`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from django_stampede.conf.lifetimes import Ttl
from django_stampede.conf.pages import TRACKING_PARAMS
from django_stampede.core.options import UNSET, JitterArg, TrackArg
from django_stampede.core.tags import Tags

__all__ = ["TRACKING_PARAMS", "PagePolicy"]  # sites import the first from here


@dataclass(frozen=True, slots=True)
class PagePolicy:
    ttl: tuple[Ttl, Ttl]
    # The decorated view's name; empty for the middleware. One URL can lead to several views.
    view: str = ""
    # It stands on a method, so part of the view has run before it.
    inside_view: bool = False
    cache: str | None = None
    key_prefix: str | None = None
    jitter: JitterArg = UNSET
    tags: Tags | Callable[..., Tags] = ()
    vary_on: Callable[..., object] | Iterable[object] | None = None
    per_user: bool = False
    browser_ttl: int = 0
    track: TrackArg = UNSET
    max_lag: float | None = None
