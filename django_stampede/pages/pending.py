"""A rendered page on its way out through the outer layers, which may still change whom it is for.

Middleware may add `Vary: X-Tenant` or `private` after the cache has stored the page. Until this
process has seen what becomes of a view's responses, its page is therefore stored as *pending*.
Whoever finds it waits until the response has left, and the page is confirmed, corrected or
withdrawn. Later pages are public at once, and are still corrected if need be.
"""

import logging
import secrets
import threading
from contextlib import ExitStack

from django.http import HttpRequest, HttpResponseBase

from django_stampede.core.entry import Entry
from django_stampede.core.handle import Handle
from django_stampede.core.lookup import Missing, lookup
from django_stampede.core.options import Options
from django_stampede.pages import outer, rules, unstored
from django_stampede.pages.admission import Objection
from django_stampede.pages.outer import Additions, HandedOver
from django_stampede.pages.render import PageRender
from django_stampede.pages.rules import Judgement
from django_stampede.pages.sign_readers import SignReaders
from django_stampede.pages.stored import HitForMiss, Page, Record, from_stored, to_stored
from django_stampede.pages.variants import VariantKey
from django_stampede.pages.visit import Visit
from django_stampede.runtime.executors import Executor
from django_stampede.runtime.primitives import Event, clock
from django_stampede.visitor.audience import ATTRIBUTE
from django_stampede.visitor.transit import has_left, transit_of

logger = logging.getLogger("django_stampede")
# Another process's page that has been pending for this long is taken for abandoned.
LONGEST_PENDING = 2.0
POLL_INTERVAL = 0.01
# With any other status, the outer layers have put something else in the page's place.
_STATUSES_OF_THE_PAGE = frozenset({200, 206, 304, 412})
# By token. Each belongs to a request that a handler still has, which bounds them.
_pending: dict[str, "PendingResponse"] = {}


class PendingResponse:
    """One render, from its first judgement until its response has left."""

    def __init__(
        self,
        visit: Visit,
        render: PageRender,
        variant: VariantKey,
        old: Record | None = None,
        is_trial: bool = False,
    ) -> None:
        self.render = render
        self.key = variant.key
        self._visit = visit
        self._variant = variant
        self._old = old
        self._is_trial = is_trial
        self._experience = outer.experience_of(visit.view_name)
        self._thread = threading.get_ident()
        self._token = ""
        self._objection: Objection | None = None
        self._left = Event()
        self._entry: Entry | None = None
        self._stored: Record | None = None  # what that entry was made of
        self._handed_over: HandedOver | None = None
        self._sign_readers: SignReaders | None = None
        self._watching = ExitStack()
        self._judgements: dict[Additions, Judgement] = {}

        self.judgement = self._judge(Additions())
        # As late as can be: a sync view's client may hang up while this thread is judging.
        self._transit = transit_of(visit.request)
        if self._transit:
            self._transit.on_leave.append(self._leave)
            self._hold_back()
            return
        # Either the client has hung up, or a test has called the view with no handler around it.
        if has_left(visit.request):
            self.judgement = self._judge_unseen()
        rules.advise(visit, render, self.judgement.evidence)
        unstored.learn(visit, render.request, self.judgement)

    def _judge(self, added: Additions) -> Judgement:
        added = added._replace(vary=added.vary | self._experience.vary)
        if added not in self._judgements:  # mostly the outer layers add nothing
            visitor = self._visit.visitor
            self._judgements[added] = rules.judge(self.render, visitor, added, self._is_trial)
        return self._judgements[added]

    def _hold_back(self) -> None:
        page = self.judgement.record
        if isinstance(page, Page) and not self._experience.is_predictable:
            self._token = secrets.token_hex(8)
            _pending[self._token] = self
            self.judgement = self.judgement._replace(record=page._replace(pending=self._token))

    def keep_out(self, objection: Objection) -> None:
        """Its page could be shared, but is not worth its room in the cache."""
        self._objection = objection
        # Those who wait for a variant that will not be stored are told so by a marker.
        marker = HitForMiss(objection) if objection == "variants" else None
        self.judgement = self.judgement._replace(record=marker, reasons=(objection,))

    def judgement_to_store(self) -> Judgement:
        judgement = self.judgement
        self._stored = judgement.record
        return judgement

    async def stored_as(self, executor: Executor, entry: Entry | None) -> None:
        """This is the entry to correct, should the outer layers change the judgement."""
        self._entry = entry
        # Race: the client hangs up during the commit, so that there is no entry to correct yet. It
        # would stay pending, and hold up the next visitors. So whichever comes last corrects it.
        # Test: test_a_hang_up_at_the_last_moment_leaves_no_pending_page
        if self._needs_correction():
            await self._correct_entry(executor)

    def hand_over(self, response: HttpResponseBase) -> None:
        """The cache is done with the response. What changes from here on is the outer layers'."""
        if self._transit is None or self._left.is_set:
            return
        self._handed_over = HandedOver(response, self.render.evidence.inputs)
        signs = self.render.signs
        if signs.written or signs.lost:
            self._sign_readers = SignReaders(self._visit.request, response, signs, self._watching)
        if has_left(self._visit.request):  # the client has hung up meanwhile
            self._watching.close()

    async def _leave(self, executor: Executor, response: HttpResponseBase | None) -> None:
        try:
            self._watching.close()
            final = self._judge_as_it_left(response)
            unstored.learn(self._visit, self.render.request, final)
            if not self._objection:
                self.judgement = final
            if self._needs_correction():  # which a hang-up must not cut short
                limit = self._visit.handle.runtime.settings.max_rebuild
                await executor.outlive(self._correct_entry(executor), lambda: None, limit)
        except Exception:
            logger.exception("Could not correct the page %r.", self._visit.request.path)
        finally:
            _pending.pop(self._token, None)
            self._left.set()

    def _judge_as_it_left(self, response: HttpResponseBase | None) -> Judgement:
        readers = self._sign_readers
        lost_signs = readers.lost_signs_needed() if readers else ()
        if self._handed_over and response and response.status_code in _STATUSES_OF_THE_PAGE:
            was_told = bool(readers and readers.were_told)
            added = self._handed_over.additions(response, was_told=was_told)
        elif lost_signs:  # a gate may have put something else in the page's place
            added = Additions()
        else:
            return self._judge_unseen()
        added = added._replace(signs=lost_signs)
        visit = self._visit
        judgement = self._judge(added)
        if not (visit.replay and visit.replay.explain):
            outer.learn(visit.view_name, added, was_shared=isinstance(judgement.record, Page))
            rules.advise(visit, self.render, judgement.evidence)
        return judgement

    def _judge_unseen(self) -> Judgement:
        """Keep the page only if its request gave the outer layers nothing to tell it apart by."""
        known_vary = frozenset(name for name in self._variant.vary if name[0] != ATTRIBUTE)
        judgement = self._judge(Additions(known_vary))
        is_plain = not (self.render.request.COOKIES or self._visit.visitor.has_credentials)
        if isinstance(judgement.record, Page) and (self._experience.has_refused or not is_plain):
            return judgement._replace(record=None, reasons=("not-stored",))
        return judgement

    def _needs_correction(self) -> bool:
        return isinstance(self._stored, Page) and self.judgement.record != self._stored

    async def _correct_entry(self, executor: Executor) -> None:
        old = self._entry
        if old is None:
            return
        handle = self._visit.handle.on(executor)
        options = self._visit.options
        codec = handle.runtime.codec
        record = self.judgement.record
        ttl: float | None
        if isinstance(record, Page):
            self._entry = old.rewritten(codec.payload(to_stored(record))[0], old.flags)
            raw, ttl = self._entry.raw, None
        elif record is not None:
            draft = rules.draft_of(record, self.judgement.longest, options, self._old)
            fresh, ttl = draft.lifetime
            raw = codec.entry(draft.value, old.flags, fresh, old.tags).raw
        else:
            raw, ttl = b"", 0
        await replace_entry(handle, options, self._variant.key, old, raw, ttl)

    async def result_for(self, visit: Visit, entry: Entry) -> tuple[Record, Entry] | None:
        """For another visitor in this process, who has found the pending page."""
        executor = visit.handle.executor
        is_same_request = transit_of(visit.request) is self._transit
        if is_same_request or (executor.blocks and self._thread == threading.get_ident()):
            # The response cannot leave while this visitor waits. That happens under Django's
            # AsyncClient, where all requests share one thread. Only an identical one may have it.
            record = self.judgement.record
            is_twin = _as_sent(visit.request) == _as_sent(self.render.request)
            may_have_it = is_twin and not self._experience.has_refused
            return (record, entry) if may_have_it and record is not None else None
        if not await executor.wait(self._left, visit.options.wait):
            return None
        record = self.judgement.record
        if record is None or (isinstance(record, Page) and record.pending):
            return None
        return record, self._entry or entry


async def replace_entry(
    handle: Handle, options: Options, key: str, old: Entry, raw: bytes, ttl: float | None
) -> None:
    # Race: an editor drops the page, or another worker replaces it, while its response is on the
    # way out. So only these very bytes are replaced.
    # Test: test_a_page_that_is_replaced_on_its_way_out_is_not_corrected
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
    own = _pending.get(page.pending)
    if own:
        return await own.result_for(visit, entry)
    # It is another process's, which can only be polled.
    deadline = clock() + min(LONGEST_PENDING - (entry.age or 0), visit.options.wait)
    options = visit.options._replace(serves_stale=True)
    pause = POLL_INTERVAL
    while True:
        found = await lookup(visit.handle, key, visit.request.path, options, "primary")
        record = None if isinstance(found, Missing) else from_stored(found.value)
        if record is None or found.entry is None:
            return None
        if not (isinstance(record, Page) and record.pending):
            return record, found.entry
        time_left = deadline - clock()
        if time_left <= 0:
            return None
        await visit.handle.executor.wait(Event(), min(pause, time_left))
        pause *= 2
