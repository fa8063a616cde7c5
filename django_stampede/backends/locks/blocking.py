from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar, overload

import redis.lock

from django_stampede.backends.locks.base import BaseLock
from django_stampede.core.lifetimes import Ttl
from django_stampede.runtime.executors import drive, is_async

T = TypeVar("T")


class Lock(BaseLock, redis.lock.Lock):
    """redis-py's lock, with Laravel's methods and a pushed wake-up."""

    redis: Any = None
    raise_on_release_error = True

    def _check(self, callback: object) -> None:
        super()._check(callback)
        if callback is not None and is_async(callback):
            raise TypeError("lock() cannot run an async callback. Use alock().")

    @overload
    def get(self) -> bool: ...
    @overload
    def get(self, callback: Callable[[], T]) -> T | Literal[False]: ...
    def get(self, callback: Callable[[], Any] | None = None) -> Any:
        """Try once. With a callback, run it and release."""
        return drive(self._get(callback))

    @overload
    def block(self, seconds: Ttl) -> Literal[True]: ...
    @overload
    def block(self, seconds: Ttl, callback: Callable[[], T]) -> T: ...
    def block(self, seconds: Ttl, callback: Callable[[], Any] | None = None) -> Any:
        """Wait for the lock or raise LockTimeout. With a callback, run it and release."""
        return drive(self._block(seconds, callback))

    def acquire(
        self,
        sleep: float | None = None,
        blocking: bool | None = None,
        blocking_timeout: Ttl = None,
        token: str | bytes | None = None,
    ) -> bool:
        return drive(self._acquire(sleep, blocking, blocking_timeout, token))

    def release(self) -> None:
        drive(self._release())

    def force_release(self) -> None:
        """Free the lock, whoever holds it."""
        drive(self._force_release())

    def extend(self, additional_time: Ttl, replace_ttl: bool = False) -> Literal[True]:
        return drive(self._extend(additional_time, replace_ttl))

    def reacquire(self) -> Literal[True]:
        return drive(self._extend(self.timeout, replace=True))

    def do_release(self, expected_token: str | bytes) -> None:
        token = expected_token.encode() if isinstance(expected_token, str) else expected_token
        drive(self._release(token))

    def locked(self) -> bool:
        return drive(self._holder()) is not None

    def owned(self) -> bool:
        return drive(self._owned())

    def __enter__(self) -> Self:
        drive(self._insist())
        return self

    def __exit__(
        self, exc_type: object, exc_value: BaseException | None, traceback: object
    ) -> None:
        drive(self._exit(exc_value))
