"""Reading `--urls-file`: a URL on each line, or a table with one column of URLs."""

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
_MAX_ROWS_ABOVE = 50  # a table's title and heading
_URL = re.compile(r"\s*(https?://|/)", re.IGNORECASE)


class NumberedLine(NamedTuple):
    number: int
    text: str
    problem: str = ""  # why a table's row gives no text


class _Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]
    problem: str = ""


def urls_in_file(path: str, base: Url | None) -> Iterator[Url | WarmResult]:
    """The URLs in a file, or in standard input for "-". A bad line gives a failed result.

    A file that cannot be used at all raises `BadSource` at once, before anything is warmed.
    """
    name = "standard input" if path == "-" else str(path)
    text = _read(path, name)
    first = next(lines_of(text), None)
    # A URL may contain a comma or a semicolon, so the lines of a plain list are never split.
    is_list = first is None or (_URL.match(first.text) and "\t" not in first.text.strip())
    return _parse_lines(lines_of(text) if is_list else _column_of_urls(text, name), name, base)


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
        text = content if isinstance(content, str) else content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadSource(f"{name} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise BadSource(f"{name} is not UTF-8 text: it has a null byte. Save it as UTF-8.")
    return text


def _parse_lines(
    lines: Iterable[NumberedLine], name: str, base: Url | None
) -> Iterator[Url | WarmResult]:
    is_empty = True
    for line in lines:
        is_empty = False
        try:
            if line.problem:
                raise BadSource(line.problem)
            yield parse_url(line.text, base)
        except BadSource as problem:
            yield WarmResult(f"{name}, line {line.number}", "failed", str(problem))
    if is_empty:
        yield WarmResult(name, "warning", "it lists no URLs")


def _column_of_urls(text: str, name: str) -> Iterator[NumberedLine]:
    """The delimiter is the one that gives the first row with a URL as many cells as its heading."""
    for delimiter in _DELIMITERS:
        heading: list[str] = []
        for row in islice(_rows(text, delimiter), _MAX_ROWS_ABOVE):
            columns = [index for index, cell in enumerate(row.cells) if _URL.match(cell)]
            if not columns:
                heading = row.cells
                continue
            if len(row.cells) == 1 or len(heading or row.cells) != len(row.cells):
                break
            if len(columns) > 1:
                raise BadSource(
                    f"{name}, line {row.number}, has several columns of URLs. Keep one."
                )
            return _cells_from(row, columns[0], _rows(text, delimiter))
    return _only_column(text, name)


def _only_column(text: str, name: str) -> Iterator[NumberedLine]:
    """A list whose URLs are quoted, or stand under a heading."""
    heading = ""
    for row in islice(_rows(text, "\t"), _MAX_ROWS_ABOVE):
        cell = row.cells[0] if row.cells else ""
        if _URL.match(cell):
            if any(mark in heading and mark in cell for mark in _DELIMITERS):
                raise BadSource(f"{name}, line {row.number}, does not match the heading above it.")
            return _cells_from(row, 0, _rows(text, "\t"))
        if "/" in cell or "." in cell:
            break  # it is a mistyped URL, and must not be skipped as a heading
        heading = cell
    return lines_of(text)


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that are neither blank nor comments."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield _Row(number, [], f"it is not valid CSV: {error}")
            continue
        if any(map(str.strip, cells)) and not cells[0].startswith("#"):
            yield _Row(number, cells)


def _cells_from(first: _Row, column: int, rows: Iterable[_Row]) -> Iterator[NumberedLine]:
    """One column's cells, from the row `first` on."""
    width = len(first.cells)
    for number, cells, problem in rows:
        if number < first.number:
            continue
        if problem:
            yield NumberedLine(number, "", problem)
        elif column >= len(cells):
            yield NumberedLine(number, "", f"it has no column {column + 1}")
        elif any(map(str.strip, cells[width:])):  # a URL may have been cut at its comma
            problem = f"it has {len(cells)} cells, and the rows above have {width}"
            yield NumberedLine(number, "", problem)
        else:
            yield NumberedLine(number, cells[column])
