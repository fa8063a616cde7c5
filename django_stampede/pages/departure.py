"""A rendered page on its way out through the outer layers, which may still change whom it is for.

Until this process has seen what they do to a view's responses, its page is stored as *pending*.
Whoever finds it waits until the response has left, and the page is confirmed, corrected or
withdrawn. Later pages are public at once, and are still corrected if need be.
"""

import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack

from django.http import HttpRequest, HttpResponseBase

from django_stampede.core.entry import Entry
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import Draft
from django_stampede.core.lookup import Missing, lookup
from django_stampede.core.options import Options
from django_stampede.pages import handler
from django_stampede.pages.record import ATTRIBUTE, Page, Record, from_stored, to_stored
from django_stampede.pages.variants import Slot
from django_stampede.pages.visit import Visit
from django_stampede.runtime.executors import Executor
from django_stampede.runtime.primitives import Event, clock
from django_stampede.visitor import outer
from django_stampede.visitor.inputs import InputWatch
from django_stampede.visitor.outer import Additions, Handover
from django_stampede.visitor.reads import Reads
from django_stampede.visitor.rules import Judgement, Render

logger = logging.getLogger("django_stampede")
# Another process's page that has been pending for this long is taken for abandoned.
LONGEST_PENDING = 2.0
POLL_INTERVAL = 0.01
# With any other status, the outer layers have put something else in the page's place.
_STATUSES_OF_THE_PAGE = frozenset({200, 206, 304, 412})
# By token. Each belongs to a request that a handler still has, which bounds them.
_pending: dict[str, "Departure"] = {}


class Departure:
    """One render, from its first judgement to its last."""

    def __init__(
        self,
        visit: Visit,
        render: Render,
        slot: Slot,
        draft_of: Callable[[Judgement], Draft],
        is_explained: bool = False,
    ) -> None:
        """A render that is only being explained teaches this process nothing."""
        self._is_explained = is_explained
        self._visit, self.render, self._slot, self._draft_of = visit, render, slot, draft_of
        self._experience = outer.experience_of(visit.view_name)
        self._foreseen = Additions(self._experience.vary)
        self.added = self._foreseen  # by outer layers, as far as is known
        self.judgement = render.judge(self._foreseen)
        self.entry: Entry | None = None  # what was built from the judgement
        self.on_refusal: Callable[[HttpResponseBase | None, str], object] | None = None
        self._callbacks = handler.callbacks_of(visit.request)
        self._thread = threading.get_ident()
        self._token, self._left = "", Event()
        self._handover: Handover | None = None
        self._read_later, self._watching = Reads(), ExitStack()
        if self._callbacks is not None:
            self._callbacks.append(self._leave)
            self._hold_back()
            return
        if handler.has_left(visit.request):
            self.judgement = self._unseen()
        render.advise(visit.view_name, visit.page_key, self._foreseen)

    def _hold_back(self) -> None:
        if isinstance(page := self.judgement.record, Page) and not self._experience.is_predictable:
            self._token = secrets.token_hex(8)
            _pending[self._token] = self
            self.judgement = self.judgement._replace(record=page._replace(pending=self._token))

    def hand_over(self, response: HttpResponseBase) -> None:
        """The cache is done with the response. What changes from here on is the outer layers'."""
        if self._callbacks is not None and not self._left.is_set:
            self._handover = Handover(response, self.render.reads)
            if self.render.reads.written:
                watch = self._watching.enter_context(InputWatch(self._visit.request))
                self._read_later = watch.reads

    async def _leave(self, executor: Executor, response: HttpResponseBase | None) -> None:
        first = self.judgement.record
        try:
            self._watching.close()
            self.judgement = self._judge_again(response)
            if isinstance(first, Page) and self.judgement.record != first:
                if self.on_refusal and not isinstance(self.judgement.record, Page):
                    self.on_refusal(response, self.judgement.reasons[0])
                await self._replace_entry(executor)
        except Exception:
            logger.exception("Could not correct the page %r.", self._visit.request.path)
        finally:
            _pending.pop(self._token, None)
            self._left.set()
            self.on_refusal = None  # it refers back to us

    def _judge_again(self, response: HttpResponseBase | None) -> Judgement:
        if not (self._handover and response and response.status_code in _STATUSES_OF_THE_PAGE):
            return self._unseen()
        render, view = self.render, self._visit.view_name
        was_told = not render.reads.written.isdisjoint(self._read_later.attributes)
        added = self._handover.additions(response, was_told=was_told)
        self.added = added = added._replace(vary=added.vary | self._foreseen.vary)
        judgement = render.judge(added)
        if not self._is_explained:
            outer.learn(view, added, was_shared=isinstance(judgement.record, Page))
            render.advise(view, self._visit.page_key, added)
        return judgement

    def _unseen(self) -> Judgement:
        """Outer layers have least to go on where a request has no cookies or credentials."""
        known = (name for name in self._slot.vary if name[0] != ATTRIBUTE)
        judgement = self.render.judge(Additions(self._foreseen.vary.union(known)))
        is_plain = not (self.render.request.COOKIES or self._visit.visitor.has_credentials)
        if isinstance(judgement.record, Page) and (self._experience.has_refused or not is_plain):
            return judgement._replace(record=None, reasons=("not-stored",))
        return judgement

    async def _replace_entry(self, executor: Executor) -> None:
        if (old := self.entry) is None:
            return
        handle, options = self._visit.handle.on(executor), self._visit.options
        codec, record, raw = handle.runtime.codec, self.judgement.record, b""
        ttl: float | None = 0
        if isinstance(record, Page):
            self.entry = old.rewritten(codec.payload(to_stored(record))[0], old.flags)
            raw, ttl = self.entry.raw, None
        elif record is not None:
            value, (fresh, ttl), *_ = self._draft_of(self.judgement)
            raw = codec.entry(value, old.flags, fresh, old.tags).raw
        await replace_entry(handle, options, self._slot.key, old, raw, ttl)

    async def result_for(self, visit: Visit, entry: Entry) -> tuple[Record, Entry] | None:
        executor, record = visit.handle.executor, self.judgement.record
        is_same_request = handler.callbacks_of(visit.request) is self._callbacks
        if is_same_request or (executor.blocks and self._thread == threading.get_ident()):
            # The response cannot leave while she waits. So it is under Django's AsyncClient, where
            # all requests share one thread.
            is_twin = _as_sent(visit.request) == _as_sent(self.render.request)
            is_hers = is_twin and not self._experience.has_refused
            return (record, entry) if is_hers and record is not None else None
        if not await executor.wait(self._left, visit.options.wait):
            return None
        record = self.judgement.record
        if record is None or (isinstance(record, Page) and record.pending):
            return None
        return record, self.entry or entry


async def replace_entry(
    handle: Handle, options: Options, key: str, old: Entry, raw: bytes, ttl: float | None
) -> None:
    # Race: the page was dropped or replaced meanwhile. So only these very bytes are replaced.
    try:
        handle.check([key], options)
        await handle.store.write({key: raw}, ttl, old.fingerprint)
    except Exception as error:
        await handle.fall_back(error, options).store.write({key: raw}, ttl, old.fingerprint)


def _as_sent(request: HttpRequest) -> dict[str, object]:
    return {k: v for k, v in request.META.items() if k.startswith(("HTTP_", "REMOTE_ADDR"))}


async def wait_until_left(
    visit: Visit, key: str, page: Page, entry: Entry
) -> tuple[Record, Entry] | None:
    """What a pending page becomes. None if it is gone or abandoned."""
    if departure := _pending.get(page.pending):
        return await departure.result_for(visit, entry)
    deadline = clock() + min(LONGEST_PENDING - (entry.age or 0), visit.options.wait)
    options, pause = visit.options._replace(serves_stale=True), POLL_INTERVAL
    while True:
        found = await lookup(visit.handle, key, visit.request.path, options, "primary")
        if isinstance(found, Missing) or (record := from_stored(found.value)) is None:
            return None
        if not (isinstance(record, Page) and record.pending):
            return record, found.entry
        if (left := deadline - clock()) <= 0:
            return None
        await visit.handle.executor.wait(Event(), min(pause, left))
        pause *= 2
