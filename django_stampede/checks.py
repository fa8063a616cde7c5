"""System checks for the CACHES, STAMPEDE_PAGES and MIDDLEWARE settings."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import dropwhile
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib.sessions.backends.cache import SessionStore as CacheSessions
from django.core.cache.backends.dummy import DummyCache
from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.middleware.cache import FetchFromCacheMiddleware, UpdateCacheMiddleware
from django.utils.module_loading import import_string
from django_redis.client import DefaultClient, HerdClient

from django_stampede import conf
from django_stampede.backends.aliases import StampedeBackend
from django_stampede.cache import HERD_CLIENT_PROBLEM
from django_stampede.cluster import ClusterClient
from django_stampede.conf.pages import SiteSettings
from django_stampede.conf.tracking import MIDDLEWARE


def is_subclass(path: object, base: type) -> bool:
    """Whether the dotted `path` names a subclass of `base`."""
    try:
        found = import_string(str(path))
    except ImportError:
        return False  # Django raises its own error for a path that cannot be imported
    return isinstance(found, type) and issubclass(found, base)


def _overrides_get_client(path: object) -> bool:
    """Whether a CLIENT_CLASS chooses servers by a method that is not django-redis' own."""
    if not is_subclass(path, DefaultClient):
        return False
    found = import_string(str(path))
    methods = found.get_client, found.get_client_with_index
    return not all(method.__module__.startswith("django_redis.") for method in methods)


def _has_broken_hash_tag(prefix: str) -> bool:
    """Whether the first "{" is never closed, or is closed at once."""
    _, brace, rest = prefix.partition("{")
    return bool(brace) and rest.find("}") < 1


def check_caches(**kwargs: Any) -> list[CheckMessage]:
    return [
        message
        for alias, given in settings.CACHES.items()
        for message in _check_cache(alias, given)
    ]


def _check_cache(alias: str, given: Mapping[str, Any]) -> Iterator[CheckMessage]:
    name = f'CACHES["{alias}"]'
    options = given.get("OPTIONS", {})
    if not is_subclass(given.get("BACKEND"), StampedeBackend):
        if "STAMPEDE" in given:
            yield Warning(
                f"{name} has STAMPEDE settings, which its BACKEND ignores.",
                hint='Set BACKEND to "django_stampede.cache.StampedeCache".',
                id="stampede.W001",
            )
        return
    try:
        conf.load(conf.Settings, given.get("STAMPEDE", {}), f'{name}["STAMPEDE"]')
    except conf.InvalidSettings as error:
        yield from (Error(problem, id="stampede.E001") for problem in error.problems)
    if "STAMPEDE" in options:
        yield Error(
            f'{name} has "STAMPEDE" inside "OPTIONS", where it is not read.',
            hint='Move it up, beside "OPTIONS".',
            id="stampede.E002",
        )
    if is_subclass(options.get("CLIENT_CLASS"), HerdClient):
        yield Error(f"{name}: {HERD_CLIENT_PROBLEM}", id="stampede.E003")
    if _overrides_get_client(options.get("CLIENT_CLASS")) and not _is_silenced("W003"):
        yield Error(
            f"{name} has a CLIENT_CLASS with its own get_client(). Inherited methods follow it, "
            "but remember(), flexible(), pages and locks use LOCATION. If the two differ, "
            "delete() misses what those store.",
            hint="Give each server a cache alias. If they do not differ, silence this check.",
            id="stampede.E011",
        )
    if options.get("CONNECTION_POOL_KWARGS", {}).get("decode_responses"):
        yield Error(
            f"{name} sets decode_responses, but entries are bytes.",
            hint="Remove it from CONNECTION_POOL_KWARGS.",
            id="stampede.E004",
        )
    is_cluster = is_subclass(options.get("CLIENT_CLASS"), ClusterClient)
    if _has_broken_hash_tag(given.get("KEY_PREFIX", "")) and is_cluster:
        yield Error(
            f"{name} has an empty or unclosed hash tag in KEY_PREFIX, which would put a value and "
            "its lease in different Cluster slots.",
            hint="Remove the braces, or put a name between them.",
            id="stampede.E005",
        )


def check_pages(**kwargs: Any) -> list[CheckMessage]:
    try:
        site = conf.load(SiteSettings, getattr(settings, "STAMPEDE_PAGES", {}), "STAMPEDE_PAGES")
    except conf.InvalidSettings as error:
        return [Error(problem, id="stampede.E006") for problem in error.problems]
    return [*_check_stack(), *_check_page_cache(site.cache), *_check_sessions(site.cache)]


def refuse_unsafe_stack() -> None:
    """For the middleware, as a web server runs no checks and these errors would leak pages."""
    for error in _check_stack():
        if not error.is_silenced():
            raise ImproperlyConfigured(f"{error.msg} {error.hint} ({error.id})")


def _is_silenced(warning: str) -> bool:
    """By the id that an error had while it was a warning."""
    return f"stampede.{warning}" in settings.SILENCED_SYSTEM_CHECKS


def _from_our_middleware_on() -> list[str]:
    """The end of MIDDLEWARE. Empty if ours is not in it."""
    ours = import_string(MIDDLEWARE)
    return list(dropwhile(lambda path: not is_subclass(path, ours), settings.MIDDLEWARE or ()))


def _check_stack() -> Iterator[CheckMessage]:
    stack = _from_our_middleware_on()
    if not stack:
        return
    if len(stack) > 1:
        yield Error(
            f"FlexibleCacheMiddleware is not last in MIDDLEWARE, so a hit would skip the view "
            f"checks of {', '.join(stack[1:])}.",
            hint="Move it to the end.",
            id="stampede.E007",
        )
    djangos = (UpdateCacheMiddleware, FetchFromCacheMiddleware)
    has_djangos = any(is_subclass(path, each) for path in settings.MIDDLEWARE for each in djangos)
    if has_djangos and not _is_silenced("W002"):
        yield Error(
            "Django's own cache middleware is installed too. It would share pages that are "
            "personal, and serve those that were invalidated.",
            hint="Remove UpdateCacheMiddleware and FetchFromCacheMiddleware.",
            id="stampede.E010",
        )


def _check_sessions(alias: str) -> Iterator[CheckMessage]:
    is_only_cached = is_subclass(f"{settings.SESSION_ENGINE}.SessionStore", CacheSessions)
    if not (is_only_cached and _from_our_middleware_on()):
        return
    if _servers_of(alias) & _servers_of(settings.SESSION_CACHE_ALIAS):
        yield Warning(
            "Sessions are kept only in the Redis that also holds pages. If pages fill it, visitors "
            "are logged out, or cannot log in.",
            hint='Set SESSION_ENGINE to "django.contrib.sessions.backends.cached_db", or give '
            "sessions a Redis of their own.",
            id="stampede.W004",
        )


def _servers_of(alias: str) -> set[object]:
    """The addresses in a cache's LOCATION. A server's databases all share its memory."""
    location = settings.CACHES.get(alias, {}).get("LOCATION", "")
    urls = location.replace(";", ",").split(",") if isinstance(location, str) else location
    servers: set[object] = set()
    for url in urls:
        with suppress(ValueError):  # the backend has the better error for a malformed one
            parts = urlsplit(str(url).strip())
            if parts.scheme:
                servers.add((parts.hostname, parts.port or 6379) if parts.hostname else parts.path)
    return servers


def _check_page_cache(alias: str) -> Iterator[CheckMessage]:
    if not _from_our_middleware_on():
        return
    backend = settings.CACHES.get(alias, {}).get("BACKEND")
    if not (is_subclass(backend, StampedeBackend) or is_subclass(backend, DummyCache)):
        yield Error(
            f"FlexibleCacheMiddleware cannot use the cache {alias!r}, which is a {backend}.",
            hint=f'Set CACHES["{alias}"]["BACKEND"] to "django_stampede.cache.StampedeCache".',
            id="stampede.E008",
        )
