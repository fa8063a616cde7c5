"""A fragment's way through the cache: look up, render, judge, store, fill.

A stored copy says which inputs of the visitor it read, and is served only to requests with the same
values of those. Any other request is one of two kinds. If a page with those reads could be stored
for it, it gets a copy under a key of its own. If not, it renders the fragment in place.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from django.conf import settings
from django.http import HttpRequest
from django.urls import get_script_prefix

from django_stampede import hooks
from django_stampede.conf import from_text
from django_stampede.conf.pages import Locale, site_settings
from django_stampede.core.capture import (
    Capture,
    Tracer,
    capturing,
    current_tracer,
    innermost_build,
    note_hit,
)
from django_stampede.core.counts import CountedResult
from django_stampede.core.entry import Entry
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import MARKER_LIFETIME, Draft, Loader
from django_stampede.core.lookup import Found, Fresh, Hit, Missing, Stale, lookup, serve_hit
from django_stampede.core.options import UNSET, Options, flexible_options
from django_stampede.core.rebuild import rebuild
from django_stampede.core.refresh import refresh
from django_stampede.core.tags import UNKNOWN, parse_tags
from django_stampede.holes.stored import CannotFill, Holes
from django_stampede.hooks import private
from django_stampede.hooks.objects import unwatched
from django_stampede.keying import digest, spell
from django_stampede.runtime.executors import BLOCKING, Executor, LeftRunning
from django_stampede.visitor import advice
from django_stampede.visitor.audience import dependence_of
from django_stampede.visitor.identity import has_session_key, identify
from django_stampede.visitor.inputs import SESSION, USER, Input, Inputs, Read
from django_stampede.visitor.reasons import Evidence, Finding, findings_in
from django_stampede.visitor.state import learn_of
from django_stampede.visitor.summary import load_summary, summarize, values_digest
from django_stampede.visitor.variants import may_store_variant, note_variant_hit
from django_stampede.visitor.watch import watch_of

FRAGMENT_TAG_PREFIX = "stampede.fragment."
# Stored in place of output that cannot be shared, so that the next visitors do not queue.
MARKER = None
_WITH_HOLES = 2  # the format of a stored list
# A copy that is for others says which key to try next.
_MAX_KEYS_TRIED = 5
_LONGEST_MEMO = 500


class Fragment(NamedTuple):
    """A fragment's output, without its holes."""

    text: str
    holes: Holes = Holes()

    def to_stored(self) -> object:
        return [_WITH_HOLES, self.text, self.holes.dumps()] if self.holes else self.text

    @classmethod
    def from_stored(cls, value: object) -> "Fragment":
        match value:
            case str():
                return cls(value)
            case [version, str(text), str(holes)] if version == _WITH_HOLES:
                return cls(text, Holes.loads(holes))
        raise CannotFill("it is no fragment")


class SharedOutput(NamedTuple):
    """What a body gave when it was rendered for the cache."""

    fragment: Fragment
    keeps_csrf_token: bool = False
    keeps_nonce: bool = False
    has_hole_in_place: bool = False
    passed_out: str = ""  # what it passed to the page around it
    unfillable: str = ""


class Body(Protocol):
    """What a template engine brings: the inside of one tag, in one context."""

    request: HttpRequest | None
    line: str

    def render_in_place(self) -> str: ...

    def render_shared(self, capture: Capture) -> SharedOutput: ...

    def vary_values(self) -> Sequence[object]:
        """Work them out again, so that a watch can see what they read."""

    def fill(self, fragment: Fragment) -> str:
        """Run its holes, or pass them on to the page around it. It may raise `CannotFill`."""


def fragment_tag(name: str, vary_on: Sequence[object]) -> str:
    spelled = str(name), *map(spell, vary_on)
    return _tag_of(spelled) if sum(map(len, spelled)) > _LONGEST_MEMO else _known_tag_of(spelled)


def _tag_of(spelled: tuple[str, ...]) -> str:
    return FRAGMENT_TAG_PREFIX + digest(repr(list(spelled)))


_known_tag_of = lru_cache(maxsize=1024)(_tag_of)


def fragment_options(
    handle: Handle, name: str, windows: object, vary_on: Sequence[object], given: Mapping[str, Any]
) -> Options:
    """From a tag's arguments. `given` has its keyword arguments."""
    tags: tuple[str, ...] = (fragment_tag(name, vary_on),)
    if given.get("tags"):
        tags += parse_tags(given["tags"])
    jitter = given.get("jitter", UNSET)
    track = given.get("track", UNSET)
    max_lag = from_text(given.get("max_lag"))
    return flexible_options(
        handle.runtime.settings, windows, jitter, tags, track, max_lag, "inline"
    )


async def serve_fragment(
    handle: Handle,
    reader: Handle,
    name: str,
    options: Options,
    locale: Locale,
    request: HttpRequest | None,
    make_body: Callable[[], Body],
) -> str:
    """`reader` is the handle to look it up with. The first of the options' tags is its own."""
    tracer = current_tracer()
    if tracer:
        return await _explain(handle, name, options, make_body(), tracer)
    own_name = f"{options.tags[0]}.{locale[0]}.{locale[1]}{site_settings().key_suffix}"
    if request is not None:
        own_name += _routing_of(request)
    own_key = handle.make_key(own_name, None, None)
    found = await lookup(reader, own_key, name, options)
    # Nearly always it is plain text that read nothing of the visitor.
    if type(found) is Fresh and type(found.value) is str and _read_nothing(request, found.entry):
        if handle.runtime.counter:
            handle.runtime.counter.count("fragments", "hit", name)
        return serve_hit(handle, name, found)  # type: ignore[no-any-return]

    body = make_body()
    key = own_key
    for _ in range(_MAX_KEYS_TRIED):
        result = await _serve_from(
            handle, _FragmentLoader(key, name, options, body, key != own_key), found
        )
        if isinstance(result, str):
            if key != own_key and isinstance(found, Hit):
                note_variant_hit(own_key)
            return result
        # The entry is for other visitors, but the page around it must still end with its tags.
        note_hit(handle.runtime, result, stale=False, with_visitor_reads=False)
        variant = await _own_variant(body.request, result)
        if variant is None:
            break
        key = handle.make_key(f"{own_name}.{variant}", None, None)
        found = await lookup(reader, key, name, options)
        if not (isinstance(found, Hit) or may_store_variant(own_key, key)):
            break
    _count(handle, "bypass", name)
    return body.render_in_place()


def _routing_of(request: HttpRequest) -> str:
    """What `{% url %}` depends on besides its arguments. Empty for nearly every request."""
    attributes = object.__getattribute__(request, "__dict__")  # past the watch
    if not isinstance(request, HttpRequest):
        attributes = vars(private.unwrap_drf_request(request))
    match = attributes.get("resolver_match")
    app = attributes.get("current_app")
    if not app and match and match.namespaces != match.app_names:
        app = match.namespace  # one of several instances of an app
    urlconf = attributes.get("urlconf")
    if urlconf and urlconf == settings.ROOT_URLCONF:
        urlconf = None
    is_mounted = attributes.get("path") != attributes.get("path_info")
    if not (app or urlconf or is_mounted):
        return ""
    return "." + digest(repr((app, urlconf, get_script_prefix())))


async def _serve_from(handle: Handle, loader: "_FragmentLoader", found: Found) -> str | Entry:
    """The output, or else an entry that is not for this visitor."""
    ((key, name),) = loader.names.items()
    body = loader.body
    answer = None
    if (
        isinstance(found, Hit)
        and found.value is not MARKER
        and not _was_watching(body, found.entry)
    ):
        found = Missing(found.entry)
    if isinstance(found, Hit) and found.entry.visitor_reads:
        if found.value is not MARKER and not loader.shows(found.entry):
            return found.entry
        # Such a marker only speaks for visitors outside an audience. To the rest it is a miss.
        if found.value is MARKER:
            if await _own_variant(body.request, found.entry) is None:
                return found.entry
            answer = (await rebuild(handle, loader, {key: found.entry}))[key]
    if answer is None and isinstance(found, Stale):
        answer = (await refresh(handle, loader, {key: found.entry})).get(key)
    if answer is None and isinstance(found, Hit):
        if found.value is MARKER:
            _count(handle, "bypass", name)
            note_hit(handle.runtime, found.entry, stale=False)
            return body.render_in_place()
        text = _filled(body, found.value)
        if text is not None:
            _count(handle, "stale" if type(found) is Stale else "hit", name)
            serve_hit(handle, name, found)
            return text
    if answer is None:
        answer = (await rebuild(handle, loader, {key: found.entry}))[key]

    own_render: _Judged | None = answer.outcome
    # Race: this visitor waited for another's render. Only now is it known whom that is for.
    # Test: test_who_waited_for_another_visitors_render_does_not_get_it
    is_shown = answer.entry is not None and loader.shows(answer.entry)
    if own_render is None and answer.entry and answer.value is not MARKER and not is_shown:
        return answer.entry
    _count(handle, "hit" if answer.how == "rechecked" else "miss", name)
    if own_render:
        return body.fill(own_render.fragment)
    is_usable = answer.entry is not None and _was_watching(body, answer.entry)
    text = _filled(body, answer.value) if is_usable else None
    return body.render_in_place() if text is None else text


def _read_nothing(request: HttpRequest | None, entry: Entry) -> bool:
    """Nothing of its own visitor, and so nothing that this request could have in its place."""
    variables = watch_of(request).state.for_fragments() if request else ()
    if not entry.visitor_reads:
        return not variables
    summary = load_summary(entry.visitor_reads)
    return bool(summary.before) and not summary.inputs and summary.watched.issuperset(variables)


def _was_watching(body: Body, entry: Entry) -> bool:
    """Whether its render would have been seen to read each of this request's variables."""
    if body.request is None:
        return True
    watched = load_summary(entry.visitor_reads).watched if entry.visitor_reads else frozenset()
    if watched.issuperset(watch_of(body.request).state.for_fragments()):
        return True
    learn_of(watched)  # so that the next render watches those of both
    return False


def _filled(body: Body, value: object) -> str | None:
    try:
        return body.fill(Fragment.from_stored(value))
    except CannotFill:
        return None


def _count(handle: Handle, result: CountedResult, name: str) -> None:
    if handle.runtime.counter:
        handle.runtime.counter.count("fragments", result, name)


async def _own_variant(request: HttpRequest | None, entry: Entry) -> str | None:
    """A name for this request's values of an entry's inputs. None if it may not store a copy."""
    summary = load_summary(entry.visitor_reads)
    inputs = dict.fromkeys(summary.inputs, Read(""))
    if request is None or await _is_left_out(request, inputs, summary.keyed):
        return None
    return values_digest(request, summary.inputs)


async def _is_left_out(request: HttpRequest, inputs: Inputs, keyed: Collection[Input]) -> bool:
    """Whether a page that read these inputs would be for other visitors only."""
    audience = dependence_of(inputs, keyed).audience
    with unwatched():
        visitor = await identify(BLOCKING, request)
        return bool(audience.excludes(request, visitor)) or (
            bool(audience.session_keys) and has_session_key(request, audience.session_keys)
        )


class _Judged(NamedTuple):
    """One visitor's own render."""

    fragment: Fragment
    is_refused: bool
    findings: Sequence[Finding]  # why
    visitor_reads: bytes  # for its entry, or for its marker


class _FragmentLoader(Loader):
    shares_errors = False
    computes_on_giving_up = True
    kind = "fragments"

    def __init__(
        self, key: str, name: str, options: Options, body: Body, is_variant: bool = False
    ) -> None:
        super().__init__({key: name}, options)
        self.body = body
        self._is_variant = is_variant
        self._subject = f"The fragment {name!r}"

    def watching(self, capture: Capture) -> AbstractContextManager[object]:
        return nullcontext()  # `run` watches the body's own request

    async def run(self, executor: Executor, keys: Sequence[str], _: LeftRunning) -> _Judged:
        hooks.install()
        capture = innermost_build()
        assert capture
        request = self.body.request
        if request is None:
            return await self._judge(self.body.render_shared(capture), capture, {}, (), ())
        with watch_of(request).watching(capture, varies_on_url=True) as reads:
            output = self.body.render_shared(capture)
        for name in reads.public_attributes_changed()[:1]:
            output = output._replace(passed_out=output.passed_out or f"request.{name}")
        inputs = reads.inputs
        keyed = self._keyed_inputs(request) if inputs else ()
        return await self._judge(output, capture, inputs, keyed, reads.watched_variables)

    def _keyed_inputs(self, request: HttpRequest) -> set[Input]:
        """Those that the vary values read. A key that names the user is kept for each user."""
        with watch_of(request).listening(varies_on_url=True) as reads:
            names = {spell(value) for value in self.body.vary_values()}
        keyed = set(reads.inputs)
        for user in private.loaded_users(request):
            pk = getattr(user, "pk", None)
            if pk is not None and hasattr(user, "_meta") and names & {spell(user), spell(pk)}:
                keyed.add(USER)
        if USER in keyed:
            keyed.add(SESSION)  # loading the user reads it
        return keyed

    async def _judge(
        self,
        output: SharedOutput,
        capture: Capture,
        inputs: Inputs,
        keyed: Collection[Input],
        watched: Collection[str],
    ) -> _Judged:
        request = self.body.request
        evidence = Evidence(
            inputs,
            dependence_of(inputs, keyed),
            keeps_csrf_token=output.keeps_csrf_token,
            keeps_nonce=output.keeps_nonce,
            writes=capture.writes.copy(),
            has_hole_in_place=output.has_hole_in_place,
            passed_out=output.passed_out,
            unfillable=output.unfillable,
        )
        findings = findings_in(evidence, "stops")
        is_refused = bool(findings)
        visitor_reads = b""
        if request is not None and not is_refused:
            visitor_reads = summarize(request, inputs, keyed, watched)
            if visitor_reads and await _is_left_out(request, inputs, keyed):
                is_refused = True
                findings = findings_in(evidence, "limits")
        worth_a_warning = [each for each in findings if each.reason.is_logged or each.reason.move]
        if self._is_variant and not is_refused:
            worth_a_warning = findings_in(evidence, "splits")
        for finding in worth_a_warning[:1]:
            remedy = finding.reason.fragment_remedy
            advice.warn_of(self._subject, finding, evidence, remedy, self.body.line)
        return _Judged(output.fragment, is_refused, findings, visitor_reads)

    def drafts(self, outcome: _Judged, keys: Sequence[str]) -> Mapping[str, Draft]:
        if outcome.is_refused:
            return {keys[0]: Draft(MARKER, MARKER_LIFETIME, tracked=False)}
        lifetime = self.options.lifetime_of(None)
        return {keys[0]: Draft(outcome.fragment.to_stored(), lifetime, inherits=True)}

    def visitor_reads(self, capture: Capture, outcome: _Judged) -> bytes:
        return outcome.visitor_reads

    def shows(self, entry: Entry) -> bool:
        if not entry.visitor_reads:
            return True
        request = self.body.request
        summary = load_summary(entry.visitor_reads)
        return request is not None and values_digest(request, summary.inputs) == summary.before

    async def give_up(self, executor: Executor, error: Exception) -> None:
        return None


async def _explain(handle: Handle, name: str, options: Options, body: Body, tracer: Tracer) -> str:
    """For `explain_cache`: a miss, with nothing looked up and nothing stored."""
    loader = _FragmentLoader(name, name, options, body)
    with capturing(Capture("build")) as capture:
        judged = await loader.run(handle.executor, [name], None)
        own_tags = dict.fromkeys((*options.tags, *capture.added_tags), UNKNOWN)
        capture.tags.setdefault(handle.runtime, {}).update(own_tags)
    tracer.note_fragment(name, capture, judged.findings)
    return body.fill(judged.fragment)
