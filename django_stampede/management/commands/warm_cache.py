"""`manage.py warm_cache`. The work is done by `ops.warm`."""

import inspect
import itertools
import json
import math
import signal
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from tqdm import tqdm

from django_stampede import conf
from django_stampede.core.options import UNSET
from django_stampede.hooks import private
from django_stampede.management.output import write
from django_stampede.ops.warm.keys import key_tasks
from django_stampede.ops.warm.pages import page_tasks
from django_stampede.ops.warm.registry import Warmer, discover
from django_stampede.ops.warm.report import WarmReport, WarmResult, printable
from django_stampede.ops.warm.runner import Task, WarmRun, run_tasks
from django_stampede.ops.warm.sources import add_url_arguments, read_url_sources
from django_stampede.ops.warm.urls import BadSource

MAX_CONCURRENCY = 256
EXIT_INTERRUPTED = 130  # what a shell reports after Ctrl-C
_NO_WARMERS = "There are no warmers. Write one with @warmer in an app's warmers.py."


class Command(BaseCommand):
    help = "Fill the cache from warmers and URLs, and spread out when the entries expire."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add(
            "names", nargs="*", metavar="name", help="Warmers to run. With no name or URL, all run."
        )
        add_url_arguments(parser)
        add(
            "--jitter",
            help="Random extra lifetime: seconds, or a share such as 10%% (the default).",
        )
        add("--concurrency", type=int, default=4, help="How many run at once. Default: 4.")
        add("--rate", type=float, metavar="PER_SECOND", help="How many may start each second.")
        add("--force", action="store_true", help="Rebuild fresh entries too.")
        add("--dry-run", action="store_true", help="List what would be warmed, and run nothing.")
        add("--list", action="store_true", help="List the warmers.")
        add("--json", action="store_true", help="Print the summary as one JSON object.")

    def handle(self, *args: Any, **options: Any) -> None:
        warmers = discover()
        if options["list"]:
            self._list(warmers, options["json"])
            return
        run = _parse_run(options)
        try:
            tasks = _tasks(options, warmers, run)
        except BadSource as problem:
            raise CommandError(printable(str(problem))) from None
        report = self._run(tasks, run, options["verbosity"], options["json"])
        if options["json"]:
            write(self.stdout, json.dumps(report.as_data()))
        elif options["verbosity"] or report.counts["failed"] or report.interrupted:
            write(self.stdout if options["verbosity"] else self.stderr, "\n".join(report.lines()))
        if report.interrupted:
            raise CommandError("Interrupted.", returncode=EXIT_INTERRUPTED)
        failed = report.counts["failed"]
        if failed:
            raise CommandError(f"{failed} failed.", returncode=1)

    def _run(
        self, tasks: Iterable[Task | WarmResult], run: WarmRun, verbosity: int, as_json: bool
    ) -> WarmReport:
        """Run the tasks, and show their progress as far as `verbosity` asks for it."""
        if as_json:
            verbosity = 0  # the JSON object must be all that is printed
        report = WarmReport(run.dry_run)
        terminal = private.raw_stream(self.stderr)
        hidden = not (verbosity and self.stderr.isatty())
        with tqdm(file=terminal, disable=hidden, leave=False, unit=" entries") as progress:

            def record(result: WarmResult) -> None:
                report.add(result)
                progress.update()
                if result.outcome == "warning":
                    progress.clear()
                    if not as_json:
                        write(self.stderr, printable(f"Warning: {result.target}: {result.reason}"))
                elif verbosity > 1 or (verbosity and result.outcome == "due"):
                    progress.clear()
                    write(self.stdout, f"{result.outcome:8}{printable(result.target)}")
                if verbosity > 2 and result.error:
                    lines = "".join(traceback.format_exception(result.error)).splitlines()
                    write(self.stdout, "\n".join(map(printable, lines)))

            try:
                with _sigterm_as_interrupt():
                    run_tasks(tasks, run, record)
            except KeyboardInterrupt:
                report.interrupted = True
        return report

    def _list(self, warmers: Mapping[str, Warmer], as_json: bool) -> None:
        rows = [
            {
                "name": warmer.name,
                "cache": warmer.cache,
                "ttl": str(warmer.ttl),
                "description": (inspect.getdoc(warmer.function) or "").partition("\n")[0],
            }
            for warmer in warmers.values()
        ]
        if as_json:
            write(self.stdout, json.dumps({"warmers": rows}))
            return
        for row in rows:
            line = "{name}  ttl={ttl}  cache={cache}  {description}".format_map(row)
            write(self.stdout, printable(line.rstrip()))
        if not rows:
            write(self.stdout, _NO_WARMERS)


def _parse_run(options: Mapping[str, Any]) -> WarmRun:
    jitter = options["jitter"]
    rate = options["rate"]
    try:
        conf.parse_jitter(jitter, "--jitter")
    except ValueError as error:
        raise CommandError(error) from None
    if not 1 <= options["concurrency"] <= MAX_CONCURRENCY:
        raise CommandError(f"--concurrency must be from 1 to {MAX_CONCURRENCY}.")
    if rate is not None and not 0 < rate < math.inf:
        raise CommandError("--rate must be above 0.")
    return WarmRun(
        force=options["force"],
        dry_run=options["dry_run"],
        jitter=UNSET if jitter is None else jitter,
        concurrency=options["concurrency"],
        rate=rate,
    )


def _tasks(
    options: Mapping[str, Any], warmers: Mapping[str, Warmer], run: WarmRun
) -> Iterator[Task | WarmResult]:
    for name in options["names"]:
        if name not in warmers:
            known = f"The warmers are: {', '.join(warmers)}." if warmers else _NO_WARMERS
            raise CommandError(
                f"No warmer is named {name!r}.{conf.suggest(name, tuple(warmers))} {known}"
            )
    sources = read_url_sources(options)
    names = list(dict.fromkeys(options["names"]))
    if not names and not sources.are_given:
        names = list(warmers)
    # Keys first: the pages are likely to be built from them.
    return itertools.chain(
        *(key_tasks(warmers[name], run) for name in names),
        page_tasks(sources.urls, sources.languages, sources.headers, run),
    )


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that a stopped run still releases its leases and reports."""
    # Only the main thread may set a signal handler.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
