"""`FlexibleCacheMiddleware`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponseBase

from django_stampede import hooks
from django_stampede.checks import refuse_unsafe_stack
from django_stampede.conf.pages import site_settings
from django_stampede.pages import unstored
from django_stampede.pages.config import PagePolicy
from django_stampede.pages.counting import count_request
from django_stampede.pages.filling import check_uncached
from django_stampede.pages.flags import DECORATED, STATUS
from django_stampede.pages.headers import CACHE_NAME, STATUS_HEADER, report_status, status_in
from django_stampede.pages.outcome import Outcome, bypass
from django_stampede.pages.pausing import PAUSED, Steps, interrupt, pause, resume
from django_stampede.pages.serve import serve
from django_stampede.pages.visit import Args, Kwargs, ViewCall
from django_stampede.runtime.executors import drive
from django_stampede.runtime.shield import Shield
from django_stampede.visitor.identity import authenticators_of, has_unknown_authenticator
from django_stampede.visitor.watch import REPLAY

_SHIELD = "_stampede_shield"
_SKIPPED = "_stampede_skipped"
_STEPS = "_stampede_steps"
_policy = lru_cache(maxsize=1)(PagePolicy)


class FlexibleCacheMiddleware:
    """Caches every page that can be shared. It goes last in MIDDLEWARE."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        refuse_unsafe_stack()
        hooks.install()
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
            self.process_view = self._look_up  # type: ignore[method-assign]

    def __call__(self, request: HttpRequest) -> Any:
        if not self._is_async:
            return drive(self._respond(request))
        if request.method not in ("GET", "HEAD"):
            return self._respond(request)
        # Django, not we, runs the view. So the whole call is what must outlive a hang-up.
        shield = Shield()
        setattr(request, _SHIELD, shield)
        return shield.run(self._respond(request))

    def process_view(self, request: HttpRequest, view: object, args: Args, kwargs: Kwargs) -> Any:
        # Here, and not in __call__, so that other middleware's process_view gates come first.
        return drive(self._look_up(request, view, args, kwargs))

    async def _look_up(self, request: HttpRequest, view: object, args: Args, kwargs: Kwargs) -> Any:
        if _STEPS not in vars(request):
            raise ImproperlyConfigured(
                "FlexibleCacheMiddleware works only in MIDDLEWARE. For a view, use @cache_flexible."
            )
        handler = getattr(getattr(view, "view_class", None), "get", None)
        if hasattr(view, DECORATED) or hasattr(handler, DECORATED):
            return None
        site = site_settings()
        refusal = None
        authenticators = authenticators_of(view)
        is_admin = request.resolver_match and "admin" in request.resolver_match.app_names
        if is_admin or (site.exclude_paths and _is_excluded(request.path)):
            refusal = "excluded"
        elif authenticators and has_unknown_authenticator(authenticators):
            refusal = "authenticator"
        elif request.method in ("GET", "HEAD") and REPLAY not in vars(request):
            is_never_cached = unstored.is_never_cached(view)
            reason = "private" if is_never_cached else unstored.reason_to_skip(request, "")
            if reason:  # a view that stores nothing takes the shortest way
                setattr(request, _SKIPPED, bypass(reason))
                return None
        # The steps pause where they need the view, and `_respond` resumes them with its response.
        call = ViewCall(pause, args, kwargs, vars(request).pop(_SHIELD, None))
        steps = serve(request, _policy(site.ttl), call, is_async=self._is_async, refusal=refusal)
        response = await resume(steps)
        if response is not PAUSED:
            return response
        setattr(request, _STEPS, steps)
        return None

    async def _respond(self, request: HttpRequest) -> Any:
        attributes = vars(request)
        # A view may send its request, or a copy, through the middleware again.
        outer_steps = attributes.get(_STEPS)
        attributes[_STEPS] = None
        try:
            response = self.get_response(request)
            if self._is_async:
                response = await response
        except BaseException as error:
            if attributes[_STEPS] is None:
                raise
            return await interrupt(attributes[_STEPS], error)
        else:
            return await _finish(request, attributes[_STEPS], response)
        finally:
            attributes[_STEPS] = outer_steps


async def _finish(request: HttpRequest, steps: Steps | None, response: Any) -> Any:
    """Paused steps hold the page's lease, so they must be resumed whatever the view returned."""
    if not isinstance(response, HttpResponseBase):  # an outer layer may make one of it
        if steps:
            await resume(steps, None)
        return response
    reported = status_in(response)
    if steps:
        from_view, response = response, PAUSED
        while response is PAUSED:  # they ask again if a stale page cannot stand in for an error
            response = await resume(steps, from_view)
        if reported and hasattr(request, DECORATED):  # by a decorator that could not be seen
            response[STATUS_HEADER] = reported
    elif CACHE_NAME not in reported:
        # A decorated view that raised left no response to report on.
        skipped: Outcome | None = vars(request).pop(_SKIPPED, None)
        if skipped:
            check_uncached(response)
        unreported = skipped or bypass("status" if hasattr(request, DECORATED) else "no-view")
        report_status(request, response, vars(request).get(STATUS) or unreported.cache_status())
        count_request(request, unreported)
    return response


def _is_excluded(path: str) -> bool:
    return any(pattern.search(path) for pattern in site_settings().exclude_paths)
