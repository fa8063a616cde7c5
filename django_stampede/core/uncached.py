"""Work whose result is not stored, but which a cold cache causes, so the cap must count it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Generic, TypeVar

from django_stampede.core.build import Build, permit_for
from django_stampede.core.handle import Handle
from django_stampede.core.lease import Lease
from django_stampede.core.loaders import Draft, Loader
from django_stampede.core.options import Options
from django_stampede.exceptions import WaitTimeout
from django_stampede.runtime.executors import Executor, LeftRunning
from django_stampede.runtime.primitives import clock

T = TypeVar("T")


class _Work(Loader, Generic[T]):
    result: T

    def __init__(self, options: Options, work: Callable[[], Awaitable[T]]) -> None:
        super().__init__({}, options)
        self._work = work

    async def run(self, executor: Executor, keys: Sequence[str], _: LeftRunning) -> None:
        self.result = await self._work()

    def drafts(self, outcome: None, keys: Sequence[str]) -> Mapping[str, Draft]:
        return {}


class NoPermit(WaitTimeout):
    """The work never started."""


async def run_under_cap(
    handle: Handle, options: Options, view: str, work: Callable[[], Awaitable[T]]
) -> T:
    """Do the work once a permit is free. Raises NoPermit if none is within `options.wait`."""
    permit = permit_for(handle, options, view)
    if permit is None:
        return await work()
    deadline = clock() + options.wait
    try:
        while not permit.is_granted:
            handle, is_worth_asking = await permit.wait(deadline - clock())
            if clock() >= deadline and not is_worth_asking:
                raise NoPermit(f"No permit was free within {options.wait:g} s.")
    except BaseException as error:
        if not isinstance(error, GeneratorExit):  # a closed coroutine cannot await
            await permit.give_back(handle.executor)
        raise
    loader = _Work(options, work)
    await Build(Lease(handle, options, permit), loader, ()).run()
    return loader.result
