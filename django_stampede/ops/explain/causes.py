"""From what the rules found to causes, each with the lines that the trace has for it."""

import re
from collections.abc import Iterable, Iterator

from django.conf import settings

from django_stampede import conf
from django_stampede.backends.aliases import runtime_of
from django_stampede.conf.pages import site_settings
from django_stampede.ops.explain.dry_run import DryPage
from django_stampede.ops.explain.explanation import Cause, Edit
from django_stampede.ops.explain.places import Place, PlaceKind, place_of_view
from django_stampede.ops.explain.trace import RefusedFragment, Trace
from django_stampede.tracking.policy import TrackPolicy, labels_to_ignore
from django_stampede.tracking.tracker import TableTracker
from django_stampede.visitor.inputs import USER
from django_stampede.visitor.reasons import OTHER_CACHE, REASONS, Finding, findings_in

_LAZY = "with SimpleLazyObject, and use it only in {% nocache %}:"
_EACH_VISIT = "Do this in a function that the view gives to on_each_visit():"
# How to take a read out of the shared part, by the kind of line that it is at.
_MOVE_READ: dict[PlaceKind, str] = {
    "template": "Put {% nocache %} around these parts, and name the variables that they use:",
    "in-place": (
        "This {% nocache %} was rendered in place. Move it out to around the tag that renders this "
        "template, or have the view answer with render() or a TemplateResponse:"
    ),
    "processor": f"Make this context processor lazy {_LAZY}",
    "receiver": "Send this signal from a function that the view gives to on_each_visit():",
    "code": f"Make this lazy {_LAZY}",
    # No edit is known to work for these.
    "endless": "This tag takes in the rest of its template, so it cannot go into a hole:",
    "installed": "An installed package does that here:",
}
# The same for what a render does, and a hit would not.
_MOVE_WORK: dict[PlaceKind, str] = _MOVE_READ | {"processor": _EACH_VISIT, "code": _EACH_VISIT}
# `never_cache` alone gives all of these, so only the first counts as a cause.
FORBIDS_CACHING = "private", "no-store", "no-cache", "expired"
_MOVES = {"read": _MOVE_READ, "work": _MOVE_WORK}


def cause_of(finding: Finding, places: Iterable[Place | None] = ()) -> Cause:
    reason = finding.reason
    moves = _MOVES.get(reason.move, {})
    edits = [Edit(place, moves.get(place.kind, "")) for place in dict.fromkeys(places) if place]
    summary = finding.fill_in(reason.message)
    remedy = finding.fill_in(reason.remedy)
    return Cause(reason.effect, reason.detail, finding.shown_name, summary, remedy, edits)


def causes_of_page(page: DryPage, trace: Trace) -> Iterator[Cause]:
    """All those of a page whose view gave a 200, once its response has left."""
    visit = page.visit
    view = place_of_view(getattr(visit.request.resolver_match, "func", None))
    findings = findings_in(page.pending.judgement.evidence, "stops", "limits", "splits")
    places: dict[Finding, list[Place | None]] = {}
    forbidding = [each for each in findings if each.reason.detail in FORBIDS_CACHING]
    for finding in (each for each in findings if each not in forbidding[1:]):
        found = trace.places_of(*finding.events)
        if finding.reason is REASONS["session"]:  # loading the user reads the session
            of_user = set(map(str, trace.places_of(USER)))
            found = [place for place in found if str(place) not in of_user]
            if of_user and not found:
                continue
        if finding.reason is REASONS["session-key"]:  # a shop may ask for one for each product
            finding = finding._replace(name=re.sub(r"\d+", "#", finding.name))
        places.setdefault(finding, []).extend(found)
    for finding, at in places.items():
        to_edit = [place for place in at if str(place) not in page.learnable]
        yield cause_of(finding, to_edit or at or [view])

    for obstacle in page.obstacles if any(each.reason.move for each in findings) else ():
        yield cause_of(Finding(REASONS["not-learned"], obstacle))
    for alias in settings.CACHES if page.is_tracked else ():
        finding = Finding(REASONS[OTHER_CACHE], alias)
        lines = trace.places_of(*finding.events)
        if lines:
            yield cause_of(finding, lines)
    for name in site_settings().vary_cookies:
        yield cause_of(Finding(REASONS["vary-cookie"], name))
    in_the_key = {
        "vary-on": callable(visit.policy.vary_on),
        "own-arguments": visit.has_own_arguments,
        "per-user": visit.policy.per_user,
    }
    for name, applies in in_the_key.items():
        if applies:
            yield cause_of(Finding(REASONS[name]), [view])


def cause_of_fragment(fragment: RefusedFragment) -> Cause:
    finding = fragment.finding
    found = cause_of(finding)
    is_for_some = finding.reason.effect == "limits"
    summary = f"The fragment {fragment.name!r} is {'not for all' if is_for_some else 'not stored'}."
    edits = [Edit(fragment.place)] if fragment.place else []
    remedy = finding.fill_in(finding.reason.fragment_remedy)
    return Cause("note", "fragment", fragment.name, f"{summary} {found.summary}", remedy, edits)


def causes_of_writes(page: DryPage | None, trace: Trace) -> Iterator[Cause]:
    """Also the middleware's, and those for a page that is not cached, as another may read them."""
    runtime = page.visit.handle.runtime if page else runtime_of(site_settings().cache)
    tracker = runtime.tracker if runtime else None
    policy = (
        tracker.policy if isinstance(tracker, TableTracker) else TrackPolicy(conf.TrackSettings())
    )
    places: dict[tuple[str, str], list[Place | None]] = {}
    for query in trace.queries:
        for write in query.writes:
            if policy.counts(write) and not policy.max_lag(write.table):
                for label in labels_to_ignore(write):
                    places.setdefault((write.table, label), []).append(query.place)
    for (table, label), found in places.items():
        # A whole model may be content, whose edits IGNORE would hide for good.
        reason = REASONS["outdates-field" if label.count(".") > 1 else "outdates"]
        yield cause_of(Finding(reason, label), found)._replace(if_read=table)


def causes_of_ending(page: DryPage) -> Iterator[Cause]:
    """The writes that have outdated the stored copy, if there is one."""
    mend = "The next visit keeps it if a recheck finds the same rows, and else renders it."
    for table, write in page.ended_by.items():
        yield Cause("note", "outdated", table, f"The stored page was outdated by {write}.", mend)


def tables_at_stake(page: DryPage, trace: Trace) -> set[str]:
    """With TRACK, a write to one outdates the page, or a fragment in its holes, at once."""
    policy = page.visit.policy
    tables = set(page.tables) if policy.track is not False and not policy.max_lag else set()
    read_so_far: set[str] = set()
    for query in (query for _, queries in page.blocks for query in queries):
        read_so_far |= query.reads
        if trace.is_in_stored_fragment(query):
            tables |= read_so_far
    return tables
