"""A memoized call's results, one for each language and time zone that the function used.

Only a run shows whether a function translates, and every process must learn of it. So the call's
own key holds the answer:

- A result that used neither is stored there as it is.
- Any other is stored there in a list, with the locale that it is for and a random token. A caller
  in another locale goes on to a key made of the token and that locale.

Removing or overwriting the call's key loses the token, and with it the results of all locales.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from django.utils import timezone, translation

from django_stampede import hooks
from django_stampede.backends import writes
from django_stampede.core.capture import current_request
from django_stampede.core.entry import NOT_PLAIN
from django_stampede.core.fetch import fetch_value
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import Draft, ValueLoader
from django_stampede.core.lookup import Found, Stale
from django_stampede.core.options import UNSET, Options
from django_stampede.hooks.locale import LANGUAGE, ZONE, note_locale, noting_locale
from django_stampede.keying import digest, spell
from django_stampede.runtime.executors import Callback, Executor, LeftRunning
from django_stampede.runtime.pickling import Pickled

_MARK = "stampede.localized"
Locale = dict[str, str | None]  # by LANGUAGE or ZONE


async def fetch_localized(
    handle: Handle,
    name: str,
    version: int | None,
    options: Options,
    callback: Callback,
    fallback: object,
) -> Any:
    """The result for the caller's locale. Each further key adds the language, the zone or both."""
    in_key: Locale = {}
    loader: LocalizedLoader | None = None

    def make_loader(found: Found) -> LocalizedLoader:
        nonlocal loader
        loader = LocalizedLoader(handle, key, name, options, callback, fallback, in_key)
        if isinstance(found, Stale) and _is_localized(found.value):
            loader.token = found.value[1]  # a routine refresh leaves the other locales theirs
        return loader

    while True:
        key = await handle.key(name, version)
        stored = await fetch_value(handle, key, name, options, callback, fallback, make_loader)
        if loader and loader.has_made(stored):
            return loader.result
        if not _is_localized(stored):
            return stored
        _, token, made_for, value = stored
        locale = _active(made_for)
        if locale == made_for:
            return value
        in_key = in_key | locale
        name = f"{name}:{digest(spell([token, locale]))}"


async def refresh_localized(
    handle: Handle, name: str, version: int | None, options: Options, callback: Callback
) -> Any:
    """Store a new result for the caller's locale, under a new token."""
    loaders = []

    def make_loader(key: str, name: str, options: Options, callback: Callback) -> LocalizedLoader:
        loaders.append(LocalizedLoader(handle, key, name, options, callback))
        return loaders[-1]

    await writes.overwrite(handle, name, version, options, callback, make_loader)
    return loaders[-1].result


class LocalizedLoader(ValueLoader):
    """Runs the function, and sees what it uses of the locale."""

    def __init__(
        self,
        handle: Handle,
        key: str,
        name: str,
        options: Options,
        callback: Callback,
        fallback: object = UNSET,
        in_key: Collection[str] = (),
    ) -> None:
        super().__init__(key, name, options, callback, fallback)
        self.token: str | None = None
        self.result: Any = None
        self._codec = handle.runtime.codec
        self._in_key = in_key
        self._used: set[str] = set()
        self._locale: Locale = {}
        self._stored: object = UNSET

    def has_made(self, stored: object) -> bool:
        """Whether this is the outcome of its own run. The caller then gets `result`."""
        return stored is self._stored

    async def run(self, executor: Executor, keys: Sequence[str], left_running: LeftRunning) -> Any:
        hooks.install()
        with noting_locale(set()):  # this look is no use by a function around this one
            self._locale = _active((LANGUAGE, ZONE))
        try:
            with noting_locale(self._used):
                return await super().run(executor, keys, left_running)
        finally:
            note_locale(*self._used)

    def drafts(self, outcome: Any, keys: Sequence[str]) -> Mapping[str, Draft]:
        lifetime = self.options.lifetime_of(outcome)
        # Serializing runs a lazy QuerySet, and JSON translates a lazy string.
        with noting_locale(self._used):
            stored = self._codec.prepare(outcome, current_request())
            if not issubclass(type(stored), Pickled | str | int):
                self._codec.payload(stored)
        note_locale(*self._used)
        used = sorted(self._used.difference(self._in_key))
        if used:
            token = self.token or secrets.token_hex(8)
            stored = [_MARK, token, {part: self._locale[part] for part in used}, stored]
        self.result = outcome
        self._stored = stored
        return {keys[0]: Draft(stored, lifetime, flags=NOT_PLAIN if used else 0)}


def _is_localized(stored: Any) -> bool:
    if type(stored) is not list or len(stored) != 4:
        return False
    return type(stored[0]) is str and stored[0] == _MARK


def _active(parts: Collection[str]) -> Locale:
    locale: Locale = {}
    if LANGUAGE in parts:
        locale[LANGUAGE] = translation.get_language()
    if ZONE in parts:
        locale[ZONE] = str(timezone.get_current_timezone())
    return locale
