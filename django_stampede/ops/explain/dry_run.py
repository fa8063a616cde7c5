"""One request as it would go on an empty cache, with nothing looked up and nothing stored."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from django.core.cache import caches
from django.db import connections
from django.http import HttpRequest

from django_stampede.core.dependencies import Dependencies, collecting, current_dependencies
from django_stampede.core.footprint import tables_in
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import Loader
from django_stampede.core.tags import UNKNOWN
from django_stampede.holes.filling import Filling
from django_stampede.holes.fragment import Fragment
from django_stampede.holes.scope import Scope
from django_stampede.holes.stored import Block, Holes
from django_stampede.hooks import private
from django_stampede.ops.explain import hooks, sandbox
from django_stampede.ops.explain.places import Place, current_place
from django_stampede.ops.explain.trace import Query, Stage, Trace, current_trace
from django_stampede.pages.departure import Departure
from django_stampede.pages.explainer import current_explainer
from django_stampede.pages.fragments import HIT_FOR_MISS
from django_stampede.pages.loaders import RenderLoader
from django_stampede.pages.outcome import Outcome, Rendered
from django_stampede.pages.record import Page
from django_stampede.pages.side_effects import FragmentRender
from django_stampede.pages.variants import Slot
from django_stampede.pages.visit import Visit
from django_stampede.tracking.policy import Policy
from django_stampede.tracking.reads import open_reads, within_request
from django_stampede.tracking.tracker import TableTracker
from django_stampede.visitor.visitor import reason_to_bypass


class DryPage(NamedTuple):
    """A page that was rendered for the cache."""

    visit: Visit
    departure: Departure
    queries: list[Query]  # of the shared part
    blocks: list[tuple[str, list[Query]]]  # each {% nocache %}, with what it ran for this visitor
    tags: list[str]
    tables: set[str]
    tracking: Policy | None  # None if writes do not outdate it


class RefusedFragment(NamedTuple):
    """A fragment that would not be stored."""

    name: str
    passed_out: str | None  # None if its output is one visitor's
    place: Place | None


class DryRun:
    """The engine's `Explainer`."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.request: HttpRequest | None = None
        self.bypasses: list[str] = []  # why a real request would not have got as far as the render
        self.page: DryPage | None = None
        self.refused_fragments: list[RefusedFragment] = []

    @contextmanager
    def around(self, request: HttpRequest) -> Iterator[None]:
        """For a replay, whose context ends with it."""
        hooks.install()
        hooks.hear_of_new_sessions(sandbox.session_store())
        self.request = request
        current_explainer.set(self)
        current_trace.set(self.trace)
        caches["template_fragments"] = hooks.NO_CACHE  # that of Django's {% cache %}
        with ExitStack() as stack:
            for connection in connections.all():
                stack.enter_context(connection.execute_wrapper(self.trace.note_query))
            yield

    def renders_despite(self, request: HttpRequest, reason: str) -> bool:
        if request is not self.request or reason == "excluded":
            return False
        self.bypasses.append(reason)
        while another := reason_to_bypass(request, self.bypasses):
            self.bypasses.append(another)
        return True

    async def outcome_of(self, visit: Visit) -> Outcome:
        trace, dependencies, key = self.trace, Dependencies(), visit.page_key
        loader = RenderLoader(visit, Slot(key), None, visit.options, trace.note)
        trace.follow(private.lazy_nonce(visit.request), ("nonce", ""))
        with self._stage("shared") as queries, collecting(dependencies):
            judgement = await loader.run(visit.handle.executor, [key], None)
        assert loader.departure and loader.result is not None
        if self.page is None:  # as for warming, the innermost cache counts
            inherited = dependencies.tags.get(visit.handle.runtime, ())
            tags = [*visit.options.tags, *dependencies.added_tags, *inherited]
            tables, tracking = _tables_of(visit, queries)
            blocks = await self._run_blocks(visit, loader.shared.holes)
            self.page = DryPage(visit, loader.departure, queries, blocks, tags, tables, tracking)
        page = judgement.record if isinstance(judgement.record, Page) else None
        leaving = loader.departure, loader.shared.filling
        return Rendered(loader.result, "uri-miss", page, None, loader.reason, *leaving)

    async def _run_blocks(self, visit: Visit, holes: Holes) -> list[tuple[str, list[Query]]]:
        """As on a hit, which has none of the render's rows. Calls would count as a visit."""
        scope, stored = Scope(visit.request), Holes.loads(holes.dumps())
        fillings = [Filling(Holes([at]), scope) for at in stored.places if isinstance(at[1], Block)]
        blocks = []
        for filling in fillings:
            with self._stage("holes") as queries:
                await visit.handle.executor.call(filling.texts)
            blocks.append((filling.wheres[0].replace(", line ", ":"), queries))
        return blocks

    @contextmanager
    def _stage(self, stage: Stage) -> Iterator[list[Query]]:
        """Gives a list that has its queries afterwards."""
        trace, queries = self.trace, list[Query]()
        outer, trace.stage, first = trace.stage, stage, len(trace.queries)
        try:
            yield queries
        finally:
            trace.stage = outer
            queries += trace.queries[first:]

    async def fragment(self, handle: Handle, loader: Loader, render: Callable[[], str]) -> Fragment:
        keys, dependencies = list(loader.names), Dependencies()
        with self._stage(self.trace.stage) as queries, collecting(dependencies):
            fragment: Fragment = await loader.run(handle.executor, keys, None)
        if loader.drafts(fragment, keys)[keys[0]].value is HIT_FOR_MISS:
            passed_out = render.passed_out if isinstance(render, FragmentRender) else None
            refused = RefusedFragment(loader.names[keys[0]], passed_out, current_place())
            self.refused_fragments.append(refused)
        else:
            for query in queries:
                query.is_in_fragment = True
        if (around := current_dependencies.get()) is not None:
            tags = around.tags.setdefault(handle.runtime, {})
            tags.update(dict.fromkeys((*loader.options.tags, *dependencies.added_tags), UNKNOWN))
        return fragment


def _tables_of(visit: Visit, queries: list[Query]) -> tuple[set[str], Policy | None]:
    tracker = visit.handle.runtime.tracker
    if not (isinstance(tracker, TableTracker) and visit.options.tracked):
        return {table for query in queries for table in query.reads}, None
    # Tracking's own record also knows of cached values, depends_on() and untracked().
    tables: set[str] = set()
    for reads in within_request(open_reads.get()):
        tables.update(*(read for _, read in reads.queries))
        tables.update(*(tables_in(part.listed) for part in reads.parts))
    return tracker.policy.tracked(tables), tracker.policy
