"""One request as it would go on an empty cache, with nothing served from it and nothing stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from django.core.cache import caches
from django.core.cache.backends.dummy import DummyCache
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest

from django_stampede.backends.aliases import StampedeBackend
from django_stampede.core.capture import Capture, capturing
from django_stampede.core.entry import LAGGING
from django_stampede.core.reader import read_entry
from django_stampede.core.tables_read import tables_in
from django_stampede.holes.collector import need_unmet_by
from django_stampede.holes.filling import Filling
from django_stampede.holes.lesson import Lesson
from django_stampede.holes.scope import Scope
from django_stampede.holes.stored import CannotFill, Holes, NodeHole
from django_stampede.hooks import private, tracing
from django_stampede.ops.explain.trace import Query, Stage, Trace
from django_stampede.ops.sandbox import guarding_caches
from django_stampede.pages.learning import may_learn
from django_stampede.pages.outcome import Outcome, rendered
from django_stampede.pages.pending import PendingResponse
from django_stampede.pages.render import PageRender, render_page
from django_stampede.pages.variants import VariantKey, expected_key
from django_stampede.pages.visit import Learning, Visit
from django_stampede.tracking.tracker import TableTracker
from django_stampede.visitor.inputs import Input
from django_stampede.visitor.reasons import OTHER_CACHE


class DryPage(NamedTuple):
    """A page that was rendered for the cache."""

    visit: Visit
    pending: PendingResponse
    queries: list[Query]  # of the shared part
    blocks: list[tuple[str, list[Query]]]  # each {% nocache %}, with what it ran for this visitor
    tags: list[str]
    tables: set[str]
    is_tracked: bool
    ended_by: dict[str, str]  # the writes since its stored copy was built, in words, by table
    learned: list[tuple[str, list[Query]]]  # like `blocks`
    obstacles: Sequence[str]  # why reads in its templates cannot be made holes
    learnable: set[str]  # the lines that need no edit, as they become holes once the rest is mended


class DryRun:
    def __init__(self) -> None:
        self.trace = Trace()
        self.request: HttpRequest | None = None
        self.page: DryPage | None = None

    @contextmanager
    def around(self, request: HttpRequest) -> Iterator[None]:
        """For a replay, whose context ends with it."""
        self.request = request
        tracing.listener.set(self.trace)
        capture = Capture("block")
        capture.tracer = self.trace
        with guarding_caches(), tracing.PATCHES.in_place(), self.trace.following:
            self._watch_other_backends()
            with capturing(capture):
                yield

    def _watch_other_backends(self) -> None:
        """No page can follow their keys. Django's {% cache %} is also switched off here."""
        others = []
        for alias in caches:
            with suppress(ImproperlyConfigured):  # a cache that cannot be made is not read
                if not isinstance(caches[alias], StampedeBackend | DummyCache):
                    others.append(alias)
        for alias in others:
            tracing.announce_reads(caches[alias], partial(self.trace.note, OTHER_CACHE, alias))
        no_cache = DummyCache("", {})
        caches["template_fragments"] = no_cache
        alias = "template_fragments" if "template_fragments" in caches.settings else "default"
        if alias in others:
            tracing.announce_reads(no_cache, partial(self.trace.note, OTHER_CACHE, alias))

    async def outcome_of(self, visit: Visit) -> Outcome:
        """That of a miss."""
        ended_by = await _writes_since_stored(visit)
        self.trace.follow(private.lazy_nonce(visit.request), Input("nonce"))
        with self._stage("shared") as queries, capturing(Capture("build")) as capture:
            capture.is_tracked = visit.options.tracked
            render = await render_page(visit, capture, _learning_for(visit))
        lesson = render.lesson
        render, learned = self._as_with_holes(render, queries)
        variant = VariantKey(visit.page_key)
        if self.page is not None:  # as for warming, the innermost cache counts
            return rendered(PendingResponse(visit, render, variant))
        inherited = capture.tags.get(visit.handle.runtime, ())
        tags = [*visit.options.tags, *capture.added_tags, *inherited]
        tables, is_tracked = _tables_of(visit, capture, queries)
        try:
            blocks = await self._run_blocks(visit, render)
        except CannotFill:  # a hit would be given up, and the next render would not be stored
            assert render.filling
            blocks = []
            unfillable = need_unmet_by(render.holes, render.filling.locations)
            render = render._replace(evidence=replace(render.evidence, unfillable=unfillable))
        pending = PendingResponse(visit, render, variant)
        self.page = DryPage(
            visit, pending, queries, blocks, tags, tables, is_tracked, ended_by, learned,
            lesson.obstacles, _learnable_lines(lesson),
        )  # fmt: skip
        return rendered(pending)

    def _as_with_holes(
        self, render: PageRender, queries: list[Query]
    ) -> tuple[PageRender, list[tuple[str, list[Query]]]]:
        """As it will be stored once its holes are learned. Their queries leave `queries`."""
        lesson = render.lesson
        if render.with_holes is None:
            return render, []
        learned = [
            (each.location.replace(", line ", ":"), self.trace.queries[each.queries])
            for each in lesson.proposals
        ]
        in_holes = {id(query) for _, made in learned for query in made}
        queries[:] = [query for query in queries if id(query) not in in_holes]
        shared = render._replace(evidence=render.with_holes, with_holes=None)
        return shared, learned

    async def _run_blocks(self, visit: Visit, render: PageRender) -> list[tuple[str, list[Query]]]:
        """As on a hit, which has none of the render's rows. Calls would count as a visit."""
        scope = Scope(visit.request)
        holes = render.holes
        stored = Holes.loads(holes.dumps())._replace(calls=())
        tags = [place for place in stored.places if isinstance(place[1], NodeHole)]
        fillings = [Filling(stored._replace(places=[place]), scope) for place in tags]
        blocks = []
        for filling in fillings:
            with self._stage("holes") as queries:
                await visit.handle.executor.call(filling.texts)
            blocks.append((filling.locations[0].replace(", line ", ":"), queries))
        return blocks

    @contextmanager
    def _stage(self, stage: Stage) -> Iterator[list[Query]]:
        """Gives a list that has the stage's queries afterwards."""
        trace = self.trace
        queries: list[Query] = []
        outer_stage = trace.stage
        first = len(trace.queries)
        trace.stage = stage
        try:
            yield queries
        finally:
            trace.stage = outer_stage
            queries += trace.queries[first:]


async def _writes_since_stored(visit: Visit) -> dict[str, str]:
    tracker = visit.handle.runtime.tracker
    if not (isinstance(tracker, TableTracker) and visit.options.tracked):
        return {}
    with suppress(Exception):  # the rest of the report needs no Redis
        key = expected_key(visit.request, visit.page_key).key
        visit.handle.store.check([key])
        entry = await read_entry(visit.handle, key)
        if entry and entry.tables_read and entry.flags & LAGGING:
            return tracker.writes_since(entry.tables_read)
    return {}


def _learnable_lines(lesson: Lesson) -> set[str]:
    if not any(fact.kind == "hole" for fact in lesson.facts):  # the page can have none at all
        return set()
    return {each.location.replace(", line ", ":") for each in lesson.proposals}


def _learning_for(visit: Visit) -> Learning:
    return "watch" if may_learn(visit) and visit.visitor.user is None else "off"


def _tables_of(visit: Visit, capture: Capture, queries: list[Query]) -> tuple[set[str], bool]:
    """The tables that the page read, and whether writes to them outdate it."""
    tracker = visit.handle.runtime.tracker
    if not (isinstance(tracker, TableTracker) and visit.options.tracked):
        return {table for query in queries for table in query.reads}, False
    # The capture also knows of cached values, depends_on() and untracked().
    tables: set[str] = set()
    for use in (each.database for each in (capture, *capture.around)):
        tables.update(*(read for _, read in use.queries))
        tables.update(*(tables_in(part.listed) for part in use.parts))
    return tracker.policy.tracked(tables), True
