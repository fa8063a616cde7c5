"""What each cause is called, and the edit that mends it. `{name}` stands for the cause's name."""

from typing import NamedTuple

from django_stampede.ops.explain.places import Kind

_LAZY = "with SimpleLazyObject, and use it only in {% nocache %}:"
_IN_PLACE = (
    "This {% nocache %} was rendered in place. Move it out to around the tag that renders this "
    "template, or have the view answer with render() or a TemplateResponse:"
)
# How to take a read out of the shared part, by where it is.
MOVE_READ: dict[Kind, str] = {
    "template": "Put {% nocache %} around these parts, and name the variables that they use:",
    "in-place": _IN_PLACE,
    "processor": f"Make this context processor lazy {_LAZY}",
    "receiver": "Send this signal from a function that the view gives to on_each_visit():",
    "code": f"Make this lazy {_LAZY}",
}
_EACH_VISIT = "Do this in a function that the view gives to on_each_visit():"
# The same for what a render does, and a hit would not.
MOVE_WORK: dict[Kind, str] = MOVE_READ | {"processor": _EACH_VISIT, "code": _EACH_VISIT}


class Wording(NamedTuple):
    """The texts of one kind of cause."""

    summary: str
    mend: str
    by_place: dict[Kind, str] | None = None


def _listing(setting: str) -> str:
    return f'add {{name}} to STAMPEDE_PAGES["{setting}"]'


def _if_unchanged(setting: str) -> str:
    return f"If it does not change the page, {_listing(setting)}."


_AUTO_HOLES = 'Set STAMPEDE_PAGES["AUTO_HOLES"] = True'
_KEEP_OUT = 'keep it out with @cache_exempt or STAMPEDE_PAGES["EXCLUDE_PATHS"]'
_PERSONAL = f"If the whole page is one visitor's, {_KEEP_OUT}."
_MEANT = "If that is meant, there is nothing to do."
_SAME_FOR_ALL = (
    f"If it gives every visitor the same page, {_listing('SHARED_ATTRIBUTES')}. "
    "If not, read it only inside {% nocache %}, or in the view's vary_on."
)
_SESSION = "It uses the session, so visitors with a session do not get it."
_LAG = (
    'Where the change need not show, add {name} to TRACK["IGNORE"], or give the model a '
    'TRACK["MAX_LAG"].'
)
_AS_IT_IS = "Print it as it is, and only in the body, or use it inside {% nocache %}."

# By `detail`, or by a narrower name where one `detail` has several causes.
WORDINGS = {
    # Before the view
    "no-view": Wording(
        "It is answered without a cached view.",
        "Put @cache_flexible on its view, or FlexibleCacheMiddleware last in MIDDLEWARE. What "
        "other middleware answers by itself is never cached.",
    ),
    "dummy-cache": Wording(
        "The cache is Django's DummyCache.", "Use django_stampede.cache.StampedeCache in CACHES."
    ),
    "excluded": Wording('Its path is in STAMPEDE_PAGES["EXCLUDE_PATHS"].', _MEANT),
    "exempt": Wording(
        "A view with @cache_exempt, or with a cache of its own, takes part in it.", _MEANT
    ),
    "authorization": Wording("The request has an Authorization header.", "Ask without it."),
    "bypass-header": Wording("The request has one of BYPASS_HEADERS.", "Ask without it."),
    "bypass-cookie": Wording("The request has one of BYPASS_COOKIES.", "Ask without it."),
    "bypass-if": Wording("A function in BYPASS_IF is true for the request.", _MEANT),
    "preview": Wording("The request is a preview.", _MEANT),
    "request-body": Wording("The request has a body.", "Ask without it."),
    "url-length": Wording("Its path and query are too long.", "Link to a shorter URL."),
    "arguments": Wording(
        "A wrapper or middleware gives the view an argument that is not plain data.",
        "Pass plain data or a saved model, or put @cache_flexible above the wrapper.",
    ),
    "authenticator": Wording(
        "The view has a DRF authenticator other than Session, Basic and Token.",
        "If the view is public, give it authentication_classes = [].",
    ),
    # The response
    "status": Wording(
        "It answers with {name}, and only a 200 is stored.",
        f"Check the URL. For a page behind a login, pass --user, or {_KEEP_OUT}.",
    ),
    "not-stored": Wording("Outer middleware replaces its response.", _MEANT),
    "streaming": Wording("Its response is streamed.", "Answer with an HttpResponse."),
    "body-size": Wording("Its body is too large.", "Split it into pages, or cache fragments."),
    "tags": Wording("It has too many tags.", "Use fewer and broader tags, or fewer fragments."),
    "expired": Wording(
        "Its own max-age, s-maxage or Expires is over at once.",
        "Give it a longer one, or use @cache_flexible, whose times win.",
    ),
    "attribute": Wording(
        "Its response has a CSP or frame override that is not plain data.", "Use strings there."
    ),
    "directive": Wording("Its response has Cache-Control: {name}.", f"Remove that. {_PERSONAL}"),
    "vary": Wording("Its response has Vary: *.", "Name the headers that it varies on."),
    "set-cookie": Wording("It sets the cookie {name}.", "", MOVE_WORK),
    "outer-cookie": Wording(
        "An outer layer sets the cookie {name}, which the render read or had a part in.",
        "Read that cookie only inside {% nocache %}. If the view has the layer set it, do that in "
        "a function that the view gives to on_each_visit().",
    ),
    # The render
    "csrf": Wording("It uses the CSRF token.", f"{_AUTO_HOLES}, which makes a hole of each token."),
    "nonce": Wording("It uses the CSP nonce.", f"{_AUTO_HOLES}, which makes a hole of each nonce."),
    "hidden-csrf": Wording("It uses the CSRF token where no hole can be made of it.", _AS_IT_IS),
    "hidden-nonce": Wording("It uses the CSP nonce where no hole can be made of it.", _AS_IT_IS),
    "messages": Wording("It adds a message.", "", MOVE_WORK),
    "session": Wording("It changes the session, or shows its key.", _PERSONAL, MOVE_WORK),
    "credentials": Wording("The view logs the visitor in by itself.", _PERSONAL),
    "write": Wording(
        "It writes to {name}.",
        "If only a first render does, as for thumbnails, there is nothing to do.",
        MOVE_WORK,
    ),
    "client-address": Wording("It reads {name}.", _if_unchanged("IGNORE_HEADERS"), MOVE_READ),
    "header": Wording(
        "It reads all of the request's headers.", "Read only those that it needs.", MOVE_READ
    ),
    "request-attribute": Wording("It reads the request's {name} outside any hole.", _SAME_FOR_ALL),
    # Who is left out
    "user": Wording(
        "It looks at the user, so visitors with a session do not get it.",
        _PERSONAL,
        MOVE_READ,
    ),
    "user-per-user": Wording(
        "It looks at the user, so guests with a session do not get it.", "", MOVE_READ
    ),
    "whole-session": Wording(_SESSION, "", MOVE_READ),
    "any-session": Wording(
        _SESSION,
        f"{_AUTO_HOLES} first. Then it does not count to ask for a key that the session lacks.",
        MOVE_READ,
    ),
    "cookie": Wording(
        "It reads the cookie {name}, so visitors who have that do not get it.",
        f"If it has only a few values, {_listing('VARY_COOKIES')} for a page of each.",
        MOVE_READ,
    ),
    "all-cookies": Wording(
        "It reads all cookies, so visitors who have any do not get it.",
        "Read only those that it needs.",
        MOVE_READ,
    ),
    "absent-header": Wording(
        "It reads the header {name}, so requests that have that do not get it.",
        f'{_if_unchanged("IGNORE_HEADERS")} For a page of each value, use "VARY_HEADERS".',
        MOVE_READ,
    ),
    "session-key": Wording(
        "It asks the session for {name}, so visitors who have that do not get it.",
        "If few visitors have it, there is nothing to do.",
        MOVE_READ,
    ),
    "shows-messages": Wording(
        "It reads the messages, so visitors who have one pending do not get it.", "", MOVE_READ
    ),
    "pending-messages": Wording(
        "Visitors with a pending message go past the cache.", f"{_AUTO_HOLES}."
    ),
    # What it has more than one page for
    "variant-header": Wording(
        "It has a page for each value of the header {name}, which it reads.",
        _if_unchanged("IGNORE_HEADERS"),
    ),
    "variant-attribute": Wording(
        "It has a page for each value of the request's {name}.", _if_unchanged("SHARED_ATTRIBUTES")
    ),
    "own-vary": Wording(
        "It has a page for each value of the header {name}, which is in its Vary.",
        "If it does not change the page, take it out of Vary.",
    ),
    "outer-vary": Wording(
        "It has a page for each value of the header {name}, which an outer layer adds to Vary.",
        _if_unchanged("IGNORE_HEADERS"),
    ),
    "vary-cookie": Wording(
        "It has a page for each value of the cookie {name}, which is in VARY_COOKIES.", _MEANT
    ),
    "vary-on": Wording("It has a page for each result of its vary_on.", _MEANT),
    "own-arguments": Wording("It has a page for each set of arguments from a wrapper.", _MEANT),
    "per-user": Wording(
        "It has a page for each logged-in user.",
        "To share one, drop per_user and put {% nocache %} around what is personal.",
    ),
    # Notes
    "object": Wording(
        "It reads the request's {name}. With a hole or AUTO_HOLES, that will keep it from being "
        "stored.",
        _SAME_FOR_ALL,
    ),
    "skipped-write": Wording(
        "It writes to {name}, which a hit will not do.",
        "If only a first render does, as for thumbnails, there is nothing to do.",
        MOVE_WORK,
    ),
    "outdates": Wording("A visit writes to {name}, which outdates the pages that read it.", _LAG),
    "would-outdate": Wording(
        "A visit writes to {name}. With TRACK, that will outdate the pages that read it.", _LAG
    ),
    "future-hole": Wording(
        "These lines run queries inside, or in the same block as, a part that needs a hole. In a "
        "hole they will run on each hit.",
        "Where they give many visitors the same, put {% cache_flexible %} around them.",
    ),
    "untrusted": Wording(
        "This visitor gets the stored page, but only a guest's render or warming stores it.",
        f"{_AUTO_HOLES}, or use @cache_flexible, so that any miss fills the cache too.",
    ),
    "personal-fragment": Wording(
        "The fragment {name} is not stored: it holds a token, or a hole that ran in place.",
        f"{_AUTO_HOLES}, or move that part out of the fragment.",
    ),
    "passing-fragment": Wording(
        "The fragment {name} is not stored: it passes something to the page around it.",
        "Move that out of the fragment.",
    ),
}
