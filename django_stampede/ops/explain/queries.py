"""What a request's queries would cost once its page is shared: rebuilds, and work on each hit."""

from collections.abc import Iterable, Iterator

from django_stampede import conf
from django_stampede.backends.aliases import runtime_of
from django_stampede.ops.explain.causes import cause
from django_stampede.ops.explain.dry_run import DryPage
from django_stampede.ops.explain.explanation import Cause
from django_stampede.ops.explain.places import Place
from django_stampede.ops.explain.trace import Trace
from django_stampede.ops.explain.wording import MOVE_READ
from django_stampede.pages.config import site_settings
from django_stampede.tracking.policy import Policy, labels_to_ignore
from django_stampede.tracking.tracker import TableTracker

_MOSTLY_HARMLESS = "limits", "session"  # asking for a key that few sessions have


def about_writes(page: DryPage | None, trace: Trace) -> Iterator[Cause]:
    """Also the middleware's, and those for a page that is not cached, as another may read them."""
    runtime = page.visit.handle.runtime if page else runtime_of(site_settings().cache)
    tracker = runtime.tracker if runtime else None
    is_tracked = isinstance(tracker, TableTracker)
    policy = tracker.policy if isinstance(tracker, TableTracker) else Policy(conf.TrackSettings())
    places: dict[tuple[str, str], list[Place | None]] = {}
    for query in trace.queries:
        for write in query.writes:
            if policy.counts(write) and not policy.max_lag(write.table):
                for label in labels_to_ignore(write):
                    places.setdefault((write.table, label), []).append(query.place)
    case = "outdates" if is_tracked else "would-outdate"
    for (table, label), found in places.items():
        yield cause("note", "tracking", found, label, case)._replace(if_read=table)


def tables_at_stake(page: DryPage) -> set[str]:
    """With TRACK, a write to one outdates the page, or a fragment in its holes, at once."""
    policy = page.visit.policy
    tables = set(page.tables) if policy.track and not policy.max_lag else set()
    read_so_far: set[str] = set()
    for query in (query for _, queries in page.blocks for query in queries):
        read_so_far |= query.reads
        if query.is_in_fragment:
            tables |= read_so_far
    return tables


def about_future_holes(page: DryPage, trace: Trace, causes: Iterable[Cause]) -> Iterator[Cause]:
    """The queries that the advised holes would take out of the shared part."""
    edits = (edit for each in causes if each[:2] != _MOSTLY_HARMLESS for edit in each.edits)
    lines = {str(edit.place) for edit in edits if edit.mend == MOVE_READ["template"]}
    parts = {trace.parts.get(line) for line in lines}
    places = [
        query.innermost._replace(via="")
        for query in page.queries
        if query.innermost and not (query.is_in_fragment or parts.isdisjoint(query.parts))
    ]
    if page.visit.visitor.has_credentials:  # what such a line asks for is then this visitor's own
        places = [place for place in places if str(place) not in lines]
    if places:
        yield cause("note", "hole", places, case="future-hole")
