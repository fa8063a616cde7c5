"""`@cache_flexible` and `@cache_exempt`."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponseBase
from django.urls import ResolverMatch

from django_stampede import conf
from django_stampede.conf.lifetimes import Seconds, Ttl, parse_lifetime
from django_stampede.core.options import UNSET, JitterArg, TrackArg, Unset, parse_max_lag
from django_stampede.core.tags import Tags, parse_tags
from django_stampede.hooks import private
from django_stampede.keying import Unkeyable, dotted_name, spell
from django_stampede.pages import unstored
from django_stampede.pages.config import PagePolicy
from django_stampede.pages.flags import DECORATED, EXEMPT, HANDLED, WATCHED
from django_stampede.pages.outcome import bypass
from django_stampede.pages.replay import template_response_hooks
from django_stampede.pages.serve import respond, serve
from django_stampede.pages.visit import Args, Kwargs, RunView, ViewCall
from django_stampede.runtime.executors import drive
from django_stampede.visitor.attributes import describe_value
from django_stampede.visitor.identity import authenticators_of, has_unknown_authenticator
from django_stampede.visitor.inputs import VIEW_STATE

View = TypeVar("View", bound=Callable[..., Any])
Handler = Callable[[object, RunView, bool, Args, Kwargs], Coroutine[Any, Any, HttpResponseBase]]


def cache_flexible(
    fresh: Ttl,
    total: Ttl | Unset = UNSET,
    *,
    cache: str | None = None,
    key_prefix: str | None = None,
    jitter: JitterArg = UNSET,
    tags: Tags | Callable[..., Tags] = (),
    vary_on: Callable[..., object] | Iterable[object] | None = None,
    per_user: bool = False,
    browser_ttl: Seconds = 0,
    track: TrackArg = UNSET,
    max_lag: Seconds | None = None,
) -> Callable[[View], View]:
    """Cache a view's page: fresh for `fresh` seconds, then served stale until `total`."""
    if callable(fresh):
        raise TypeError("@cache_flexible needs its times, as in @cache_flexible(60, 600).")
    if isinstance(fresh, tuple | list):
        raise TypeError(
            "@cache_flexible takes its two times apart, as in @cache_flexible(60, 600)."
        )
    ttl = fresh, fresh if total is UNSET else total
    parse_lifetime(ttl)
    if jitter is not UNSET:
        conf.parse_jitter(jitter)
    if not (vary_on is None or callable(vary_on) or isinstance(vary_on, str)):
        vary_on = list(vary_on) if isinstance(vary_on, Iterable) else [vary_on]
    policy_for = partial(
        PagePolicy,
        ttl,
        cache=cache,
        key_prefix=key_prefix,
        jitter=jitter,
        tags=tags if callable(tags) else parse_tags(tags),
        vary_on=vary_on,
        per_user=per_user,
        browser_ttl=int(conf.duration(browser_ttl, "browser_ttl")),
        track=track,
        max_lag=parse_max_lag(track, max_lag),
    )

    def decorate(view: View) -> View:
        owner = _owner(view)
        policy = policy_for(view=_identity(owner or view), inside_view=owner is not None)
        unknown = has_unknown_authenticator(authenticators_of(owner or view))

        async def handle(
            request: object, render: RunView, is_async: bool, args: Args, kwargs: Kwargs
        ) -> HttpResponseBase:
            if not isinstance(request, HttpRequest):
                raise _misplaced(view, request)
            if getattr(request, HANDLED, False):
                # It is part of another cached view's page, whose key knows nothing of our options.
                if unknown or vary_on is not None or tags:
                    setattr(request, EXEMPT, True)
                return await render()
            setattr(request, HANDLED, True)
            if owner is not None:
                _note_view_state(request, owner)
            try:
                call = ViewCall(partial(_rendered, request, render, is_async), args, kwargs)
                refusal = "authenticator" if unknown else None
                refusal = refusal or unstored.reason_to_skip(request, policy.view)
                return await serve(request, policy, call, is_async=is_async, refusal=refusal)
            finally:
                # After a hang-up its render may still be running, and is judged by these.
                if not isinstance(sys.exception(), asyncio.CancelledError):
                    setattr(request, HANDLED, False)
                    setattr(request, DECORATED, True)

        return _wrap(view, handle, "cache_flexible")

    return decorate


def cache_exempt(view: View) -> View:
    """Keep FlexibleCacheMiddleware from caching this view."""

    async def handle(
        request: object, render: RunView, is_async: bool, args: Args, kwargs: Kwargs
    ) -> HttpResponseBase:
        request = private.unwrap_drf_request(request)
        if not isinstance(request, HttpRequest):
            raise _misplaced(view, request)
        setattr(request, EXEMPT, True)
        return await respond(request, render, bypass("exempt"))

    return _wrap(view, handle, "cache_exempt")


def _owner(view: Any) -> Any:
    """The view instance, where method_decorator() has bound a method."""
    return getattr(getattr(view, "func", None), "__self__", None)


def _note_view_state(request: HttpRequest, view: object) -> None:
    """`setup()` has run unwatched, so what it left on the view counts in place of its reads."""
    routed = getattr(request.resolver_match, "func", None)
    options = getattr(routed, "view_initkwargs", None) or getattr(routed, "initkwargs", {})
    from_url = request.resolver_match or ResolverMatch(len, (), {})
    usual = {**options, "action_map": getattr(routed, "actions", None)}
    state = {}
    for name, value in vars(view).items():
        is_own_method = type(value) is MethodType and value.__self__ is view
        is_usual = value is usual.get(name, view) or value is getattr(type(view), name, view)
        is_from_url = name in ("args", "kwargs") and value == getattr(from_url, name)
        if not (is_own_method or is_usual or is_from_url or value is request):
            state[name] = describe_value(request, value)
    if any(value.kind == "object" for value in state.values()):
        setattr(request, VIEW_STATE, view)
    elif state:
        setattr(request, VIEW_STATE, state)


def _name(view: Any) -> str:
    view = getattr(view, "view_class", None) or getattr(view, "cls", view)
    return dotted_name(view if hasattr(view, "__qualname__") else type(view))


def _identity(view: Any) -> str:
    """Tells apart the views that a wrapper may choose between for one URL."""
    parts = [_name(view)]
    if "<" in parts[0]:  # a lambda or a local function
        parts.append(
            str(getattr(getattr(inspect.unwrap(view), "__code__", None), "co_firstlineno", ""))
        )
        # Two views from one factory differ only in what they close over.
        cells = getattr(inspect.unwrap(view), "__closure__", None) or ()
        closed_over = [value for cell in cells for value in private.contents_of(cell)]
        parts += [repr(value) for value in closed_over if type(value) in (str, int, bool)]
    for name, value in sorted(getattr(view, "view_initkwargs", {}).items()):
        with suppress(Unkeyable):
            parts.append(f"{name}={spell(value)}")
    return " ".join(parts)


def _wrap(view: View, handle: Handler, decorator: str) -> View:
    if isinstance(view, type):
        raise ImproperlyConfigured(
            f"@{decorator} cannot go on the class {view.__name__}. Wrap {view.__name__}.as_view(), "
            'or use @method_decorator(..., name="dispatch").'
        )

    async def async_wrapper(
        request: HttpRequest, /, *args: object, **kwargs: object
    ) -> HttpResponseBase:
        return await handle(request, partial(view, request, *args, **kwargs), True, args, kwargs)

    def sync_wrapper(request: HttpRequest, /, *args: object, **kwargs: object) -> HttpResponseBase:
        async def render() -> Any:
            return view(request, *args, **kwargs)

        return drive(handle(request, render, False, args, kwargs))

    # The dispatch() of an async class-based view is a plain function that returns a coroutine.
    is_async = iscoroutinefunction(view) or getattr(_owner(view), "view_is_async", False)
    wrapper = wraps(view)(async_wrapper if is_async else sync_wrapper)
    setattr(wrapper, DECORATED, True)
    return cast(View, wrapper)


async def _rendered(request: HttpRequest, render: RunView, is_async: bool) -> Any:
    """A TemplateResponse reads the request while it renders, so that must happen in our sight."""
    response: Any = await render()
    if asyncio.iscoroutine(response):
        response.close()
        raise ImproperlyConfigured(
            "@cache_flexible is around a sync function that returned a coroutine. Put it directly "
            "on the async view, or make the decorator between them async."
        )
    if getattr(response, "is_rendered", True) or not getattr(request, WATCHED, False):
        return response

    def finish() -> Any:
        result, hooks = response, template_response_hooks()
        for hook in hooks:
            result = hook(request, result)
        result = result.render()
        if hooks:
            result.render = None  # or Django would run them a second time
        return result

    return await sync_to_async(finish)() if is_async else finish()


def _misplaced(view: Any, first_argument: object) -> ImproperlyConfigured:
    if private.unwrap_drf_request(first_argument) is not first_argument:
        advice = "DRF has not finished the response at that point"
    else:
        advice = f"its first argument is a {type(first_argument).__name__}, not a request"
    return ImproperlyConfigured(
        f"The cache decorator cannot stand directly on {_name(view)}: {advice}. Put it above "
        '@api_view, around as_view(), or use @method_decorator(..., name="dispatch").'
    )
