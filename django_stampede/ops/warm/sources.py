"""The arguments through which a management command is given URLs, and their reading."""

import itertools
import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from django.utils import translation

from django_stampede.ops.warm.clients import parse_headers
from django_stampede.ops.warm.lists import entries_of
from django_stampede.ops.warm.popular import popular_urls
from django_stampede.ops.warm.report import Result
from django_stampede.ops.warm.sitemaps import urls_in_sitemap
from django_stampede.ops.warm.urls import BadSource, Url, parse_url, read_list, urls_in_list


class UrlSources(NamedTuple):
    """The pages that a command was given, and how to ask for each."""

    urls: Iterator[Url | Result]  # read as they are needed; a `Result` is a problem with a source
    are_given: bool
    languages: list[str]
    headers: dict[str, str]  # as META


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
    """`given` has a command's options, and `positional` more URLs. Raises `BadSource`."""
    languages = _listed(given["language"])
    for code in languages:
        try:
            translation.get_supported_language_variant(code)
        except LookupError:
            raise BadSource(f"--language {code!r} is not in the LANGUAGES setting.") from None
    base = parse_url(given["base_url"], None) if given["base_url"] else None
    headers = parse_headers(_listed(given["header"]))
    sources: list[Iterable[Url | Result]] = [
        [parse_url(url, base)] for url in (*positional, *_listed(given["url"]))
    ]
    if given["popular"] is not None:
        sources.append(popular_urls(given["popular"]))
    if given["urls_file"]:
        sources.append(_from_file(given["urls_file"], base))
    sources += [urls_in_sitemap(parse_url(path, base), base) for path in _listed(given["sitemap"])]
    return UrlSources(itertools.chain(*sources), bool(sources), languages, headers)


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value  # call_command() passes it as it is


def _from_file(path: str, base: Url | None) -> Iterator[Url | Result]:
    name = "standard input" if path == "-" else str(path)
    try:
        if path == "-":
            text = read_list(getattr(sys.stdin, "buffer", sys.stdin), name)
        else:
            with open(path, "rb") as file:
                text = read_list(file, name)
    except OSError as error:
        raise BadSource(f"Cannot read {name}: {error.strerror}.") from None
    return urls_in_list(entries_of(text, name), name, base)
