"""Learning which nodes of a page's templates read the visitor, and putting those off.

The learner follows one render, and keeps the stack of nodes. A read of the visitor belongs to the
innermost node. Once that has run, it is proposed as a hole if it can stand alone (`deferring.py`).
If not, the read climbs to the node around it. The proposals are kept as facts (`facts.py`).

Only a replay *defers*: it skips the nodes and context processors that the facts name. Whether its
page may be stored is for the watch to say, as with any other render.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NoReturn, Self

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template import Context, Node, Template
from django.template.defaulttags import ForNode
from django.utils.functional import SimpleLazyObject

from django_stampede.core.capture import Capture, open_captures
from django_stampede.holes import changes, deferring, locating, outline
from django_stampede.holes.collector import HoleCollector, renders_response
from django_stampede.holes.deferring import Candidate
from django_stampede.holes.facts import Fact, Facts
from django_stampede.holes.learned import name_of, peek
from django_stampede.holes.lesson import Lesson, Proposal
from django_stampede.holes.node import NoCacheNode
from django_stampede.holes.outline import Numbering
from django_stampede.holes.personal import (
    PersonalVariables,
    Withheld,
    variables_in,
)
from django_stampede.holes.processors import Processors
from django_stampede.holes.scope import Layer, root_of
from django_stampede.holes.stored import CannotFill, Holes, LearnedHole, LearnedPage
from django_stampede.holes.view_setup import SetsVariable, ViewSetup
from django_stampede.hooks import events, objects, private, templates
from django_stampede.hooks.stack import objects_being_memoized
from django_stampede.hooks.templates import Processor, StopRender
from django_stampede.visitor.audience import keeps_some_out
from django_stampede.visitor.inputs import Input, Read

# Each look for lazy objects walks the call stack.
_MAX_LOOKS_FOR_LAZY = 200
# A loop with more holes than this becomes one hole, unless it has this many nodes for each.
MAX_SMALL_HOLES = 50
NODES_WORTH_A_HOLE = 4


class _Frame:
    """A node that is being rendered. Each node of each miss gets one, so making it does little."""

    is_personal = False
    is_direct = False  # it read the visitor by itself, as it will in any page
    is_weak = False  # it asked for something that few visitors may have
    uses_personal = False  # a variable, so it must become a hole or be inside one
    obstacle = ""  # why the node that the read came from is no hole
    depth = 0  # of the context
    before: Layer = {}  # the context's last layer, as it was

    def __init__(self, node: Any, context: Any, learner: "Learner") -> None:
        self.node: Node = node
        self.context: Context = context
        # How far the learner had got.
        self.nodes_before = learner._nodes_run
        self.reads_before = len(learner._reads)
        self.lookups_before = len(learner._lookups)
        self.proposals_before = len(learner._proposals)
        self.queries_before = len(learner._queries)
        if context is not None:
            self.depth = len(context.dicts)
            top = context.dicts[-1]
            if isinstance(top, dict):
                self.before = dict.copy(top)


class Learner:
    """Follows one page's render. It is a `hooks.templates.TemplateWatcher`."""

    def __init__(
        self,
        request: HttpRequest,
        capture: Capture,
        collector: HoleCollector,
        known: Facts,
        *,
        defers: bool,
    ) -> None:
        self._request = request
        self._capture = capture
        self._collector = collector
        self._known = known
        self._defers = defers
        self._undo = ExitStack()
        self._personal = PersonalVariables(request)
        self._processors = Processors(known, self._personal, self._stop)
        self._setup = ViewSetup(request)

        self._renders = 0  # of templates into a response
        self._page = ""
        self._root: Layer | None = None
        self._thread: int | None = None  # set while the template renders
        self._stack: list[_Frame] = []
        self._templates: dict[int, Template] = {}  # by the id of their origin
        self._last_template: Template | None = None
        self._last_context: Context | None = None
        self._nodes_run = 0
        self._queries = capture.tracer.queries if capture.tracer else ()
        self._contents: list[object] = []  # what responses were given since the template's render

        self._reads: list[Input] = []  # apart from those in holes
        self._reads_elsewhere: set[Input] = set()
        self._all_reads: dict[Input, tuple[Read, bool]] = {}  # with whether it keeps some out
        self._lookups: list[tuple[Any, object]] = []
        self._lazy_objects: set[int] = set()
        self._looks_for_lazy = 0

        self._facts: set[Fact] = set()
        self._refusals: set[Fact] = set()  # those that hold although the page gains nothing
        self._proposals: list[Proposal] = []  # apart from those inside others
        self._obstacles: dict[str, None] = {}
        self._is_hopeless = False
        self._was_stopped = False

        # Only where it defers.
        self._markers: list[str] = []
        self._deferred: dict[int, str] = {}  # the facts' names for nodes, by their ids
        self._with_state: set[int] = set()  # those of them that may keep any
        self._run_in_place: set[int] = set()
        self._stateful_tags: set[str] = set()  # those that ran in place, and kept state
        self._needed: set[str] = set()  # the processors' variables that holes need
        self._engine = ""

    def __enter__(self) -> Self:
        events.context_made.append(self._on_context)
        self._undo.callback(events.context_made.remove, self._on_context)
        events.content_set.append(self._on_content)
        self._undo.callback(events.content_set.remove, self._on_content)
        events.content_read.append(self._on_content_read)
        self._undo.callback(events.content_read.remove, self._on_content_read)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._undo.close()

    def _is_ours(self) -> bool:
        return self._capture in open_captures.get()

    def _on_context(self, context: Context) -> None:
        request = getattr(context, "request", None)
        if self._is_ours() and self._thread is None and renders_response(self._collector, request):
            self._renders += 1
            if self._renders == 1:
                templates.watch_render(context, self)
            else:
                self._give_up_on_page("its view renders several templates")

    def _on_content(self, value: object) -> None:
        if self._root is not None and self._thread is None and self._is_ours():
            self._contents.append(value)

    def _on_content_read(self) -> None:
        """A view that measures, hashes or keeps the text would get markers in place of holes."""
        if self._contents and self._is_ours():
            self._give_up_on_page("its view works on the rendered text")

    def _give_up_on_page(self, obstacle: str) -> None:
        self._is_hopeless = True
        self._obstacles[obstacle[:1].upper() + obstacle[1:]] = None

    def _give_up_for(self, error: CannotFill) -> None:
        if isinstance(error, SetsVariable):
            # As a fact, since a thread that still has the value will show no change.
            self._refusals.add(Fact("never", self._page, self._page))
        self._give_up_on_page(str(error))

    # Context processors

    def processors(self, template: Template) -> Sequence[Processor]:
        self._thread = threading.get_ident()
        try:
            if not isinstance(template, Template):
                raise CannotFill("its view renders only a partial of a template")
            self._page = Numbering.of(template).name
            self._engine = locating.engine_alias(template.engine)
            locating.template_with(template.engine, locating.source_of(template))
            if self._known.about("never", self._page):
                raise CannotFill("its holes would lack something that its view sets up")
            self._setup.note_view(self._collector.rows.add if self._defers else id)
        except CannotFill as error:
            self._give_up_for(error)
            self._defers = False
        processors = template.engine.template_context_processors
        # Django names a processor in its error if the output is no dict.
        return [wraps(each)(partial(self._run, each)) for each in processors]

    def _run(self, processor: Processor, request: HttpRequest) -> object:
        name = name_of(processor)
        if self._defers and self._processors.is_eager(name):
            return self._processors.skip(name)
        frame = _Frame(None, None, self)
        self._stack.append(frame)
        try:
            output = processor(request)
        finally:
            self._stack.pop()
        if frame.is_personal and isinstance(output, Mapping):
            self._facts.update(self._processors.note_eager(name, output))
            self._propose(f"the context processor {name}", frame)
        elif self._defers and isinstance(output, Mapping):
            self._processors.note_shared(name, output)
        return output

    def begin(self, context: Context) -> None:
        self._root = root_of(context)
        self._setup.note_processors()
        self._processors.begin(private.processor_output(context) or {}, defers=self._defers)

    def end(self) -> None:
        self._thread = None
        self._processors.end()
        self._setup.note_end_of_template()
        try:
            self._setup.check_variables()
        except CannotFill as error:
            self._give_up_for(error)

    # Reads and look-ups

    def _frame(self) -> _Frame | None:
        """The one that the caller is in."""
        return self._stack[-1] if self._stack and self._thread == threading.get_ident() else None

    def note_read(self, each: Input, read: Read) -> None:
        """Is told of each read of the request, and not only of the first."""
        if self._all_reads.get(each, (None,))[0] is not read:
            self._all_reads[each] = read, keeps_some_out(each, read)
        if each.kind == "attribute":
            self._personal.attributes_read.add(each.name)
        frame = self._frame()
        if frame is None:
            self._reads_elsewhere.add(each)
            return
        self._reads.append(each)
        if each.kind == "session-key":
            frame.is_weak = True
        elif self._all_reads[each][1]:
            frame.is_personal = frame.is_direct = True
            self._watch_lazy_objects()

    def _watch_lazy_objects(self) -> None:
        """A lazy object reads the visitor once, but each later use of it is personal too."""
        self._looks_for_lazy += 1
        for lazy in objects_being_memoized() if self._looks_for_lazy < _MAX_LOOKS_FOR_LAZY else ():
            if issubclass(type(lazy), SimpleLazyObject) and id(lazy) not in self._lazy_objects:
                self._lazy_objects.add(id(lazy))
                self._undo.callback(objects.watch_lazy(lazy, self._on_lazy_use))

    def _on_lazy_use(self, kind: str, name: str) -> None:
        frame = self._frame()
        if frame:
            frame.is_personal = frame.is_direct = True

    def looked_up(self, layers: Sequence[Any], name: Any) -> None:
        if not (self._stack and self._thread == threading.get_ident()):
            return
        value = peek(layers, name)
        self._lookups.append((name, value))
        if type(value) is Withheld:
            self._stop()
        if name in self._personal.names and self._personal.is_personal(layers, name):
            frame = self._stack[-1]
            frame.is_personal = frame.uses_personal = True

    def _stop(self) -> NoReturn:
        """The shared part needs a value that it does not have, so it cannot go on."""
        self._was_stopped = True
        frame = self._frame()
        if frame is None:
            self._give_up_on_page("a personal variable is used outside its template")
            raise CannotFill("this variable is one visitor's")
        frame.is_personal = frame.uses_personal = True
        raise StopRender

    # Nodes

    def enter(self, node: Node, context: Context) -> str | bool:
        if self._thread != threading.get_ident() or not isinstance(context, Context):
            return False
        if self._was_stopped:
            return ""
        if context is not self._last_context:
            self._last_context = context
            templates.watch_lookups(context)
        template = context.render_context.template
        if template is not self._last_template and isinstance(template, Template):
            self._last_template = self._templates[id(template.origin)] = template
        if self._defers:
            marker = self._is_wanted(node, context) and self._quietly(self._defer, node, context)
            if marker:
                return marker
            self._run_in_place.add(id(node))
        self._stack.append(_Frame(node, context, self))
        self._nodes_run += 1
        return True

    def leave(self, text: str | None) -> bool:
        frame = self._stack.pop()
        outer = self._stack[-1] if self._stack else None
        if self._defers and type(frame.node) not in outline.STATELESS:
            self._note_state_kept_by(frame.node, frame.context)
        if len(self._proposals) > MAX_SMALL_HOLES and self._has_too_many_holes(frame):
            frame.is_personal = frame.uses_personal = True  # one hole for all of it, or none at all
        is_wanted = frame.is_personal or (frame.is_weak and outline.is_cheap(frame.node))
        if is_wanted and not self._quietly(self._learn, frame, text) and frame.is_personal:
            if outer:
                outer.is_personal = True
                outer.uses_personal |= frame.uses_personal
                outer.obstacle = outer.obstacle or frame.obstacle
            else:
                self._obstacles[frame.obstacle] = None
                self._is_hopeless |= frame.uses_personal
        return outer is None

    def _has_too_many_holes(self, frame: _Frame) -> bool:
        """Whether setting up each of this loop's holes would cost more than its other nodes do."""
        holes = len(self._proposals) - frame.proposals_before
        nodes = self._nodes_run - frame.nodes_before
        is_loop = type(frame.node) is ForNode
        return is_loop and holes > MAX_SMALL_HOLES and nodes < holes * NODES_WORTH_A_HOLE

    def _note_state_kept_by(self, node: Node, context: Context) -> None:
        state = context.render_context.dicts
        places = state[0], state[-1], peek(context.dicts, "forloop")
        if any(isinstance(place, dict) and node in place for place in places):
            self._stateful_tags |= changes.tags_with_state_in([{node: None}])

    def _quietly(self, work: Callable[..., str], *args: object) -> str:
        """The learner's own look at a context is no look-up by the page."""
        thread = self._thread
        self._thread = -1
        try:
            return work(*args)
        finally:
            self._thread = thread

    def _numbered(self, node: Node) -> tuple[Template, Numbering, str] | None:
        """Its template, that template's nodes, and its name in the facts."""
        template = self._templates.get(id(getattr(node, "origin", None)))
        if template is None:
            return None
        numbering = Numbering.of(template)
        name = numbering.names.get(id(node))
        return (template, numbering, name) if name else None

    def _is_wanted(self, node: Node, context: Context) -> bool:
        numbered = self._numbered(node)
        if numbered is None:
            return False
        template, numbering, name = numbered
        pages = self._known.about("hole", name)
        if pages and ("" in pages or self._page in pages):
            return True
        if not self._personal.names:
            return False
        # A tag that names a personal variable need not be seen to use it first.
        is_whole = type(node) is NoCacheNode
        named = numbering.outline(node, template.engine, with_children=is_whole)
        names = self._personal.names & named.variables
        if not names:
            return False
        if is_whole:
            names -= self._personal.from_processors  # it gets those by itself
        return any(type(peek(context.dicts, each)) is Withheld for each in names)

    def _candidate(self, node: Node, context: Context, top: Layer) -> tuple[Candidate, str]:
        """`top` is the context's last layer, as it was before the node."""
        numbered = self._numbered(node)
        if numbered is None or root_of(context) is not self._root:
            raise CannotFill("a tag renders its template by itself")
        template, _, name = numbered
        if node.must_be_first or self._page in self._known.about("never", name):
            raise CannotFill("it changes what the rest of the page sees")
        obstacle = deferring.why_text_may_change([frame.node for frame in self._stack])
        if obstacle:
            raise CannotFill(obstacle)
        variables = variables_in([*context.dicts[:-1], top])
        is_for_page = renders_response(self._collector, getattr(context, "request", None))
        if variables is None or not is_for_page:
            raise CannotFill("its context is not the page's")
        return Candidate(node, template, context, variables), name

    def _exports_of(self, node: Node, name: str) -> set[str]:
        return outline.variables_set_by(node).union(self._known.about("sets", name))

    def _learn(self, frame: _Frame, text: str | None) -> str:
        """Propose the node that has just run. Gives its name, or nothing if it cannot be a hole."""
        node = frame.node
        context = frame.context
        try:
            top = context.dicts[-1]
            if len(context.dicts) != frame.depth or not isinstance(top, dict):
                raise CannotFill("it leaves a layer on the context")
            if changes.has_component(text):
                raise CannotFill("it renders a django-components component")
            candidate, name = self._candidate(node, context, frame.before)
            variables = candidate.variables
            lookups = self._lookups[frame.lookups_before :]
            seen = {n for n, value in lookups if variables.get(n, self) is value}
            assigned = {n for n, value in dict.items(top) if frame.before.get(n, self) is not value}
            if not all(type(each) is str for each in assigned):
                raise CannotFill("it sets a variable that has no name")
            exports = assigned | self._exports_of(node, name)
            named, has_blocks = deferring.variables_named_by(candidate)
            needs = {*named, *seen, *exports, *self._known.about("needs", name)}
            # A hit would have the earlier value of an export from the hole that set that.
            needs -= {each for each in assigned if each in self._personal.names}
            deferring.describe(candidate, needs, has_blocks, self._personal, None)
        except CannotFill as error:
            frame.obstacle = frame.obstacle or f"At {outline.location_of(node)}, {error}"
            return ""
        is_everywhere = frame.is_direct and not frame.obstacle
        self._facts.add(Fact("hole", name, "" if is_everywhere else self._page))
        self._facts.update(Fact("needs", name, each) for each in seen - named)
        self._facts.update(Fact("sets", name, each) for each in assigned)
        for each in exports:
            self._personal.add_export(top, each)
        self._propose(outline.location_of(node), frame)
        return name

    def _propose(self, location: str, frame: _Frame) -> None:
        del self._reads[frame.reads_before :]
        del self._proposals[frame.proposals_before :]
        self._proposals.append(Proposal(location, slice(frame.queries_before, len(self._queries))))

    def _defer(self, node: Node, context: Context) -> str:
        """Its marker, or nothing if it cannot stand alone here."""
        collector = self._collector
        top = context.dicts[-1]
        try:
            candidate, name = self._candidate(node, context, top)
            exports = sorted(self._exports_of(node, name))
            named, has_blocks = deferring.variables_named_by(candidate)
            needs = {*named, *exports, *self._known.about("needs", name)}
            hole, references, sees_processors = deferring.describe(
                candidate, needs, has_blocks, self._personal, collector
            )
        except CannotFill:
            return ""
        number = len(self._markers)
        learned = LearnedHole(name, number, references, exports, sees_processors)
        marker = collector.markers.add(hole._replace(learned=learned), outline.location_of(node))
        self._markers.append(marker)
        self._deferred[id(node)] = name
        if outline.may_keep_state(node):
            self._with_state.add(id(node))
        self._needed |= needs if sees_processors else set()
        for each in exports:
            top[each] = Withheld(("hole", number, each), self._stop)
            self._personal.names.add(each)
        return marker

    # After the render

    def finish(self, result: HttpResponseBase | Exception) -> Lesson:
        """Call it before the holes are cut out of the response."""
        if self._root is None:
            return Lesson()
        is_whole = isinstance(result, HttpResponse) and result.status_code == 200
        if is_whole and not self._is_untouched(result):
            self._give_up_on_page("its view works on the rendered text")
        try:
            self._setup.check_scopes()
            self._setup.check_language()
        except CannotFill as error:
            self._give_up_for(error)
        has_deferred = bool(self._markers or self._processors.skipped)
        is_spoiled = self._was_stopped or (has_deferred and (self._is_hopeless or not is_whole))
        if has_deferred and not (is_spoiled or self._proposals):
            is_spoiled = self._learn_from_markers(str(self._contents[0]))

        in_holes = self._all_reads.keys() - self._reads_elsewhere - set(self._reads)
        facts = frozenset(self._refusals if self._is_hopeless else self._facts)
        return Lesson(
            self._page,
            facts,
            any(fact not in self._known.all for fact in facts),
            frozenset(() if self._is_hopeless else in_holes),
            self._proposals,
            list(self._obstacles),
            self._defers,
            {*self._deferred.values(), *self._processors.skipped},
            is_spoiled or (has_deferred and bool(self._proposals)),
        )

    def discard_holes(self) -> None:
        """For a spoiled render, so that nothing takes its markers for a mistake of the site's."""
        self._collector.markers.forget_after(0)
        self._markers.clear()
        self._processors.skipped.clear()

    def _is_untouched(self, response: Any) -> bool:
        is_set_once = len(self._contents) == 1
        return is_set_once and response.content == response.make_bytes(self._contents[0])

    def _learn_from_markers(self, text: str) -> bool:
        """Whether the render has shown that it put off too much, or too little."""
        # Such a node may count its renders, and would count those in each place apart.
        mixed = [self._deferred[node] for node in self._with_state & self._run_in_place]
        self._facts.update(Fact("never", name, self._page) for name in mixed)
        # The shared part has changed these, so a hit would give the holes others.
        changed = self._processors.changed & self._needed
        self._facts.update(Fact("gives", "", name) for name in changed)
        return bool(mixed or changed) or any(text.count(marker) != 1 for marker in self._markers)

    def add_to(self, holes: Holes, inputs: Collection[Input]) -> Holes:
        """With what a hit needs to know of the page. `inputs` are what the shared part read."""
        skipped = self._processors.skipped
        if not (self._markers or skipped):
            return holes
        looked_up = {name for name, _ in self._lookups if isinstance(name, str)}
        # A stored fragment tells of its look-ups through the inputs.
        looked_up.update(name for kind, name in inputs if kind == "variable")
        values = self._setup.values()
        read = {name for kind, name in inputs if kind == "attribute" and name.isidentifier()}
        page = LearnedPage(
            name=self._page,
            engine=self._engine,
            skipped=skipped,
            looked_up=sorted(looked_up - self._personal.from_processors) if skipped else (),
            withheld=sorted(self._processors.changed),
            shared_objects=self._processors.shared_objects(looked_up),
            request_values=values,
            request_memos=self._setup.memos(),
            attributes_read=self._setup.not_for_holes_to_change(read),
            stateful_tags=sorted(self._stateful_tags),
            shared_values=self._processors.shared_values(looked_up & self._needed),
        )
        unknown = sorted({*holes.request_attributes, *self._setup.unsteady()} - values.keys())
        return holes._replace(learned=page, request_attributes=unknown)
