"""Step 4, judge: from what a render did to what is stored in its place."""

from dataclasses import replace
from typing import Literal, NamedTuple

from django.core.signals import setting_changed

from django_stampede.conf.lifetimes import Lifetime
from django_stampede.conf.pages import site_settings
from django_stampede.core.loaders import MARKER_LIFETIME, Draft
from django_stampede.core.options import Options
from django_stampede.hooks.request import EVERY, header_name
from django_stampede.pages.headers import UNBOUNDED
from django_stampede.pages.learning import without_holes
from django_stampede.pages.outer import Additions
from django_stampede.pages.render import PageRender
from django_stampede.pages.stored import (
    NEED_REPLAY,
    NEEDS_ANONYMOUS_RENDER,
    NEEDS_HOLES,
    HitForMiss,
    HitForMissOutside,
    Page,
    Record,
    to_stored,
)
from django_stampede.pages.variants import variant_of
from django_stampede.pages.visit import Visit
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor import advice
from django_stampede.visitor.audience import ATTRIBUTE, Audience, dependence_of
from django_stampede.visitor.identity import Visitor
from django_stampede.visitor.inputs import PLAIN_SCOPE_KEYS
from django_stampede.visitor.reasons import Evidence, Finding, findings_in

# These say something about this one request, and nothing about the page. So no marker is stored.
_PASSING_STATUSES = frozenset({206, 304, 400, 406, 408, 412, 416, 429})
_PASSING_REASONS = frozenset({"preview", "bypass-if", "not-stored"})
# These may not hold for the next visitor, who therefore still waits for one more render.
_MAYBE_PERSONAL = frozenset(
    {"csrf", "messages", "session", "set-cookie", "write", "request-attribute", "personal-part"}
)
# A page that reads any other key of the ASGI scope, such as "state", cannot be replayed.
_REPLAYED_SCOPE = frozenset(
    {*PLAIN_SCOPE_KEYS, "method", "query_string", "headers", "client", EVERY}
)
# By page key and input: a hash of the first value that a page was stored for.
_first_values: BoundedDict[int] = BoundedDict()
setting_changed.connect(lambda **kwargs: _first_values.clear(), weak=False)


class Judgement(NamedTuple):
    """What to store after a render."""

    record: Record | None  # None leaves what is stored as it is
    reasons: tuple[str, ...]  # the `detail`s against sharing it, the weightiest first
    evidence: Evidence
    longest: Lifetime = UNBOUNDED  # for a page


def judge(render: PageRender, visitor: Visitor, added: Additions, is_trial: bool) -> Judgement:
    """`added` is what outer layers have added to the response, or are expected to.

    A trial is a logged-in visitor's render. It may be personal in ways that we cannot see, so it
    only decides whether to render the page anonymously.
    """
    evidence = _with_additions(render, added)
    if evidence.status >= 500 or evidence.status in _PASSING_STATUSES:
        return Judgement(None, ("status",), evidence)
    reasons = tuple(dict.fromkeys(each.reason.detail for each in findings_in(evidence, "stops")))
    # Such a login cannot be told from a guest's request beforehand, so a marker would hit guests.
    is_unforeseen = evidence.logged_in_by_view and not visitor.has_credentials
    if is_unforeseen or not _PASSING_REASONS.isdisjoint(reasons):
        return Judgement(None, reasons, evidence)

    audience = evidence.dependence.audience
    left_out_by = audience.excludes(render.request, visitor)
    is_unserved = bool(reasons or left_out_by) or render.lesson.is_for_all
    if render.lesson.is_spoiled or (is_unserved and _holes_would_serve(render, visitor)):
        return Judgement(NEEDS_HOLES, ("learning",), render.with_holes or evidence)
    if left_out_by:
        marker = HitForMissOutside(audience._replace(session_keys=()))
        return Judgement(marker, (*reasons, left_out_by), evidence)
    if not reasons and is_trial:
        return Judgement(NEEDS_ANONYMOUS_RENDER, ("credentials",), evidence)
    if not reasons and render.may_show_ignored_params:
        return Judgement(NEEDS_ANONYMOUS_RENDER, ("ignored-params",), evidence)
    if not reasons:
        return Judgement(_page_of(render, evidence), (), evidence, render.longest)
    if visitor.has_credentials and visitor.user is None:
        # Whatever made it uncacheable for this visitor may not hold for anonymous ones.
        return Judgement(HitForMissOutside(Audience(anonymous_only=True)), reasons, evidence)
    is_provisional = reasons[0] in _MAYBE_PERSONAL or render.may_show_ignored_params
    return Judgement(HitForMiss(reasons[0], is_provisional), reasons, evidence)


def _holes_would_serve(render: PageRender, visitor: Visitor) -> bool:
    shared = render.with_holes
    if shared is None or needs_visitor(shared):
        return False
    return not shared.dependence.audience.excludes(render.request, visitor)


def _widens_to(with_holes: Evidence | None) -> Literal["", "guests", "members"]:
    if with_holes is None or needs_visitor(with_holes):
        return ""
    return "guests" if with_holes.dependence.audience.anonymous_only else "members"


def _with_additions(render: PageRender, added: Additions) -> Evidence:
    evidence = render.evidence
    if not any(added):
        return evidence
    return replace(
        evidence,
        dependence=dependence_of(evidence.inputs, render.keyed, added.vary.union(evidence.vary)),
        outer_vary=sorted(added.vary),
        outer_directives=added.directives,
        outer_cookies=added.cookies,
        outer_signs=added.signs,
    )


def needs_visitor(evidence: Evidence) -> bool:
    """Whether the render read something that only a real server puts on a request."""
    return any(kind == "scope" and name not in _REPLAYED_SCOPE for kind, name in evidence.inputs)


def _page_of(render: PageRender, evidence: Evidence) -> Page:
    vary = sorted({*evidence.vary, *evidence.outer_vary, *evidence.dependence.vary})
    return Page(
        evidence.dependence.audience,
        vary,
        variant_of(render.request, vary, evidence.inputs),
        render.headers,
        render.response_attributes,
        render.body.decode("latin-1"),
        render.phrase,
        needs_visitor=needs_visitor(evidence),
        holes=render.holes.dumps() if render.holes else "",
        watched_variables=sorted(render.watched_variables),
        widens_to=_widens_to(render.with_holes),
    )


def draft_of(record: Record, longest: Lifetime, options: Options, old: Record | None) -> Draft:
    """Step 5, store: a record with its lifetime. `old` is the record that it replaces."""
    if isinstance(record, Page):
        lifetime = Lifetime(*map(min, options.lifetime_of(None), longest))
        return Draft(to_stored(record), lifetime, inherits=True)
    if _is_refusal(record) and _is_refusal(old):
        record = HitForMiss(record[0])  # type: ignore[arg-type]  # twice in a row is no accident
    return Draft(to_stored(record), MARKER_LIFETIME, tracked=False)


def _is_refusal(record: Record | None) -> bool:
    return isinstance(record, HitForMiss) and record not in NEED_REPLAY


def advise(visit: Visit, render: PageRender, evidence: Evidence) -> None:
    """Warn of what costs the page its hits, unless something plainer stands in its way too."""
    if render.lesson.is_spoiled:
        return
    findings = findings_in(
        without_holes(render.lesson, evidence, render.keyed), "stops", "limits", "splits"
    )
    if any(each.reason.effect == "stops" and not each.reason.is_logged for each in findings):
        return
    for finding in findings:
        if finding.reason.is_logged and _costs_hits(visit, render, finding):
            advice.warn_of(f"The view {visit.view_name}", finding, evidence)


def _costs_hits(visit: Visit, render: PageRender, finding: Finding) -> bool:
    """A variant costs none until a second value turns up, or if the site has asked for it."""
    if finding.reason.effect != "splits" or finding.reason.events[0][0] == "vary":
        return True
    if finding.name in site_settings().vary_headers:
        return False
    is_attribute = finding.reason.events[0][0] == "attribute"
    name = ATTRIBUTE + finding.name if is_attribute else header_name(finding.name)
    value = hash(variant_of(render.request, [name], render.evidence.inputs))
    key = f"{visit.page_key} {name}"
    first = _first_values.get(key)
    if first is None:
        _first_values.put(key, value)
    return first not in (None, value)
