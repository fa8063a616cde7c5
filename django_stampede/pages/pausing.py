"""Stopping the engine where it needs the view, and going on once Django has run that.

Middleware looks a page up in `process_view`, but sees the response only later, in `__call__`.
"""

import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, Final

Steps = Coroutine[Any, Any, Any]
PAUSED: Final = object()


@types.coroutine
def pause() -> Generator[Any, Any, Any]:
    """Gives what the steps are resumed with."""
    return (yield PAUSED)


@types.coroutine
def _advance(steps: Steps, step: Callable[[], Any]) -> Generator[Any, Any, Any]:
    while True:
        try:
            signal = step()
        except StopIteration as finished:
            return finished.value
        if signal is PAUSED:
            return PAUSED
        try:  # anything else is meant for the event loop
            step = partial(steps.send, (yield signal))
        except BaseException as error:
            step = partial(steps.throw, error)


async def resume(steps: Steps, value: Any = None) -> Any:
    """Run the steps to their result, or to PAUSED."""
    return await _advance(steps, partial(steps.send, value))


async def interrupt(steps: Steps, error: BaseException) -> Any:
    return await _advance(steps, partial(steps.throw, error))
