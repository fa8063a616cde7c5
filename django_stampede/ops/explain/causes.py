"""From what the rules found to causes, each with the lines that the trace has for it."""

import re
from collections.abc import Iterable, Iterator

from django_stampede.hooks import private
from django_stampede.ops.explain.dry_run import DryPage, RefusedFragment
from django_stampede.ops.explain.explanation import Cause, Edit, Effect
from django_stampede.ops.explain.places import Place, place_of_view
from django_stampede.ops.explain.trace import Event, Trace
from django_stampede.ops.explain.wording import WORDINGS, Wording
from django_stampede.pages.config import meta_name, session_cookie, site_settings
from django_stampede.pages.record import ATTRIBUTE
from django_stampede.visitor.advice import always_bypasses, shown_name
from django_stampede.visitor.reads import EVERY
from django_stampede.visitor.visitor import MESSAGES_COOKIE

_DIRECTIVES = "private", "no-store", "no-cache"
# What is behind each reason that has no name of its own.
_EVENTS: dict[str, list[Event]] = {
    "csrf": [("csrf", "")],
    "nonce": [("nonce", "")],
    "messages": [("add-message", "")],
    "session": [("change-session", "")],
    "vary": [("vary", "*")],
    "expired": [("directive", "max-age"), ("directive", "s-maxage")],
    "header": [("meta", EVERY)],
}


def cause(
    effect: Effect, detail: str, places: Iterable[Place | None] = (), name: str = "", case: str = ""
) -> Cause:
    """`case` picks the wording, where `detail` does not."""
    unknown = Wording(f"Cache-Status gives the reason {detail!r}.", "")
    summary, mend, by_place = WORDINGS.get(case or detail, unknown)
    edits = [Edit(at, by_place[at.kind] if by_place else "") for at in dict.fromkeys(places) if at]
    shown = name if detail in ("status", "write", *_DIRECTIVES) else repr(name)
    summary, mend = summary.replace("{name}", shown), mend.replace("{name}", shown)
    return Cause(effect, detail, name, summary, mend, edits)


def about_fragment(fragment: RefusedFragment) -> Cause:
    case = "passing-fragment" if fragment.passed_out else "personal-fragment"
    found = cause("note", "fragment", [fragment.place], fragment.name, case)
    return found._replace(summary=found.summary.replace("something", fragment.passed_out or "", 1))


class PageCauses:
    """All those of a page whose view gave a 200, once its response has left."""

    def __init__(self, page: DryPage, trace: Trace) -> None:
        self._page, self._trace, self._render = page, trace, page.departure.render
        self._added = page.departure.added
        self._found = self._render.dependence(self._added)
        self._view = place_of_view(getattr(page.visit.request.resolver_match, "func", None))

    def __iter__(self) -> Iterator[Cause]:
        for reason in dict.fromkeys(self._render.reasons_for_all(self._found, self._added)):
            yield from self._stops(reason)
        yield from self._limits()
        yield from self._splits()
        yield from self._notes()

    def _at(self, *events: Event) -> list[Place | None]:
        return [*self._trace.places_of(*events)] or [self._view]

    def _stops(self, reason: str) -> Iterator[Cause]:
        if reason == "set-cookie":
            outer = [refusal.cookie for refusal in self._added.refusals if refusal.cookie]
            for name in (*self._render.cookies_set, *outer):
                case = "outer-cookie" if name in outer else ""
                yield cause("stops", reason, self._at(("set-cookie", name)), name, case)
        elif reason in _DIRECTIVES:
            yield cause("stops", reason, self._at(("directive", reason)), reason, "directive")
        elif reason == "client-address":
            for key in sorted(self._found.personal.keys() - {EVERY}):
                yield cause("stops", reason, self._at(("meta", key)), key)
        elif reason == "request-attribute":
            for name in self._found.objects:
                yield cause("stops", reason, self._at(("attribute", name)), name)
        elif reason == "write":
            yield from self._writes("stops", "") or [cause("stops", reason, (), "the database")]
        else:
            is_hidden = reason in ("csrf", "nonce") and site_settings().auto_holes
            case = f"hidden-{reason}" if is_hidden else ""
            yield cause("stops", reason, self._at(*_EVENTS.get(reason, ())), case=case)

    def _writes(self, effect: Effect, case: str) -> list[Cause]:
        places: dict[str, list[Place | None]] = {}
        for query in self._page.queries:
            for write in query.writes:
                table = "the database" if write.table in ("", "*") else write.table
                places.setdefault(table, []).append(query.place or self._view)
        return [cause(effect, "write", found, table, case) for table, found in places.items()]

    def _limits(self) -> Iterator[Cause]:
        audience, visit = self._render.audience(self._found), self._page.visit
        if audience.anonymous_only:
            yield from self._about_visitor()
        for name in audience.cookies:
            case = "all-cookies" if name == EVERY else ""
            yield cause("limits", "cookie", self._at(("cookie", name)), name, case)
        for key in audience.headers:
            if not always_bypasses(key):
                places = self._at(("meta", key))
                yield cause("limits", "header", places, shown_name(key), "absent-header")
        keys: dict[str, list[Event]] = {}
        for key in audience.session_keys:  # a shop may ask for one key for each product
            keys.setdefault(re.sub(r"\d+", "#", key), []).append(("session-key", key))
        for key, events in keys.items():
            yield cause("limits", "session", self._at(*events), key, "session-key")
        if audience.allows_messages or private.message_storage(visit.request) is None:
            return
        reads: list[Event] = [("read-messages", ""), ("cookie", MESSAGES_COOKIE), ("cookie", EVERY)]
        if site_settings().auto_holes or self._trace.places_of(*reads):
            yield cause("limits", "messages", self._at(*reads), case="shows-messages")
        if not site_settings().auto_holes:  # so it is for every page, and no fault of this one
            yield cause("note", "messages", case="pending-messages")

    def _about_visitor(self) -> Iterator[Cause]:
        places_of = self._trace.places_of
        of_user = places_of(("user", ""))
        # Loading the user reads the session.
        used = places_of(("session", ""), ("cookie", session_cookie()), ("cookie", EVERY))
        lines = set(map(str, of_user))
        of_session = [place for place in used if str(place) not in lines]
        if of_user or not of_session:
            case = "user-per-user" if self._page.visit.policy.per_user else "user"
            yield cause("limits", "credentials", of_user or [self._view], "user", case)
        if of_session:
            case = "whole-session" if site_settings().auto_holes else "any-session"
            yield cause("limits", "credentials", of_session, "session", case)

    def _splits(self) -> Iterator[Cause]:
        visit, render = self._page.visit, self._render
        for name in sorted({*self._found.variant, *render.vary, *self._added.vary} - {"*"}):
            if attribute := name.partition(ATTRIBUTE)[2]:
                if self._has_values(attribute):
                    places = self._at(("attribute", attribute))
                    yield cause("splits", "variant", places, attribute, "variant-attribute")
                continue
            case = "outer-vary" if name in self._added.vary else "variant-header"
            places = self._at(("meta", meta_name(name)), ("vary", name))
            case = "own-vary" if name in render.vary else case
            yield cause("splits", "variant", places, name.title(), case)
        for name in site_settings().vary_cookies:
            yield cause("splits", "key", (), name, "vary-cookie")
        for case, applies in {
            "vary-on": callable(visit.policy.vary_on),
            "own-arguments": visit.has_own_arguments,
            "per-user": visit.policy.per_user,
        }.items():
            if applies:
                yield cause("splits", "key", [self._view], case=case)

    def _has_values(self, attribute: str) -> bool:
        """An object counts by its class, a lazy one by what it reads, and a memo starts empty."""
        value = self._render.reads.attributes[attribute].value
        is_memo = attribute.startswith("_") and value.spelled in ("", "None")
        return value.kind not in ("lazy", "object") and not is_memo

    def _notes(self) -> Iterator[Cause]:
        page, shared = self._page, self._render.shared
        for name in () if shared.expects_holes else self._found.objects:
            yield cause("note", "request-attribute", self._at(("attribute", name)), name, "object")
        if not shared.has_written:
            yield from self._writes("note", "skipped-write")
        if not (page.visit.may_store or site_settings().auto_holes or self._render_is_personal()):
            yield cause("note", "credentials", case="untrusted")

    def _render_is_personal(self) -> bool:
        return bool(self._page.departure.judgement.reasons)
