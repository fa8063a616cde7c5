"""`manage.py verify_cache`. The work is done by `ops.verify`."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from tqdm import tqdm

from django_stampede.hooks import private
from django_stampede.management.output import write
from django_stampede.ops.sandbox import BadUser, login_of, user_named
from django_stampede.ops.verify.comparing import compare
from django_stampede.ops.verify.report import VerifyReport
from django_stampede.ops.verify.visitors import SimulatedVisitor
from django_stampede.ops.warm.pages import check_host
from django_stampede.ops.warm.report import WarmResult, printable
from django_stampede.ops.warm.sources import (
    add_url_arguments,
    as_list,
    default_base_url,
    read_url_sources,
)
from django_stampede.ops.warm.urls import BadSource, Url

EXIT_INTERRUPTED = 130


class Command(BaseCommand):
    help = (
        "Compare what the cache serves with uncached renders, for a guest and for named users. "
        "Views really run, several times each. Their database writes are rolled back, but not "
        "their mails, files or calls to other services."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("urls", nargs="*", metavar="URL", help="A page's URL or path.")
        add_url_arguments(parser)
        add(
            "--user",
            metavar="NAME",
            action="append",
            default=[],
            help="Also ask as this user. May be repeated.",
        )
        add("--json", action="store_true", help="Print one JSON object.")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            base_url = default_base_url(options, options["urls"])
            sources = read_url_sources({**options, "base_url": base_url}, options["urls"])
            visitors = [SimulatedVisitor("guest", None)]
            for name in dict.fromkeys(as_list(options["user"])):
                visitors.append(SimulatedVisitor(name, login_of(user_named(name))))
        except (BadSource, BadUser) as problem:
            raise CommandError(printable(str(problem))) from None
        if not sources.are_given:
            raise CommandError("Name the pages, as in: verify_cache / or --sitemap /sitemap.xml")

        report = VerifyReport(visitor.name for visitor in visitors)
        is_shown = options["verbosity"] and not options["json"] and self.stderr.isatty()
        terminal = private.raw_stream(self.stderr)
        try:
            pages = list(sources.pages())
            for page in tqdm(
                pages, file=terminal, disable=not is_shown, leave=False, unit=" pages"
            ):
                if isinstance(page, Url):
                    _verify(page, sources.headers, visitors, report)
                elif page.outcome == "warning":
                    write(self.stderr, printable(f"Warning: {page.target}: {page.reason}"))
                else:
                    report.add_failure(page.target, "", page.reason)
        except KeyboardInterrupt:
            report.interrupted = True
        self._finish(report, options)

    def _finish(self, report: VerifyReport, options: Mapping[str, Any]) -> None:
        differs = report.counts["differs"]
        failed = report.counts["failed"]
        if options["json"]:
            write(self.stdout, json.dumps(report.as_data()))
        elif options["verbosity"] or differs or failed:
            write(self.stdout, "\n".join(report.lines()))
        if report.interrupted:
            raise CommandError("Interrupted.", returncode=EXIT_INTERRUPTED)
        if differs or failed:
            raise CommandError(f"{differs} differed, and {failed} failed.")
        if not report.counts:
            raise CommandError("There was no page to compare.")


def _verify(
    url: Url, headers: Mapping[str, str], visitors: Sequence[SimulatedVisitor], report: VerifyReport
) -> None:
    name = f"{url} [{url.language}]" if url.language else str(url)
    try:
        check_host(url)
    except BadSource as problem:
        report.add_failure(name, "", str(problem))
        return
    for position, visitor in enumerate(visitors):
        try:
            comparison = compare(partial(visitor.ask, url.environ(url.language, headers)))
        except Exception as error:
            report.add_failure(name, visitor.name, WarmResult.of_error(name, error).reason)
            continue
        if comparison.uncached.status >= 500 and comparison.result != "differs":
            report.add_failure(name, visitor.name, f"HTTP {comparison.uncached.status}")
        else:
            report.add(name, position, comparison)
