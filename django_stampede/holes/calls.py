"""`on_each_visit`: what a view does for every response, also for those from the cache."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync
from django.db import connections, transaction
from django.db.models import Choices
from django.http import HttpRequest, HttpResponseBase

from django_stampede.holes import arguments
from django_stampede.holes.collector import collector_for_calls
from django_stampede.holes.stored import CannotFill, StoredArgument, VisitCall
from django_stampede.hooks import private
from django_stampede.runtime.executors import AWAITING, is_async
from django_stampede.visitor.watch import REPLAY

Function = Callable[..., object]


def on_each_visit(
    request: HttpRequest, response: HttpResponseBase, function: Function, *args: object
) -> None:
    """Call `function(request, response, *args)` for this response, and for each hit on its page."""
    if not _is_deferred(request, function, args):
        blocking(function)(request, response, *args)


async def aon_each_visit(
    request: HttpRequest, response: HttpResponseBase, function: Function, *args: object
) -> None:
    """`on_each_visit` for an async view."""
    if not _is_deferred(request, function, args):
        await AWAITING.call(partial(function, request, response, *args))


def blocking(function: Any) -> Function:
    return async_to_sync(function) if is_async(function) else function


def _is_deferred(request: HttpRequest, function: Function, args: Sequence[object]) -> bool:
    """Hand the call to the page that is being rendered. False if it is to be made now."""
    module, name = _name_of(function)
    visitor = [request, getattr(request, "user", request), getattr(request, "session", request)]
    if any(value is part for value in args for part in visitor):
        raise TypeError(
            f"on_each_visit() would store this visitor for all. Let {name}() take the user and "
            "the session from the request that it is given."
        )
    collector = collector_for_calls(request)
    if collector is None:
        return hasattr(request, REPLAY)  # a replay is no visit, so its call is dropped
    try:
        encoded = [_encode(value, collector.rows.add) for value in args]
    except arguments.Unstorable as error:
        raise TypeError(f"on_each_visit() cannot store an argument of {name}(): {error}.") from None
    collector.calls.append(VisitCall(module, name, encoded))
    return True


def _encode(value: object, add_row: arguments.AddRow) -> StoredArgument:
    try:
        return arguments.encode(value, add_row, may_evaluate=True)
    except arguments.Unnameable:
        if isinstance(value, Choices):  # which compares, and is saved, as its value
            return arguments.encode(value.value, add_row)
        raise


def _name_of(function: Function) -> tuple[str, str]:
    module = getattr(function, "__module__", "")
    name = getattr(function, "__qualname__", "")
    try:
        if find(module, name) == function:
            return module, name
    except CannotFill:
        pass
    raise TypeError(
        "on_each_visit() needs a function that another process can import by its name, so no "
        f"lambda, inner function, partial or method of an instance. It got {function!r}."
    )


def find(module: str, name: str) -> Function:
    found = arguments.find_by_name(module, name)
    if not callable(found):
        raise CannotFill(f"there is no function {module}.{name}")
    return found


def run(request: HttpRequest, calls: Sequence[Callable[[], object]]) -> None:
    """Make the calls, in the transactions that ATOMIC_REQUESTS would have given the view."""
    exempt = private.non_atomic_aliases(getattr(request.resolver_match, "func", None))
    with ExitStack() as stack:
        for alias, options in connections.settings.items():
            if options["ATOMIC_REQUESTS"] and alias not in exempt:
                stack.enter_context(transaction.atomic(using=alias))
        for call in calls:
            call()
