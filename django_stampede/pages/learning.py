"""When a page's render learns holes, and when it uses them. `holes/learner.py` does the learning.

1. A visitor's own render is only *watched*, and what it shows is kept as facts.
2. If holes would let more visitors share the page, a replay *defers* them. That waits until such a
   visitor comes: a page that only guests see is quicker without holes.
3. The replay is repeated while it learns more. If that leads nowhere, the view's pages with this
   template are left alone for a while.
4. A page that has holes keeps them: when it is stale or has ended, a replay renders the next.
"""

import time
from contextlib import suppress
from dataclasses import replace

from django.core.signals import setting_changed

from django_stampede.conf.pages import site_settings
from django_stampede.core.entry import Entry
from django_stampede.holes.facts import Fact, FactStore
from django_stampede.holes.lesson import Lesson
from django_stampede.holes.stored import CannotFill, Holes
from django_stampede.pages.stored import NEEDS_HOLES, Page, Record, from_stored
from django_stampede.pages.visit import Visit
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.audience import dependence_of
from django_stampede.visitor.inputs import Inputs
from django_stampede.visitor.reasons import Evidence, findings_in

MAX_DEFERRING_REPLAYS = 4
LEFT_ALONE_FOR = 300
_left_alone_until: BoundedDict[float] = BoundedDict()  # by view and template
setting_changed.connect(lambda **kwargs: _left_alone_until.clear(), weak=False)


def may_learn(visit: Visit) -> bool:
    # A page with holes is private, so browsers could no longer keep it.
    return site_settings().learn_holes and visit.is_repeatable and not visit.policy.browser_ttl


def wants_holes(old: Record | None) -> bool:
    """Whether the replay that replaces this record is to defer."""
    if not isinstance(old, Page):
        return old == NEEDS_HOLES
    try:
        return bool(old.holes and Holes.loads(old.holes).learned)
    except CannotFill:
        return False


def page_with_holes(visit: Visit, entry: Entry) -> Page | None:
    """The page in an entry that has ended, if the next one is to have learned holes too."""
    with suppress(Exception):  # it may be anything, and is about to be replaced
        page = from_stored(visit.handle.runtime.codec.value(entry))
        if isinstance(page, Page) and wants_holes(page) and may_learn(visit):
            return None if page.needs_visitor else page
    return None


async def keep_facts(store: FactStore, visit: Visit, lesson: Lesson, *, gains: bool) -> None:
    """Those of a render that no holes could make shareable would only slow other pages down."""
    facts = set(lesson.facts if gains or lesson.is_spoiled or lesson.is_refusal else ())
    match = visit.request.resolver_match
    if match and not lesson.is_spoiled:
        runs = (Fact("runs", match.view_name, each) for each in lesson.deferred)
        facts.update(fact for fact in runs if fact not in store.last_seen.all)
    if facts:
        await store.add(facts)


def leave_alone(view: str, lesson: Lesson) -> None:
    _left_alone_until.put(f"{view} {lesson.page}", time.time() + LEFT_ALONE_FOR)


def without_holes(lesson: Lesson, evidence: Evidence, keyed: Inputs) -> Evidence:
    """Without what only the holes that it proposes have read."""
    if not lesson.inputs_in_holes:
        return evidence
    inputs = {each: r for each, r in evidence.inputs.items() if each not in lesson.inputs_in_holes}
    vary = {*evidence.vary, *evidence.outer_vary}
    return replace(evidence, inputs=inputs, dependence=dependence_of(inputs, keyed, vary))


def evidence_with_holes(
    view: str, lesson: Lesson, evidence: Evidence, keyed: Inputs
) -> Evidence | None:
    """What the render would have done with its holes put off. None if that gains nothing."""
    is_left_alone = _left_alone_until.get(f"{view} {lesson.page}", 0.0) > time.time()
    if not lesson.inputs_in_holes or is_left_alone:
        return None
    shared = without_holes(lesson, evidence, keyed)
    if findings_in(shared, "stops"):
        return None
    is_wider = shared.dependence.audience != evidence.dependence.audience
    return shared if is_wider or findings_in(evidence, "stops") else None
