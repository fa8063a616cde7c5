"""Parsing the URL of a page to warm, and making the request for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.http import parse_cookie
from django.http.request import host_validation_re
from django.utils.encoding import iri_to_uri

from django_stampede.conf.pages import MAX_URL, without_ignored
from django_stampede.pages.keys import normal_host
from django_stampede.pages.replay import environ_for, scope_like


class BadSource(Exception):
    """A URL, list or sitemap cannot be used. The message says why."""


class Url(NamedTuple):
    """A page to ask for."""

    scheme: str
    host: str
    path: str  # decoded
    query: str = ""
    script_name: str = ""  # the start of `path`, where the site is not at the root
    language: str = ""  # `--language` overrides it
    # True if the URL comes from the statistics. Its page may since have been removed, which is
    # not a failure of the run.
    is_counted: bool = False

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}{'?' if self.query else ''}{self.query}"

    def environ(self, language: str = "", meta: Mapping[str, str] | None = None) -> dict[str, Any]:
        """The WSGI environ of an anonymous GET for this page, with `meta` added."""
        meta = meta or {}
        environ = environ_for(
            self.scheme,
            self.host,
            self.path.removeprefix(self.script_name),
            self.query,
            language or self.language,
            script_name=self.script_name,
            cookies=parse_cookie(meta.get("HTTP_COOKIE", "")),
        )
        environ.update(meta)
        if getattr(settings, "ASGI_APPLICATION", None):
            # On an ASGI site, middleware and views may read `request.scope`.
            scope = {"type": "http", "scheme": self.scheme, "path": self.path}
            environ["stampede.asgi"] = {"scope": scope_like(scope, environ)}
        return environ


def parse_url(text: str, base: Url | None) -> Url:
    """Parse a whole URL, or a path on the host of `base`. Raises `BadSource`."""
    text = text.partition("#")[0].strip()
    if len(text) > 4 * MAX_URL:
        raise BadSource(f"{text[:60]!r}... is too long to be cached")
    try:
        parts = urlsplit(text)
        host = normal_host(parts.scheme, parts.netloc.encode("idna").decode())
        parts.port  # noqa: B018 - reading it raises ValueError for a bad port
    except ValueError as error:
        raise BadSource(f"{text!r} is not a URL: {error}") from None
    scheme = parts.scheme
    path = unquote(parts.path) or "/"
    if not (scheme or host) and text.startswith("/"):
        if base is None:
            raise BadSource(
                f"{text!r} has no host or scheme, and a page is cached for one of each. "
                "Write the whole URL, or pass --base-url https://your.site"
            )
        scheme = base.scheme
        host = base.host
    elif scheme not in ("http", "https") or not host_validation_re.match(host):
        raise BadSource(f"{text!r} is not a URL: it must start with http://, https:// or /")
    elif base and host == base.host:
        # Behind a proxy, a sitemap often says http for an https site.
        scheme = base.scheme
    # A site that is not at the root of its host has this prefix before every path.
    mount = ((base and base.path.rstrip("/")) or settings.FORCE_SCRIPT_NAME or "").rstrip("/")
    query = without_ignored(iri_to_uri(parts.query))
    script_name = mount if path.startswith(f"{mount}/") else ""
    return Url(scheme, host, path, query, script_name)
