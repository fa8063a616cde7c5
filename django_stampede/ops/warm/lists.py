"""Finding the URLs in a text: one on each line, or one column of a spreadsheet's export."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from django_stampede.ops.warm.urls import BadSource

Entry = tuple[int, str]  # a line's number, and its URL
_DELIMITERS = "\t;,"
_LINES_LOOKED_AT = 50
_URL = re.compile(r"\s*(https?://|/)", re.IGNORECASE)
# A URL can hold a comma or a semicolon itself. A row's figures, such as "12,3.5%", tell more.
_FIGURES = re.compile(r"(?:[,;] *-?[\d.]+ ?%?){2,}$")


def lines_of(text: str) -> Iterator[Entry]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        # A BOM can start any line: lists get joined with cat.
        line = line.removeprefix("\ufeff").rstrip("\n")
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, line


def entries_of(text: str, name: str) -> Iterator[Entry]:
    start = list(islice(lines_of(text), _LINES_LOOKED_AT))
    if (table := _find_table(start, name)) is None:
        return lines_of(text)
    return _column(text, *table)


def _find_table(start: list[Entry], name: str) -> tuple[str, int, int] | None:
    """Its delimiter, its column of URLs, and the line on which its rows begin."""
    if not start:
        return None
    if _URL.match(start[0][1]) and not any(
        "\t" in line.partition("#")[0].strip() for _, line in start
    ):
        if all(_FIGURES.search(line) and "%" in line[-12:] for _, line in start):
            raise BadSource(
                f"{name} looks like a table with no heading. Add a row that names its columns."
            )
        return None
    for delimiter in _DELIMITERS:
        rows = [(number, _cells(line, delimiter)) for number, line in start]
        for at, (number, cells) in enumerate(rows):
            if not (columns := [n for n, cell in enumerate(cells) if _URL.match(cell)]):
                continue
            # A heading has as many cells as the first row. Any other line is a mistyped URL.
            has_heading = any(len(above) == len(cells) for _, above in rows[:at])
            if len(cells) > 1 and (
                has_heading or not _URL.match(start[at][1]) or delimiter == "\t"
            ):
                if len(columns) > 1:
                    raise BadSource(
                        f"{name}, line {number}, has several columns of URLs. Keep one."
                    )
                return delimiter, columns[0], number
            break
    # One column, perhaps quoted or under a heading.
    first = next((entry for entry in start if _URL.match(entry[1].strip().lstrip('"'))), None)
    above = [line for number, line in start if first and number < first[0]]
    if first is None or any(re.search(r"[/.]", line) for line in above):
        return None
    return "\t", 0, first[0]


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a cell of over 128 kB
        return [line]


def _column(text: str, delimiter: str, column: int, first: int) -> Iterator[Entry]:
    for number, line in lines_of(text):
        if number >= first and any(map(str.strip, cells := _cells(line, delimiter))):
            yield number, cells[column] if column < len(cells) else line
