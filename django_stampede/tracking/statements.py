"""What an SQL statement reads and writes, told from its text alone. In doubt it says more.

| The statement                   | Reads                | Writes                 |
|---------------------------------|----------------------|------------------------|
| A query                         | The tables it names  | Nothing                |
| A write as the ORM spells it    | Only what it returns | Its own table          |
| A write by hand                 | The tables it names  | The tables it names    |
| DDL, or one that is not known   | Any table            | Every table            |

What the database then does by itself, through triggers and the like, is added by `catalog.py`.
"""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from django_stampede.core.database import Write
from django_stampede.tracking import sql as grammar
from django_stampede.tracking.schema import ANY_TABLE, EVERYTHING, SCHEMA, current_schema
from django_stampede.tracking.sql import Action, Tokens, at, is_quoted, name_in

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
    # On MySQL, DDL and locks commit the open transaction, and a procedure can.
    COMMIT_ON_MYSQL = auto()
    MAY_COMMIT_ON_MYSQL = auto()


class Statement(NamedTuple):
    """The effects of one statement."""

    reads: frozenset[str] = frozenset()
    writes: frozenset[Write] = frozenset()
    actions: Action = Action.ANY  # what it does to the rows of the tables that it writes
    calls: frozenset[str] = frozenset()  # the names that may be those of stored functions
    is_query: bool = False  # it only selects, unless one of those functions writes
    is_random: bool = False
    control: Control | None = None
    savepoint: str = ""


WRITES_EVERYTHING = frozenset({Write(EVERYTHING)})
UNKNOWN = Statement(frozenset({ANY_TABLE}), WRITES_EVERYTHING, control=Control.MAY_COMMIT_ON_MYSQL)
# It cannot be told from DDL, so it has the catalog read again.
UNREADABLE = UNKNOWN._replace(writes=WRITES_EVERYTHING | {Write(SCHEMA)})
_DDL = UNREADABLE._replace(control=Control.COMMIT_ON_MYSQL)

_QUERIES = {"select", "values", "table", "declare"}
_WRITES = {"insert", "update", "delete", "merge", "replace"}
_QUERIES_OR_WRITES = {"with", "explain", "analyze", "set"}  # MariaDB has SET STATEMENT ... FOR
_SCHEMA_CHANGES = {"alter", "create", "drop", "rename"}
_BY_FIRST_WORD = {
    "do": UNREADABLE,
    "fetch": Statement(frozenset({ANY_TABLE})),  # from a cursor that was declared earlier
    "lock": Statement(control=Control.COMMIT_ON_MYSQL),
    "unlock": Statement(control=Control.MAY_COMMIT_ON_MYSQL),
    "truncate": UNKNOWN._replace(control=Control.COMMIT_ON_MYSQL),
}
_HARMLESS = {
    "checkpoint", "close", "deallocate", "desc", "describe", "discard", "listen", "move", "notify",
    "pragma", "reset", "show", "unlisten", "use", "vacuum",
}  # fmt: skip
# Any other word after BEGIN starts a block of code.
_AFTER_BEGIN = {
    "", "deferrable", "deferred", "exclusive", "immediate", "isolation", "read", "transaction",
    "work",
}  # fmt: skip
_ENDINGS = {
    "commit": Control.COMMIT,
    "end": Control.COMMIT,
    "rollback": Control.ROLLBACK,
    "abort": Control.ROLLBACK,
}
_RANDOM = {"rand", "random", "dbms_random.random", "tablesample"}
# Common words before a parenthesis, for which the catalog need not be asked. On MySQL, asking it
# would also change what FOUND_ROWS() and ROW_COUNT() give.
_NOT_STORED_FUNCTIONS = {
    "all", "and", "any", "as", "avg", "by", "cast", "coalesce", "count", "else", "exists",
    "found_rows", "from", "in", "join", "lower", "max", "min", "not", "on", "or", "over",
    "row_count", "select", "set_config", "sum", "then", "union", "upper", "values", "when", "where",
}  # fmt: skip


def classify(sql: str, vendor: str) -> tuple[Statement, ...]:
    """The statements in this text, which is nearly always one."""
    return _remembered(sql, vendor) if len(sql) <= LONGEST_REMEMBERED else _classify(sql, vendor)


def forget_statements() -> None:
    _remembered.cache_clear()


def _classify(sql: str, vendor: str) -> tuple[Statement, ...]:
    parts = grammar.split(sql, vendor)
    if parts is None:
        return (UNREADABLE,)
    # Models' tables are looked for in the whole text, so that no mistake in parsing can hide one.
    named = current_schema().named_in(sql)
    statements = [each for tokens in parts for each in _control(tokens) or [_data(tokens, named)]]
    if len(parts) > 1 and any(each.writes >= WRITES_EVERYTHING for each in statements):
        # A trigger's or a procedure's body has a BEGIN and an END that are not the transaction's.
        begins = statements[:1] if statements[0].control is Control.BEGIN else []
        is_ended = parts[-1][0] in ("commit", "rollback")
        return *begins, UNREADABLE, *(_control(parts[-1]) if is_ended else [])
    return tuple(statements)


_remembered = lru_cache(maxsize=2048)(_classify)


def _control(tokens: Tokens) -> list[Statement]:
    """Empty unless it begins or ends a transaction or a savepoint."""
    first = tokens[0]
    second = at(tokens, 1)
    savepoint = name_in(tokens[-1])
    begin = Statement(control=Control.BEGIN)
    if first == "savepoint":
        return [Statement(control=Control.SAVEPOINT, savepoint=savepoint)]
    if first == "release":
        return [Statement(control=Control.RELEASE, savepoint=savepoint)]
    if first == "rollback" and "to" in tokens:
        return [Statement(control=Control.ROLLBACK_TO, savepoint=savepoint)]
    if first == "begin" and (second in _AFTER_BEGIN or at(tokens, 2) == "deferrable"):
        return [begin]
    if (first, second) == ("start", "transaction"):
        return [begin]
    if first in _ENDINGS and second in ("", "work", "transaction", "and"):
        ending = Statement(control=_ENDINGS[first])
        return [ending, begin] if tokens[-2:] == ["and", "chain"] else [ending]
    return []


def _data(tokens: Tokens, named: frozenset[str]) -> Statement:
    first = next((token for token in tokens if token != "("), "")
    if first in _QUERIES:
        return _query(tokens, named)
    if first in _WRITES:
        return _orm_write(tokens, named) or _write_by_hand(tokens, named)
    if first in _QUERIES_OR_WRITES:
        # The FOR in MariaDB's SET STATEMENT would make an UPDATE after it look like a lock.
        inner = tokens[tokens.index("for") + 1 :] if first == "set" and "for" in tokens else tokens
        if grammar.actions_in(inner):
            return _write_by_hand(inner, named)
        return _query(tokens, named)._replace(is_query=first != "set")  # it may set autocommit
    if first == "copy":
        return _copy(tokens, named)
    if first in _SCHEMA_CHANGES:
        is_temporary = at(tokens, 1) in ("temp", "temporary") and at(tokens, 2) == "table"
        return _temporary_table(tokens, named) if is_temporary else _DDL
    return Statement() if first in _HARMLESS else _BY_FIRST_WORD.get(first, UNKNOWN)


def _query(tokens: Tokens, named: frozenset[str]) -> Statement:
    # Any other name may be a view of anything, or a table that was filled from anything.
    has_only_models = grammar.sources_in(tokens) <= current_schema().models.keys()
    return Statement(
        reads=named if has_only_models else named | {ANY_TABLE},
        calls=_calls(tokens),
        is_query=True,
        is_random=_is_random(tokens),
    )


def _calls(tokens: Tokens) -> frozenset[str]:
    return frozenset(grammar.calls_in(tokens) - _NOT_STORED_FUNCTIONS)


def _is_random(tokens: Tokens) -> bool:
    if _RANDOM.isdisjoint(tokens):
        return False
    is_called = not _RANDOM.isdisjoint(grammar.calls_in(tokens))  # and is no column of that name
    return is_called or "dbms_random.random" in tokens or "tablesample" in tokens


def _orm_write(tokens: Tokens, named: frozenset[str]) -> Statement | None:
    """One in the ORM's forms, whoever wrote it. Those change no table but the first."""
    index = next((index for index, token in enumerate(tokens[:5]) if is_quoted(token)), 0)
    table = name_in(tokens[index])
    after = at(tokens, index + 1)
    columns = None
    match tokens[:index]:
        case ["update"] if after == "set":
            columns = _assigned_columns(tokens, index + 2)
        case ["delete", "from"] if after in ("", "where"):
            pass
        case ["insert", *_, "into"] if after in ("(", "default", "values"):
            pass
        case _:
            return None
    if columns:
        columns = current_schema().with_generated(table, columns)
    reads: frozenset[str] = frozenset()
    if "returning" in tokens and ("select" in tokens or "from" in tokens[index:]):
        reads = _query(tokens, named).reads
    writes = frozenset({Write(table, columns)})
    return Statement(reads, writes, grammar.actions_in(tokens), _calls(tokens))


def _assigned_columns(tokens: Tokens, index: int) -> frozenset[str] | None:
    """Those in `"a" = ..., "b" = ...`. None for any other form."""
    columns = set()
    expects_column = True
    while at(tokens, index) not in ("", "where", "from", "returning"):
        token = tokens[index]
        if expects_column:
            if not (is_quoted(token) and at(tokens, index + 1) == "="):
                return None
            columns.add(name_in(token))
        if token == "(":
            index = grammar.closing(tokens, index)
        expects_column = token == ","
        index += 2 if (token, at(tokens, index + 1)) == ("distinct", "from") else 1
    return frozenset(columns)


def _write_by_hand(tokens: Tokens, named: frozenset[str]) -> Statement:
    query = _query(tokens, named)
    tables = named | grammar.targets_in(tokens) or {EVERYTHING}
    actions = grammar.actions_in(tokens) or Action.ANY
    return Statement(query.reads, frozenset(map(Write, tables)), actions, query.calls)


def _copy(tokens: Tokens, named: frozenset[str]) -> Statement:
    """PostgreSQL's `COPY table FROM`, `COPY table TO` and `COPY (statement) TO`."""
    if at(tokens, 1) == "(":
        return _data(tokens[2 : grammar.closing(tokens, 1)], named)
    table = at(tokens, 1)
    if "from" in tokens:
        return Statement(writes=frozenset({Write(name_in(table))}), actions=Action.INSERT)
    return _query(["table", table], named)


def _temporary_table(tokens: Tokens, named: frozenset[str]) -> Statement:
    """No other connection sees one, so to make or drop it changes nothing for them."""
    source = tokens[3:]
    if "with" in source and grammar.actions_in(source):
        return _write_by_hand(source, named)
    return _query(source, named)._replace(is_query=False)
