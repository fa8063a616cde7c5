"""What outer middleware and decorators add to a response after the cache has handed it over."""

from collections.abc import Collection
from typing import NamedTuple

from django.conf import settings
from django.core.signals import setting_changed
from django.http import HttpResponseBase

from django_stampede.pages.config import meta_name, site_settings
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.reads import EVERY, Reads
from django_stampede.visitor.visitor import MESSAGES_COOKIE

# Stock middleware adds these for inputs that the key or another rule covers.
_COVERED_VARY = frozenset({"cookie", "accept-language", "accept-encoding", "origin"})


def header_names(value: str) -> set[str]:
    """Those in a list such as Vary or Cache-Control."""
    return {item.partition("=")[0].strip().lower() for item in value.split(",")} - {""}


def header_list(response: HttpResponseBase, name: str) -> list[str]:
    return sorted(header_names(response.get(name, "")))


class Refusal(NamedTuple):
    """An addition that keeps the page from being shared."""

    reason: str  # a `detail`
    cookie: str = ""

    def __str__(self) -> str:
        if self.cookie:
            return f"the cookie {self.cookie!r}"
        return "Vary: *" if self.reason == "vary" else f"Cache-Control: {self.reason}"


class Additions(NamedTuple):
    """Those that bear on who may share the page."""

    vary: frozenset[str] = frozenset()
    refusals: tuple[Refusal, ...] = ()


class Handover:
    """A response as the cache handed it over, to compare with the one that leaves."""

    def __init__(self, response: HttpResponseBase, reads: Reads) -> None:
        self._vary = header_list(response, "Vary")
        self._directives = header_list(response, "Cache-Control")
        self._cookies, self._asked = set(response.cookies), set(reads.cookies)
        self._texts = {value for value in vars(response).values() if value and type(value) is str}

    def additions(self, left: HttpResponseBase, *, was_told: bool) -> Additions:
        """`was_told`: an outer layer has read something that the render wrote on the request."""
        ignored = site_settings().ignore_headers
        vary = set(header_list(left, "Vary")).difference(self._vary, _COVERED_VARY)
        gained = set(header_list(left, "Cache-Control")).difference(self._directives)
        refusals = [Refusal(directive) for directive in sorted(gained & {"private", "no-store"})]
        if "*" in vary:
            refusals.append(Refusal("vary"))
        for name, value in _cookies_added(left, self._cookies).items():
            if was_told or value in self._texts or not self._asked.isdisjoint((name, EVERY)):
                refusals.append(Refusal("set-cookie", name))
        kept = frozenset(name for name in vary - {"*"} if meta_name(name) not in ignored)
        return Additions(kept, tuple(refusals))


def cookies_set(response: HttpResponseBase) -> dict[str, str]:
    cookies = {name: morsel.value for name, morsel in response.cookies.items()}
    if raw := response.get("Set-Cookie"):
        name, _, value = raw.partition(";")[0].partition("=")
        cookies[name.strip()] = value
    return cookies


def _cookies_added(response: HttpResponseBase, known: Collection[str]) -> dict[str, str]:
    cookies = cookies_set(response)
    stock = settings.SESSION_COOKIE_NAME, settings.CSRF_COOKIE_NAME, MESSAGES_COOKIE
    return {name: value for name, value in cookies.items() if name not in (*stock, *known)}


class Experience(NamedTuple):
    """What this process has seen outer layers do to one view's responses."""

    vary: frozenset[str] = frozenset()
    has_shared: bool = False
    has_refused: bool = False

    @property
    def is_predictable(self) -> bool:
        """Whether a page may go to others before its response has left."""
        return self.has_shared and not self.has_refused


_experience: BoundedDict[Experience] = BoundedDict()


def experience_of(view: str) -> Experience:
    return _experience.get(view) or Experience()


def learn(view: str, added: Additions, *, was_shared: bool) -> None:
    # Two threads may overwrite each other's lesson. The next response teaches it again.
    vary, has_shared, has_refused = known = experience_of(view)
    now = Experience(
        vary | added.vary, has_shared or was_shared, has_refused or bool(added.refusals)
    )
    if now != known:
        _experience.put(view, now)


def _forget(**kwargs: object) -> None:
    global _experience
    _experience = BoundedDict()


setting_changed.connect(_forget)
