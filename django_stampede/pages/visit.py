"""Step 1, prepare: all that can be worked out about a request before the cache is read."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from django.conf import settings
from django.core.exceptions import DisallowedHost, TooManyFieldsSent
from django.http import HttpRequest, HttpResponseBase
from django.urls import get_script_prefix
from django.urls.converters import DEFAULT_CONVERTERS
from django.utils import translation

from django_stampede.core.capture import Capture, RunningBuild
from django_stampede.core.handle import Handle
from django_stampede.core.options import UNSET, JitterArg, OnOutage, Options, flexible_options
from django_stampede.core.tags import parse_tags
from django_stampede.pages import keys
from django_stampede.pages.config import PagePolicy
from django_stampede.runtime.executors import AsyncExecutor
from django_stampede.runtime.shield import Shield
from django_stampede.visitor.attributes import describe_value
from django_stampede.visitor.identity import Visitor, areason_for_preview, identify, may_be_preview
from django_stampede.visitor.inputs import Inputs
from django_stampede.visitor.transit import transit_of
from django_stampede.visitor.watch import REPLAY, watch_of

Args = tuple[object, ...]
Kwargs = Mapping[str, object]
RunView = Callable[[], Awaitable[HttpResponseBase]]
# What a render does about learned holes: see learning.py.
Learning = Literal["off", "watch", "defer"]
WARMING_JITTER = "10%"


class ViewCall(NamedTuple):
    """How to run the view, and what it is given."""

    run: RunView
    args: Args = ()
    kwargs: Kwargs = {}
    shield: Shield | None = None  # the task that Django runs it in, if that is not ours to move


class ReplayTarget(NamedTuple):
    """The one page that a replay is to render. Its sender holds the lease, and will store it."""

    page_key: str
    vary: Sequence[str] = ()
    variant: str = ""
    capture: Capture | None = None  # its sender's
    builds: Sequence[RunningBuild] = ()  # those that its sender is in
    learning: Learning = "off"


class Replay(NamedTuple):
    """Why the cache has made up a request. With no target, it warms whichever page it reaches."""

    target: ReplayTarget | None = None
    force: bool = False
    jitter: JitterArg = UNSET
    # Is called once the page's cache and address are known, before anything is looked up.
    on_arrival: Callable[[Handle, keys.Address], object] | None = None
    # For `explain_cache`. It is given the visit in place of the cache, and returns its outcome.
    explain: Callable[[Any], Awaitable[Any]] | None = None


class Visit(NamedTuple):
    """Who asks for which page, and under which options."""

    handle: Handle
    request: HttpRequest
    view: ViewCall
    policy: PagePolicy
    visitor: Visitor
    address: keys.Address
    has_ignored_params: bool
    page_key: str
    options: Options
    replay: Replay | None
    has_own_arguments: bool  # a wrapper gave the view others than the URL's
    variables: Collection[str]  # the thread-locals and context variables that it comes with
    vary_on_inputs: Inputs | None  # known beforehand only where `browser_ttl` needs them

    @property
    def view_name(self) -> str:
        """With its route: one view can stand behind other outer decorators elsewhere."""
        match = self.request.resolver_match
        if match is None:
            return self.policy.view
        return f"{self.policy.view or match.view_name} at {match.route!r}"

    @property
    def builder(self) -> Handle:
        """The handle for a render, which must go on if the client hangs up."""
        return self.handle.on(AsyncExecutor(self.view.shield)) if self.view.shield else self.handle

    async def read_by_vary_on(self) -> Inputs:
        """It calls `vary_on` again, so that hits need not pay for a watch."""
        if self.vary_on_inputs is not None or not callable(self.policy.vary_on):
            return self.vary_on_inputs or {}
        # The render may have changed the request, so that it raises this time.
        with watch_of(self.request).listening() as reads, suppress(Exception):
            await _resolve(self.handle, self.policy.vary_on, self.request, self.view)
        return reads.inputs

    @property
    def may_store(self) -> bool:
        """Whether this request's own render may become the stored page."""
        # The middleware caches views that nobody chose to, and one of those may know a logged-in
        # visitor in ways that cannot be watched.
        return bool(self.policy.view) or not self.visitor.has_credentials

    @property
    def is_repeatable(self) -> bool:
        """False for what looks like a one-time link, which a replay would use up."""
        return bool(self.policy.view) or not keys.has_token(self.address)


def warming_jitter(from_flag: JitterArg, own: JitterArg) -> JitterArg:
    return next(jitter for jitter in (from_flag, own, WARMING_JITTER) if jitter is not UNSET)


async def prepare(
    handle: Handle, request: HttpRequest, policy: PagePolicy, view: ViewCall
) -> Visit | str:
    """The visit, or else the reason why the request goes past the cache."""
    if may_be_preview(request):
        reason = await areason_for_preview(handle.executor, request)
        if reason:
            return reason
    try:
        address, has_ignored_params = keys.address_of(request)
    except TooManyFieldsSent:
        return "url-length"
    except DisallowedHost:  # without CommonMiddleware, only a view that asks is refused
        return "host"
    visitor = await identify(handle.executor, request, policy.per_user)

    # What selects the page besides its address.
    extra: dict[str, object] = {}
    vary_on_inputs = None
    if policy.browser_ttl and callable(policy.vary_on):
        with watch_of(request).listening(lambda: "vary_on") as reads:  # finding the line is slow
            extra["vary_on"] = await _resolve(handle, policy.vary_on, request, view)
        vary_on_inputs = reads.inputs
    elif policy.vary_on is not None:
        extra["vary_on"] = await _resolve(handle, policy.vary_on, request, view)
    if visitor.user is not None:
        extra["user"] = visitor.user
    # Before the arguments are described, as this may evaluate a lazy one out of the watch's sight.
    tags = keys.url_tags(address)
    if policy.tags:
        tags += parse_tags(await _resolve(handle, policy.tags, request, view))
    arguments = _arguments_to_key(request, view) if view.args or view.kwargs else None
    if arguments:
        described = {name: describe_value(request, value) for name, value in arguments.items()}
        if any(each.kind == "object" for each in described.values()):
            return "arguments"
        extra["arguments"] = described
    extra |= _chosen_by_middleware(request)
    key = await handle.key(keys.page_key(request, policy, address, extra))

    replay: Replay | None = vars(request).get(REPLAY)
    warming = replay if replay and not replay.target else None
    jitter = warming_jitter(warming.jitter, policy.jitter) if warming else policy.jitter
    # Nobody chose a lifetime for the middleware's pages, so they are tracked wherever they can be.
    track = policy.track if policy.view else handle.runtime.tracker is not None
    options = flexible_options(
        handle.runtime.settings, policy.ttl, jitter, tags, track, policy.max_lag
    )
    if warming:
        options = options._replace(
            force=warming.force, serves_stale=False, on_outage=OnOutage.TRY_ANYWAY, queues_last=True
        )
    return Visit(
        handle, request, view, policy, visitor, address, has_ignored_params, key, options, replay,
        "arguments" in extra, watch_of(request).state.end_of_middleware(), vary_on_inputs,
    )  # fmt: skip


def _chosen_by_middleware(request: HttpRequest) -> dict[str, object]:
    """What would follow from the address and the active language, had no middleware changed it."""
    chosen: dict[str, object] = {}
    attributes = vars(request)
    if not request.path.endswith(request.path_info):
        chosen["path_info"] = request.path_info
    urlconf = attributes.get("urlconf")
    if urlconf and urlconf != settings.ROOT_URLCONF:
        chosen["urlconf"] = urlconf if isinstance(urlconf, str) else repr(urlconf)
    language = attributes.get("LANGUAGE_CODE")
    if language and language != translation.get_language():
        chosen["language"] = str(language)
    prefix = get_script_prefix().rstrip("/")
    if prefix and prefix != request.META.get("SCRIPT_NAME", "").rstrip("/"):
        chosen["script_prefix"] = prefix
    return chosen


def _arguments_to_key(request: HttpRequest, view: ViewCall) -> Kwargs:
    """Those that need not follow from the URL."""
    if _has_own_arguments(request, view):
        return {**{str(at): value for at, value in enumerate(view.args)}, **view.kwargs}
    names = _of_own_converters(getattr(request.resolver_match, "route", ""))
    return {name: view.kwargs.get(name) for name in names}


def _has_own_arguments(request: HttpRequest, view: ViewCall) -> bool:
    """Whether a wrapper, middleware or a converter's query gave the view more than the URL says."""
    match = request.resolver_match
    if match is None:
        return False
    transit = transit_of(request)
    if transit and transit.capture.has_converters_reads:
        return True
    from_url = match.kwargs if transit is None or transit.url_kwargs is None else transit.url_kwargs
    return view.args != match.args or view.kwargs != from_url


@lru_cache(maxsize=1024)
def _of_own_converters(route: str) -> Sequence[str]:
    """The names of their arguments. Such a one may give each tenant something else for one URL."""
    found = re.findall(r"<([^>:]+):([^>]+)>", route or "")
    return [name for converter, name in found if converter not in DEFAULT_CONVERTERS]


async def _resolve(handle: Handle, given: object, request: HttpRequest, view: ViewCall) -> Any:
    if not callable(given):
        return given

    def call() -> object:
        result = given(request, *view.args, **view.kwargs)
        return list(result) if isinstance(result, Iterator) else result

    return await handle.executor.call(call)
