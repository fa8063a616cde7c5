"""From a visit to its outcome: serve the stored page, refresh it, or fill the cache."""

from functools import partial
from typing import Literal

from django_stampede.core.entry import Entry
from django_stampede.core.loaders import Answer, Declined
from django_stampede.core.lookup import Hit, Missing, Stale, lookup
from django_stampede.core.rebuild import rebuild
from django_stampede.core.refresh import refresh, wants_refresh
from django_stampede.exceptions import RebuildFailed, WaitTimeout
from django_stampede.holes.filling import Filling
from django_stampede.holes.page import filling_for
from django_stampede.holes.stored import Outdated
from django_stampede.pages import variants
from django_stampede.pages.departure import replace_entry, wait_until_left
from django_stampede.pages.freshness import own_lifetime
from django_stampede.pages.loaders import (
    PageFailed,
    RenderLoader,
    ReplayLoader,
    concerns,
    is_trial,
    may_replay,
)
from django_stampede.pages.outcome import Awaited, Bypassed, Outcome, Refused, Rendered, Served
from django_stampede.pages.record import (
    FOUND_CLEAN,
    HitForMiss,
    HitForMissOutside,
    Page,
    Record,
    from_stored,
)
from django_stampede.pages.variants import Slot
from django_stampede.pages.visit import Visit
from django_stampede.visitor.visitor import has_session_key

# A slot may hold another variant, which says where to look next.
MAX_SLOTS_TRIED = 5
# A first render may only have made thumbnails, so those who waited for it wait for one more.
_WROTE_ONCE = HitForMiss("write", provisional=True)


async def outcome_of(visit: Visit) -> Outcome:
    result: Outcome | Slot = variants.expected_slot(visit.request, visit.page_key)
    tried = 0
    while isinstance(result, Slot):
        if (tried := tried + 1) > MAX_SLOTS_TRIED:  # the view keeps changing what it varies on
            variants.forget(visit.page_key)
            return Bypassed("vary")
        result = await _try_slot(visit, result)
    return result


async def _try_slot(visit: Visit, slot: Slot) -> Outcome | Slot:
    # Warming, too, reads a stale page: it may be another variant's.
    options = visit.options._replace(serves_stale=True) if visit.purpose else visit.options
    found = await lookup(visit.handle, slot.key, visit.request.path, options)
    if isinstance(found, Missing) or (record := from_stored(found.value)) is None:
        return await _fill(visit, slot, found.entry, None)
    filling = None
    if isinstance(record, Page):
        if record.pending:
            left = not options.force and await _once_left(visit, slot, record, found.entry)
            return left or await _fill(visit, slot, found.entry, None)
        if instead := await _instead_of(visit, slot, record):
            return instead
        if type(found) is Stale and _has_expired(visit, record, found.entry):
            return await _fill(visit, slot, found.entry, None)
        try:
            filling = await _filling(visit, record) if record.holes else None
        except Outdated:
            return await _fill(visit, slot, found.entry, None)
    elif (isinstance(record, HitForMiss) and record.provisional) or not concerns(visit, record):
        return await _fill(visit, slot, found.entry, record)
    if visit.purpose and (options.force or isinstance(found, Stale)):
        return await _fill(visit, slot, found.entry, record)
    if isinstance(found, Stale) and (own := await _refresh(visit, slot, found, record)):
        return own
    if isinstance(record, Page):
        return Served(record, found, slot.key, filling)
    return _past(visit, record)


async def _filling(visit: Visit, page: Page) -> Filling:
    return await visit.handle.executor.compute(partial(filling_for, visit.request, page.holes))


async def _instead_of(visit: Visit, slot: Slot, page: Page) -> Bypassed | Slot | None:
    """None if the page is the one that this visitor's own render would give."""
    if reason := page.audience.excludes(visit.request, visit.visitor):
        return Bypassed(reason)
    keys = page.audience.session_keys
    if keys and await has_session_key(visit.handle.executor, visit.request, keys):
        return Bypassed("session")
    if not page.vary:
        return None
    if not (other := variants.other_slot(visit.request, visit.page_key, slot, page)):
        variants.note_hit(visit.page_key)
    return other


def _has_expired(visit: Visit, page: Page, entry: Entry) -> bool:
    """Whether it is past the lifetime that it gave itself, however long the store keeps it."""
    if visit.policy.view:
        return False
    return (entry.age or 0) >= own_lifetime(page.headers, entry.stored_at or 0).total


def _past(visit: Visit, marker: Record) -> Bypassed:
    if isinstance(marker, HitForMiss):
        return Bypassed(marker.reason)
    return Bypassed(marker.audience.excludes(visit.request, visit.visitor) or "cookie")


async def _fill(visit: Visit, slot: Slot, seen: Entry | None, old: Record | None) -> Outcome | Slot:
    loader: RenderLoader | ReplayLoader
    if not variants.admit(visit.request, visit.page_key, slot):
        return Bypassed("variants")
    if (may_try := is_trial(visit, slot)) and old == FOUND_CLEAN:
        loader = ReplayLoader(visit, slot, old, is_awaited=True)
    elif may_try or visit.may_store:
        loader = RenderLoader(visit, slot, old, visit.options)
    elif visit.has_ignored_params and visit.may_run_twice and may_replay(visit, slot):
        loader = ReplayLoader(visit, slot, old, is_awaited=True)
    else:
        return Bypassed("ignored-params" if visit.has_ignored_params else "credentials", True)
    try:
        answer = (await rebuild(visit.builder, loader, {slot.key: seen}))[slot.key]
    except Exception as error:
        is_hers = isinstance(loader, RenderLoader) and loader.result is error
        if not is_hers and isinstance(error, RebuildFailed | WaitTimeout):
            return Refused("failing" if isinstance(error, RebuildFailed) else "overloaded")
        if not (is_hers or isinstance(error, Declined | PageFailed)):
            raise
        answer = None
    if isinstance(loader, RenderLoader) and (own := _own_render(loader, answer, "uri-miss")):
        await _replay_if_clean(visit, slot, answer)
        return own
    if not (answer and answer.entry and (record := from_stored(answer.value))):
        return Bypassed("ignored-params" if visit.has_ignored_params else "busy", True)
    if isinstance(record, Page) and record.pending:
        return await _once_left(visit, slot, record, answer.entry) or slot
    how: Literal["stored", "collapsed"] = "stored" if answer.how == "stored" else "collapsed"
    return await _awaited(visit, slot, record, answer.entry, how)


async def _replay_if_clean(visit: Visit, slot: Slot, answer: Answer | None) -> None:
    if answer and answer.entry and from_stored(answer.value) == FOUND_CLEAN:
        loader = ReplayLoader(visit, slot, FOUND_CLEAN, is_awaited=visit.options.inline)
        await refresh(visit.handle, loader, {slot.key: answer.entry})


async def _awaited(
    visit: Visit, slot: Slot, record: Record, entry: Entry, how: Literal["stored", "collapsed"]
) -> Outcome | Slot:
    # Race: she waited for another visitor's render. Only now is it known whom that is for.
    if not isinstance(record, Page):
        is_worth_another = record in (FOUND_CLEAN, _WROTE_ONCE) or not concerns(visit, record)
        return slot if is_worth_another else _past(visit, record)
    if instead := await _instead_of(visit, slot, record):
        return instead
    try:
        filling = await _filling(visit, record) if record.holes else None
    except Outdated:  # a worker with other templates made it
        return slot
    return Awaited(record, entry, how, slot.key, filling)


async def _once_left(visit: Visit, slot: Slot, page: Page, entry: Entry) -> Outcome | Slot | None:
    left = await wait_until_left(visit, slot.key, page, entry)
    return await _awaited(visit, slot, *left, "collapsed") if left else None


async def _refresh(visit: Visit, slot: Slot, stale: Hit, old: Record) -> Rendered | None:
    """The visitor's own render, if the refresh was hers to make."""
    handle, entries = visit.handle, {slot.key: stale.entry}
    if not wants_refresh(handle, slot.key, stale.entry, visit.options):
        return None
    if isinstance(old, Page):
        slot = Slot(slot.key, sorted({*slot.vary, *old.vary}))
        is_inline = visit.options.inline
        is_for_replay = is_trial(visit, slot) if is_inline else may_replay(visit, slot)
        if is_for_replay and not old.needs_visitor:
            await refresh(handle, ReplayLoader(visit, slot, old, is_awaited=is_inline), entries)
            return None
    # A trial stores a marker, which must replace neither a page nor a verdict that holds for all.
    if not (isinstance(old, HitForMissOutside) if is_trial(visit, slot) else visit.may_store):
        return None
    loader = RenderLoader(visit, slot, old, visit.options._replace(inline=True))
    answer = (await refresh(visit.builder, loader, entries)).get(slot.key)
    if answer is None and isinstance(old, Page) and loader.has_failed:
        loader.discard()  # she gets the stale page
        return None
    await _replay_if_clean(visit, slot, answer)
    return _own_render(loader, answer, "stale")


async def withdraw(visit: Visit, outcome: Served | Awaited) -> None:
    """Remove a page that proved unusable, unless it has been replaced already."""
    entry = outcome.hit.entry if isinstance(outcome, Served) else outcome.entry
    await replace_entry(visit.handle, visit.options, outcome.key, entry, b"", 0)


def _own_render(
    loader: RenderLoader, answer: Answer | None, found: Literal["uri-miss", "stale"]
) -> Rendered | None:
    if loader.result is None:
        return None
    record = from_stored(answer.value) if answer else None
    stored = answer.entry if answer and answer.how == "stored" else None
    page = record if isinstance(record, Page) else None
    if loader.departure and answer:
        loader.departure.entry = answer.entry
    reason = loader.reason or ("" if stored else "not-stored")
    return Rendered(
        loader.result, found, page, stored, reason, loader.departure, loader.shared.filling
    )
