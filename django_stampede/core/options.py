"""A call's options, checked and with the cache's defaults filled in."""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple

from django_stampede import conf
from django_stampede.conf.lifetimes import Lifetime, Seconds, is_pair, parse_lifetime
from django_stampede.core.entry import MARKED_STALE, UNTIMED
from django_stampede.core.store import Obey
from django_stampede.core.tags import MAX_TAGS, parse_tags


class Unset(Enum):
    """An argument that was not given, where None has a meaning."""

    UNSET = "unset"
    __hash__ = object.__hash__  # Enum's own runs in Python, several times on each hit

    def __repr__(self) -> str:
        return "..."


UNSET: Final = Unset.UNSET
JitterArg = Seconds | str | Unset | None
WaitArg = Seconds | Unset | None
TrackArg = bool | Unset
RefreshArg = Literal["background", "inline"] | Unset
# "either" is remember for a plain ttl and flexible for a pair. "write" always replaces.
# "output" is flexible, for a page or a fragment.
Style = Literal["remember", "flexible", "either", "write", "output"]


class OnOutage(Enum):
    """What a call does when the server is away."""

    FALL_BACK = auto()  # go on with the runtime's fallback store
    RAISE = auto()  # at once if the server is known to be down, but keep a computed value
    TRY_ANYWAY = auto()  # a write must reach the server, or raise


TRY_ANYWAY = OnOutage.TRY_ANYWAY  # a member is slow to look up


class Options(NamedTuple):
    """How one call reads, waits and stores."""

    lifetime: Lifetime | Callable[[Any], object]
    jitter: conf.Jitter
    tags: tuple[str, ...]
    wait: float
    error_ttl: float
    inline: bool
    patience: float
    serves_stale: bool
    flags: int  # for the entries that it stores
    stale_flags: int  # those that make an entry stale in its eyes
    on_outage: OnOutage
    obey: Obey
    tracked: bool = False  # the call has track=True, or the cache has TRACK and it does not say
    opts_out: bool = False  # the call has track=False
    is_output: bool = False  # for a page or a fragment
    max_lag: float | None = None
    force: bool = False  # only its own run will do
    queues_last: bool = False  # for a permit: no visitor is waiting for it

    def lifetime_of(self, value: object) -> Lifetime:
        lifetime = self.lifetime
        if not isinstance(lifetime, Lifetime):
            ttl = lifetime(value)
            if self.flags & UNTIMED and is_pair(ttl):
                raise TypeError(f"The ttl function returned a pair, {ttl!r}. Use flexible().")
            lifetime = parse_lifetime(ttl)
        return lifetime.jittered(self.jitter)


def parse_max_lag(track: object, max_lag: object) -> float | None:
    if type(track) is not bool and track is not UNSET:
        raise TypeError(f"track must be True or False, not {track!r}.")
    if max_lag is not None and track is False:
        raise ValueError("max_lag is for tracked entries, so it cannot go with track=False.")
    return None if max_lag is None else conf.duration(max_lag, "max_lag")


def make_options(
    settings: conf.Settings,
    style: Style,
    ttl: object,
    jitter: object = UNSET,
    tags: object = (),
    wait: object = UNSET,
    error_ttl: object = 0,
    refresh: object = UNSET,
    patience: object = 0,
    track: object = UNSET,
    max_lag: object = None,
) -> Options:
    # Hits check their arguments too, so the usual, hashable ones are checked only once.
    if (type(tags) is tuple or type(tags) is str) and not callable(ttl):
        try:
            return _known(
                settings,
                style,
                ttl,
                jitter,
                tags,
                wait,
                error_ttl,
                refresh,
                patience,
                track,
                max_lag,
            )
        except TypeError:
            pass  # unhashable, or wrong: the call below tells which
    return _options(
        settings, style, ttl, jitter, tags, wait, error_ttl, refresh, patience, track, max_lag
    )


def _options(
    settings: conf.Settings,
    style: Style,
    ttl: object,
    jitter: object,
    tags: object,
    wait: object,
    error_ttl: object,
    refresh: object,
    patience: object,
    track: object,
    max_lag: object,
) -> Options:
    is_output = style == "output"
    if is_output:
        style = "flexible"
    if style == "either":
        style = "flexible" if is_pair(ttl) else "remember"
    if style == "remember" and is_pair(ttl):
        raise TypeError(f"remember() takes one ttl, not {ttl!r}. For a pair, use flexible().")
    if style == "flexible" and not (is_pair(ttl) or callable(ttl)):
        raise TypeError(
            f"flexible() takes a pair, (fresh, total), not {ttl!r}. For one ttl, use remember()."
        )
    if refresh is UNSET:
        refresh = settings.refresh
    reads = style != "write"
    on_outage = OnOutage.RAISE if settings.on_outage == "raise" else OnOutage.FALL_BACK
    return Options(
        lifetime=ttl if callable(ttl) else parse_lifetime(ttl),
        jitter=settings.jitter if jitter is UNSET else conf.parse_jitter(jitter),
        tags=parse_tags(tags),
        wait=settings.wait if wait is UNSET else conf.wait_limit(wait, "wait"),
        error_ttl=conf.duration(error_ttl, "error_ttl"),
        inline=conf.one_of(conf.REFRESH_MODES, refresh, "refresh") == "inline",
        patience=conf.duration(patience, "patience"),
        serves_stale=style == "flexible",
        flags=UNTIMED if style == "remember" else 0,
        stale_flags=MARKED_STALE if style == "remember" else MARKED_STALE | UNTIMED,
        on_outage=on_outage if reads else OnOutage.TRY_ANYWAY,
        obey="error_ttl" if reads else "nothing",
        tracked=settings.track is not None if track is UNSET else track is True,
        opts_out=track is False,
        is_output=is_output,
        max_lag=parse_max_lag(track, max_lag),
    )


_known = lru_cache(maxsize=1024, typed=True)(_options)


def flexible_options(
    settings: conf.Settings,
    ttl: object,
    jitter: object,
    tags: tuple[str, ...],
    track: object,
    max_lag: object,
    refresh: RefreshArg = UNSET,
) -> Options:
    """For a page or fragment. `tags` are parsed already, and our own do not count to the limit."""
    checked = tags if len(tags) <= MAX_TAGS else ()
    options = make_options(
        settings, "output", ttl, jitter, checked, refresh=refresh, track=track, max_lag=max_lag
    )
    return options if checked is tags else options._replace(tags=tuple(dict.fromkeys(tags)))
