"""Sparing guests a page's learned holes, where those print the same for each of them.

A page gets its holes because a member came. To a guest they mostly print "Log in", or nothing. So
the first guest's holes are watched as a render is. If they used only what that guest lacks, this
process keeps their text for the guests who lack it too, for as long as the page's entry lasts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from django.core.signals import setting_changed
from django.http import HttpRequest, HttpResponseBase

from django_stampede.core.capture import Capture, capturing
from django_stampede.core.entry import Entry
from django_stampede.holes.collector import HoleCollector
from django_stampede.holes.filling import Filling
from django_stampede.holes.stored import Holes, KnownText, NodeHole
from django_stampede.hooks import private
from django_stampede.pages.filling import fill
from django_stampede.pages.variants import variant_of
from django_stampede.pages.visit import Visit
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor import secrets
from django_stampede.visitor.audience import Audience, dependence_of
from django_stampede.visitor.reads import Reads
from django_stampede.visitor.reasons import Evidence, findings_in
from django_stampede.visitor.watch import watch_of

MAX_TEXT = 16_384  # characters, in all of a page's holes


class _GuestHoles(NamedTuple):
    """What came of watching one entry's holes."""

    fingerprint: bytes  # of that entry
    # With their text in place of the tags. None if they must run for each guest.
    holes: Holes | None = None
    audience: Audience = Audience()
    vary: Sequence[str] = ()
    variant: str = ""
    watched_variables: frozenset[str] = frozenset()
    # The guest who was watched is outside the audience, so one inside it may do better.
    was_left_out: bool = False


_by_key: BoundedDict[_GuestHoles] = BoundedDict(1024)
setting_changed.connect(lambda **kwargs: _by_key.clear(), weak=False)


def _is_plain_guest(visit: Visit) -> bool:
    # A hole may print the method or the whole query, and the page's key has neither.
    is_as_keyed = visit.request.method == "GET" and not visit.has_ignored_params
    return is_as_keyed and not (visit.visitor.has_credentials or visit.replay)


def _known(key: str, entry: Entry) -> _GuestHoles | None:
    known = _by_key.get(key)
    return known if known and known.fingerprint == entry.fingerprint else None


def holes_for(visit: Visit, key: str, entry: Entry) -> Holes | None:
    """The entry's holes with their text known, if that is right for this visitor."""
    known = _known(key, entry)
    if known is None or known.holes is None or not _is_plain_guest(visit):
        return None
    request = visit.request
    is_alike = (
        not known.audience.excludes(request, visit.visitor)
        and known.watched_variables.issuperset(visit.variables)
        and variant_of(request, known.vary) == known.variant
    )
    if not is_alike:
        return None
    asked_session = known.audience.anonymous_only or known.audience.session_keys
    if asked_session and getattr(request, "session", None) is not None:
        request.session.accessed = True  # SessionMiddleware then adds the Vary that the holes would
    return known.holes


def is_worth_watching(visit: Visit, key: str, entry: Entry, holes: Holes) -> bool:
    if not (holes.learned and _is_plain_guest(visit)):
        return False
    known = _known(key, entry)
    if known:
        return known.was_left_out and not known.audience.excludes(visit.request, visit.visitor)
    # Whoever writes a hole or a call wants it run for each response.
    has_written_hole = any(type(hole) is NodeHole and not hole.learned for _, hole in holes.places)
    if has_written_hole or holes.calls:
        _by_key.put(key, _GuestHoles(entry.fingerprint))
        return False
    return True


async def fill_and_watch(
    visit: Visit, key: str, entry: Entry, response: HttpResponseBase, filling: Filling
) -> None:
    request = visit.request
    capture = Capture("build")
    capture.is_tracked = True  # so that to count in a cache key is a write
    collector = HoleCollector(capture)
    with capturing(capture), watch_of(request).listening() as reads, collector:
        texts = await fill(visit.handle.executor, request, response, filling)

    holes = filling.holes
    places = [
        (offset, KnownText(text) if type(hole) is NodeHole else hole)
        for (offset, hole), (_, text) in zip(holes.places, texts, strict=True)
    ]
    text = "".join(hole.text for _, hole in places if type(hole) is KnownText)
    own_tokens = any(hole == "csrf" for _, hole in places)
    has_made_token = len(collector.csrf_tokens) > own_tokens or private.used_nonce(request)
    is_personal = has_made_token or _may_show_secret(request, text)
    must_run = collector.has_hole_in_place or _has_used_data(capture)
    if is_personal or must_run or len(text) > MAX_TEXT:
        _by_key.put(key, _GuestHoles(entry.fingerprint))
    else:
        _by_key.put(key, _judge(visit, entry, reads, holes._replace(places=places)))


def _may_show_secret(request: HttpRequest, text: str) -> bool:
    """One that middleware has read, and passed on past the watch."""
    return bool(secrets.cookies_shown(text, request)) or secrets.holds_csrf_token(text, request)


def _has_used_data(capture: Capture) -> bool:
    """Nothing would tell this process that rows or cached values have changed."""
    database = capture.database
    used_database = database.queries or database.parts or database.written or capture.untracked
    used_cache = capture.keys or capture.tags or capture.added_tags
    return bool(used_database or used_cache or capture.writes)


def _judge(visit: Visit, entry: Entry, reads: Reads, holes: Holes) -> _GuestHoles:
    assert holes.learned
    inputs = reads.inputs
    dependence = dependence_of(inputs)
    left = {*reads.public_attributes_changed(), *reads.attributes_assigned()}
    set_on_request = left - holes.learned.request_values.keys()
    if set_on_request or findings_in(Evidence(inputs, dependence), "stops"):
        return _GuestHoles(entry.fingerprint)
    audience = dependence.audience
    if audience.excludes(visit.request, visit.visitor):
        return _GuestHoles(entry.fingerprint, audience=audience, was_left_out=True)

    known = Holes(holes.places, charset=holes.charset, sets_csrf_cookie=holes.sets_csrf_cookie)
    variant = variant_of(visit.request, dependence.vary, inputs)
    return _GuestHoles(
        entry.fingerprint, known, audience, dependence.vary, variant, reads.watched_variables
    )
