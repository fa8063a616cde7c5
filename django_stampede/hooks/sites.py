"""Seeing each use of the current `Site`, which Django keeps in the process and loads only once."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from django.apps import apps

from django_stampede.hooks import events
from django_stampede.hooks.patching import Patch, PatchSet

_Method = Callable[..., Any]


def _get_current(original: _Method) -> _Method:
    def get_current(manager: object, *args: object, **kwargs: object) -> object:
        proceed = partial(original, manager, *args, **kwargs)
        for listener in events.site_wanted:
            proceed = partial(listener, proceed, manager)
        return proceed()

    return get_current


@cache
def site_patches() -> PatchSet:
    from django.contrib.sites.models import SiteManager  # it fails unless the app is installed

    return PatchSet(Patch(SiteManager, "get_current", _get_current))


def install() -> None:
    if apps.models_ready and apps.is_installed("django.contrib.sites"):
        site_patches().apply()


def uninstall() -> None:
    if site_patches.cache_info().currsize:
        site_patches().remove()
