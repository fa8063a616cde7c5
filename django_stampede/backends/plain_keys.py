"""Telling whatever is being built of the keys that Django's cache methods read and write.

A tracked entry depends on each key that it read: see `core/keys_read.py`. A render that counts in a
key has an effect, as if it wrote to the database, and a hit would not have it.
"""

import re
from contextlib import suppress
from decimal import Decimal
from functools import cache
from importlib import import_module

from django.conf import settings

from django_stampede.core.capture import (
    current_capture,
    note_key_read,
    note_key_written,
    open_captures,
)
from django_stampede.core.entry import Entry
from django_stampede.core.handle import Runtime
from django_stampede.core.key_use import Content
from django_stampede.core.keys_read import ABSENT, PRESENT, CacheKey
from django_stampede.hooks.stack import calling_line
from django_stampede.runtime.pickling import is_pickled_alike

_DJANGOS_SESSIONS = "django.contrib.sessions."
_ONE = b"1"  # as django-redis stores it
_CAN_COUNT = int, float, Decimal, list, tuple, dict, set
_NEW = "the new "


@cache
def _session_prefixes(engine: str) -> tuple[str, ...]:
    try:
        own = import_module(engine).SessionStore.cache_key_prefix
    except Exception:  # it keeps no sessions in a cache, or the site has none
        own = None
    return (_DJANGOS_SESSIONS, own) if own and isinstance(own, str) else (_DJANGOS_SESSIONS,)


def is_session(name: object) -> bool:
    """A session is its visitor's, and `visitor/` deals with it. Its key is also a secret."""
    return isinstance(name, str) and name.startswith(_session_prefixes(settings.SESSION_ENGINE))


def note_read(runtime: Runtime, name: object, key: str, found: Content | None) -> None:
    """`name` is the key as the caller wrote it. An invalid entry reads as none."""
    if current_capture() is None or is_session(name):
        return
    if found is None or (isinstance(found, Entry) and found.invalid):
        found = ABSENT
    note_key_read(runtime, key, found)


def note_default(runtime: Runtime, key: str, default: object) -> None:
    """The caller of `get()` is given this if the key is missing. Call it after `note_read`."""
    if type(default) not in _CAN_COUNT:
        return
    capture = current_capture()
    read = CacheKey(runtime.alias, key)
    if capture and capture.is_tracked and capture.keys and read in capture.keys:
        with suppress(Exception):  # the serializer may refuse it, and the caller not store it
            capture.keys.defaults[read] = runtime.codec.plain(default)


def entry_read(runtime: Runtime, key: str) -> Entry | None:
    """What the request or a build has read from this key, if it is a plain value."""
    for capture in open_captures.get():
        entry = capture.keys and capture.keys.entry_read(CacheKey(runtime.alias, key))
        if entry and entry.payload == entry.raw:
            return entry
    return None


def as_written_back(runtime: Runtime, read: Entry, value: object, raw: bytes) -> bytes:
    """The bytes that were read if `value` is the same as theirs, and otherwise `raw`.

    Wagtail writes back each rendition that it reads. Pickle may give that other bytes, which would
    count as an effect, and end every page with the same picture.
    """
    with suppress(Exception):  # a value that cannot be compared is another
        if raw != read.raw and is_pickled_alike(runtime.codec.value(read), value):
            return read.raw
    return raw


def note_write(runtime: Runtime, name: object, key: str, raw: bytes | None) -> None:
    """`raw` is None for a removal. To read a key and then change it is to count in it."""
    for capture in open_captures.get():
        if raw is None and capture.writes:  # what it had added was a lock
            capture.writes.pop(_NEW + _in_words(name), None)
    if not _was_read(runtime, key):
        return
    if note_key_written(runtime, key, ABSENT if raw is None else Entry(raw)):
        note_count(name)
    elif raw and entry_read(runtime, key) is None and _may_start_a_count(runtime, key, raw):
        _note_effect(_NEW + _in_words(name))


def _may_start_a_count(runtime: Runtime, key: str, raw: bytes) -> bool:
    """`set(key, get(key, 100) - 1)` starts as a fill does. The next render tells which it is."""
    capture = current_capture()
    defaults = capture.keys.defaults if capture and capture.keys else {}
    return raw == _ONE or raw != defaults.get(CacheKey(runtime.alias, key), raw)


def _was_read(runtime: Runtime, key: str) -> bool:
    for capture in open_captures.get():
        if capture.keys and CacheKey(runtime.alias, key) in capture.keys:
            return True
    return False


def note_add(runtime: Runtime, name: object, key: str, *, was_absent: bool) -> None:
    """`add()` tells whether the key was there, and a rate limit counts from its second call on.

    Call it after `note_write`. With no read before it, an `add()` is not taken to fill the key.
    """
    if current_capture() is None or is_session(name) or _was_read(runtime, key):
        return
    if was_absent:  # not as a read, which the new key would outdate at once
        _note_effect(_NEW + _in_words(name))
    else:
        # A view's rate limit has a key for each visitor, which its fragments do not show.
        note_key_read(runtime, key, PRESENT, is_output=True)


def note_count(name: object) -> None:
    _note_effect(f"the {_in_words(name)}")


def _in_words(name: object) -> str:
    """Without its numbers, so that a counter for each product is one reason and one warning."""
    return f"cache key {re.sub(r'[0-9a-f]{16,}|[0-9]+', '#', str(name))!r}"


def _note_effect(what: str) -> None:
    capture = current_capture()
    if capture is None or not capture.is_tracked:
        return
    capture.writes.setdefault(what, calling_line() or "a logging handler")
    if capture.tracer:
        capture.tracer.note("write", what)
