"""URLs as people write them, and lists of them as people save them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.http import parse_cookie
from django.http.request import host_validation_re
from django.utils.encoding import iri_to_uri

from django_stampede.ops.warm.report import Result
from django_stampede.pages.config import MAX_URL
from django_stampede.pages.keys import normal_host, without_ignored
from django_stampede.pages.replay import environ_for
from django_stampede.pages.scope import scope_like

MAX_LIST_SIZE = 50 * 1024 * 1024


class BadSource(Exception):
    """A URL, list or sitemap cannot be used. The message says why."""


class Url(NamedTuple):
    scheme: str
    host: str
    path: str  # decoded
    query: str = ""
    script_name: str = ""  # the start of `path`, where the site is not at the root
    language: str = ""  # unless the run names its own
    is_counted: bool = False  # the statistics list it, so it may be gone since, and nobody erred

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}{'?' if self.query else ''}{self.query}"

    def environ(self, language: str = "", meta: Mapping[str, str] | None = None) -> dict[str, Any]:
        inner, meta = self.path.removeprefix(self.script_name), meta or {}
        cookies = parse_cookie(meta.get("HTTP_COOKIE", ""))
        environ = environ_for(
            self.scheme, self.host, inner, self.query, language or self.language,
            script_name=self.script_name, cookies=cookies,
        )  # fmt: skip
        environ.update(meta)
        if getattr(settings, "ASGI_APPLICATION", None):
            scope = {"type": "http", "scheme": self.scheme, "path": self.path}
            environ["stampede.asgi"] = {"scope": scope_like(scope, environ)}
        return environ


def parse_url(text: str, base: Url | None) -> Url:
    text = text.partition("#")[0].strip()
    if len(text) > 4 * MAX_URL:
        raise BadSource(f"{text[:60]!r}... is too long to be cached")
    try:
        parts = urlsplit(text)
        host = normal_host(parts.scheme, parts.netloc.encode("idna").decode())
        parts.port  # noqa: B018 - raises for a bad one
    except ValueError as error:
        raise BadSource(f"{text!r} is not a URL: {error}") from None
    scheme, path = parts.scheme, unquote(parts.path) or "/"
    if not (scheme or host) and text.startswith("/"):
        if base is None:
            raise BadSource(
                f"{text!r} has no host or scheme, and a page is cached for one of each. "
                "Write the whole URL, or pass --base-url https://your.site"
            )
        scheme, host = base.scheme, base.host
    elif scheme not in ("http", "https") or not host_validation_re.match(host):
        raise BadSource(f"{text!r} is not a URL: it must start with http://, https:// or /")
    elif base and host == base.host:
        scheme = base.scheme  # behind a proxy, a sitemap often says http for an https site
    mount = ((base and base.path.rstrip("/")) or settings.FORCE_SCRIPT_NAME or "").rstrip("/")
    query = without_ignored(iri_to_uri(parts.query))
    return Url(scheme, host, path, query, mount if path.startswith(f"{mount}/") else "")


def read_list(file: IO[Any], name: str) -> str:
    content = file.read(MAX_LIST_SIZE + 1)
    if len(content) > MAX_LIST_SIZE:
        raise BadSource(f"{name} is larger than {MAX_LIST_SIZE // 2**20} MB. Split it.")
    try:
        text: str = content if isinstance(content, str) else content.decode("utf-8")
    except UnicodeDecodeError as error:
        raise BadSource(f"{name} is not UTF-8 ({error}). Save it as UTF-8.") from None
    return text


def urls_in_list(
    entries: Iterable[tuple[int, str]], name: str, base: Url | None
) -> Iterator[Url | Result]:
    """`entries` have their line numbers."""
    is_empty = True
    for number, line in entries:
        is_empty = False
        try:
            yield parse_url(line, base)
        except BadSource as problem:
            yield Result(f"{name}, line {number}", "failed", str(problem))
    if is_empty:
        yield Result(name, "warning", "it lists no URLs")
