"""Sending purges: off the caller's thread, several keys at once, and again until they arrive."""

import atexit
import logging
import os
import threading
from collections.abc import Iterable
from contextlib import suppress

from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed

from django_stampede.conf.pages import site_settings
from django_stampede.proxies.backends import Proxy
from django_stampede.proxies.keys import ALL_PAGES
from django_stampede.runtime.primitives import Event, clock, start_thread

logger = logging.getLogger("django_stampede")
# Race: a page leaves Django, is purged, and only then reaches the proxy, which keeps it. So each
# key is purged once more, this many seconds after its change.
# Test: test_a_page_that_is_purged_on_its_way_to_the_proxy_is_purged_again
REPEAT_AFTER = 1.0
PAUSE = 0.02
LONGEST_PAUSE = 2.0
# With more keys than this waiting, all pages are purged in their place.
MAX_KEYS = 2000
# How long an exiting process goes on trying.
EXIT_PATIENCE = 5.0


class Purger:
    """What one proxy has yet to be told. Its thread runs only while there is something."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._changed_at: dict[str, float] = {}
        self._unsent: set[str] = set()  # those that have not been sent at all since their change
        self._lock = threading.Lock()
        self._is_running = False
        self._failures = 0
        self._closed = Event()

    def add(self, keys: Iterable[str]) -> None:
        with self._lock:
            self._note(keys)
            if len(self._changed_at) > MAX_KEYS:
                self._changed_at.clear()
                self._unsent.clear()
                self._note([ALL_PAGES])
            if not (self._is_running or self._closed.is_set):
                with suppress(RuntimeError):  # the process is exiting, and `finish` sends them
                    start_thread("purges", self._run)
                    self._is_running = True

    def _note(self, keys: Iterable[str]) -> None:
        now = clock()
        for key in keys:
            self._changed_at[key] = now
            self._unsent.add(key)

    def _run(self) -> None:
        while not self._closed.block(min(PAUSE * 2 ** min(self._failures, 10), LONGEST_PAUSE)):
            self._send_due()
            with self._lock:
                if not self._changed_at:
                    self._is_running = False
                    return

    def _send_due(self) -> None:
        began = clock()
        with self._lock:
            due = {
                key: at
                for key, at in self._changed_at.items()
                if key in self._unsent or at + REPEAT_AFTER <= began
            }
        keys = list(due)
        size = self._proxy.batch_size
        try:
            for start in range(0, len(keys), size):
                self._proxy.purge(keys[start : start + size])
        except Exception as error:
            if not self._failures:
                name = type(self._proxy).__name__
                logger.warning("Could not purge %s, and will keep trying: %r", name, error)
            self._failures += 1
            return
        self._failures = 0
        with self._lock:
            for key, at in due.items():
                if self._changed_at.get(key) == at:  # and not changed again meanwhile
                    self._unsent.discard(key)
                    if at + REPEAT_AFTER <= began:
                        del self._changed_at[key]

    def close(self) -> None:
        self._closed.set()

    def finish(self) -> None:
        """Send what is left on this thread, and give up after a few failures."""
        self.close()
        self._failures = min(self._failures, 1)
        deadline = clock() + EXIT_PATIENCE
        while self._changed_at and self._failures < 3 and clock() < deadline:
            self._send_due()
            Event().block(PAUSE)
        if self._changed_at:
            name = type(self._proxy).__name__
            logger.error("%s was not purged, and may serve old pages until they expire.", name)


# By process id, since a forked child has none of its parent's threads.
_purgers: dict[int, list[Purger]] = {}


def purge(keys: Iterable[str]) -> None:
    """Call it once our own cache has the change. It neither waits nor raises."""
    purgers = _purgers.get(os.getpid())
    if purgers is None:
        try:
            proxies = site_settings().proxies
        except ImproperlyConfigured:  # no page is served with such settings
            return
        purgers = _purgers.setdefault(os.getpid(), list(map(Purger, proxies)))
    if purgers:
        keys = list(keys)
        for purger in purgers:
            purger.add(keys)


@atexit.register
def finish_purges() -> None:
    for purger in _purgers.pop(os.getpid(), ()):
        purger.finish()


def _reload(setting: str, **kwargs: object) -> None:
    if setting == "STAMPEDE_PAGES":
        for purger in _purgers.pop(os.getpid(), ()):
            purger.close()


setting_changed.connect(_reload)
