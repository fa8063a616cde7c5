"""Finding one of our backends by its alias."""

from django.core.cache import DEFAULT_CACHE_ALIAS, caches
from django.core.cache.backends.dummy import DummyCache
from django.core.exceptions import ImproperlyConfigured

from django_stampede.backends.api import StampedeBackend
from django_stampede.backends.base import runtime_of

__all__ = ["StampedeBackend", "get_cache", "get_cache_unless_dummy", "runtime_of"]


def get_cache(alias: str = DEFAULT_CACHE_ALIAS) -> StampedeBackend:
    """`caches[alias]`, typed. Raises ImproperlyConfigured if that has another backend."""
    backend = caches[alias]
    if not isinstance(backend, StampedeBackend):
        raise ImproperlyConfigured(
            f"The cache {alias!r} is a {type(backend).__name__}, which has no stampede protection. "
            f'Set CACHES["{alias}"]["BACKEND"] to "django_stampede.cache.StampedeCache", or to '
            '"django_stampede.locmem.LocMemStampedeCache" where there is no Redis.'
        )
    return backend


def get_cache_unless_dummy(alias: str | None) -> StampedeBackend | None:
    """Like `get_cache`, but None where Django's DummyCache has switched caching off."""
    alias = alias or DEFAULT_CACHE_ALIAS
    backend = caches[alias]
    if isinstance(backend, StampedeBackend):
        return backend
    return None if isinstance(backend, DummyCache) else get_cache(alias)
