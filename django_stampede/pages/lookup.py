"""Step 2, look up: serve the stored page, refresh it, or get one built.

A page's key may hold another variant of it, which says where to look next. So each function here
returns either the request's outcome, or the next key to try. To return the key that it was given
is to have that looked up again.
"""

from functools import partial
from typing import Literal

from django.db import connections

from django_stampede.core.entry import Entry
from django_stampede.core.loaders import Answer, Declined
from django_stampede.core.lookup import Hit, Missing, Stale, lookup
from django_stampede.core.rebuild import rebuild
from django_stampede.core.refresh import refresh, wants_refresh
from django_stampede.exceptions import RebuildFailed, WaitTimeout
from django_stampede.holes.filling import Filling
from django_stampede.holes.scope import Scope
from django_stampede.holes.stored import CannotFill
from django_stampede.pages import admission, guests, learning, unstored, variants
from django_stampede.pages.filling import filling_for
from django_stampede.pages.headers import directive_against_stale, own_lifetime
from django_stampede.pages.loaders import (
    PageFailed,
    RenderLoader,
    ReplayLoader,
    is_trial,
    marker_applies_to,
    may_replay,
    render_as_probe,
)
from django_stampede.pages.outcome import Outcome, bypass, rendered
from django_stampede.pages.pending import PendingResponse, wait_until_left
from django_stampede.pages.replay import is_in_test_case
from django_stampede.pages.stored import (
    NEED_REPLAY,
    NEEDS_ANONYMOUS_RENDER,
    NEEDS_HOLES,
    HitForMiss,
    HitForMissOutside,
    Page,
    Record,
    from_stored,
)
from django_stampede.pages.variants import VariantKey
from django_stampede.pages.visit import Visit
from django_stampede.runtime import scheduler
from django_stampede.visitor import advice
from django_stampede.visitor.audience import ATTRIBUTE
from django_stampede.visitor.identity import has_session, has_session_key
from django_stampede.visitor.inputs import PARAMETER
from django_stampede.visitor.reasons import REASONS, Finding
from django_stampede.visitor.state import learn_of
from django_stampede.visitor.variants import note_variant_hit

MAX_KEYS_TRIED = 5
# A first render may only have made thumbnails, so those who waited for it wait for one more.
_WROTE_ONCE = HitForMiss("write", provisional=True)
_AS_A_HEAD = bypass("method", counts_against_cap=True)


async def outcome_of(visit: Visit) -> Outcome:
    variant = variants.expected_key(visit.request, visit.page_key)
    for _ in range(MAX_KEYS_TRIED):
        result = await _look_up(visit, variant)
        if isinstance(result, Outcome):
            return result
        variant = result
    variants.forget(visit.page_key)  # the view keeps changing what it varies on
    return bypass("vary")


async def _look_up(visit: Visit, variant: VariantKey) -> Outcome | VariantKey:
    # Warming, too, reads a stale page: it may be another variant's.
    options = visit.options._replace(serves_stale=True) if visit.replay else visit.options
    found = await lookup(visit.handle, variant.key, visit.request.path, options)
    record = None if isinstance(found, Missing) else from_stored(found.value)
    if _must_stay_a_head(visit) and not isinstance(record, Page):
        return _AS_A_HEAD
    if not isinstance(record, Page) and unstored.is_probe(visit):
        return await render_as_probe(visit)
    if isinstance(found, Missing) and found.entry:
        return await _found_ended(visit, variant, found.entry)
    if isinstance(found, Missing) or record is None:
        return await _miss(visit, variant, found.entry)
    if isinstance(record, Page):
        return await _found_page(visit, variant, found, record)
    return await _found_marker(visit, variant, found, record)


def _must_stay_a_head(visit: Visit) -> bool:
    """A render for the cache is a GET, which would turn a link scanner's HEAD into a click."""
    return visit.request.method == "HEAD" and not visit.policy.view


async def _found_page(
    visit: Visit, variant: VariantKey, found: Hit, page: Page
) -> Outcome | VariantKey:
    if page.pending:
        settled = not visit.options.force and await _once_left(visit, variant, page, found.entry)
        return settled or await _miss(visit, variant, found.entry)
    instead = await _why_not_servable(visit, variant, page)
    if instead:
        return await _widen(visit, variant, page, found.entry, instead)
    if visit.variables and not _was_watching(visit, page):
        return await _miss(visit, variant, found.entry)
    is_stale = type(found) is Stale
    if is_stale and _has_expired(visit, page, found.entry):
        return await _miss(visit, variant, found.entry)
    try:
        filling = await _filling(visit, variant, page, found.entry) if page.holes else None
    except CannotFill:  # a hole's template has changed
        return await _miss(visit, variant, found.entry)
    if visit.replay and (is_stale or visit.options.force):
        return await _miss(visit, variant, found.entry, page)
    if admission.is_variant(visit, variant):
        admission.note_hit_on_variant(visit, variant)
    own_render = await _refresh(visit, variant, found, page) if is_stale else None
    return own_render or Outcome("hit", page, found.entry, filling, variant.key, found)


async def _found_ended(visit: Visit, variant: VariantKey, entry: Entry) -> Outcome | VariantKey:
    """If the page had learned holes, a visitor's own render would only lead to a replay."""
    page = None if visit.replay else learning.page_with_holes(visit, entry)
    is_for_visitor = page and not page.audience.excludes(visit.request, visit.visitor)
    if page and is_for_visitor and variants.variant_of(visit.request, page.vary) == page.variant:
        as_stored = VariantKey(variant.key, sorted({*variant.vary, *page.vary}))
        if _can_replay(visit, as_stored) and not await _holds_pooled_connection(visit):
            return await _miss(visit, as_stored, entry, NEEDS_HOLES)
    return await _miss(visit, variant, entry)


async def _found_marker(
    visit: Visit, variant: VariantKey, found: Hit, marker: Record
) -> Outcome | VariantKey:
    """A marker says that the page could not be shared. It is always stale."""
    is_provisional = isinstance(marker, HitForMiss) and marker.provisional
    if is_provisional or visit.replay or not marker_applies_to(visit, marker):
        return await _miss(visit, variant, found.entry, marker)
    return await _refresh(visit, variant, found, marker) or _bypass_for(visit, marker)


async def _why_not_servable(
    visit: Visit, variant: VariantKey, page: Page
) -> Outcome | VariantKey | None:
    """None if the page is the one that this visitor's own render would give."""
    reason = page.audience.excludes(visit.request, visit.visitor)
    if reason:
        return bypass(reason)
    keys = page.audience.session_keys
    has_key = partial(has_session_key, visit.request, keys)
    if keys and has_session(visit.request) and await visit.handle.executor.call(has_key):
        return bypass("session")
    unstored.note_page(visit)
    if not page.vary:
        return None
    other = variants.next_key(visit.request, visit.page_key, variant, page)
    if other is None:
        note_variant_hit(visit.page_key)
    return other


async def _widen(
    visit: Visit, variant: VariantKey, page: Page, entry: Entry, instead: Outcome | VariantKey
) -> Outcome | VariantKey:
    """Have a page that is not for this visitor stored with learned holes, or else do `instead`."""
    is_left_out = isinstance(instead, Outcome)
    would_serve = page.widens_to == "members" if visit.visitor.has_credentials else page.widens_to
    if not (would_serve and is_left_out and learning.may_learn(visit)):
        return instead
    other = variants.next_key(visit.request, visit.page_key, variant, page)
    if other:
        return other
    variant = VariantKey(variant.key, sorted({*variant.vary, *page.vary}))
    if not _can_replay(visit, variant):
        return instead
    result = await _miss(visit, variant, entry, NEEDS_HOLES)
    return instead if isinstance(result, Outcome) and result.kind == "refused" else result


def _was_watching(visit: Visit, page: Page) -> bool:
    """Whether the page's render would have been seen to read each of this request's variables."""
    watched = page.watched_variables
    if watched is None or all(name in watched for name in visit.variables):
        return True
    learn_of(watched)  # so that the next render watches those of both
    return False


async def _filling(visit: Visit, variant: VariantKey, page: Page, entry: Entry) -> Filling:
    known = guests.holes_for(visit, variant.key, entry)
    if known is not None:
        return Filling(known, Scope(visit.request))
    return await visit.handle.executor.compute(partial(filling_for, visit.request, page.holes))


def _has_expired(visit: Visit, page: Page, entry: Entry) -> bool:
    """Whether it is past the lifetime that it gave itself, however long the store keeps it."""
    directive = directive_against_stale(page.headers)
    if directive:
        reason = REASONS["must-revalidate"]
        text = Finding(reason, directive).fill_in(f"{reason.message} {reason.remedy}")
        advice.warn_once(f"{visit.view_name} stale", f"The view {visit.view_name}: {text}")
        return True
    if visit.policy.view:
        return False
    return (entry.age or 0) >= own_lifetime(page.headers, entry.stored_at or 0).total


def _bypass_for(visit: Visit, marker: Record) -> Outcome:
    if isinstance(marker, HitForMiss):
        return bypass(marker.reason)
    return bypass(marker.audience.excludes(visit.request, visit.visitor) or "cookie")


# A miss


async def _miss(
    visit: Visit, variant: VariantKey, entry: Entry | None, old: Record | None = None
) -> Outcome | VariantKey:
    """`entry` is what is stored, and `old` its record if that says something about the page."""
    if not variants.may_store(visit.request, visit.page_key, variant):
        return bypass("variants")
    needs_replay = old in NEED_REPLAY and not visit.replay and _can_replay(visit, variant)
    if entry and needs_replay and await _holds_pooled_connection(visit):
        replay = ReplayLoader(visit, variant, old, is_awaited=False)
        await refresh(visit.handle, replay, {variant.key: entry})
        return _no_page(visit, "busy")
    loader = _loader_for(visit, variant, old, is_new=entry is None or _is_refusal(old))
    if loader is None:
        return _no_page(visit, "credentials")
    if isinstance(loader, RenderLoader) and _must_stay_a_head(visit):
        return _AS_A_HEAD

    # Among all who miss together, one renders, judges and stores. The rest wait for that.
    try:
        answer = (await rebuild(visit.builder, loader, {variant.key: entry}))[variant.key]
    except RebuildFailed:
        return Outcome("refused", reason="failing")
    except WaitTimeout:
        return Outcome("refused", reason="overloaded")
    except (Declined, PageFailed) as error:  # by a replay
        # Its frames refer back to it, and from Python 3.12 on they would keep the response alive.
        error.__traceback__ = None
        return _no_page(visit, "busy")

    if isinstance(answer.outcome, PendingResponse):
        return await _own_render(visit, variant, answer)
    record = from_stored(answer.value)
    if record is None or answer.entry is None:
        return _no_page(visit, "busy")
    if isinstance(record, Page) and record.pending:
        return await _once_left(visit, variant, record, answer.entry) or variant
    return await _after_waiting(visit, variant, record, answer.entry, answer.how)


async def _holds_pooled_connection(visit: Visit) -> bool:
    """Such visitors must not wait for a replay: they may hold the whole pool, and it needs one."""
    pooled = [alias for alias, each in connections.settings.items() if each["OPTIONS"].get("pool")]

    def holds_one() -> bool:
        return any(connections[alias].connection is not None for alias in pooled)

    return bool(pooled and await visit.handle.executor.call(holds_one))


def _loader_for(
    visit: Visit, variant: VariantKey, old: Record | None, *, is_new: bool
) -> RenderLoader | ReplayLoader | None:
    """How this visit can get the page stored, if at all."""
    is_on_trial = is_trial(visit, variant)
    # A replay is sent only once some visitor's own render has shown that the page can be shared.
    needs_replay = is_on_trial or (visit.has_ignored_params and _can_replay(visit, variant))
    needs_holes = old == NEEDS_HOLES and _can_replay(visit, variant)
    if needs_holes or (old == NEEDS_ANONYMOUS_RENDER and needs_replay):
        return ReplayLoader(visit, variant, old, is_awaited=True)
    if is_on_trial or visit.may_store:
        return RenderLoader(visit, variant, old, visit.options, is_new=is_new)
    return None


def _is_refusal(old: Record | None) -> bool:
    return not (old is None or isinstance(old, Page) or old in NEED_REPLAY)


def _can_replay(visit: Visit, variant: VariantKey) -> bool:
    return visit.is_repeatable and may_replay(visit, variant)


def _no_page(visit: Visit, reason: str) -> Outcome:
    return bypass("ignored-params" if visit.has_ignored_params else reason, counts_against_cap=True)


async def _own_render(
    visit: Visit, variant: VariantKey, answer: Answer, *, replaces_stale: bool = False
) -> Outcome:
    pending: PendingResponse = answer.outcome
    stored = answer.entry if answer.how == "stored" else None
    outcome = rendered(pending, stored, replaces_stale=replaces_stale)
    record = from_stored(answer.value)
    # Warming asks again by itself, and waits for that.
    needs_replay = record in NEED_REPLAY and not visit.replay
    if answer.entry and needs_replay and _can_replay(visit, variant):
        variant = _as_rendered(variant, pending)
        if not scheduler.interceptors and await visit.handle.executor.call(is_in_test_case):
            visit = visit._replace(options=visit.options._replace(inline=True))
        loader = ReplayLoader(visit, variant, record, is_awaited=visit.options.inline)
        await refresh(visit.handle, loader, {variant.key: answer.entry})
    return outcome


def _as_rendered(variant: VariantKey, pending: PendingResponse) -> VariantKey:
    """With the headers and parameters that the render proved to vary on, for a replay to copy."""
    evidence = pending.judgement.evidence
    names = {*evidence.vary, *evidence.dependence.vary} - {"cookie"}
    copied = (n for n in names if n[0] != ATTRIBUTE or n.startswith(ATTRIBUTE + PARAMETER))
    return variant._replace(vary=sorted({*variant.vary, *copied}))


async def _after_waiting(
    visit: Visit, variant: VariantKey, record: Record, entry: Entry, how: str = "waited"
) -> Outcome | VariantKey:
    if not isinstance(record, Page):
        is_worth_another = record in (*NEED_REPLAY, _WROTE_ONCE)
        if is_worth_another or not marker_applies_to(visit, record):
            return variant
        return _bypass_for(visit, record)
    # Race: this visitor waited for another's render. Only now is it known whom that is for.
    # Test: test_a_waiter_checks_that_the_page_is_its_variant
    instead = await _why_not_servable(visit, variant, record)
    if instead and how == "stored":  # by this visitor's replay, so another would gain nothing
        return instead
    if instead:
        return await _widen(visit, variant, record, entry, instead)
    if not _was_watching(visit, record):
        return variant
    try:
        filling = await _filling(visit, variant, record, entry) if record.holes else None
    except CannotFill:  # a worker with other templates made it
        return variant
    if how == "rechecked":
        return Outcome("rechecked", record, entry, filling, variant.key)
    kind: Literal["replayed", "collapsed"] = "replayed" if how == "stored" else "collapsed"
    return Outcome(kind, record, entry, filling, variant.key)


async def _once_left(
    visit: Visit, variant: VariantKey, page: Page, entry: Entry
) -> Outcome | VariantKey | None:
    settled = await wait_until_left(visit, variant.key, page, entry)
    return await _after_waiting(visit, variant, *settled) if settled else None


# A stale page or marker


async def _refresh(visit: Visit, variant: VariantKey, stale: Hit, old: Record) -> Outcome | None:
    """See that it is refreshed. Gives an outcome if that took this visitor's own render."""
    options = visit.options
    entries = {variant.key: stale.entry}
    if not wants_refresh(visit.handle, variant.key, stale.entry, options):
        return None
    if isinstance(old, Page):
        learn_of(old.watched_variables or ())
        variant = VariantKey(variant.key, sorted({*variant.vary, *old.vary}))
        by_replay = is_trial(visit, variant) if options.inline else may_replay(visit, variant)
        if by_replay and not old.needs_visitor:
            replay = ReplayLoader(visit, variant, old, is_awaited=options.inline)
            await refresh(visit.handle, replay, entries)
            return None
    if _must_stay_a_head(visit):
        return None
    # A trial stores a marker, which must replace neither a page nor a marker that holds for all.
    is_doubtful = is_trial(visit, variant) or visit.has_ignored_params
    if not (isinstance(old, HitForMissOutside) if is_doubtful else visit.may_store):
        return None
    inline = options._replace(inline=True)
    loader = RenderLoader(visit, variant, old, inline, is_new=_is_refusal(old))
    answer = (await refresh(visit.builder, loader, entries)).get(variant.key)
    if answer is None or not isinstance(answer.outcome, PendingResponse):
        return None
    if isinstance(old, Page) and answer.outcome.judgement.evidence.status >= 500:
        if isinstance(answer.outcome.render.result, Exception):
            _roll_back_request()
        return None  # the visitor gets the stale page
    return await _own_render(visit, variant, answer, replaces_stale=True)


def _roll_back_request() -> None:
    """The view's exception will not reach ATOMIC_REQUESTS, which must roll back all the same."""
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
            connection.set_rollback(True)
