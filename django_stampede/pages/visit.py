"""One request for a cached page, with all that can be worked out before the cache is read."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import TooManyFieldsSent
from django.http import HttpRequest, HttpResponseBase

from django_stampede.core.handle import Handle
from django_stampede.core.options import OnOutage, Options
from django_stampede.core.tags import parse_tags
from django_stampede.keying import Unkeyable, spell
from django_stampede.pages import keys
from django_stampede.pages.config import Policy, site_settings
from django_stampede.pages.flags import REPLAY, RESOLVED
from django_stampede.pages.options import flexible_options
from django_stampede.pages.outcome import Bypassed
from django_stampede.pages.replay import Refill, Warming, warming_jitter
from django_stampede.runtime.executors import AsyncExecutor
from django_stampede.runtime.shield import Shield
from django_stampede.visitor.inputs import InputWatch
from django_stampede.visitor.previews import areason_for_preview, may_be_preview
from django_stampede.visitor.reads import Reads
from django_stampede.visitor.visitor import Visitor, has_pending_messages, identify

Render = Callable[[], Awaitable[HttpResponseBase]]


class ViewCall(NamedTuple):
    """How to run the view, and what it is given."""

    render: Render
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = {}
    shield: Shield | None = None  # the task that Django runs it in, if that is not ours to move


class Visit(NamedTuple):
    """Who asks for which page, and under which options."""

    handle: Handle
    request: HttpRequest
    view: ViewCall
    policy: Policy
    visitor: Visitor
    address: keys.Address
    has_ignored_params: bool
    page_key: str
    options: Options
    purpose: Refill | Warming | None  # set for a replay
    has_own_arguments: bool  # a wrapper gave the view others than the URL's
    vary_on_reads: Reads | None  # known beforehand only where `browser_ttl` needs them

    @property
    def view_name(self) -> str:
        """With its route: one view can stand behind other outer decorators elsewhere."""
        if (match := self.request.resolver_match) is None:
            return self.policy.view
        return f"{self.policy.view or match.view_name} at {match.route!r}"

    @property
    def builder(self) -> Handle:
        """The handle for a render, which must go on if the client hangs up."""
        return self.handle.on(AsyncExecutor(self.view.shield)) if self.view.shield else self.handle

    async def read_by_vary_on(self) -> Reads:
        """It calls `vary_on` again, so that hits need not pay for a watch."""
        if self.vary_on_reads or not callable(self.policy.vary_on):
            return self.vary_on_reads or Reads()
        # The render may have changed the request, so that it raises this time.
        with InputWatch(self.request) as watch, suppress(Exception):
            await _resolve(self.handle, self.policy.vary_on, self.request, self.view)
        return watch.reads

    @property
    def may_store(self) -> bool:
        # The middleware caches views that nobody chose to, and one of those may know its visitor
        # in ways that cannot be watched.
        is_trusted = bool(self.policy.view) or not self.visitor.has_credentials
        return is_trusted and not self.has_ignored_params

    @property
    def is_repeatable(self) -> bool:
        # If the page proves uncacheable, her own render follows the replay. That would find a
        # one-time link used up.
        return bool(self.policy.view) or not keys.has_token(self.address)

    @property
    def may_run_twice(self) -> bool:
        return self.is_repeatable and not self.visitor.has_credentials


async def prepare(
    handle: Handle, request: HttpRequest, policy: Policy, view: ViewCall
) -> Visit | Bypassed:
    if may_be_preview(request) and (reason := await areason_for_preview(handle.executor, request)):
        return Bypassed(reason)
    has_messages = await has_pending_messages(handle.executor, request)
    if has_messages and not site_settings().auto_holes:
        return Bypassed("messages")
    try:
        address, has_ignored_params = keys.address_of(request)
    except TooManyFieldsSent:
        return Bypassed("url-length")
    visitor, extra = await identify(handle.executor, request, policy.per_user), {}
    if has_messages:
        visitor = visitor._replace(has_messages=True)
    reads = None
    if policy.browser_ttl and callable(policy.vary_on):
        with InputWatch(request, lambda: "vary_on") as watch:  # finding the line is slow
            extra["vary_on"] = await _resolve(handle, policy.vary_on, request, view)
        reads = watch.reads
    elif policy.vary_on is not None:
        extra["vary_on"] = await _resolve(handle, policy.vary_on, request, view)
    if visitor.user is not None:
        extra["user"] = visitor.user
    args, kwargs = view.args, view.kwargs
    match = request.resolver_match
    if (
        match
        and (args or kwargs)
        and (args != match.args or kwargs != getattr(request, RESOLVED, match.kwargs))
    ):
        try:
            extra["arguments"] = spell([args, dict(kwargs)])  # a wrapper's, not the URL's
        except Unkeyable:
            return Bypassed("arguments")
    if (urlconf := vars(request).get("urlconf")) and urlconf != settings.ROOT_URLCONF:
        extra["urlconf"] = urlconf if isinstance(urlconf, str) else repr(urlconf)
    key = await handle.key(keys.page_key(request, policy, address, extra))

    tags, purpose = keys.url_tags(address), getattr(request, REPLAY, None)
    if policy.tags:
        tags += parse_tags(await _resolve(handle, policy.tags, request, view))
    is_warming = isinstance(purpose, Warming)
    jitter = (
        warming_jitter(purpose.jitter, policy.jitter) if purpose and is_warming else policy.jitter
    )
    options = flexible_options(
        handle.runtime.settings, policy.ttl, jitter, tags, policy.track, policy.max_lag
    )
    if purpose and is_warming:
        options = options._replace(
            force=purpose.force, serves_stale=False, on_outage=OnOutage.TRY_ANYWAY, queues_last=True
        )
    return Visit(
        handle, request, view, policy, visitor, address, has_ignored_params, key, options, purpose,
        "arguments" in extra, reads,
    )  # fmt: skip


async def _resolve(handle: Handle, given: object, request: HttpRequest, view: ViewCall) -> Any:
    if not callable(given):
        return given

    def call() -> object:
        result = given(request, *view.args, **view.kwargs)
        return list(result) if isinstance(result, Iterator) else result

    return await handle.executor.call(call)
