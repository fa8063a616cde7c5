"""For a server that may be away: what it has yet to be told, and whether it is there at all."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from django_stampede.runtime.primitives import Event, clock, start_thread

T = TypeVar("T")
# How long a process waits for a server that it has never heard from: once, and again as it exits.
FIRST_ANSWER = 0.5


class FirstContact:
    """Makes the first call to a server on a thread, so that nobody sits through its timeouts.

    Once that call is over, either the server has answered or its breaker is open. Further calls
    are then quick in both cases.
    """

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call
        self._over = Event()
        self._deadline: float | None = None
        self._lock = threading.Lock()

    def skip(self) -> None:
        self._over.set()

    def is_over(self) -> bool:
        """Start the call if need be, and wait for it until FIRST_ANSWER after its start."""
        if self._over.is_set:
            return True
        with self._lock:
            if self._deadline is None:
                self._deadline = clock() + FIRST_ANSWER
                try:
                    start_thread("first-contact", self._run)
                except RuntimeError:  # no thread can start at exit
                    self.skip()
        return self._over.block(max(0.0, self._deadline - clock()))

    def is_hung(self) -> bool:
        """Whether the call was started, and is not over after one more wait."""
        return self._deadline is not None and not self._over.block(FIRST_ANSWER)

    def _run(self) -> None:
        with suppress(Exception):
            self._call()
        self._over.set()


class RetrySet(ABC, Generic[T]):
    """Holds each item until a send that began after it was last added has got through.

    A subclass says how to send, and how long to pause between attempts. The thread runs only
    while there is something to do.
    """

    def __init__(self, thread_name: str) -> None:
        # Each item has a token, which is a new object each time that the item is added.
        self.backlog: dict[T, object] = {}
        self._thread_name = thread_name
        self._lock = threading.RLock()
        self._is_retrying = False
        self._closed = Event()

    def close(self) -> None:
        """End the thread. What is still in the backlog stays unsent."""
        self._closed.set()

    @abstractmethod
    def _attempt(self) -> bool:
        """Try to send the backlog. To keep the thread going, return False or raise."""

    @abstractmethod
    def _pause(self, attempts: int) -> float:
        """The seconds to wait after this many attempts."""

    def _caught_up(self) -> None:
        """Called with the lock held as the thread ends, when nothing is left to send."""

    def _add(self, items: Iterable[T]) -> None:
        with self._lock:
            self.backlog.update(dict.fromkeys(items, object()))

    def _start_retrying(self) -> None:
        """Call it with the lock held. At exit it raises RuntimeError, as no thread can start."""
        if not self._is_retrying:
            start_thread(self._thread_name, self._retry)
            self._is_retrying = True

    @contextmanager
    def _sending(self, wanted: Iterable[T]) -> Iterator[Iterable[T]]:
        """Give those of `wanted` that are in the backlog, and drop them unless the block raises."""
        sent = {item: token for item in wanted if (token := self.backlog.get(item))}
        yield sent
        if sent:
            self._drop(sent)

    def _drop(self, sent: dict[T, object]) -> None:
        with self._lock:
            for item, token in sent.items():
                # Race: a writer adds the item again while a sender's command is on its way. That
                # command may have run before the new write, so it does not count for it. The new
                # token keeps the item in the backlog.
                # Test: test_an_item_that_is_added_again_during_a_send_is_kept
                if self.backlog.get(item) is token:
                    del self.backlog[item]

    def _retry(self) -> None:
        for attempts in itertools.count():
            if self._closed.block(self._pause(attempts)):
                return
            with suppress(Exception):
                if self._attempt() and self._stop_if_empty():
                    return

    def _stop_if_empty(self) -> bool:
        with self._lock:
            if self.backlog:
                return False
            self._is_retrying = False
            self._caught_up()
            return True
