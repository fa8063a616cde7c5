"""Timing a wait on an event loop that something else may block."""

import asyncio
from collections.abc import Callable

SLICES = 10


class LoopTimer:
    """Counts in slices, one after another, so a blocked loop uses up one however long it stays so.

    A single timer would be overdue once the loop runs again, and beat a reply that came long ago.
    """

    __slots__ = ("_handle", "_left", "_on_expiry", "_slice")

    def __init__(self, seconds: float, on_expiry: Callable[[], object] = lambda: None) -> None:
        self._slice = seconds / SLICES
        self._left = SLICES
        self._on_expiry = on_expiry

    @property
    def expired(self) -> bool:
        return not self._left

    def __enter__(self) -> "LoopTimer":
        self._start_slice()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._handle.cancel()

    def _start_slice(self) -> None:
        self._handle = asyncio.get_running_loop().call_later(self._slice, self._end_slice)

    def _end_slice(self) -> None:
        self._left -= 1
        if self._left:
            self._start_slice()
        else:
            self._on_expiry()
