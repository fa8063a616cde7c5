"""The one table of what stands against sharing a page or fragment.

Each row has the `detail` that `Cache-Status` gives, a test, a message and a remedy. The rules run
the tests on the `Evidence` of a finished render. The log and `explain_cache` print the rest.
A row with no test is for what is known before the render, and is looked up by its name.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

from django_stampede.conf.pages import MAX_BODY, session_cookie, site_settings
from django_stampede.core.tags import MAX_TAGS_WITH_INHERITED
from django_stampede.hooks.request import EVERY, header_name, meta_name
from django_stampede.visitor.attributes import is_lazy_without_data, is_variable
from django_stampede.visitor.audience import ATTRIBUTE, Dependence
from django_stampede.visitor.identity import MESSAGES_COOKIE
from django_stampede.visitor.inputs import (
    BODY,
    HOST,
    MESSAGE_ADDED,
    MESSAGES,
    METHOD,
    PARAMETER,
    PATH,
    PERSONAL_PART,
    QUERY,
    SESSION,
    SESSION_CHANGE,
    USER,
    VIEW_STATE,
    Input,
    Inputs,
)

# It is stored for nobody; some visitors do not get it; there is one for each value; or none of
# these, but it is worth knowing.
Effect = Literal["stops", "limits", "splits", "note"]


@dataclass(frozen=True)
class Evidence:
    """What a finished render did. A fragment has no response, and leaves that part as it is."""

    inputs: Inputs
    dependence: Dependence
    keeps_csrf_token: bool = False  # in a form of which no hole can be made
    keeps_nonce: bool = False
    shows_session_key: bool = False
    writes: Mapping[str, str] = field(default_factory=dict)  # by table, the line
    random_order: str = ""  # the line of such a query
    tag_count: int = 0
    unfillable: str = ""  # which of its holes needs what, if a hit could not give that

    has_hole_in_place: bool = False  # only a fragment minds these two
    passed_out: str = ""

    status: int = 200
    is_streaming: bool = False
    size: int = 0
    directives: Collection[str] = ()  # of Cache-Control
    vary: Collection[str] = ()
    cookies_set: Collection[str] = ()
    has_expired: bool = False
    has_odd_attribute: bool = False
    is_exempt: bool = False
    has_unknown_authenticator: bool = False
    logged_in_by_view: bool = False
    preview: str | None = None  # the `detail` of one
    is_unseen: bool = False  # we will not see its response leave, or its writes committed

    # What middleware and outer decorators added to the response.
    outer_directives: Collection[str] = ()
    outer_vary: Collection[str] = ()
    outer_cookies: Collection[str] = ()
    outer_signs: Collection[str] = ()


@dataclass(frozen=True, eq=False)
class Reason:
    detail: str
    effect: Effect
    # Whether it applies, or else the names that it applies to, such as those of cookies.
    test: Callable[[Evidence], bool | Iterable[str]] | None
    message: str
    remedy: str = ""
    # The events behind it, by which its lines are found. "{name}" stands for the finding's name.
    events: Sequence[tuple[str, str]] = ()
    # What to move out of the shared part at those lines: a read into a hole, or work to each visit.
    move: Literal["", "read", "work"] = ""
    # Whether the log names it. It does for what a site would not expect to cost hits.
    is_logged: bool = False

    @property
    def general_remedy(self) -> str:
        """For where the lines to edit are not known."""
        moves = {
            "read": "Read that only inside {% nocache %}.",
            "work": "Do that in a function that the view gives to on_each_visit().",
        }
        move = "" if self.is_logged else moves.get(self.move, "")
        return f"{move} {self.remedy}".strip()

    @property
    def fragment_remedy(self) -> str:
        if self.move == "read" and not self.is_logged:
            return "Put that part in {% nocache %}, or add what it reads to its vary values."
        if self.effect == "splits":
            return "If that is meant, add it to the fragment's vary values."
        return self.remedy.replace("the view's vary_on", "its vary values") or _MOVE_OUT


class Finding(NamedTuple):
    """A reason that applies."""

    reason: Reason
    name: str = ""  # of the header, cookie, attribute, session key or table

    @property
    def shown_name(self) -> str:
        is_header = self.name.startswith("HTTP_")
        return header_name(self.name).title() if is_header else self.name

    @property
    def events(self) -> list[Input]:
        names = {"{name}": self.name, "{session}": session_cookie()}
        return [Input(kind, names.get(name, name)) for kind, name in self.reason.events]

    def fill_in(self, text: str) -> str:
        text = text.replace("{attribute}", _in_words(self.name))
        return text.replace("{name!r}", repr(self.shown_name)).replace("{name}", self.shown_name)


_IN_WORDS = {
    VIEW_STATE: "what its view's setup() or dispatch() put on the view",
    HOST: "the host",
    PATH: "the path",
    QUERY: "the query",
    METHOD: "the request's method",
    BODY: "the request's body",
}


def _in_words(attribute: str) -> str:
    if attribute in _IN_WORDS:
        return _IN_WORDS[attribute]
    if attribute.startswith(PARAMETER):
        return f"the parameter {attribute.removeprefix(PARAMETER)!r}"
    if is_variable(attribute):
        return f"the thread-local or context variable {attribute}"
    return f"request.{attribute}"


def findings_in(evidence: Evidence, *effects: Effect) -> list[Finding]:
    """In the table's order, which puts the weightiest first."""
    found = []
    for test, reason in _tests_for(effects):
        if result := test(evidence):
            names = ("",) if result is True else result
            found += [Finding(reason, name) for name in names]
    return found


@cache
def _tests_for(effects: Collection[Effect]) -> list[tuple[Callable[[Evidence], Any], Reason]]:
    return [(each.test, each) for each in REASONS.values() if each.test and each.effect in effects]


def _tables_written(evidence: Evidence) -> list[str]:
    return sorted({"the database" if table in ("", "*") else table for table in evidence.writes})


def _headers_to_lack(evidence: Evidence) -> list[str]:
    """Apart from those with which a request goes past the cache anyway."""
    bypassing = ("HTTP_AUTHORIZATION", *site_settings().bypass_headers)
    return [key for key in evidence.dependence.audience.headers if key not in bypassing]


def _uses_session(evidence: Evidence) -> bool:
    is_only_for_the_user = USER in evidence.inputs and SESSION not in evidence.inputs
    return evidence.dependence.audience.anonymous_only and not is_only_for_the_user


def _variant_headers(evidence: Evidence) -> list[str]:
    named = {*evidence.vary, *evidence.outer_vary}
    read = (name for name in evidence.dependence.vary if name[0] != ATTRIBUTE)
    return [meta_name(name) for name in read if name not in named]


def _variant_attributes(evidence: Evidence) -> list[str]:
    """Not an object, which stops it, nor a lazy one, whose reads count, nor an empty memo."""
    found = []
    for name in (name[1:] for name in evidence.dependence.vary if name[0] == ATTRIBUTE):
        value = evidence.inputs[Input("attribute", name)].value
        is_memo = name.startswith("_") and value.spelled in ("", "None")
        if not (is_lazy_without_data(value) or value.kind == "object" or is_memo):
            found.append(name)
    return found


def _if_unchanged(setting: str) -> str:
    return f'If it does not change the page, add {{name!r}} to STAMPEDE_PAGES["{setting}"].'


def _before_render(detail: str, message: str, remedy: str, effect: Effect = "stops") -> Reason:
    return Reason(detail, effect, None, message, remedy)


def _directive(name: str) -> Reason:  # RFC 9111, 5.2.2
    return Reason(
        name, "stops", lambda e: [name] if name in e.directives else [],
        "Its response has Cache-Control: {name}.", f"Remove that. {_PERSONAL}",
        [("directive", name)],
    )  # fmt: skip


def _outer_directive(name: str) -> Reason:
    def test(evidence: Evidence) -> list[str]:
        # `never_cache` adds both, and is one cause.
        added = [each for each in ("no-store", "private") if each in evidence.outer_directives]
        return [name] if added[:1] == [name] else []

    return Reason(
        name, "stops", test,
        "Outer middleware or a decorator adds Cache-Control: {name} to its response.",
        _SAY_EXEMPT, [("directive", name)], is_logged=True,
    )  # fmt: skip


OTHER_CACHE = "other-cache"  # also the kind of its event
_MOVE_OUT = "Move that out of the fragment."
_KEEP_OUT = 'keep it out with @cache_exempt or STAMPEDE_PAGES["EXCLUDE_PATHS"]'
_PERSONAL = f"If the whole page is one visitor's, {_KEEP_OUT}."
_MEANT = "If that is meant, there is nothing to do."
_SAY_EXEMPT = "If that is meant, @cache_exempt says so."
_WITHOUT_IT = "Ask without it."
_AS_IT_IS = "Print it as it is, and only in the body, or use it inside {% nocache %}."
_SKIPS_CHECKS = (
    "Hits then skip what it is read for, such as a throttle or a list of allowed addresses."
)
_KEEP_WARM = "If this is frequent, lengthen its total time, or run warm_cache."
_OUTDATES = "A visit writes to {name!r}. With TRACK, that outdates the pages that read it."
_ONLY_THOSE = "Read only those that it needs."

# fmt: off
REASONS: dict[str, Reason] = {
    # The request goes past the cache.
    "no-view": _before_render(
        "no-view", "It is answered without a cached view.",
        "Put @cache_flexible on its view, or FlexibleCacheMiddleware last in MIDDLEWARE. What "
        "other middleware answers by itself is never cached.",
    ),
    "dummy-cache": _before_render(
        "dummy-cache", "The cache is Django's DummyCache.",
        "Use django_stampede.cache.StampedeCache in CACHES.",
    ),
    "excluded": _before_render(
        "excluded", 'Its path is in STAMPEDE_PAGES["EXCLUDE_PATHS"].', _MEANT
    ),
    "admin": _before_render("excluded", "It is a page of Django's admin.", _MEANT),
    "method": _before_render("method", "The request is not a GET or a HEAD.", _MEANT),
    "authorization": _before_render(
        "authorization", "The request has an Authorization header.", _WITHOUT_IT
    ),
    "per-user-token": _before_render(
        "authorization",
        "It has per_user=True, which does nothing for a request with an Authorization header: only "
        "the view checks a token, so a hit would accept one that has been revoked.",
        "Cache the data inside the view, with cache.flexible() and the user's id in the key.",
    ),
    "bypass-header": _before_render(
        "bypass-header", "The request has one of BYPASS_HEADERS.", _WITHOUT_IT
    ),
    "bypass-cookie": _before_render(
        "bypass-cookie", "The request has one of BYPASS_COOKIES.", _WITHOUT_IT
    ),
    "request-body": _before_render("request-body", "The request has a body.", _WITHOUT_IT),
    "url-length": _before_render(
        "url-length", "Its path and query are too long.", "Link to a shorter URL."
    ),
    "host": _before_render("host", "Its host is not allowed.", "Add it to ALLOWED_HOSTS."),
    "arguments": _before_render(
        "arguments",
        "A wrapper, middleware or converter gives the view an argument that is not plain data.",
        "Pass plain data or a saved model, or put @cache_flexible above the wrapper.",
    ),

    # It is stored for nobody.
    "status": Reason(
        "status", "stops", lambda e: [f"HTTP {e.status}"] if e.status != 200 else [],
        "It answers with {name}, and only a 200 is stored.",
        f"Check the URL. For a page behind a login, use explain_cache --user, or {_KEEP_OUT}.",
    ),
    "exempt": Reason(
        "exempt", "stops", lambda e: e.is_exempt,
        "A view with @cache_exempt, or with a cache of its own, takes part in it.", _MEANT,
    ),
    "streaming": Reason(
        "streaming", "stops", lambda e: e.is_streaming,
        "Its response is streamed.", "Answer with an HttpResponse.",
    ),
    "csrf": Reason(
        "csrf", "stops", lambda e: e.keeps_csrf_token,
        "It uses the CSRF token where no hole can be made of it.", _AS_IT_IS, [("csrf", "")],
    ),
    "nonce": Reason(
        "nonce", "stops", lambda e: e.keeps_nonce,
        "It uses the CSP nonce where no hole can be made of it.", _AS_IT_IS, [("nonce", "")],
    ),
    "adds-message": Reason(
        "messages", "stops", lambda e: MESSAGE_ADDED in e.inputs,
        "It adds a message.", "", [MESSAGE_ADDED], "work",
    ),
    "changes-session": Reason(
        "session", "stops", lambda e: SESSION_CHANGE in e.inputs or e.shows_session_key,
        "It changes the session, or shows its key.", _PERSONAL, [SESSION_CHANGE], "work",
    ),
    "set-cookie": Reason(
        "set-cookie", "stops", lambda e: e.cookies_set,
        "It sets the cookie {name!r}.", "", [("set-cookie", "{name}")], "work",
    ),
    "private": _directive("private"),
    "no-store": _directive("no-store"),
    "no-cache": _directive("no-cache"),
    "vary": Reason(  # RFC 9111, 4.1
        "vary", "stops", lambda e: "*" in e.vary,
        "Its response has Vary: *.", "Name the headers that it varies on.", [("vary", "*")],
    ),
    "authenticator": Reason(
        "authenticator", "stops", lambda e: e.has_unknown_authenticator,
        "The view has a DRF authenticator other than Session, Basic and Token.",
        "If the view is public, give it authentication_classes = [].",
    ),
    "body-size": Reason(
        "body-size", "stops", lambda e: e.size > MAX_BODY,
        "Its body is too large.", "Split it into pages, or cache fragments.",
    ),
    "credentials": Reason(
        "credentials", "stops", lambda e: e.logged_in_by_view,
        "The view logs the visitor in by itself.", _PERSONAL,
    ),
    "attribute": Reason(
        "attribute", "stops", lambda e: e.has_odd_attribute,
        "Its response has a CSP or frame override that is not plain data.", "Use strings there.",
    ),
    "expired": Reason(
        "expired", "stops", lambda e: e.has_expired,
        "Its own max-age, s-maxage or Expires is over at once.",
        "Give it a longer one, or use @cache_flexible, whose times win.",
        [("directive", "max-age"), ("directive", "s-maxage")],
    ),
    "write": Reason(
        "write", "stops", _tables_written,
        "It writes to {name}.",
        "If only a first render does, as for thumbnails, there is nothing to do. If each visit "
        "must, give that work to on_each_visit().",
        [("write", "{name}")], "work", is_logged=True,
    ),
    "random": Reason(
        "random", "stops", lambda e: bool(e.random_order),
        "It asks the database for a random order.",
        "Put that part in {% nocache %}. If one order will do for a while, put it in "
        "{% cache_flexible %}, or give the view @cache_flexible.",
        [("random", "")], "read", is_logged=True,
    ),
    "tags": Reason(
        "tags", "stops", lambda e: e.tag_count > MAX_TAGS_WITH_INHERITED,
        "It has too many tags.", "Use fewer and broader tags, or fewer fragments.",
    ),
    "preview": Reason(
        "preview", "stops", lambda e: e.preview == "preview", "The request is a preview.", _MEANT
    ),
    "bypass-if": Reason(
        "bypass-if", "stops", lambda e: e.preview == "bypass-if",
        "A function in BYPASS_IF is true for the request.", _MEANT,
    ),
    "not-stored": Reason(
        "not-stored", "stops", lambda e: e.is_unseen,
        "Its response cannot be followed on its way out, or outer middleware replaces it.", _MEANT,
    ),
    "all-headers": Reason(
        "header", "stops", lambda e: EVERY in e.dependence.personal,
        "It reads all of the request's headers.",
        f"{_ONLY_THOSE} If they do not change the page, add '*' to "
        f'STAMPEDE_PAGES["IGNORE_HEADERS"]. {_SKIPS_CHECKS}',
        [("header", EVERY)], "read", is_logged=True,
    ),
    "client-address": Reason(
        "client-address", "stops", lambda e: [key for key in e.dependence.personal if key != EVERY],
        "It reads {name!r}.", f"{_if_unchanged('IGNORE_HEADERS')} {_SKIPS_CHECKS}",
        [("header", "{name}")], "read", is_logged=True,
    ),
    "outer-no-store": _outer_directive("no-store"),
    "outer-private": _outer_directive("private"),
    "outer-vary-all": Reason(
        "vary", "stops", lambda e: "*" in e.outer_vary,
        "Outer middleware or a decorator adds Vary: * to its response.", _SAY_EXEMPT,
        [("vary", "*")], is_logged=True,
    ),
    "outer-cookie": Reason(
        "set-cookie", "stops", lambda e: e.outer_cookies,
        "An outer layer sets the cookie {name!r}, which the render read or had a part in.",
        "Read that cookie only inside {% nocache %}. If the view has the layer set it, do that in "
        "a function that the view gives to on_each_visit().",
        [("set-cookie", "{name}")], is_logged=True,
    ),
    "outer-sign": Reason(
        "attribute", "stops", lambda e: e.outer_signs,
        "An outer layer reads {name}, which the render has changed and a hit would not.",
        "Leave it a flag, a number or a short text on the request, which is stored with the page.",
        is_logged=True,
    ),
    "request-attribute": Reason(
        "request-attribute", "stops", lambda e: e.dependence.objects,
        "It reads {attribute} outside any hole.",
        "If it gives every visitor the same page, add {name!r} to "
        'STAMPEDE_PAGES["SHARED_ATTRIBUTES"]. If not, read it only inside {% nocache %}, or in the '
        "view's vary_on.",
        [("attribute", "{name}")], is_logged=True,
    ),
    "personal-part": Reason(
        "personal-part", "stops", lambda e: PERSONAL_PART in e.inputs,
        "It uses a cached value whose callback read another visitor's request.",
        "Put what the callback reads of the request into that value's key, or do not read it.",
        [PERSONAL_PART], is_logged=True,
    ),
    "unfillable": Reason(  # holes/giving_up.py logs it, as soon as it is known
        "hole", "stops", lambda e: [e.unfillable] if e.unfillable else [],
        "The hole at {name}, which a hit cannot give it, so its page or fragment is not stored.",
        "Give the hole plain data or saved rows as arguments, as in {% nocache price=item.price %},"
        " or move that part out of it.",
    ),
    "hole-in-place": Reason(
        "fragment", "stops", lambda e: e.has_hole_in_place,
        "It holds a {% nocache %} that ran in place.", _MOVE_OUT,
    ),
    "passes-out": Reason(
        "fragment", "stops", lambda e: [e.passed_out] if e.passed_out else [],
        "It passes {name} to the page around it.", _MOVE_OUT, is_logged=True,
    ),

    # Some visitors get a render of their own.
    "user": Reason(
        "credentials", "limits",
        lambda e: ["user"] if USER in e.inputs and e.dependence.audience.anonymous_only else [],
        "It looks at the user, so visitors with a session do not get it.", _PERSONAL,
        [USER], "read",
    ),
    "session": Reason(
        "credentials", "limits", lambda e: ["session"] if _uses_session(e) else [],
        "It uses the session, so visitors with a session do not get it.", "",
        [SESSION, ("cookie", "{session}"), ("cookie", EVERY)], "read",
    ),
    "cookie": Reason(
        "cookie", "limits", lambda e: [n for n in e.dependence.audience.cookies if n != EVERY],
        "It reads the cookie {name!r}, so visitors who have that do not get it.",
        'If it has only a few values, add {name!r} to STAMPEDE_PAGES["VARY_COOKIES"] for a page of '
        "each.",
        [("cookie", "{name}")], "read",
    ),
    "all-cookies": Reason(
        "cookie", "limits", lambda e: [n for n in e.dependence.audience.cookies if n == EVERY],
        "It reads all cookies, so visitors who have any do not get it.", _ONLY_THOSE,
        [("cookie", EVERY)], "read",
    ),
    "header": Reason(
        "header", "limits", _headers_to_lack,
        "It reads the header {name!r}, so requests that have that do not get it.",
        f'{_if_unchanged("IGNORE_HEADERS")} For a page of each value, use "VARY_HEADERS".',
        [("header", "{name}")], "read", is_logged=True,
    ),
    "session-key": Reason(
        "session", "limits", lambda e: e.dependence.audience.session_keys,
        "It asks the session for {name!r}, so visitors who have that do not get it.",
        "If few visitors have it, there is nothing to do.", [("session-key", "{name}")], "read",
    ),
    "messages": Reason(
        "messages", "limits", lambda e: not e.dependence.audience.allows_messages,
        "It reads the messages, so visitors who have one pending do not get it.", "",
        [MESSAGES, ("cookie", MESSAGES_COOKIE), ("cookie", EVERY)], "read",
    ),

    # There is one for each value.
    "variant-attribute": Reason(
        "variant", "splits", _variant_attributes,
        "It is stored once for each value of {attribute}.",
        _if_unchanged("SHARED_ATTRIBUTES"), [("attribute", "{name}")], is_logged=True,
    ),
    "variant-header": Reason(
        "variant", "splits", _variant_headers,
        "It is stored once for each value of the header {name!r}, which it reads.",
        _if_unchanged("IGNORE_HEADERS"), [("header", "{name}")], is_logged=True,
    ),
    "own-vary": Reason(
        "variant", "splits", lambda e: [name.title() for name in e.vary if name != "*"],
        "It has a page for each value of the header {name!r}, which is in its Vary.",
        "If it does not change the page, take it out of Vary.", [("vary", "{name}")],
    ),
    "outer-vary": Reason(
        "variant", "splits", lambda e: [name.title() for name in e.outer_vary if name != "*"],
        "It has a page for each value of the header {name!r}, which an outer layer adds to Vary.",
        _if_unchanged("IGNORE_HEADERS"), [("vary", "{name}")], is_logged=True,
    ),
    "vary-cookie": _before_render(
        "key", "It has a page for each value of the cookie {name!r}, which is in VARY_COOKIES.",
        _MEANT, "splits",
    ),
    "vary-on": _before_render(
        "key", "It has a page for each result of its vary_on.", _MEANT, "splits"
    ),
    "own-arguments": _before_render(
        "key", "It has a page for each set of arguments from a wrapper.", _MEANT, "splits"
    ),
    "per-user": _before_render(
        "key", "It has a page for each logged-in user.",
        "To share one, drop per_user and put {% nocache %} around what is personal.", "splits",
    ),

    # It can be old.
    OTHER_CACHE: Reason(
        "other-cache", "note", None,
        "It reads the cache {name!r}, whose backend is not ours, so it does not end when a key "
        "there changes.",
        'Set that cache\'s BACKEND to "django_stampede.cache.StampedeCache", or to '
        '"django_stampede.locmem.LocMemStampedeCache".',
        [(OTHER_CACHE, "{name}")],
    ),

    # It costs hits in another way.
    "must-revalidate": _before_render(
        "stale", "Its response has Cache-Control: {name}, so it is never served stale.",
        "If a stale page may be served while the new one is rendered, remove that.", "note",
    ),
    "not-learned": _before_render(
        "learning", "No hole could be learned for one of its reads. {name}.", "", "note"
    ),
    "outdates": _before_render(
        "tracking", _OUTDATES,
        'If every edit of that model may show late, give it a TRACK["MAX_LAG"].', "note",
    ),
    "outdates-field": _before_render(
        "tracking", _OUTDATES,
        'If no page shows, sorts or filters by that field, add {name!r} to TRACK["IGNORE"]. Or '
        'else give the model a TRACK["MAX_LAG"].', "note",
    ),

    # It depends on the moment, so only the statistics show it.
    "uri-miss": _before_render(
        "uri-miss", "The page was not stored yet, had expired, or was invalidated.", _KEEP_WARM
    ),
    "collapsed": _before_render(
        "collapsed", "The page was missing, and the request waited for another's render.",
        _KEEP_WARM,
    ),
    "learning": _before_render(
        "learning", "The page was missing, and is stored with holes by an anonymous copy of the "
        "request.", _KEEP_WARM,
    ),
    "stale": _before_render(
        "stale", "The page was stale, and could not be refreshed in the background.",
        "Lengthen its fresh time.",
    ),
    "overtaken": _before_render(
        "not-stored", "It was invalidated while it rendered, Redis was away, or the page had just "
        "given another visitor a redirect or an error.", "",
    ),
    "busy": _before_render("busy", "The wait for another request's render ended.", ""),
    "failing": _before_render(
        "failing", "The view had just failed three times, so the visitor got a 503.",
        "The log has its error.",
    ),
    "overloaded": _before_render(
        "overloaded", "No turn to render came up in time, so the visitor got a 503.",
        "Warm the cache, or raise MAX_CONCURRENT_REBUILDS.",
    ),
    "ignored-params": _before_render(
        "ignored-params", "No page was stored, and the URL has a parameter from IGNORE_PARAMS.",
        _KEEP_WARM,
    ),
    "variants": _before_render(
        "variants", "Its path has MAX_VARIANTS query strings or variants stored, or it reads an "
        "attribute of the request whose value seems never to repeat.",
        "Add what does not change the page to IGNORE_PARAMS or SHARED_ATTRIBUTES.",
    ),
    "first-request": _before_render(
        "first-request", "Its view has many query strings or variants that nobody came back for, "
        "so a new one is stored only when it is asked for again.", "",
    ),
    "deleted-row": _before_render(
        "deleted-row", "A row that one of its holes needs has been deleted.", ""
    ),
}
# fmt: on
