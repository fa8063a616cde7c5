"""A summary as lines for a terminal."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import itemgetter

from django_stampede.ops.explain.explanation import Explanation
from django_stampede.ops.explain.summary import CauseData, HoleData, PlaceData, Summary
from django_stampede.ops.warm.report import printable

WIDTH = 100
NAMES_SHOWN = 40
LINES_SHOWN_FOR_A_HOLE = 8
_TAG, _GLUE = re.compile(r"{% \w+ %}"), "\N{NO-BREAK SPACE}"
HEADINGS = {"stops": "NOT STORED", "limits": "NOT FOR ALL", "splits": "SPLIT", "note": "NOTE"}
_FRAGMENTS = (
    "Where those queries give many visitors the same, put {% cache_flexible %} around them."
)


def page_line(page: Explanation) -> str:
    remark = page.error or (f"detail={page.detail}" if page.detail else "")
    return printable(f"{page.verdict:15}{page.url}  {remark}".rstrip())


def summary_lines(summary: Summary) -> Iterator[str]:
    data, is_many = summary.as_data(), summary.verdicts.total() > 1
    for cause in data["causes"]:
        yield ""
        yield from _cause_lines(cause, is_many)
    if data["holes"]:
        yield ""
        yield "HOLES, which run on each hit" + (" (each where it queries most)" if is_many else "")
        for hole in data["holes"]:
            yield from map(printable, _hole_lines(hole))
        if data["holes"][0]["queries"]:
            yield from _wrapped(_FRAGMENTS, "  ")
    yield from _names("TAGS", data["tags"])
    effect = "whose writes outdate it" if summary.is_tracked else "read, but not tracked"
    yield from _names(f"TABLES {effect}", data["tables"])
    if is_many:
        counts = (f"{count} {verdict}" for verdict, count in summary.verdicts.most_common())
        yield ""
        yield f"{summary.verdicts.total()} pages: {', '.join(counts)}."


def _cause_lines(cause: CauseData, is_many: bool) -> Iterator[str]:
    yield from _wrapped(f"{HEADINGS[cause['effect']]}: {cause['summary']}", "", "  ")
    if is_many:
        such_as = "such as " if cause["pages"] > 1 else ""
        yield printable(f"  {_count(cause['pages'], 'page')}, {such_as}{cause['example']}")
    for mend, places in groupby(cause["places"], itemgetter("mend")):
        yield from _wrapped(mend, "  ")
        yield from (printable(f"    {line}") for line in _place_lines(places))
    yield from _wrapped(cause["mend"], "  ")


def _place_lines(places: Iterable[PlaceData]) -> Iterator[str]:
    """Those that differ only in their line number share one."""
    for (file, function, via), group in groupby(places, _all_but_the_line):
        lines = ", ".join(place["at"].rpartition(":")[2] for place in group)
        within = f" in {function}" if function else ""
        yield f"{file}:{lines}{within}" + (f", via {via}" if via else "")


def _all_but_the_line(place: PlaceData) -> tuple[str, str, str]:
    return place["at"].rpartition(":")[0], place["function"], place["via"]


def _hole_lines(hole: HoleData) -> Iterator[str]:
    facts = ["learned"] if hole["kind"] == "learned" else []
    if hole["times"] > 1:
        facts.append(f"{hole['times']} times")
    if hole["kind"] == "call":
        facts.append("from on_each_visit(), and not run here")
    elif hole["kind"] != "token":
        facts.append(_count(hole["queries"], "query", "queries"))
    if hole["fragment_queries"]:
        facts.append(f"and {hole['fragment_queries']} more until its fragments are stored")
    yield f"  {hole['at']}  {', '.join(facts)}".rstrip()
    for line, count in islice(hole["queries_by_line"].items(), LINES_SHOWN_FOR_A_HOLE):
        yield f"    {count:4} at {line}"


def _names(title: str, names: Mapping[str, int]) -> Iterator[str]:
    if names:
        more = f", and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        yield from ("", title, *_wrapped(", ".join(islice(names, NAMES_SHOWN)) + more, "  "))


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or f'{one}s'}"


def _wrapped(text: str, first: str, rest: str | None = None) -> list[str]:
    whole_tags = _TAG.sub(lambda tag: tag[0].replace(" ", _GLUE), printable(text))
    lines = textwrap.wrap(
        whole_tags,
        WIDTH,
        initial_indent=first,
        subsequent_indent=first if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_GLUE, " ") for line in lines]
