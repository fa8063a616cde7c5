"""Replacing attributes of other packages in a way that can be undone."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple


class Patch(NamedTuple):
    """One attribute to replace."""

    owner: Any  # a class or a module
    name: str
    wrap: Callable[[Any], Any]  # makes the replacement from the original


class _Applied(NamedTuple):
    original: object
    replacement: object
    was_inherited: bool


class PatchSet:
    """Patches that are made and undone together."""

    def __init__(self, *patches: Patch) -> None:
        self.patches = patches
        self.is_applied = False
        self._applied: dict[Patch, _Applied] = {}
        self._users = 0
        self._new_lock()
        if hasattr(os, "register_at_fork"):  # not on Windows
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def apply(self) -> None:
        with self._lock:
            for patch in self.patches:
                if patch not in self._applied:
                    self._applied[patch] = _apply(patch)
            self.is_applied = True

    def remove(self) -> None:
        with self._lock:
            self.is_applied = False
            for patch, applied in list(self._applied.items()):
                # If Sentry or the like has wrapped ours since, undoing ours would undo theirs.
                if vars(patch.owner).get(patch.name) is not applied.replacement:
                    continue
                if applied.was_inherited:
                    delattr(patch.owner, patch.name)
                else:
                    setattr(patch.owner, patch.name, applied.original)
                del self._applied[patch]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """They stay until the last of several threads has left its block."""
        with self._lock:
            self._users += 1
            self.apply()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self.remove()


def _apply(patch: Patch) -> _Applied:
    was_inherited = patch.name not in vars(patch.owner)
    original = getattr(patch.owner, patch.name)
    replacement = patch.wrap(original)
    if callable(replacement):
        replacement = wraps(original)(replacement)
    setattr(patch.owner, patch.name, replacement)
    return _Applied(original, replacement, was_inherited)
