import json
from collections.abc import Iterator, Mapping
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from django_stampede.management.output import write
from django_stampede.ops.explain.explanation import Explanation
from django_stampede.ops.explain.pages import explain
from django_stampede.ops.explain.summary import Summary, page_data
from django_stampede.ops.explain.text import page_line, summary_lines
from django_stampede.ops.sandbox import BadUser, login_of, user_named
from django_stampede.ops.warm.pages import check_host
from django_stampede.ops.warm.report import WarmResult, printable
from django_stampede.ops.warm.sources import (
    UrlSources,
    add_url_arguments,
    default_base_url,
    read_url_sources,
)
from django_stampede.ops.warm.urls import BadSource, Url

INTERRUPTED = 130


class Command(BaseCommand):
    help = "Render pages without storing them, and list all that keeps them from being shared."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("urls", nargs="*", metavar="URL", help="A page's URL or path.")
        add_url_arguments(parser)
        parser.add_argument("--user", metavar="NAME", help="Ask as this user, not as a guest.")
        parser.add_argument("--json", action="store_true", help="Print one JSON object.")

    def handle(self, *args: Any, **given: Any) -> None:
        try:
            base_url = default_base_url(given, given["urls"])
            sources = read_url_sources({**given, "base_url": base_url}, given["urls"])
            login = None if given["user"] is None else login_of(user_named(given["user"]))
        except (BadSource, BadUser) as problem:
            raise CommandError(printable(str(problem))) from None
        if not sources.are_given:
            raise CommandError("Name the pages, as in: explain_cache / or --sitemap /sitemap.xml")
        summary, pages, is_interrupted = Summary(), [], False
        try:
            for page in self._explanations(sources, login):
                summary.add(page)
                if given["json"]:
                    pages.append(page_data(page))
                elif given["verbosity"] or page.error:
                    write(self.stdout, page_line(page))
        except KeyboardInterrupt:
            is_interrupted = True
        if given["json"]:
            write(self.stdout, json.dumps({"pages": pages, **summary.as_data()}))
        elif text := "\n".join(summary_lines(summary)):
            write(self.stdout, text if given["verbosity"] else text.lstrip())
        if is_interrupted:
            raise CommandError("Interrupted.", returncode=INTERRUPTED)
        if failed := summary.verdicts["failed"]:
            raise CommandError(f"{failed} failed.", returncode=1)

    def _explanations(
        self, sources: UrlSources, login: dict[str, str] | None
    ) -> Iterator[Explanation]:
        for url in sources.pages():
            if isinstance(url, WarmResult) and url.outcome == "warning":
                write(self.stderr, printable(f"Warning: {url.target}: {url.reason}"))
            elif isinstance(url, WarmResult):
                yield Explanation(url.target, error=url.reason)
            else:
                yield _explain(url, sources.headers, login)


def _explain(url: Url, headers: Mapping[str, str], login: dict[str, str] | None) -> Explanation:
    name = f"{url} [{url.language}]" if url.language else str(url)
    try:
        check_host(url)
    except BadSource as problem:
        return Explanation(name, error=str(problem))
    return explain(name, url.environ(url.language, headers), login)
