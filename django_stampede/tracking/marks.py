"""Marks: names in the ledger for parts of a table, so that a write concerns only some readers.

A write stamps its table and its marks. A query has the marks of each write that could change it.

| Mark     | Stamped by                               | A query has it if                          |
|----------|------------------------------------------|--------------------------------------------|
| `#n`     | An UPDATE of a row by its primary key    | It returned that row, or asked for it      |
| `.c`     | Such an UPDATE that sets the column      | The column decides more than a row's value |
| `^`      | One that sets them all, in place of `.c` | It has a `.c`, and `.c=n` is not enough    |
| `+`      | A plain INSERT                           | Any new row could change it                |
| `.c=n`   | `+` or `^`, for each foreign key         | It asked only for rows with that key       |
|          | `^`, for each label, such as a slug      |                                            |
| `&d`     | `+` or `^`                               | Never, but with a `.c=n` it has `@d`       |
| `!`      | Any other write                          | Always                                     |

`n` is a key's hash modulo `BUCKETS`, so the schema bounds the ledger, however many rows there are.
`d` is a digest of which columns get a `.c=n`. Two releases may differ in that during a deploy, so
for a query with `@d`, a `&` with another digest counts as `!`.
"""

import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.db.models import CharField, Field, ForeignKey, IntegerField, UUIDField

from django_stampede.core.database import Write
from django_stampede.core.ledger import HAS_MARKS, MARK_SEPARATOR, UNMARKED
from django_stampede.core.tables_read import TablesRead
from django_stampede.runtime.primitives import ForkSafeLock

BUCKETS = 1024
# For one table, in one transaction or query. With more, the table as a whole is cheaper.
MAX_MARKS = 100
INSERTED = "+"
SAVED = "^"
WRITERS_MODEL = "&"
READERS_MODEL = "@"
WHOLE_TABLE = "*"  # a query's only mark where it is not known which writes could change it
DECLARED = "?"  # the only mark of a write that `tables_changed` told of

# By table.
Marks = Mapping[str, Collection[str]]
_CONVERSIONS = "get_prep_value", "get_db_prep_value", "get_db_prep_save", "pre_save"


def _is_converted_by_django(field: "Field[Any, Any]") -> bool:
    methods = (getattr(type(field), name) for name in _CONVERSIONS)
    return all(method.__module__.startswith("django.") for method in methods)


@lru_cache(maxsize=4096)
def is_label(field: "Field[Any, Any]") -> bool:
    """Whether it is a text that rows are looked up by."""
    if not isinstance(field, CharField) or field.primary_key:
        return False
    is_indexed = field.unique or getattr(field, "db_index", False)
    is_varchar = type(field).db_type.__module__.startswith("django.")
    return is_indexed and is_varchar and _is_converted_by_django(field)


def labels_in(values: Iterable[Any]) -> set[int] | None:
    """A hash of each. None if one is no plain text."""
    texts = [value for value in values if value is not None]
    if any(type(text) is not str for text in texts):
        return None
    # PostgreSQL silently drops the spaces at the end that do not fit the column.
    return {zlib.crc32(text.rstrip(" ").encode(errors="replace")) for text in texts}


@lru_cache(maxsize=4096)
def key_type(field: "Field[Any, Any]") -> type | None:
    """`int` or `UUID`. None for any other, as a database may take unlike texts for equal."""
    if not _is_converted_by_django(field):
        return None
    if isinstance(field, ForeignKey):
        return key_type(field.target_field)
    if isinstance(field, IntegerField):
        return int
    return UUID if isinstance(field, UUIDField) else None


def keys_in(values: Iterable[Any], kind: type | None) -> set[int] | None:
    """Each as a number, in whichever form a driver or a caller has it. None if one is no key."""
    keys = set()
    for value in values:
        if value is None:
            continue
        if kind is int and isinstance(value, int):
            keys.add(int(value))
        elif kind is UUID and isinstance(value, UUID | str):
            try:
                keys.add(UUID(str(value)).int)
            except ValueError:
                return None
        else:
            return None
    return keys


def _bucket(key: int) -> int:
    # A UUID's last bits may be the same for all that one host makes.
    return (key if key < 2**64 else zlib.crc32(key.to_bytes(32))) % BUCKETS


def row_marks(keys: Iterable[int]) -> set[str]:
    return {f"#{_bucket(key)}" for key in keys}


def column_mark(column: str) -> str:
    return f".{column}"


def value_marks(column: str, keys: Iterable[int]) -> set[str]:
    return {f".{column}={_bucket(key)}" for key in keys}


def declared_name(table: str) -> str:
    """Stamped like a table by `tables_changed`, whose change no query need show."""
    return f"{table} (declared)"


def names_to_stamp(writes: Iterable[Write], tables: Collection[str]) -> set[str]:
    """The ledger's names for the marks of these tables. One with an unmarked write gets none."""
    marks: dict[str, set[str]] = defaultdict(set)
    for write in writes:
        if write.table in tables:
            marks[write.table].update(write.marks or [UNMARKED])
    return {
        f"{table}{MARK_SEPARATOR}{mark}"
        for table, each in marks.items()
        if len(each) <= MAX_MARKS and each.isdisjoint((UNMARKED, DECLARED))
        for mark in (HAS_MARKS, *each)
    }


def describe(table: str, mark: str) -> str:
    """The write that stamps a mark, in words."""
    column, has_key, _ = mark[1:].partition("=")
    if mark == INSERTED:
        return f"an INSERT into {table}"
    if mark == SAVED:
        return f"an UPDATE of a whole row of {table}, as by save()"
    if mark[0] == "#":
        return f"an UPDATE of a row of {table} that it read"
    if mark[0] == "." and has_key:
        return f"a new or saved row of {table} with a {column} that it asked for"
    if mark[0] == ".":
        return f"an UPDATE of {table}.{column}"
    if mark == UNMARKED:
        return f"a write to any rows of {table}, such as a DELETE"
    return f"a write to {table}"


def pack_marks(marks: Marks) -> bytes:
    listed = {table: sorted(marks[table]) for table in sorted(marks)}
    return zlib.compress(json.dumps(listed, separators=(",", ":")).encode(), 1)


def marks_of(tables_read: TablesRead) -> Marks:
    return _unpack_marks(tables_read.marks) if tables_read.marks else {}


@lru_cache(maxsize=1024)
def _unpack_marks(packed: bytes) -> Marks:
    listed = json.loads(zlib.decompress(packed))
    return {sys.intern(table): tuple(map(sys.intern, each)) for table, each in listed.items()}


class MarkStamps:
    """The stamps of one ledger's marks.

    There are too many to copy for each write, so a mirror's snapshots share them. A snapshot may
    therefore see a later stamp than its own, which can only make an entry suspect sooner.
    """

    def __init__(self) -> None:
        self._by_table: dict[str, dict[str, int]] = {}
        self._by_writers_model: dict[str, dict[str, int]] = {}  # by table, and then by digest
        self._lock = ForkSafeLock()

    def take_from(self, written: Mapping[str, int]) -> dict[str, int]:
        """Keep the marks in a reply from the ledger, and return the rest: the tables."""
        tables = {}
        with self._lock.current:
            for name, stamp in written.items():
                table, _, mark = name.partition(MARK_SEPARATOR)
                if not mark:
                    tables[table] = stamp
                    if written.get(f"{table}{MARK_SEPARATOR}{HAS_MARKS}") == stamp:
                        continue
                if mark.startswith(WRITERS_MODEL):
                    # Replaced as a whole, as other threads go through it with no lock.
                    known = self._by_writers_model.get(table, {})
                    latest = max(stamp, known.get(mark[1:], 0))
                    self._by_writers_model[table] = {**known, mark[1:]: latest}
                    continue
                stamps = self._by_table.setdefault(table, {})
                mark = mark or UNMARKED
                stamps[mark] = max(stamp, stamps.get(mark, 0))
        return tables

    def latest(self, table: str, marks: Collection[str]) -> tuple[int, str]:
        """Of these marks and `!`, the one that was stamped last, after its stamp."""
        stamps = self._by_table.get(table, {})
        found = [(stamps[mark], mark) for mark in (UNMARKED, *marks) if mark in stamps]
        for own in (mark[1:] for mark in marks if mark[0] == READERS_MODEL):
            writers = self._by_writers_model.get(table, {})
            found += [(stamp, UNMARKED) for digest, stamp in writers.items() if digest != own]
        return max(found, default=(0, UNMARKED))
