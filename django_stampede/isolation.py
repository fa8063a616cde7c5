"""An empty cache for one test, behind `EmptyCacheMixin` and the `empty_cache` fixture.

Nothing is flushed, since the server may be shared with other tests or a running site. Each cache
gets a random suffix on its KEY_PREFIX (on its LOCATION, if it is in memory), and what the test
stored under that name is removed afterwards.
"""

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
from django_stampede.stores.redis.errors import ERRORS

logger = logging.getLogger("django_stampede")


@contextmanager
def empty_caches() -> Iterator[None]:
    """Within the block, each cache with one of our backends starts empty."""
    # All aliases get the same suffix, so that two which share their keys still do. It has no
    # colon, because django-redis takes a key's prefix to end at the first one.
    suffix = f"-test-{secrets.token_hex(8)}"

    def on_setting_changed(*, setting: str, **kwargs: object) -> None:
        if setting == "CACHES":  # the test has overridden CACHES, so empty the new ones too
            _empty_all(suffix, stack)

    with ExitStack() as stack:
        stack.callback(clear_bounded_dicts)
        _empty_all(suffix, stack)
        clear_bounded_dicts()
        setting_changed.connect(on_setting_changed)
        try:
            yield
        finally:
            setting_changed.disconnect(on_setting_changed)


def _empty_all(suffix: str, stack: ExitStack) -> None:
    for alias, given in caches.settings.items():
        names = given.get("LOCATION"), given.get("KEY_PREFIX")
        is_renamed = any(str(name).endswith(suffix) for name in names)
        if is_renamed or not is_subclass(given.get("BACKEND"), StampedeBackend):
            continue
        backend = get_cache(alias)
        if isinstance(backend, locmem.LocMemStampedeCache):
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
    # A KEY_FUNCTION may raise here, if it needs a tenant that the test has not chosen yet.
    with suppress(Exception):
        return make_key("key", None, "one") == make_key("key", None, "another")
    return False


def _remove_keys(backend: StampedeBackend, suffix: str) -> None:
    """Remove all that the test stored.

    Call this after the usual prefix is restored. Under the test's own prefix, the store would
    recognise the test's tags and leases as its own records, and not remove them as plain keys.
    """
    try:
        drive(backend.handle().store.remove_matching(f"*{suffix}*", backend.scan_batch))
    except ERRORS as error:
        logger.warning("The keys with %r in their names stay until they expire: %s", suffix, error)


@contextmanager
def _renamed(alias: str, setting: str, suffix: str) -> Iterator[None]:
    """Add `suffix` to one setting of a cache.

    This changes the settings in place. If it used `override_settings`, pytest-django's `settings`
    fixture could be torn down after it, and would then restore the test's names.
    """
    given = caches.settings[alias]
    backend = get_cache(alias)

    def switch(name: object) -> None:
        # Stop background work first, or a running refresh would store under the new name.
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
