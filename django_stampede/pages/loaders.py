"""The ways a page gets built: by its visitor's own render, or by a replay."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter

from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import Http404, HttpResponseBase

from django_stampede.core.build import enclosing_builds
from django_stampede.core.dependencies import Dependencies, collecting, current_dependencies
from django_stampede.core.entry import SECOND_FORMAT
from django_stampede.core.lifetimes import Lifetime
from django_stampede.core.loaders import Declined, Draft, Loader
from django_stampede.core.options import Options
from django_stampede.core.tags import MAX_TAGS_WITH_INHERITED
from django_stampede.holes.page import SharedRender, leave_empty
from django_stampede.pages import handler
from django_stampede.pages.config import site_settings
from django_stampede.pages.counting import view_of
from django_stampede.pages.departure import Departure
from django_stampede.pages.explainer import OnRead, current_explainer
from django_stampede.pages.record import (
    FOUND_CLEAN,
    HitForMiss,
    HitForMissOutside,
    Page,
    Record,
    from_stored,
    to_stored,
)
from django_stampede.pages.replay import Refill, environ_like, on_own_thread, replay
from django_stampede.pages.scope import REPLAYED_KEYS
from django_stampede.pages.variants import Slot, variant_of
from django_stampede.pages.visit import Visit
from django_stampede.runtime import scheduler
from django_stampede.runtime.executors import Executor, LeftRunning
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.dependence import Dependence
from django_stampede.visitor.outer import Additions
from django_stampede.visitor.previews import areason_for_preview
from django_stampede.visitor.rules import Judgement, Render
from django_stampede.visitor.watch import Watch

# It is always stale: one visitor at a time tries to replace it, and the rest render at once.
HIT_FOR_MISS_LIFETIME = Lifetime(0, 10)
# For this long after a replay did not arrive at a key, that key refreshes inline.
UNREACHABLE_FOR = 300
_unreachable_until: BoundedDict[float] = BoundedDict()
# Keys whose last replay ended in a server error on its way in.
_failed_on_the_way: BoundedDict[bool] = BoundedDict()


class PageFailed(Exception):
    """A render ended in a server error."""


def concerns(visit: Visit, record: Record) -> bool:
    """False for a marker about other kinds of visitor, which is a miss to this one."""
    is_for_some = isinstance(record, HitForMissOutside)
    return not is_for_some or bool(record.audience.excludes(visit.request, visit.visitor))  # type: ignore[union-attr]


def may_replay(visit: Visit, slot: Slot) -> bool:
    is_reachable = _unreachable_until.get(slot.key, 0.0) <= time.time()
    return is_reachable and visit.visitor.user is None and "cookie" not in slot.vary


def is_trial(visit: Visit, slot: Slot) -> bool:
    """Whether her render would not be stored, and only show if a replay is safe and of use."""
    # With AUTO_HOLES, her CSRF token no longer keeps out a page that knows her by unseen means.
    is_doubtful = site_settings().auto_holes and visit.visitor.has_credentials and not visit.purpose
    return is_doubtful and visit.is_repeatable and may_replay(visit, slot)


class _PageLoader(Loader):
    kind = "pages"
    shares_errors = False
    computes_on_giving_up = True

    def __init__(self, visit: Visit, slot: Slot, old: Record | None, options: Options) -> None:
        super().__init__({slot.key: visit.request.path}, options)
        self.counted_as = view_of(visit.request)
        self._was_uncacheable = isinstance(old, HitForMiss) and old != FOUND_CLEAN

    def drafts(self, outcome: Judgement, keys: Sequence[str]) -> Mapping[str, Draft]:
        return {keys[0]: self.draft_of(outcome)}

    def draft_of(self, judgement: Judgement) -> Draft:
        if (record := judgement.record) is None:
            raise PageFailed(f"HTTP {judgement.status}") if judgement.status >= 500 else Declined
        if isinstance(record, Page):
            lifetime = Lifetime(*map(min, self.options.lifetime_of(None), judgement.longest))
            return Draft(to_stored(record), lifetime, True, SECOND_FORMAT if record.holes else 0)
        if isinstance(record, HitForMiss) and record != FOUND_CLEAN and self._was_uncacheable:
            record = HitForMiss(record.reason)  # twice in a row is no accident
        return Draft(to_stored(record), HIT_FOR_MISS_LIFETIME, tracked=False)

    def accepts(self, value: object) -> bool:
        return from_stored(value) is not None

    async def give_up(self, executor: Executor, error: Exception) -> None:
        return None


class RenderLoader(_PageLoader):
    """Renders the visitor's own request. Its `result` belongs to that request alone."""

    def __init__(
        self,
        visit: Visit,
        slot: Slot,
        old: Record | None,
        options: Options,
        on_read: OnRead | None = None,
    ) -> None:
        """With `on_read`, the render is only being explained."""
        super().__init__(visit, slot, old, options)
        self._is_explained = on_read is not None
        self._visit, self._slot = visit, slot
        self.result: HttpResponseBase | Exception | None = None
        self.reason = "status"  # why it cannot be shared
        self.watch = Watch(visit.request, visit.policy.inside_view, on_read)
        self.shared = SharedRender(visit.request)
        self.departure: Departure | None = None
        self._old, self._is_trial = old, is_trial(visit, slot)
        # Her request may be what breaks it, unless there can be no cleaner one.
        can_replay = not visit.purpose and visit.is_repeatable and may_replay(visit, slot)
        self.speaks_for_all = not can_replay

    def for_last_try(self) -> Loader:
        if self.speaks_for_all:
            return self
        return ReplayLoader(self._visit, self._slot, self._old, is_awaited=True)

    async def run(self, executor: Executor, keys: Sequence[str], _: LeftRunning) -> Judgement:
        visit, response = self._visit, None
        await self.shared.prepare(visit.handle.executor)
        try:
            with self.watch, self.shared.recording:
                self.result = response = await visit.view.render()
            await self.shared.take_holes_from(visit.handle.executor, response)
        except Exception as error:
            self.result = error
            if not isinstance(error, Http404 | PermissionDenied):
                raise
        render = Render(self.watch, self.shared, visit.visitor, visit.policy, response)
        render.is_trial = self._is_trial
        read = (current_dependencies.get() or Dependencies()).tags.get(visit.handle.runtime, ())
        if len(self.options.tags) + len(read) > MAX_TAGS_WITH_INHERITED:
            render.reasons.append("tags")
        # The view itself may have made it a preview.
        if preview := await areason_for_preview(visit.handle.executor, visit.request):
            render.reasons.append(preview)
        # A view that is being explained made this request, and its writes will be rolled back.
        if current_explainer.get() and not self._is_explained:
            render.reasons.append("not-stored")
        if render.dependence(Additions()) != Dependence():
            render.keyed = await visit.read_by_vary_on()
        self.departure = Departure(visit, render, self._slot, self.draft_of, self._is_explained)
        judgement = self.departure.judgement
        self.reason = judgement.reasons[0] if judgement.reasons else ""
        return judgement

    def accepts(self, value: object) -> bool:
        return (record := from_stored(value)) is not None and concerns(self._visit, record)

    @property
    def has_failed(self) -> bool:
        return not isinstance(self.result, HttpResponseBase) or self.result.status_code >= 500

    def discard(self) -> None:
        """Its exception will not reach ATOMIC_REQUESTS, which must roll back all the same."""
        has_raised = isinstance(self.result, Exception)
        for connection in connections.all(initialized_only=True) if has_raised else ():
            if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
                connection.set_rollback(True)


class ReplayLoader(_PageLoader):
    """Renders a clean copy of a request. It may outlive that request, so it keeps nothing of it."""

    needs_callers_context = False

    def __init__(self, visit: Visit, slot: Slot, old: Record | None, *, is_awaited: bool) -> None:
        super().__init__(visit, slot, old, visit.options)
        self._environ, self._page_key = environ_like(visit.request, slot.vary), visit.page_key
        self._variant = slot.vary, variant_of(visit.request, slot.vary)
        self._limit = visit.handle.runtime.settings.max_rebuild if is_awaited else None

    async def run(self, executor: Executor, keys: Sequence[str], _: LeftRunning) -> Judgement:
        refill = Refill(self._page_key, current_dependencies.get(), *self._variant)
        refill.builds = enclosing_builds.get()
        send: Callable[[], int] = partial(replay, self._environ, refill, attrgetter("status_code"))
        if self._limit and not scheduler.captures:
            send = partial(on_own_thread, send, self._limit)
        status = await executor.call(send)
        if refill.arrived:
            _failed_on_the_way.discard(keys[0])
            if refill.judgement and status < 500:
                return refill.judgement
        elif status < 500 or _failed_on_the_way.get(keys[0]):  # twice in a row is no accident
            _failed_on_the_way.discard(keys[0])
            _unreachable_until.put(keys[0], time.time() + UNREACHABLE_FOR)
            raise Declined
        else:
            _failed_on_the_way.put(keys[0], True)
        raise PageFailed(f"HTTP {status}") if status >= 500 else Declined


async def render_for_refill(visit: Visit, refill: Refill) -> HttpResponseBase:
    """The far end of a `ReplayLoader`'s replay."""
    is_other = refill.key != visit.page_key or refill.arrived
    if is_other or variant_of(visit.request, refill.vary) != refill.variant:
        return await visit.view.render()
    refill.arrived = True
    loader = RenderLoader(visit, Slot(refill.key, refill.vary), None, visit.options)

    async def report(executor: Executor, response: HttpResponseBase | None) -> None:
        refill.judgement = loader.departure.judgement if loader.departure else None
        refill.arrived = loader.watch.reads.scope <= REPLAYED_KEYS

    # Callbacks run in reverse, so this one comes after the departure's.
    if (callbacks := handler.callbacks_of(visit.request)) is not None:
        callbacks.append(report)
    with collecting(refill.dependencies or Dependencies()):
        await loader.run(visit.handle.executor, [refill.key], None)
    if isinstance(loader.result, Exception):
        raise loader.result
    if loader.result and loader.shared.filling:
        leave_empty(visit.request, loader.result, loader.shared.holes)
    if loader.departure and loader.result:
        loader.departure.hand_over(loader.result)
    return loader.result  # type: ignore[return-value]
