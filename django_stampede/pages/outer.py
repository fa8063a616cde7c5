"""What outer middleware and decorators add to a response after the cache has handed it over."""

from typing import NamedTuple

from django.conf import settings
from django.core.signals import setting_changed
from django.http import HttpResponseBase

from django_stampede.conf.pages import site_settings
from django_stampede.hooks.request import EVERY, meta_name
from django_stampede.pages.headers import cookies_set, names_in
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.identity import MESSAGES_COOKIE
from django_stampede.visitor.inputs import Inputs

# Stock middleware adds these for inputs that the key or another rule covers.
_COVERED_VARY = frozenset({"cookie", "accept-language", "accept-encoding", "origin"})


class Additions(NamedTuple):
    """Those that bear on who may share the page."""

    vary: frozenset[str] = frozenset()
    directives: frozenset[str] = frozenset()  # "private" or "no-store"
    cookies: tuple[str, ...] = ()  # that the render read, or had a part in
    signs: tuple[str, ...] = ()  # those that they read, and that a hit would lack

    @property
    def refuses(self) -> bool:
        return bool(self.directives or self.cookies or self.signs or "*" in self.vary)


class HandedOver:
    """A response as the cache handed it over, to compare with the one that leaves."""

    def __init__(self, response: HttpResponseBase, inputs: Inputs) -> None:
        self._vary = names_in(response, "Vary")
        self._directives = names_in(response, "Cache-Control")
        self._cookies = set(response.cookies)
        self._cookies_read = {each.name for each in inputs if each.kind == "cookie"}
        self._texts = {value for value in vars(response).values() if value and type(value) is str}

    def additions(self, left: HttpResponseBase, *, was_told: bool) -> Additions:
        """`was_told`: an outer layer has read something that the render wrote on the request."""
        ignored = site_settings().ignore_headers
        vary = names_in(left, "Vary") - self._vary - _COVERED_VARY
        directives = names_in(left, "Cache-Control") - self._directives
        stock = settings.SESSION_COOKIE_NAME, settings.CSRF_COOKIE_NAME, MESSAGES_COOKIE
        cookies = []
        for name, value in cookies_set(left).items():
            was_read = not self._cookies_read.isdisjoint((name, EVERY))
            is_new = name not in stock and name not in self._cookies
            if is_new and (was_told or was_read or value in self._texts):
                cookies.append(name)
        return Additions(
            frozenset(name for name in vary if name == "*" or meta_name(name) not in ignored),
            directives & {"private", "no-store"},
            tuple(cookies),
        )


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
setting_changed.connect(lambda **kwargs: _experience.clear(), weak=False)


def experience_of(view: str) -> Experience:
    return _experience.get(view) or Experience()


def learn(view: str, added: Additions, *, was_shared: bool) -> None:
    # Two threads may overwrite each other's lesson. The next response teaches it again.
    known = experience_of(view)
    now = Experience(
        known.vary | (added.vary - {"*"}),
        known.has_shared or was_shared,
        known.has_refused or added.refuses,
    )
    if now != known:
        _experience.put(view, now)
