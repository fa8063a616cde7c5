"""An empty cache for one test, made by moving to unused names. Nothing is flushed."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.test.signals import setting_changed

from django_stampede import locmem
from django_stampede.backends.aliases import StampedeBackend, get_cache
from django_stampede.checks import is_subclass
from django_stampede.runtime.executors import drive
from django_stampede.runtime.primitives import clear_bounded_dicts
from django_stampede.stores.redis.breaker import ERRORS

logger = logging.getLogger("django_stampede")


@contextmanager
def empty_caches() -> Iterator[None]:
    """Within the block, each cache with one of our backends starts empty."""
    # One for all aliases, so that two which share their keys still do. It has no colon, as
    # django-redis takes a key's prefix to end at the first.
    suffix = f"-test-{secrets.token_hex(8)}"

    def follow(*, setting: str, **kwargs: object) -> None:
        if setting == "CACHES":  # the test overrides it
            _empty_all(suffix, stack)

    with ExitStack() as stack:
        stack.callback(clear_bounded_dicts)
        _empty_all(suffix, stack)
        clear_bounded_dicts()
        setting_changed.connect(follow)
        try:
            yield
        finally:
            setting_changed.disconnect(follow)


def _empty_all(suffix: str, stack: ExitStack) -> None:
    for alias, given in caches.settings.items():
        is_done = any(str(given.get(name)).endswith(suffix) for name in ("LOCATION", "KEY_PREFIX"))
        if is_done or not is_subclass(given.get("BACKEND"), StampedeBackend):
            continue
        if isinstance(backend := get_cache(alias), locmem.LocMemStampedeCache):
            stack.callback(locmem.discard_stores, suffix)
            stack.enter_context(_renamed(alias, "LOCATION", suffix))
        elif _ignores_prefix(backend):
            raise ImproperlyConfigured(
                f"The cache {alias!r} leaves KEY_PREFIX out of its keys, so a test cannot have "
                "keys of its own. Use the prefix in its KEY_FUNCTION, or test with "
                "LocMemStampedeCache."
            )
        else:
            stack.callback(_remove_keys, backend, suffix)
            stack.enter_context(_renamed(alias, "KEY_PREFIX", suffix))


def _ignores_prefix(backend: StampedeBackend) -> bool:
    make_key = backend.handle().make_key
    with suppress(Exception):  # a KEY_FUNCTION may need a tenant, which the test has yet to choose
        return make_key("key", None, "one") == make_key("key", None, "another")
    return False


def _remove_keys(backend: StampedeBackend, suffix: str) -> None:
    """Call it once the usual prefix is back: only from there are tags and leases plain keys."""
    try:
        drive(backend.handle().store.remove_matching(f"*{suffix}*", backend.scan_batch))
    except ERRORS as error:
        logger.warning("The keys with %r in their names stay until they expire: %s", suffix, error)


@contextmanager
def _renamed(alias: str, setting: str, suffix: str) -> Iterator[None]:
    """Changes the settings in place. With `override_settings`, pytest-django's `settings` fixture
    could end after this, and bring the test's names back."""
    given, backend = caches.settings[alias], get_cache(alias)

    def switch(name: object) -> None:
        # First, or a refresh that is still running would go on under the other name.
        backend.handle().runtime.shut_down()
        given[setting] = name
        params = {key: value for key, value in given.items() if key not in ("BACKEND", "LOCATION")}
        backend.switch_to(given.get("LOCATION", ""), params)

    usual = given.get(setting, "")
    switch(f"{usual}{suffix}")
    try:
        yield
    finally:
        switch(usual)
