"""Reading `--urls-file`: a URL on each line, or a spreadsheet's export with one column of URLs."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from django_stampede.ops.warm.report import WarmResult
from django_stampede.ops.warm.urls import BadSource, Url, parse_url

MAX_LIST_SIZE = 50 * 1024 * 1024
_DELIMITERS = "\t;,"
_SAMPLE_LINES = 50  # how many lines decide whether the file is a table
_URL = re.compile(r"\s*(https?://|/)", re.IGNORECASE)
# Two or more figures at the end of a line, such as ",12,3.5%". A comma or a semicolon alone does
# not make a table, because a URL can contain either.
_FIGURES = re.compile(r"(?:[,;] *-?[\d.]+ ?%?){2,}$")


class NumberedLine(NamedTuple):
    number: int
    text: str


class _UrlColumn(NamedTuple):
    """Where a table has its URLs."""

    delimiter: str
    position: int
    first_line: int  # the number of the first line below any heading


def urls_in_file(path: str, base: Url | None) -> Iterator[Url | WarmResult]:
    """The URLs in a file, or in standard input for "-". A bad line gives a failed result.

    A file that cannot be used at all raises `BadSource` at once, before anything is warmed.
    """
    name = "standard input" if path == "-" else str(path)
    text = _read(path, name)
    sample = list(islice(lines_of(text), _SAMPLE_LINES))
    column = _find_column(sample, name)
    lines = lines_of(text) if column is None else _cells_in(column, text)
    return _parse_lines(lines, name, base)


def lines_of(text: str) -> Iterator[NumberedLine]:
    """The lines that are neither blank nor comments."""
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        # Any line can start with a byte order mark, if several files were joined with cat.
        line = line.removeprefix("\ufeff").rstrip("\n")
        if line.strip() and not line.lstrip().startswith("#"):
            yield NumberedLine(number, line)


def _read(path: str, name: str) -> str:
    content: str | bytes
    try:
        if path == "-":
            content = getattr(sys.stdin, "buffer", sys.stdin).read(MAX_LIST_SIZE + 1)
        else:
            with open(path, "rb") as file:
                content = file.read(MAX_LIST_SIZE + 1)
    except OSError as error:
        raise BadSource(f"Cannot read {name}: {error.strerror}.") from None
    if len(content) > MAX_LIST_SIZE:
        raise BadSource(f"{name} is larger than {MAX_LIST_SIZE // 2**20} MB. Split it.")
    try:
        return content if isinstance(content, str) else content.decode("utf-8")
    except UnicodeDecodeError as error:
        raise BadSource(f"{name} is not UTF-8 ({error}). Save it as UTF-8.") from None


def _parse_lines(
    lines: Iterable[NumberedLine], name: str, base: Url | None
) -> Iterator[Url | WarmResult]:
    is_empty = True
    for line in lines:
        is_empty = False
        try:
            yield parse_url(line.text, base)
        except BadSource as problem:
            yield WarmResult(f"{name}, line {line.number}", "failed", str(problem))
    if is_empty:
        yield WarmResult(name, "warning", "it lists no URLs")


def _find_column(sample: list[NumberedLine], name: str) -> _UrlColumn | None:
    """Judge from a file's first lines where its URLs are. None means that it is a plain list."""
    if not sample:
        return None
    has_tabs = any("\t" in line.text.partition("#")[0].strip() for line in sample)
    if _URL.match(sample[0].text) and not has_tabs:
        if all(_FIGURES.search(line.text) and "%" in line.text[-12:] for line in sample):
            raise BadSource(
                f"{name} looks like a table with no heading. Add a row that names its columns."
            )
        return None
    for delimiter in _DELIMITERS:
        column = _column_among_several(sample, delimiter, name)
        if column is not None:
            return column
    return _only_column(sample)


def _column_among_several(
    sample: list[NumberedLine], delimiter: str, name: str
) -> _UrlColumn | None:
    """The column of URLs, if `delimiter` splits the first row that has a URL into several."""
    widths_above: set[int] = set()
    for line in sample:
        cells = _split(line.text, delimiter)
        positions = [position for position, cell in enumerate(cells) if _URL.match(cell)]
        if not positions:
            widths_above.add(len(cells))
            continue
        # A line above is a heading only if it has as many cells as this row. Without a heading,
        # a line that starts with a URL may be a single URL that contains a comma or a semicolon.
        has_heading = len(cells) in widths_above
        may_be_one_url = not has_heading and _URL.match(line.text) and delimiter != "\t"
        if len(cells) == 1 or may_be_one_url:
            return None
        if len(positions) > 1:
            raise BadSource(f"{name}, line {line.number}, has several columns of URLs. Keep one.")
        return _UrlColumn(delimiter, positions[0], line.number)
    return None


def _only_column(sample: list[NumberedLine]) -> _UrlColumn | None:
    """The column of a table that has only one, which may be quoted or have a heading."""
    for line in sample:
        if _URL.match(line.text.strip().lstrip('"')):
            return _UrlColumn("\t", 0, line.number)
        if "/" in line.text or "." in line.text:
            # More likely a mistyped URL than a heading. In a plain list, it will be reported.
            return None
    return None


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # csv refuses a cell of over 128 kB
        return [line]


def _cells_in(column: _UrlColumn, text: str) -> Iterator[NumberedLine]:
    for line in lines_of(text):
        if line.number < column.first_line:
            continue
        cells = _split(line.text, column.delimiter)
        if not any(cell.strip() for cell in cells):
            continue
        # A row that is too short is passed on whole, so that an error can quote it.
        cell = cells[column.position] if column.position < len(cells) else line.text
        yield NumberedLine(line.number, cell)
