"""`manage.py cache_stats`. The figures come from `ops.stats`."""

import json
from typing import Any

from django.core.cache import DEFAULT_CACHE_ALIAS, caches
from django.core.management.base import BaseCommand, CommandError, CommandParser

from django_stampede.conf.pages import site_settings
from django_stampede.core.counts import HOURS_KEPT
from django_stampede.locmem import LocMemStampedeCache
from django_stampede.management.output import write
from django_stampede.ops.stats.report import as_data, lines
from django_stampede.ops.stats.summary import StatsUnavailable, summarize
from django_stampede.ops.warm.report import printable


class Command(BaseCommand):
    help = "Show the hit rate, the time saved, and which views and tables cause the misses."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--cache", default=DEFAULT_CACHE_ALIAS, metavar="ALIAS", help="Default: default.")
        add(
            "--hours",
            type=int,
            default=HOURS_KEPT,
            help=f"How many hours to show before the current one. Default, and most: {HOURS_KEPT}.",
        )
        add("--top", type=int, default=10, help="How many views and tables to list. Default: 10.")
        add("--json", action="store_true", help="Print one JSON object.")

    def handle(self, *args: Any, **options: Any) -> None:
        alias = options["cache"]
        hours = options["hours"]
        top = options["top"]
        if not 0 <= hours <= HOURS_KEPT:
            raise CommandError(f"--hours must be from 0 to {HOURS_KEPT}. No more is kept.")
        if top < 1:
            raise CommandError("--top must be at least 1.")
        try:
            summary = summarize(alias, hours=hours, step_minutes=10 if hours < 4 else 60, top=top)
        except StatsUnavailable as problem:
            raise CommandError(printable(str(problem))) from None
        if not summary.counts.total and isinstance(caches[alias], LocMemStampedeCache):
            write(
                self.stderr,
                "LocMemStampedeCache keeps its statistics in each process, so this command cannot "
                "see the server's. The admin page can.",
            )
        release = site_settings().release_name
        if options["json"]:
            write(self.stdout, json.dumps({**as_data(summary), "release": release}))
        else:
            report = [*lines(summary), "", f"Release: {release or 'none'}"]
            write(self.stdout, "\n".join(map(printable, report)))
