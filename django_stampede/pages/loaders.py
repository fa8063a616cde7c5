"""The two ways in which the core can build a page: from the visitor's request, or from a replay."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

from django_stampede.core.capture import Capture, capturing, innermost_build, running_builds
from django_stampede.core.loaders import Answer, Declined, Draft, Loader
from django_stampede.core.options import Options
from django_stampede.holes.lesson import Lesson
from django_stampede.pages import admission, learning, rules
from django_stampede.pages.counting import view_of
from django_stampede.pages.keys import has_token
from django_stampede.pages.outcome import Outcome, bypass, rendered
from django_stampede.pages.pending import PendingResponse
from django_stampede.pages.render import render_page
from django_stampede.pages.replay import Replayed, apart_from_visitor, environ_like, send_replay
from django_stampede.pages.rules import Judgement
from django_stampede.pages.stored import (
    NEED_REPLAY,
    NEEDS_HOLES,
    HitForMissOutside,
    Page,
    Record,
    from_stored,
)
from django_stampede.pages.variants import VariantKey, variant_of
from django_stampede.pages.visit import Learning, Replay, ReplayTarget, Visit
from django_stampede.runtime.executors import Executor, LeftRunning
from django_stampede.runtime.primitives import BoundedDict

# For this long after a replay did not arrive at a key, that key is refreshed inline.
UNREACHABLE_FOR = 300
_unreachable_until: BoundedDict[float] = BoundedDict()
# Keys whose last replay ended in a server error on its way in.
_failed_on_the_way: BoundedDict[bool] = BoundedDict()


class PageFailed(Exception):
    """A render ended in a server error."""


def marker_applies_to(visit: Visit, record: Record) -> bool:
    """False for a marker about other kinds of visitor, which is a plain miss to this one."""
    if isinstance(record, HitForMissOutside):
        return bool(record.audience.excludes(visit.request, visit.visitor))
    return True


def may_replay(visit: Visit, variant: VariantKey) -> bool:
    """Whether an anonymous request can arrive at this key."""
    is_reachable = _unreachable_until.get(variant.key, 0.0) <= time.time()
    return is_reachable and visit.visitor.user is None and "cookie" not in variant.vary


def is_trial(visit: Visit, variant: VariantKey) -> bool:
    """Whether this visitor's render would only decide whether to render the page anonymously."""
    is_logged_in = visit.visitor.has_credentials and not visit.replay
    return is_logged_in and visit.is_repeatable and may_replay(visit, variant)


def _learning_in(visit: Visit, variant: VariantKey) -> Learning:
    """For the visit's own render. Holes are of use only where a replay can go on to defer them."""
    if not (learning.may_learn(visit) and may_replay(visit, variant)):
        return "off"
    return "defer" if visit.replay else "watch"


class _PageLoader(Loader):
    kind = "pages"
    shares_errors = False
    computes_on_giving_up = True
    may_overlap = True

    def __init__(
        self, visit: Visit, variant: VariantKey, old: Record | None, options: Options
    ) -> None:
        super().__init__({variant.key: visit.request.path}, options)
        self.counted_as = view_of(visit.request)
        self.view = visit.view_name
        self._old = old

    def watching(self, capture: Capture) -> AbstractContextManager[object]:
        return nullcontext()  # the render watches the request that it is given

    def visitor_reads(self, capture: Capture, outcome: Any) -> bytes:
        return b""  # the page's audience says it all

    def _draft_of(self, judgement: Judgement, error: Exception | None = None) -> Draft:
        status = judgement.evidence.status
        if judgement.record is None:
            raise Declined(error or PageFailed(f"HTTP {status}")) if status >= 500 else Declined()
        return rules.draft_of(judgement.record, judgement.longest, self.options, self._old)

    def accepts(self, value: object) -> bool:
        return from_stored(value) is not None

    async def give_up(self, executor: Executor, error: Exception) -> None:
        return None


class RenderLoader(_PageLoader):
    """Renders the visitor's own request."""

    def __init__(
        self,
        visit: Visit,
        variant: VariantKey,
        old: Record | None,
        options: Options,
        *,
        is_new: bool,
    ) -> None:
        """`is_new`: no page is stored under its key, not even an outdated one."""
        super().__init__(visit, variant, old, options)
        self._needs_admission = is_new and not visit.replay and admission.is_variant(visit, variant)
        self._visit = visit
        self._variant = variant
        self._is_trial = is_trial(visit, variant)
        # Count a failure against the page only if no anonymous retry is possible.
        # It would run before the visitor's own request, and so could use up a one-time link.
        can_retry = not (visit.replay or has_token(visit.address)) and may_replay(visit, variant)
        self.speaks_for_all = not can_retry

    async def run(self, executor: Executor, keys: Sequence[str], _: LeftRunning) -> PendingResponse:
        capture = innermost_build()
        assert capture
        render = await render_page(self._visit, capture, _learning_in(self._visit, self._variant))
        pending = PendingResponse(self._visit, render, self._variant, self._old, self._is_trial)
        record = pending.judgement.record
        if self._needs_admission and (isinstance(record, Page) or record in NEED_REPLAY):
            objection = await admission.objection_to(self._visit, self._variant)
            if objection:
                pending.keep_out(objection)
        return pending

    def drafts(self, outcome: PendingResponse, keys: Sequence[str]) -> Mapping[str, Draft]:
        result = outcome.render.result
        error = result if isinstance(result, Exception) else None
        return {keys[0]: self._draft_of(outcome.judgement_to_store(), error)}

    async def follow_up(self, executor: Executor, answers: Mapping[str, Answer]) -> None:
        for answer in answers.values():
            await answer.outcome.stored_as(executor, answer.entry)

    def for_last_try(self) -> Loader:
        if self.speaks_for_all:
            return self
        return ReplayLoader(self._visit, self._variant, self._old, is_awaited=True)

    def accepts(self, value: object) -> bool:
        record = from_stored(value)
        return record is not None and marker_applies_to(self._visit, record)


class ReplayLoader(_PageLoader):
    """Renders an anonymous copy of a request. It may outlive that request, and keeps none of it."""

    needs_callers_context = False

    def __init__(
        self, visit: Visit, variant: VariantKey, old: Record | None, *, is_awaited: bool
    ) -> None:
        super().__init__(visit, variant, old, visit.options)
        self._environ = environ_like(visit.request, variant.vary)
        vary = variant.vary
        self._target = ReplayTarget(visit.page_key, vary, variant_of(visit.request, vary))
        self._limit = visit.handle.runtime.settings.max_rebuild if is_awaited else None
        self._view = visit.view_name
        self._may_learn = learning.may_learn(visit)

    async def run(self, executor: Executor, keys: Sequence[str], _: LeftRunning) -> Judgement:
        replay = partial(self._replay, executor, keys[0])
        if not self._may_learn:
            return (await replay("off"))[0]
        if not learning.wants_holes(self._old):
            judgement, lesson = await replay("watch")
            if judgement.record != NEEDS_HOLES:
                return judgement
        for _attempt in range(learning.MAX_DEFERRING_REPLAYS):
            judgement, lesson = await replay("defer")
            if judgement.record != NEEDS_HOLES or not lesson.has_news:
                break
        is_passing = judgement.reasons[:1] in (("write",), ("status",))
        if not (is_passing or (isinstance(judgement.record, Page) and lesson.deferred)):
            learning.leave_alone(self._view, lesson)
        return (await replay("off"))[0] if judgement.record == NEEDS_HOLES else judgement

    async def _replay(
        self, executor: Executor, key: str, how: Learning
    ) -> tuple[Judgement, Lesson]:
        builds = running_builds()
        target = self._target._replace(capture=innermost_build(), builds=builds, learning=how)
        send: Callable[[], Replayed[int]]
        send = partial(send_replay, self._environ, Replay(target), attrgetter("status_code"))
        if self._limit:
            send = partial(apart_from_visitor, send, self._limit)
        status, outcome, _error = await executor.call(send)
        builds.clear()  # or the replay's request would keep them, and their pages, alive

        judgement: Judgement | None = outcome.pending.judgement if outcome else None
        lesson = outcome.pending.render.lesson if outcome else Lesson()
        # An error below keeps this frame, which must not keep a response.
        del outcome, _error
        if judgement and not rules.needs_visitor(judgement.evidence):
            _failed_on_the_way.discard(key)
            if status >= 500:
                raise PageFailed(f"HTTP {status}")
            return judgement, lesson
        if status >= 500 and not _failed_on_the_way.get(key):  # once may be an accident
            _failed_on_the_way.put(key, True)
            raise PageFailed(f"HTTP {status}")
        # Middleware has turned it away, or it has come to another page than the visitor did.
        _failed_on_the_way.discard(key)
        _unreachable_until.put(key, time.time() + UNREACHABLE_FOR)
        raise Declined

    def drafts(self, outcome: Judgement, keys: Sequence[str]) -> Mapping[str, Draft]:
        return {keys[0]: self._draft_of(outcome)}


async def render_as_probe(visit: Visit) -> Outcome:
    """Render and judge, to find out whether a view still stores nothing. See `unstored.py`."""
    variant = VariantKey(visit.page_key)
    with capturing(Capture("build")) as capture:
        render = await render_page(visit, capture, _learning_in(visit, variant))
    return rendered(PendingResponse(visit, render, variant, None, is_trial(visit, variant)))


async def render_for_sender(visit: Visit, target: ReplayTarget) -> Outcome:
    """The far end of a `ReplayLoader`'s replay."""
    is_same_variant = variant_of(visit.request, target.vary) == target.variant
    if target.capture is None or target.page_key != visit.page_key or not is_same_variant:
        return bypass("not-stored")
    with capturing(target.capture):
        render = await render_page(visit, target.capture, target.learning)
    return rendered(PendingResponse(visit, render, VariantKey(target.page_key, target.vary)))
