"""Reading the site's own sitemaps and feeds, in this process."""

import codecs
import gzip
import io
import logging
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse
from django.http import HttpResponseBase, QueryDict

from django_stampede.ops.warm.lists import lines_of
from django_stampede.ops.warm.pages import check_host, describe
from django_stampede.ops.warm.report import WarmResult
from django_stampede.ops.warm.urls import BadSource, Url, parse_url
from django_stampede.pages.replay import send_replay
from django_stampede.pages.visit import Replay, ReplayTarget
from django_stampede.visitor.watch import REPLAY

# The limits of the sitemap protocol, for one file.
MAX_URLS = 50_000
MAX_SIZE = 50 * 1024 * 1024
MAX_PAGES = 1000
_TOO_MANY = f"it has more than {MAX_URLS:,} URLs, the limit for a sitemap"
_GZIP = b"\x1f\x8b"
# For each root element, the path to the elements that name a page.
_LINKS = {
    "urlset": ["url", "loc"],
    "sitemapindex": ["sitemap", "loc"],
    "rss": ["channel", "item", "link"],
    "feed": ["entry", "link"],  # Atom
}


class _NotFound(BadSource):
    pass


def urls_in_sitemap(start: Url, base: Url | None) -> Iterator[Url | WarmResult]:
    waiting, seen = deque([start]), {start}
    previous: list[str] = []
    page = 0 if "p" in QueryDict(start.query) else 1
    while waiting:
        sitemap = waiting.popleft()
        try:
            is_index, locations = _parse(_fetch(sitemap, may_be_absent=page > 1))
        except BadSource as problem:
            if not (page > 1 and isinstance(problem, _NotFound)):
                yield WarmResult(f"sitemap {sitemap}", "failed", str(problem))
            continue
        if not locations and page < 2:
            yield WarmResult(f"sitemap {sitemap}", "warning", "it lists no URLs")
        if is_index:
            page = 0  # an index lists the pages itself
        elif 0 < page < MAX_PAGES and locations and locations != previous:
            # Django splits a long sitemap without saying so. The page after the last is a 404.
            page, previous = page + 1, locations
            waiting.append(start._replace(query=f"{start.query}&p={page}".lstrip("&")))
        for location in locations:
            try:
                url = parse_url(location, base or sitemap._replace(path="/"))
            except BadSource as problem:
                yield WarmResult(f"sitemap {sitemap}", "failed", str(problem))
                continue
            if not is_index:
                yield url
            elif url not in seen and len(seen) <= MAX_URLS:
                seen.add(url)
                waiting.append(url)


@contextmanager
def _expecting_404(replay: Replay) -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        is_ours = getattr(getattr(record, "request", None), REPLAY, None) is replay
        return not (is_ours and getattr(record, "status_code", None) == 404)

    logger = logging.getLogger("django.request")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _fetch(url: Url, *, may_be_absent: bool) -> bytes:
    check_host(url)
    # A replay for no page goes past the cache, which may hold an older sitemap.
    replay = Replay(ReplayTarget(page_key=""))
    with _expecting_404(replay) if may_be_absent else nullcontext():
        content = send_replay(url.environ(), replay, _body).value
    if content.startswith(_GZIP):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_SIZE + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise BadSource(f"its gzip is damaged: {error}") from None
    if len(content) > MAX_SIZE:
        raise BadSource("it is larger than 50 MB, the limit for a sitemap")
    return content


def _body(response: HttpResponseBase) -> bytes:
    if response.status_code != 200:
        raise (_NotFound if response.status_code == 404 else BadSource)(describe(response))
    content = bytearray()
    chunks: Any = response
    for chunk in chunks:
        content += chunk
        if len(content) > MAX_SIZE:
            break
    return bytes(content)


def _parse(content: bytes) -> tuple[bool, list[str]]:
    """Whether it is an index, and its locations."""
    content = content.removeprefix(codecs.BOM_UTF8).lstrip()
    if not content or content[:8].lower().startswith((b"http://", b"https://", b"/", b"#")):
        return False, _parse_text(content)
    return _parse_xml(content)


def _parse_text(content: bytes) -> list[str]:
    try:
        locations = [line.text for line in islice(lines_of(content.decode()), MAX_URLS + 1)]
    except UnicodeDecodeError as error:
        raise BadSource(f"it is not UTF-8: {error}") from None
    if len(locations) > MAX_URLS:
        raise BadSource(_TOO_MANY)
    return locations


def _parse_xml(content: bytes) -> tuple[bool, list[str]]:
    path: list[str] = []
    root, locations = "", []
    try:
        for event, element in iterparse(io.BytesIO(content), ("start", "end"), forbid_dtd=True):
            if event == "start":
                path.append(element.tag.rpartition("}")[2])
                root = path[0]
                if root not in _LINKS:
                    raise BadSource(f"it is not a sitemap or a feed: it starts with <{root}>")
                continue
            if path[1:] == _LINKS[root] and _names_a_page(element):
                locations.append(element.get("href") or element.text or "")
                if len(locations) > MAX_URLS:
                    raise BadSource(_TOO_MANY)
            path.pop()
            element.clear()
    except DefusedXmlException:
        raise BadSource("it has a DOCTYPE or entities, which are not expanded") from None
    except ParseError as error:
        raise BadSource(f"it is not well-formed XML: {error}") from None
    return root == "sitemapindex", locations


def _names_a_page(link: Element) -> bool:
    """An Atom link can also name an attachment, or the comments (RFC 4287, 4.2.7.2)."""
    return link.get("rel", "alternate") == "alternate"
