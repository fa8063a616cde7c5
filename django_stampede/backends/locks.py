"""Named locks, for `cache.lock()` and `cache.alock()`.

A lock is a key that holds its owner's token, exactly as redis-py's is. So a process that still runs
plain django-redis is excluded too. `BaseLock` has the steps, as coroutines. `Lock` runs them with
`drive()`, and `AsyncLock` awaits them.

A caller first tries to take the lock. If it is held, the caller lines up behind this process's
other waiters. Only the first in line asks the store again, whenever a release is announced or
`sleep` has passed.
"""

import asyncio
import logging
import math
import os
import threading
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Self, TypeVar, overload

import redis.lock
from redis.exceptions import LockError, LockNotOwnedError

from django_stampede import conf
from django_stampede.conf.lifetimes import Ttl
from django_stampede.core.handle import Handle
from django_stampede.core.store import LockStore
from django_stampede.exceptions import LockTimeout
from django_stampede.runtime.executors import BLOCKING, Callback, drive, is_async, running_loop
from django_stampede.runtime.primitives import FairSemaphore, clock
from django_stampede.runtime.renewer import RENEWALS_PER_PERIOD, Renewal

logger = logging.getLogger("django_stampede")
T = TypeVar("T")


def _new_token() -> bytes:
    return uuid.uuid4().hex.encode()


class LockWaiting(NamedTuple):
    """How `acquire()` waits, unless it is given other arguments."""

    sleep: float
    blocking: bool
    timeout: Ttl


class BaseLock:
    """The steps that the sync and the async lock share."""

    def __init__(
        self,
        handle: Callable[[], Handle],
        key: tuple[str, int | None],
        timeout: Ttl,
        renew: bool,
        owner: str | None,
        waiting: LockWaiting,
        thread_local: bool,
    ) -> None:
        if owner is not None and not (isinstance(owner, str) and owner):
            raise TypeError(f"owner must be a non-empty string, not {owner!r}.")
        seconds = None if timeout is None else conf.duration(timeout, "timeout")
        self.name = ""
        self._key = key
        self.timeout = seconds or (handle().runtime.settings.lease if renew else None)
        self.sleep = conf.duration(waiting.sleep, "sleep")
        self.blocking = waiting.blocking
        self.blocking_timeout = None if waiting.timeout is None else _limit(waiting.timeout)
        self.thread_local = thread_local
        self.local: Any = threading.local() if thread_local else SimpleNamespace()
        self.local.token = None
        self._handle = handle
        self._renews = renew
        self._renewals: dict[bytes, Renewal] = {}
        self._fixed_token = owner.encode() if owner else None
        self._last_token = self._fixed_token or _new_token()
        # `owner` can be read before the lock is taken, so the next attempt's token is made ahead.
        # It is kept by process id, or a parent and its child would use the same one.
        self._unused_tokens = {os.getpid(): self._last_token}

    async def _store(self) -> LockStore:
        """The store. The first call also works out the lock's full name, if that is not set."""
        # Ask for the handle each time: after a fork, this object needs the child's runtime.
        handle = self._handle()
        self.name = self.name or await handle.key(*self._key)
        return handle.store

    @property
    def owner(self) -> str:
        """What `restore_lock()` needs to release this lock from elsewhere."""
        return (self._token or self._last_token).decode()

    @property
    def _token(self) -> bytes | None:
        return getattr(self.local, "token", None)

    async def _acquire(
        self,
        sleep: float | None = None,
        blocking: bool | None = None,
        blocking_timeout: Ttl = None,
        token: str | bytes | None = None,
    ) -> bool:
        """Take the lock, waiting if that is allowed. The arguments are redis-py's."""
        limit = self.blocking_timeout if blocking_timeout is None else _limit(blocking_timeout)
        if not (self.blocking if blocking is None else blocking):
            limit = 0
        deadline = clock() + (math.inf if limit is None else limit)
        given = (token.encode() if isinstance(token, str) else token) or self._fixed_token
        attempt = given or self._unused_tokens.pop(os.getpid(), None) or _new_token()
        unique = not given
        if await self._try(attempt, unique):
            return True
        if limit != 0 and await self._queue(attempt, unique, sleep or self.sleep, deadline):
            return True
        if unique:
            self._unused_tokens[os.getpid()] = attempt
        return False

    async def _try(self, token: bytes, unique: bool) -> bool:
        """Ask the store for the lock once, and start to renew it if that was asked for.

        `unique` says that no other attempt has this token. Finding the token in the store then
        means that this attempt got through, and releasing it can harm nobody else.
        """
        try:
            asked = await self._store()
            if not await asked.lock(self.name, token, self.timeout or math.inf, unique):
                return False
        except BaseException as error:
            # A caller who was cancelled may have got the lock without learning of it.
            if unique and not isinstance(error, Exception):
                with suppress(Exception):
                    await (await self._store()).unlock(self.name, token)
            raise
        self.local.token = self._last_token = token
        if self._renews and (timeout := self.timeout):
            store = self._handle().stores.blocking

            def renew(_: object) -> list[bool]:
                store.check([self.name])
                return [drive(store.extend_lock(self.name, token, timeout, replace=True))]

            renewer = self._handle().runtime.renewer
            interval = timeout / RENEWALS_PER_PERIOD
            self._renewals[token] = renewer.keep(interval, renew, token, lambda: None)
        return True

    async def _queue(self, token: bytes, unique: bool, sleep: float, deadline: float) -> bool:
        """Wait for the lock until the deadline, in line with this process's other waiters."""
        executor = self._handle().executor
        with self._handle().runtime.turnstiles.line(self.name) as line:
            if executor.blocks and running_loop():
                # This caller blocks an event loop, and a waiter ahead of it may be a task of that
                # loop, which could never move on. So it gets a line of its own.
                line = FairSemaphore(1)
            if not await line.acquire(executor.wait, deadline - clock()):
                return await self._try(token, unique)
            try:
                self._handle().store.listen(self.name)
                while True:
                    with self._handle().runtime.wakeups.watch([self.name]) as woken:
                        if await self._try(token, unique):
                            return True
                        left = deadline - clock()
                        if left <= 0:
                            return False
                        # Check again after `sleep`: nobody announces an expiry, or a release by
                        # plain django-redis.
                        await executor.wait(woken, min(sleep, left))
            finally:
                line.release()

    async def _acquire_or_raise(self, blocking: bool | None = None, seconds: Ttl = None) -> None:
        if not await self._acquire(blocking=blocking, blocking_timeout=seconds):
            raise LockTimeout(
                f"The lock {self.name!r} is still held by someone else. Wait longer, or give "
                "the lock a shorter timeout so that a dead holder's runs out sooner.",
                lock_name=self.name,
            )

    def _held_token(self, action: str) -> bytes:
        token = self._token
        if token is None:
            raise LockError(f"Cannot {action} the lock {self.name!r}: it is not held.", self.name)
        return token

    def _not_owned(self, action: str) -> LockNotOwnedError:
        message = f"Cannot {action} the lock {self.name!r}: it ran out, or was never this owner's."
        return LockNotOwnedError(message, lock_name=self.name)

    async def _release(self, token: bytes | None = None) -> None:
        token = token or self._held_token("release")
        self._handle().runtime.renewer.drop(self._renewals.pop(token, None))
        # Clear the token first. Once the lock is free, another caller that shares this object may
        # take it, and that caller's token must not be wiped.
        if self._token == token:
            self.local.token = None
        try:
            released = await (await self._store()).unlock(self.name, token)
        except asyncio.CancelledError:
            # The release may not have been sent, and nobody else will send it.
            with suppress(Exception):
                await (await self._store()).unlock(self.name, token)
            raise
        if not released:
            raise self._not_owned("release")

    async def _force_release(self) -> None:
        self._handle().runtime.renewer.drop(self._renewals.pop(self._token or b"", None))
        self.local.token = None
        await (await self._store()).unlock(self.name, None)

    async def _extend(self, seconds: Ttl, replace: bool) -> Literal[True]:
        token = self._held_token("extend")
        if self.timeout is None:
            raise LockError(f"Cannot extend the lock {self.name!r}: it has no timeout.", self.name)
        store = await self._store()
        if not await store.extend_lock(
            self.name, token, conf.seconds(seconds, "The time"), replace
        ):
            raise self._not_owned("extend")
        return True

    async def _holder(self) -> bytes | None:
        """The token of whoever holds the lock, or None."""
        await self._store()
        return await self._handle().store.get(self.name, "primary")

    async def _owned(self) -> bool:
        return self._token is not None and await self._holder() == self._token

    async def _get(self, callback: Callback | None) -> Any:
        self._check(callback)
        return await self._acquire(blocking=False) and await self._run(callback)

    async def _block(self, seconds: Ttl, callback: Callback | None) -> Any:
        self._check(callback)
        await self._acquire_or_raise(True, math.inf if seconds is None else seconds)
        return await self._run(callback)

    def _check(self, callback: object) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"The callback must be callable, not {callback!r}.")

    async def _run(self, callback: Callback | None) -> Any:
        """With the lock held: run the callback and release. Without a callback, keep the lock."""
        if callback is None:
            return True
        token = self._token
        left_running: list[Future[Any]] = []
        try:
            return await self._handle().executor.call(callback, left_running.append)
        finally:
            if left_running:
                # The caller was cancelled, but its sync callback runs on and still needs the
                # lock. Have the callback's thread release it, through a copy that blocks.
                twin = copy(self)
                blocking = self._handle().on(BLOCKING)
                twin._handle = lambda: blocking
                left_running[0].add_done_callback(lambda _: drive(twin._release_quietly(token)))
            else:
                await self._release_quietly(token)

    async def _release_quietly(self, token: bytes | None) -> None:
        """Release the lock, and log a failure instead of raising it."""
        try:
            await self._release(token)
        except LockError:
            logger.warning(
                "The lock %r ran out while its holder was still working. "
                "Give it a longer timeout, or renew=True.",
                self.name,
            )
        except Exception as error:
            logger.warning("Could not release the lock %r: %s", self.name, error)

    async def _exit(self, error: BaseException | None) -> None:
        if error is None:
            await self._release()
        else:
            # Do not let an error about the lock hide the error of the `with` block.
            await self._release_quietly(None)


def _limit(seconds: Ttl) -> float:
    return conf.wait_limit(seconds, "The time to wait")


class Lock(BaseLock, redis.lock.Lock):
    """redis-py's lock, with Laravel's `get` and `block`. A release wakes its waiters at once."""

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
        drive(self._acquire_or_raise())
        return self

    def __exit__(
        self, exc_type: object, exc_value: BaseException | None, traceback: object
    ) -> None:
        drive(self._exit(exc_value))


class AsyncLock(BaseLock):
    """The methods of `Lock`, awaited."""

    @overload
    async def get(self) -> bool: ...
    @overload
    async def get(self, callback: Callable[[], Awaitable[T]]) -> T | Literal[False]: ...
    @overload
    async def get(self, callback: Callable[[], T]) -> T | Literal[False]: ...
    async def get(self, callback: Callable[[], Any] | None = None) -> Any:
        return await self._get(callback)

    @overload
    async def block(self, seconds: Ttl) -> Literal[True]: ...
    @overload
    async def block(self, seconds: Ttl, callback: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def block(self, seconds: Ttl, callback: Callable[[], T]) -> T: ...
    async def block(self, seconds: Ttl, callback: Callable[[], Any] | None = None) -> Any:
        return await self._block(seconds, callback)

    acquire = BaseLock._acquire
    release = BaseLock._release
    force_release = BaseLock._force_release
    owned = BaseLock._owned

    async def extend(self, additional_time: Ttl, replace_ttl: bool = False) -> Literal[True]:
        return await self._extend(additional_time, replace_ttl)

    async def reacquire(self) -> Literal[True]:
        return await self._extend(self.timeout, replace=True)

    async def locked(self) -> bool:
        return await self._holder() is not None

    async def __aenter__(self) -> Self:
        await self._acquire_or_raise()
        return self

    async def __aexit__(
        self, exc_type: object, exc_value: BaseException | None, traceback: object
    ) -> None:
        await self._exit(exc_value)
