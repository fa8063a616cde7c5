"""The arguments that give the commands their URLs, and how each is read."""

import itertools
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from django.conf import settings
from django.utils import translation

from django_stampede.conf.pages import without_ignored
from django_stampede.core.counts import HOURS_KEPT, MAX_LABELS
from django_stampede.ops.stats.summary import (
    StatsUnavailable,
    counting_aliases,
    kept_hours,
    read_sheets,
)
from django_stampede.ops.warm.clients import parse_headers
from django_stampede.ops.warm.lists import urls_in_file
from django_stampede.ops.warm.pages import check_host
from django_stampede.ops.warm.report import WarmResult
from django_stampede.ops.warm.sitemaps import urls_in_sitemap
from django_stampede.ops.warm.urls import BadSource, Url, parse_url
from django_stampede.pages.popularity import Listing

# A full sheet of statistics is cut to its larger half, so only this many URLs are sure to be kept.
MAX_POPULAR = MAX_LABELS // 2


class UrlSources(NamedTuple):
    """The pages that a command was given, and how to ask for each."""

    # They are read as they are needed. A `WarmResult` is a problem with a source.
    urls: Iterator[Url | WarmResult]
    are_given: bool  # whether any argument named a source, even an empty one
    languages: list[str]
    headers: dict[str, str]  # named as in `request.META`

    def pages(self) -> Iterator[Url | WarmResult]:
        """Each URL once in each language."""
        seen: set[Url] = set()
        for url in self.urls:
            if isinstance(url, WarmResult):
                yield url
                continue
            for language in self.languages or [url.language]:
                page = url._replace(language=language, is_counted=False)
                if page not in seen:
                    seen.add(page)
                    yield page


def add_url_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", action="append", default=[], help="A page's URL or path. May be repeated.")
    add(
        "--urls-file",
        metavar="FILE",
        help="A file with a URL on each line, a CSV export, or - for stdin.",
    )
    add(
        "--sitemap",
        metavar="PATH",
        action="append",
        default=[],
        help="Where the site serves a sitemap, such as /sitemap.xml.",
    )
    add(
        "--popular",
        type=int,
        metavar="N",
        help="The N shared pages that visitors asked for most in the last day. Needs STATS.",
    )
    add(
        "--base-url",
        metavar="URL",
        help="The host for paths that have none, and the scheme for all URLs of that host.",
    )
    add(
        "--language",
        metavar="CODE",
        action="append",
        default=[],
        help="Ask for each page in this language. May be repeated.",
    )
    add(
        "--header",
        metavar="'NAME: VALUE'",
        action="append",
        default=[],
        help="Send this with each page's request. May be repeated.",
    )


def read_url_sources(given: Mapping[str, Any], positional: Iterable[str] = ()) -> UrlSources:
    """Read a command's options, `given`, and any `positional` URLs. Raises `BadSource`."""
    languages = as_list(given["language"])
    for code in languages:
        try:
            translation.get_supported_language_variant(code)
        except LookupError:
            raise BadSource(f"--language {code!r} is not in the LANGUAGES setting.") from None
    base = parse_url(given["base_url"], None) if given["base_url"] else None
    headers = parse_headers(as_list(given["header"]))
    sources: list[Iterable[Url | WarmResult]] = [
        [parse_url(url, base)] for url in (*positional, *as_list(given["url"]))
    ]
    if given["popular"] is not None:
        sources.append(_popular_urls(given["popular"]))
    if given["urls_file"]:
        sources.append(urls_in_file(given["urls_file"], base))
    sources += [urls_in_sitemap(parse_url(path, base), base) for path in as_list(given["sitemap"])]
    return UrlSources(itertools.chain(*sources), bool(sources), languages, headers)


def default_base_url(given: Mapping[str, Any], positional: Iterable[str]) -> str | None:
    """The base for bare paths: `--base-url`, the first whole URL's site, or an allowed host."""
    named = *positional, *as_list(given["url"]), *as_list(given["sitemap"])
    if given["base_url"] or not any(text.startswith("/") for text in named):
        return given["base_url"] or None
    for url in (parse_url(text, None) for text in named if not text.startswith("/")):
        with suppress(BadSource):
            check_host(url)
            return f"{url.scheme}://{url.host}"
    host = next((host.lstrip(".") for host in settings.ALLOWED_HOSTS if host != "*"), "localhost")
    return f"{'https' if settings.SECURE_SSL_REDIRECT else 'http'}://{host}"


def as_list(option: str | list[str]) -> list[str]:
    """The values of a repeatable option. `call_command(url="/a/")` passes a bare string."""
    return [option] if isinstance(option, str) else option


def _popular_urls(limit: int) -> list[Url | WarmResult]:
    """The pages that visitors asked for most, summed over every cache that has STATS on."""
    if not 1 <= limit <= MAX_POPULAR:
        raise BadSource(f"--popular must be from 1 to {MAX_POPULAR}.")
    aliases = counting_aliases()
    if not aliases:
        raise BadSource(
            '--popular needs statistics, which are off. Set STAMPEDE["STATS"] to True in the '
            "cache's settings. Until the site has run with that, use --sitemap or --urls-file."
        )
    requests: Counter[str] = Counter()
    try:
        for alias in aliases:
            for counts in read_sheets(alias, ["urls"], kept_hours()).values():
                requests.update(counts)
    except StatsUnavailable as problem:
        raise BadSource(str(problem)) from None
    if not requests:
        return [
            WarmResult("--popular", "warning", f"no shared page was counted in {HOURS_KEPT} hours")
        ]
    return [_counted_url(Listing.loads(text)) for text, _ in requests.most_common(limit)]


def _counted_url(listing: Listing) -> Url:
    scheme, host, script_name, path, query, language = listing
    # This release may ignore more parameters than the one that served it.
    return Url(scheme, host, path, without_ignored(query), script_name, language, is_counted=True)
