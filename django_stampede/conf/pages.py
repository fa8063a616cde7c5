"""The `STAMPEDE_PAGES` setting, and those of Django's that each request needs."""

import fnmatch
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import unquote_plus

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.core.signals import setting_changed
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import cached_property

from django_stampede.conf import parsing
from django_stampede.conf.lifetimes import Ttl, is_pair, parse_lifetime
from django_stampede.conf.release import default_release
from django_stampede.hooks.request import meta_name
from django_stampede.keying import digest

MAX_BODY = 2 * 1024 * 1024
MAX_URL = 2048
Locale = tuple[str | None, str]  # a language and a time zone


def _pair(value: Any, name: str) -> tuple[Any, Any]:
    if not is_pair(value):
        raise TypeError(f"{name} must be a pair, (fresh, total), not {value!r}.")
    pair = tuple(map(parsing.from_text, value))
    try:
        parse_lifetime(pair)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is wrong. {error}") from error
    return pair[0], pair[1]


def _alias(value: object, name: str) -> str:
    return parsing.one_of(tuple(settings.CACHES), value, name)


def _globs(value: object, name: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, parsing.strings(value, name))) or "(?!)")


def _headers(value: object, name: str) -> tuple[str, ...]:
    return tuple(map(meta_name, parsing.strings(value, name)))


def _headers_or_keys(value: object, name: str) -> frozenset[str]:
    return frozenset(_headers(value, name) + parsing.strings(value, name))


def _names(value: object, name: str) -> frozenset[str]:
    return frozenset(parsing.strings(value, name))


def _tests(value: object, name: str) -> tuple[Callable[[HttpRequest], object], ...]:
    found = parsing.functions(value, name)
    if any(iscoroutinefunction(test) or iscoroutinefunction(type(test).__call__) for test in found):
        raise TypeError(f"{name} must name sync functions of a request, but {value!r} does not.")
    return found


def _proxies(value: object, name: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or not all(
        isinstance(each, dict) and isinstance(each.get("BACKEND"), str) for each in value
    ):
        raise TypeError(f'{name} must be a list of dicts, each with a "BACKEND".')
    proxies = []
    for params in value:
        unknown = params.keys() - {"BACKEND", "LOCATION", "OPTIONS"}
        if unknown:
            raise ValueError(f"{name} takes BACKEND, LOCATION and OPTIONS, not {unknown.pop()!r}.")
        (backend,) = parsing.functions([params["BACKEND"]], name)
        if not hasattr(backend, "purge"):
            raise TypeError(f"{name} must name a subclass of Proxy, not {params['BACKEND']!r}.")
        try:
            proxies.append(backend(params))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is wrong. {error}") from error
    return tuple(proxies)


def _release(value: object, name: str) -> str | None:
    if value is not None and type(value) not in (str, int):
        raise TypeError(f"{name} must be a string, such as a commit id, not {value!r}.")
    return None if value is None else str(value).strip()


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
    ttl: tuple[Ttl, Ttl] = parsing.option((60, 600), _pair)
    cache: str = parsing.option("default", _alias)
    exclude_paths: tuple[re.Pattern[str], ...] = parsing.option((), parsing.patterns)
    ignore_params: re.Pattern[str] = parsing.option(_TRACKING_PATTERN, _globs)
    vary_cookies: tuple[str, ...] = parsing.option((), parsing.strings)
    bypass_cookies: tuple[str, ...] = parsing.option((), parsing.strings)
    bypass_headers: tuple[str, ...] = parsing.option(DEFAULT_BYPASS_HEADERS, _headers)
    bypass_if: tuple[Callable[[HttpRequest], object], ...] = parsing.option((), _tests)
    vary_headers: tuple[str, ...] = parsing.option((), _headers)
    ignore_headers: frozenset[str] = parsing.option(frozenset(), _headers_or_keys)
    shared_attributes: frozenset[str] = parsing.option(frozenset(), _names)
    max_variants: int = parsing.option(1000, parsing.count)
    proxies: tuple[Any, ...] = parsing.option((), _proxies)  # each is a `proxies.Proxy`
    release: str | None = parsing.option(None, _release)
    learn_holes: bool = parsing.option(True, parsing.flag)
    auto_holes: bool = parsing.option(True, parsing.flag)  # accepted, and without effect

    @property
    def release_name(self) -> str:
        return default_release() if self.release is None else self.release

    @cached_property
    def key_suffix(self) -> str:
        """What the release adds to the key of each page and fragment."""
        name = self.release_name
        return name and f".{digest(name)[:16]}"


@cache
def site_settings() -> SiteSettings:
    return parsing.load(SiteSettings, getattr(settings, "STAMPEDE_PAGES", {}), "STAMPEDE_PAGES")


def without_ignored(query_string: str, keep: Collection[str] = ()) -> str:
    """A query without the parameters in `IGNORE_PARAMS`, apart from those to `keep`."""
    is_ignored = site_settings().ignore_params.match
    named = ((unquote_plus(part.partition("=")[0]), part) for part in query_string.split("&"))
    return "&".join(part for name, part in named if part and (name in keep or not is_ignored(name)))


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
