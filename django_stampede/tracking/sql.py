"""Just enough of SQL's grammar to find the tables and functions in a statement.

`split` turns text into statements, and each of those into *tokens*, in lower case:

    SELECT "book"."title" FROM "book" WHERE note = 'a;b' -- why
    select  "book"."title"  from  "book"  where  note  =  '

Comments are gone, and a string is a lone quote. A dotted name is one token. A quoted name keeps its
quotes, so it is never taken for a keyword. The other functions here search such a list of tokens.
"""

import re
from collections.abc import Iterator
from enum import Flag, auto
from functools import cache

Tokens = list[str]


class Action(Flag):
    """What a write does to rows."""

    INSERT = auto()
    UPDATE = auto()
    DELETE = auto()
    ANY = INSERT | UPDATE | DELETE


VERBS = {
    "insert": Action.INSERT,
    "update": Action.UPDATE,
    "delete": Action.DELETE,
    "replace": Action.INSERT | Action.DELETE,
    "merge": Action.ANY,
    "truncate": Action.DELETE,
}

_QUOTED = r'(?:"[^"]*")+|(?:`[^`]*`)+'
_BRACKETED = r"\[[^\]]*\]"  # a name on SQLite, and an array's index on PostgreSQL
_PART = re.compile(rf"{_QUOTED}|{_BRACKETED}|[^\W\d][\w$]*")
_STRING = r"'[^']*'"
_STRING_WITH_ESCAPES = r"'(?:[^'\\]|\\.|'')*'"
# A bulk insert's thousands of placeholders are one token.
_PLACEHOLDERS = r"%s(?:(?:, |\), \()%s)*"
_COMMENT_EDGE = re.compile(r"/\*|\*/")

# What follows a list of tables.
_CLAUSES = {
    ")", ";", "except", "fetch", "for", "group", "having", "intersect", "into", "limit", "offset",
    "order", "returning", "select", "set", "union", "values", "where", "window",
}  # fmt: skip
# What stands before a table's name in such a list, and what may stand in between.
_BEFORE_TABLE = {",", "from", "join", "straight_join"}
_MODIFIERS = {
    "abort", "delayed", "fail", "from", "high_priority", "ignore", "into", "lateral",
    "low_priority", "only", "or", "quick", "replace", "rollback", "table",
}  # fmt: skip
_SUBQUERY_STARTS = {"select", "values", "with"}
# In their parentheses, FROM has nothing to do with tables.
_FUNCTIONS_WITH_FROM = {"extract", "overlay", "substr", "substring", "trim"}
# They stand where a table would, but make their rows from their arguments.
_ROW_MAKERS = re.compile(
    r"dual|unnest|generate_(series|subscripts)|regexp_\w+|string_to_table|\w*to_tsquery"
    r"|jsonb?_(each|tree|table|array_elements|object_keys|to_record|path_query)\w*"
)


def split(sql: str, vendor: str) -> list[Tokens] | None:
    """The statements in this text. None if it is not certain where they end."""
    has_escapes = vendor == "mysql"
    usual = _split(sql, vendor, has_escapes)
    if "\\'" not in sql or vendor == "sqlite":
        return usual
    # A server setting decides whether a backslash escapes a quote, so try the other way too.
    other = _split(sql, vendor, not has_escapes)
    if usual is None or other is None:
        return usual or other
    return usual if len(usual) == len(other) == 1 else None


def _split(sql: str, vendor: str, has_escapes: bool) -> list[Tokens] | None:
    text = _without_strings_and_comments(sql, vendor, has_escapes)
    if text is None:
        return None
    tokens: Tokens = _token_pattern(vendor).findall(text.lower())
    statements = []
    start = 0
    for _ in range(tokens.count(";")):
        end = tokens.index(";", start)
        statements.append(tokens[start:end])
        start = end + 1
    statements.append(tokens[start:])
    return [statement for statement in statements if statement]


def _without_strings_and_comments(sql: str, vendor: str, has_escapes: bool) -> str | None:
    """None if a string is never closed."""
    if not any(mark in sql for mark in ("'", "--", "/*", "#", "$")):
        return sql  # as most of the ORM's are
    pattern = _literal_pattern(vendor, has_escapes)
    kept = []
    at = 0
    while found := pattern.search(sql, at):
        kept.append(sql[at : found.start()])
        at = found.end()
        if found["unclosed"]:
            return None
        if found["comment"] == "/*":
            at = _end_of_comment(sql, at, can_nest=vendor == "postgresql")
        kept.append(" " if found["comment"] else found["name"] or " ' ")
    return "".join(kept) + sql[at:]


def _end_of_comment(sql: str, start: int, can_nest: bool) -> int:
    if not can_nest:
        end = sql.find("*/", start)
        return len(sql) if end < 0 else end + 2
    depth = 1
    for edge in _COMMENT_EDGE.finditer(sql, start):
        depth += 1 if edge[0] == "/*" else -1
        if depth == 0:
            return edge.end()
    return len(sql)


def _quoted_names(vendor: str) -> str:
    return f"{_QUOTED}|{_BRACKETED}" if vendor in ("sqlite", "microsoft") else _QUOTED


@cache
def _token_pattern(vendor: str) -> re.Pattern[str]:
    part = rf"(?:{_quoted_names(vendor)}|[^\W\d][\w$]*)"
    return re.compile(rf"{part}(?:\s*\.\s*{part})*|{_PLACEHOLDERS}|\d+|:=|\S")


@cache
def _literal_pattern(vendor: str, has_escapes: bool) -> re.Pattern[str]:
    strings = [_STRING_WITH_ESCAPES if has_escapes else _STRING]
    comments = [r"--[^\n]*", r"/\*"]
    if vendor == "postgresql":
        strings += [rf"\b[eE]{_STRING_WITH_ESCAPES}", r"(?<![\w$])(?P<tag>\$\w*\$).*?(?P=tag)"]
    elif vendor == "mysql":
        # What is in /*! ... */ is run, so only its opening is dropped.
        comments = [r"--(?=\s|$)[^\n]*", r"#[^\n]*", r"/\*M?!\d*", r"/\*"]
    return re.compile(
        f"(?P<name>{_quoted_names(vendor)})|(?P<comment>{'|'.join(comments)})"
        f"|{'|'.join(strings)}|(?P<unclosed>')",
        re.DOTALL,
    )


def is_quoted(token: str) -> bool:
    return token.endswith(('"', "`"))


def name_in(token: str) -> str:
    """The name, without its schema or quotes. Empty if the token is no name."""
    if not _PART.match(token):
        return ""
    last: str = _PART.findall(token)[-1]
    return last.strip('"`[]')


def at(tokens: Tokens, index: int) -> str:
    """The token there, or an empty one beyond either end."""
    return tokens[index] if 0 <= index < len(tokens) else ""


def closing(tokens: Tokens, opening: int) -> int:
    """Where the parenthesis that opens there is closed."""
    depth = 0
    for index in range(opening, len(tokens)):
        if tokens[index] == "(":
            depth += 1
        elif tokens[index] == ")":
            depth -= 1
            if depth == 0:
                return index
    return len(tokens)


def calls_in(tokens: Tokens) -> set[str]:
    """The names before a parenthesis or after CALL: functions, but also keywords such as IN."""
    before = {tokens[i - 1] for i, token in enumerate(tokens) if token == "(" and i}
    if "call" in tokens:
        before.add(at(tokens, tokens.index("call") + 1))
    return set(map(name_in, before)) - {""}


def sources_in(tokens: Tokens) -> set[str]:
    """The tables and views that it selects from, in subqueries too."""
    names: set[str] = set()
    own_names = set()  # those that a WITH defines
    openings = []  # of the parentheses that are open
    closed_from = 0  # where the last closed one was opened
    for index, token in enumerate(tokens):
        if token == "(":
            openings.append(index)
        elif token == ")" and openings:
            closed_from = openings.pop()
        elif token == "as" and at(tokens, index + 1) in ("(", "not", "materialized"):
            has_columns = tokens[index - 1] == ")"
            own_names.add(name_in(tokens[closed_from - 1 if has_columns else index - 1]))
        elif token in ("from", "table"):
            function = at(tokens, openings[-1] - 1) if openings else ""
            if function not in _FUNCTIONS_WITH_FROM and at(tokens, index - 1) != "distinct":
                names.update(_table_list(tokens, index + 1))
    return {name for name in names - own_names if not _ROW_MAKERS.fullmatch(name)}


def actions_in(tokens: Tokens) -> Action:
    """All that it does to rows. An upsert both inserts and updates."""
    actions = Action(0)
    for index in _verb_positions(tokens):
        actions |= VERBS[tokens[index]]
    return actions


def targets_in(tokens: Tokens) -> set[str]:
    """The tables that it writes. Of an UPDATE or DELETE with joins, that may be any of them."""
    names: set[str] = set()
    for index in _verb_positions(tokens):
        if at(tokens, index - 1) == "key":  # ON DUPLICATE KEY UPDATE is followed by columns
            continue
        listed = list(_table_list(tokens, index + 1))
        names.update(listed[:1] if Action.INSERT in VERBS[tokens[index]] else listed)
    return names


def _verb_positions(tokens: Tokens) -> Iterator[int]:
    for index, token in enumerate(tokens):
        if token in VERBS:
            is_function = at(tokens, index + 1) == "(" and token != "update"
            before = tokens[max(index - 3, 0) : index]
            is_lock = before[-1:] == ["for"] or before == ["for", "no", "key"]
            if not (is_function or is_lock):
                yield index


def _table_list(tokens: Tokens, index: int) -> Iterator[str]:
    """The names in a list such as `a, b AS x JOIN (c JOIN d ON ...) ON ...`, up to its end."""
    expects_table = True
    while index < len(tokens):
        token = tokens[index]
        if expects_table and token in _MODIFIERS:
            pass
        elif token in _CLAUSES:
            return
        elif token == "(":
            if expects_table and at(tokens, index + 1) not in _SUBQUERY_STARTS:
                yield from _table_list(tokens, index + 1)
            index = closing(tokens, index)
            expects_table = False
        elif expects_table:
            if name := name_in(token):
                yield name
            expects_table = False
        elif token == "using":  # before tables in a DELETE, and before columns in a join
            expects_table = at(tokens, index + 1) != "("
        else:
            expects_table = token in _BEFORE_TABLE and at(tokens, index - 1) != "distinct"
        index += 1
