from collections.abc import Awaitable, Callable
from typing import Any, Literal, Self, TypeVar, overload

from django_stampede.backends.locks.base import BaseLock
from django_stampede.core.lifetimes import Ttl

T = TypeVar("T")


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
        await self._insist()
        return self

    async def __aexit__(
        self, exc_type: object, exc_value: BaseException | None, traceback: object
    ) -> None:
        await self._exit(exc_value)
