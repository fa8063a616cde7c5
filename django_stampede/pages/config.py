"""How pages are cached: site-wide, and for one view."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed
from django.http import HttpRequest
from django.utils import timezone
from django.utils.module_loading import import_string

from django_stampede import conf
from django_stampede.core.lifetimes import Ttl, is_pair, parse_lifetime
from django_stampede.core.options import UNSET, JitterArg
from django_stampede.core.tags import Tags
from django_stampede.keying import digest
from django_stampede.runtime.executors import is_async

MAX_BODY = 2 * 1024 * 1024
MAX_URL = 2048
Locale = tuple[str | None, str]  # a language and a time zone


def _pair(value: Any, name: str) -> tuple[Any, Any]:
    if not is_pair(value):
        raise TypeError(f"{name} must be a pair, (fresh, total), not {value!r}.")
    pair = tuple(map(conf.from_text, value))
    try:
        parse_lifetime(pair)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is wrong. {error}") from error
    return pair[0], pair[1]


def _alias(value: object, name: str) -> str:
    return conf.one_of(tuple(settings.CACHES), value, name)


def _globs(value: object, name: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, conf.strings(value, name))) or "(?!)")


def meta_name(header: str) -> str:
    name = header.strip().upper().replace("-", "_")
    return name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"


def header_name(key: str) -> str:
    return key.removeprefix("HTTP_").replace("_", "-").lower()


def _headers(value: object, name: str) -> tuple[str, ...]:
    return tuple(map(meta_name, conf.strings(value, name)))


def _headers_or_keys(value: object, name: str) -> frozenset[str]:
    return frozenset(_headers(value, name) + conf.strings(value, name))


def _flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def _names(value: object, name: str) -> frozenset[str]:
    return frozenset(conf.strings(value, name))


def _tests(value: object, name: str) -> tuple[Callable[[HttpRequest], object], ...]:
    try:
        found = tuple(map(import_string, conf.strings(value, name)))
    except ImportError as error:
        raise ValueError(f"{name} names something that cannot be imported: {error}.") from error
    if not all(callable(test) and not is_async(test) for test in found):
        raise TypeError(f"{name} must name sync functions of a request, but {value!r} does not.")
    return found


def _key_suffix(value: object, name: str) -> str:
    if value is not None and type(value) not in (str, int):
        raise TypeError(f"{name} must be a string, such as a commit id, not {value!r}.")
    text = "" if value is None else str(value).strip()
    return text and f".{digest(text)[:16]}"


# What advertising, analytics and mail services add to a link.
TRACKING_PARAMS = (
    "utm_*", "gclid", "gclsrc", "dclid", "gbraid", "wbraid", "gad_source", "gad_campaignid",
    "srsltid", "_ga", "_gl", "fbclid", "igshid", "igsh", "msclkid", "twclid", "ttclid", "yclid",
    "li_fat_id", "epik", "mc_cid", "mc_eid", "_hsenc", "_hsmi", "__hstc", "__hssc", "__hsfp",
    "hsCtaTracking", "mkt_tok", "_kx", "mtm_*", "pk_campaign", "pk_kwd",
)  # fmt: skip
_TRACKING_PATTERN = _globs(TRACKING_PARAMS, "IGNORE_PARAMS")
DEFAULT_BYPASS_HEADERS = ("HTTP_X_API_KEY",)


@dataclass(frozen=True)
class SiteSettings:
    ttl: tuple[Ttl, Ttl] = conf.option((60, 600), _pair)
    cache: str = conf.option("default", _alias)
    exclude_paths: tuple[re.Pattern[str], ...] = conf.option((), conf.patterns)
    ignore_params: re.Pattern[str] = conf.option(_TRACKING_PATTERN, _globs)
    vary_cookies: tuple[str, ...] = conf.option((), conf.strings)
    bypass_cookies: tuple[str, ...] = conf.option((), conf.strings)
    bypass_headers: tuple[str, ...] = conf.option(DEFAULT_BYPASS_HEADERS, _headers)
    bypass_if: tuple[Callable[[HttpRequest], object], ...] = conf.option((), _tests)
    vary_headers: tuple[str, ...] = conf.option((), _headers)
    ignore_headers: frozenset[str] = conf.option(frozenset(), _headers_or_keys)
    shared_attributes: frozenset[str] = conf.option(frozenset(), _names)
    release: str = conf.option("", _key_suffix)
    auto_holes: bool = conf.option(False, _flag)


@cache
def site_settings() -> SiteSettings:
    return conf.load(SiteSettings, getattr(settings, "STAMPEDE_PAGES", {}), "STAMPEDE_PAGES")


@cache
def session_cookie() -> str:
    return str(settings.SESSION_COOKIE_NAME)


@cache
def default_locale() -> Locale:
    return settings.LANGUAGE_CODE, str(timezone.get_default_timezone())


def _reload(**kwargs: object) -> None:
    site_settings.cache_clear()
    session_cookie.cache_clear()
    default_locale.cache_clear()


setting_changed.connect(_reload)


@dataclass(frozen=True, slots=True)
class Policy:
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
    track: bool = True
    max_lag: float | None = None
