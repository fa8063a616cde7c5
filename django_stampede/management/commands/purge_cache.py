"""`manage.py purge_cache`. The work is done by `ops.purge`."""

from typing import Any

from django.core.cache import caches
from django.core.exceptions import ValidationError
from django.core.management.base import BaseCommand, CommandError, CommandParser

from django_stampede.locmem import LocMemStampedeCache
from django_stampede.management.output import write
from django_stampede.ops import purge
from django_stampede.ops.warm.report import printable
from django_stampede.ops.warm.sources import as_list

EXIT_BAD_INPUT = 2


class Command(BaseCommand):
    help = "Remove pages, tagged entries or keys from the cache, or mark them stale."

    def add_arguments(self, parser: CommandParser) -> None:
        repeatable = {
            "--url": "A page, in all its variants. A path alone means every host, and "
            "'/blog/*' every path that starts so.",
            "--tag": "Every value, fragment and page with this tag.",
            "--key": "A value's key, as your code writes it.",
        }
        for flag, text in repeatable.items():
            parser.add_argument(flag, action="append", default=[], help=f"{text} May be repeated.")
        parser.add_argument("--pages", action="store_true", help="All pages and fragments.")
        parser.add_argument(
            "--soft",
            action="store_true",
            help="Mark them stale, so that they are served while they are refreshed.",
        )
        parser.add_argument(
            "--cache",
            metavar="ALIAS",
            help='The cache. Without it, URLs go to STAMPEDE_PAGES["CACHE"], keys to "default", '
            "and tags and --pages to all.",
        )

    def handle(self, *args: str, **options: Any) -> None:
        try:
            steps = purge.plan(
                urls=as_list(options["url"]),
                tags=as_list(options["tag"]),
                keys=as_list(options["key"]),
                pages=options["pages"],
                soft=options["soft"],
                cache=options["cache"],
            )
        except ValidationError as error:
            lines = "Nothing was purged.", *map(printable, error.messages)
            raise CommandError("\n".join(lines), returncode=EXIT_BAD_INPUT) from error
        for alias in sorted({step.alias for step in steps}):
            if isinstance(caches[alias], LocMemStampedeCache):
                write(
                    self.stderr, f"The cache {alias!r} is in memory: other processes keep theirs."
                )
        try:
            for result in purge.run(steps):
                if options["verbosity"]:
                    write(self.stdout, result.sentence)
        except purge.PurgeFailed as error:
            raise CommandError(printable(str(error))) from error
