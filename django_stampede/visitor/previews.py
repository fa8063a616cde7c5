"""Requests that may see what is not public yet. They neither read nor store pages or fragments."""

from functools import partial

from django.http import HttpRequest

from django_stampede.pages.config import site_settings
from django_stampede.runtime.executors import Executor


def reason_for_preview(request: HttpRequest) -> str | None:
    if getattr(request, "is_preview", False):
        return "preview"
    tests = site_settings().bypass_if
    return "bypass-if" if tests and any(test(request) for test in tests) else None


def may_be_preview(request: HttpRequest) -> bool:
    """False for nearly every request, and quick."""
    return bool(getattr(request, "is_preview", False) or site_settings().bypass_if)


async def areason_for_preview(executor: Executor, request: HttpRequest) -> str | None:
    if not site_settings().bypass_if:
        return reason_for_preview(request)
    reason: str | None = await executor.call(partial(reason_for_preview, request))  # it may query
    return reason
