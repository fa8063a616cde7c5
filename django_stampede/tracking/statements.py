"""What an SQL statement reads and writes, told from its words. In doubt it says more."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from django_stampede.core.database import Write
from django_stampede.tracking.schema import EVERYTHING, current_schema, plain_name

# Longer ones seldom come twice, and would fill the memory.
LONGEST_REMEMBERED = 16_000


class Control(Enum):
    """What a statement does to its transaction."""

    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()
    RELEASE = auto()
    ROLLBACK_TO = auto()


class Statement(NamedTuple):
    """The effects of one statement."""

    reads: frozenset[str] = frozenset()
    writes: frozenset[Write] = frozenset()
    control: Control | None = None
    savepoint: str = ""


UNKNOWN = Statement(writes=frozenset({Write(EVERYTHING)}))

_NAME = r'(?:"[^"]+"|`[^`]+`)'
_TABLE = rf"({_NAME}(?:\.{_NAME})*)"
_OPAQUE = re.compile(rf"({_NAME})|'[^']*'|--[^\n]*|/\*(?!M?!).*?(?:\*/|\Z)", re.DOTALL)
# The ORM's forms. Whoever wrote one, it changes no table but the first.
_INSERT = re.compile(rf"INSERT (?:OR IGNORE |IGNORE )?INTO {_TABLE} (?:\(|DEFAULT |VALUES )")
_UPDATE = re.compile(rf"UPDATE {_TABLE} SET ")
_DELETE = re.compile(rf"DELETE FROM {_TABLE}(?: WHERE |$)")
_ASSIGNED = re.compile(rf"\s*({_NAME}) = ")
_PUNCTUATION = re.compile(rf"{_NAME}|[(),]| WHERE ")
_FIRST_WORD = re.compile(r"[\s(]*(\w*)")
_WRITE_WORD = re.compile(
    r'(?<!FOR )(?<!KEY )(?<!["`])\b(?:INSERT|UPDATE|DELETE|MERGE|REPLACE)\b(?!\()', re.IGNORECASE
)
_READS = {"SELECT", "VALUES", "TABLE", "DECLARE"}
_READS_OR_WRITES = {"WITH", "EXPLAIN", "ANALYZE", "SET"}  # MariaDB has SET STATEMENT ... FOR
_WRITES = {"INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE"}
_HARMLESS = {
    "CHECKPOINT", "CLOSE", "DEALLOCATE", "DESC", "DESCRIBE", "DISCARD", "FETCH", "LISTEN", "LOCK",
    "MOVE", "NOTIFY", "PRAGMA", "RESET", "SHOW", "UNLISTEN", "UNLOCK", "USE", "VACUUM",
}  # fmt: skip
# Any other word after BEGIN starts a block of code.
_MODES = "WORK|TRANSACTION|DEFERRED|IMMEDIATE|EXCLUSIVE|ISOLATION|READ|(?:NOT )?DEFERRABLE"
_CONTROLS = [
    (control, re.compile(pattern.replace(" ", r"\s+"), re.IGNORECASE))
    for control, pattern in {
        Control.SAVEPOINT: r"SAVEPOINT (\S+)",
        Control.RELEASE: r"RELEASE (?:SAVEPOINT )?(\S+)",
        Control.ROLLBACK_TO: r"ROLLBACK (?:WORK |TRANSACTION )?TO (?:SAVEPOINT )?(\S+)",
        Control.BEGIN: rf"(?:BEGIN(?= (?:{_MODES})\b|$)|START TRANSACTION)\b().*",
        Control.COMMIT: r"(?:COMMIT|END)(?: WORK| TRANSACTION)?()",
        Control.ROLLBACK: r"(?:ROLLBACK|ABORT)(?: WORK| TRANSACTION)?()",
    }.items()
]


def classify(sql: str) -> tuple[Statement, ...]:
    """The statements in this text, which is nearly always one."""
    return _remembered(sql) if len(sql) <= LONGEST_REMEMBERED else _classify(sql)


def forget_statements() -> None:
    _remembered.cache_clear()


def _classify(sql: str) -> tuple[Statement, ...]:
    if sql.startswith("SELECT ") and ";" not in sql:
        return (Statement(current_schema().named_in(sql)),)
    # Without strings and comments. Quoted names stay, since they may hold a quote or a dash.
    bare = _OPAQUE.sub(lambda found: found[1] or ("''" if found[0][0] == "'" else " "), sql)
    parts = [part.strip() for part in bare.split(";") if part.strip()]
    if "\\'" in sql and ";" in sql.rstrip("; \n"):
        return (UNKNOWN,)  # where its strings end depends on the database's settings
    # Names are looked for in the whole text, so that an odd string cannot hide one.
    statements = tuple(_statement(part, sql) for part in parts)
    if UNKNOWN not in statements:
        return statements
    # A trigger's or a procedure's body has a BEGIN and an END that are not the transaction's.
    begins = statements[:1] if statements[0].control else ()
    ends = statements[-1:] if statements[-1].control and parts[-1].upper() != "END" else ()
    return *begins, UNKNOWN, *ends


_remembered = lru_cache(maxsize=2048)(_classify)


def _statement(bare: str, sql: str) -> Statement:
    schema = current_schema()
    if found := _INSERT.match(bare):
        return Statement(writes=_whole([plain_name(found[1])]))
    if found := _UPDATE.match(bare):
        write = Write(plain_name(found[1]), _assigned_columns(bare, found.end()))
        return Statement(writes=frozenset({write}))
    if found := _DELETE.match(bare):
        return Statement(writes=_whole(schema.with_cascades([plain_name(found[1])])))
    word = found[1].upper() if (found := _FIRST_WORD.match(bare)) else ""
    if word in _WRITES or (word in _READS_OR_WRITES and _WRITE_WORD.search(bare)):
        named = schema.named_in(sql)
        # A table that no model has may still be behind an unmanaged model's view.
        return Statement(named, _whole(schema.with_cascades(named) or [""]))
    if word in _READS or word in _READS_OR_WRITES:
        return Statement(schema.named_in(sql))
    for control, pattern in _CONTROLS:
        if found := pattern.fullmatch(bare):
            return Statement(control=control, savepoint=plain_name(found[1]))
    return Statement() if word in _HARMLESS else UNKNOWN


def _whole(tables: Iterable[str]) -> frozenset[Write]:
    return frozenset(map(Write, tables))


def _assigned_columns(bare: str, start: int) -> frozenset[str] | None:
    starts, depth = [start], 0
    for mark in _PUNCTUATION.finditer(bare, start):
        depth += (mark[0] == "(") - (mark[0] == ")")
        if depth == 0 and mark[0] == " WHERE ":
            break
        if depth == 0 and mark[0] == ",":
            starts.append(mark.end())
    columns = [found[1] for at in starts if (found := _ASSIGNED.match(bare, at))]
    return frozenset(map(plain_name, columns)) if len(columns) == len(starts) else None
