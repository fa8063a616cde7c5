import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_stampede.tracking.catalog import routine_of
from django_stampede.tracking.sql import split
from django_stampede.tracking.statements import Control, classify

AUTHOR, BOOK = "library_author", "library_book"
ALL, ANY, SCHEMA = "*", "(any table)", "(schema)"


@pytest.mark.parametrize(
    ("sql", "reads", "writes"),
    [
        ("SELECT 1", [], []),
        ('SELECT * FROM "library_book_shelves", "Odd-Shelf"', [f"{BOOK}_shelves", "odd-shelf"], []),
        ("-- it's\n(select 1 from public.Library_Author) union select 2;", [AUTHOR], []),
        ("SELECT 'a;DROP TABLE x' FROM library_author", [AUTHOR], []),
        ("WITH a AS (SELECT 1 FROM library_book FOR UPDATE) SELECT replace('delete')", [BOOK], []),
        ("WITH a AS (DELETE FROM library_book RETURNING 1) SELECT 1", [BOOK], [BOOK]),
        ("EXPLAIN SELECT * FROM library_book", [BOOK], []),
        ("EXPLAIN ANALYZE UPDATE library_book SET title = ''", [BOOK], [BOOK]),
        ('UPDATE "library_book" SET "title" = (SELECT name FROM "library_author")', [], [BOOK]),
        ('INSERT INTO "public"."library_book" ("title") VALUES (%s)', [], [BOOK]),
        ("INSERT IGNORE INTO `library_book` (`title`) VALUES (%s)", [], [BOOK]),
        ("DELETE library_book FROM library_book JOIN library_author", *[[AUTHOR, BOOK]] * 2),
        ('DELETE FROM "library_book"; DELETE FROM "library_author"', [], [AUTHOR, BOOK]),
        ("SELECT 1; update library_book set title = ''", [BOOK], [BOOK]),
        ("SELECT 'a\\''; DELETE FROM library_book; --'", [ANY], [SCHEMA, ALL]),
        (
            'DELETE FROM "library_book" WHERE 1 RETURNING (SELECT 1 FROM library_author)',
            [AUTHOR, BOOK],
            [BOOK],
        ),
        ('UPDATE "x" SET "a" = b.id FROM library_book b RETURNING b.title', [BOOK], ["x"]),
        ('INSERT INTO "library_book" ("title") VALUES (%s), (%s) RETURNING "id"', [], [BOOK]),
        ("insert into log select 1 from library_book", [BOOK], [BOOK, "log"]),
        ("insert into log (a) values (1) on duplicate key update a = 2, b = 3", [], ["log"]),
        ("update only a, b join c on true set d = 1, e = 2", [], ["a", "b", "c"]),
        ("SET STATEMENT x = 1 FOR UPDATE library_book SET title = ''", [BOOK], [BOOK]),
        ("WITH a AS (SELECT 1 FROM library_book FOR NO KEY UPDATE) TABLE a", [BOOK], []),
        ("CREATE TEMP TABLE t AS SELECT * FROM library_book", [BOOK], []),
        ("COPY library_book (title) FROM STDIN", [], [BOOK]),
        ("COPY (DELETE FROM library_book RETURNING 1) TO STDOUT", [BOOK], [BOOK]),
        ("FETCH 10 FROM a_cursor", [ANY], []),
        ("EXECUTE prepared(1)", [ANY], [ALL]),
        ("SET search_path TO shop", [], []),
        ('SAVEPOINT "s1"', [], []),
        ("TRUNCATE library_book CASCADE", [ANY], [ALL]),
        ("ALTER TABLE library_book ADD x int", [ANY], [SCHEMA, ALL]),
        ("CALL tidy()", [ANY], [ALL]),
        ("BEGIN NOT ATOMIC DELETE FROM library_book; END", [ANY], [SCHEMA, ALL]),
        ("BEGIN tidy(); END;", [ANY], [SCHEMA, ALL]),
        ("DO $$ DECLARE n int; BEGIN DELETE FROM library_book; END; $$", [ANY], [SCHEMA, ALL]),
    ],
)
def test_tables(sql, reads, writes):
    statements = classify(sql, "postgresql")
    assert not {each.control for each in statements} & {Control.BEGIN, Control.COMMIT}
    assert sorted({table for each in statements for table in each.reads}) == reads
    assert sorted({write.table for each in statements for write in each.writes}) == writes


@pytest.mark.parametrize(
    ("assignments", "columns"),
    [
        ('"a" = %s WHERE "b" = 1', {"a"}),
        ('"a" = COALESCE("b", "c" = 1), "d" = \', "e" = \'', {"a", "d"}),
        ('"a" = (SELECT 1 WHERE true), "b" = 2', {"a", "b"}),
        ('"a" = "b" IS DISTINCT FROM "c", "d" = 1', {"a", "d"}),
        ('"a" = 1, b = 2', None),
        ('"a" = 1, ("b", "c") = (1, 2)', None),
    ],
)
def test_columns(assignments, columns):
    (statement,) = classify(f'UPDATE "library_book" SET {assignments}', "sqlite")
    (write,) = statement.writes
    assert write.columns == columns


@pytest.mark.parametrize(
    "sql", ["BEGIN", "begin immediate", "BEGIN ISOLATION LEVEL SERIALIZABLE", "START TRANSACTION"]
)
def test_a_transaction_begins(sql):
    assert [each.control for each in classify(sql, "postgresql")] == [Control.BEGIN]


@pytest.mark.parametrize(
    ("vendor", "sql"),
    [
        ("sqlite", "SELECT 1 FROM library_book WHERE a LIKE %s ESCAPE '\\' AND b = ';'"),
        ("sqlite", 'SELECT 1 AS "a;b", 2 AS [c;d] FROM library_book'),
        ("sqlite", "/* /* */ SELECT 1 FROM library_book"),
        ("postgresql", "/* a /* nested */ ; DROP */ SELECT 1 FROM library_book"),
        ("postgresql", "SELECT $x$ ; ' $x$, E'\\';' FROM library_book"),
        ("postgresql", "SELECT 1 FROM library_book WHERE a LIKE %s ESCAPE '\\' AND b = ';'"),
        ("mysql", "SELECT 'it\\'s' AS `a;b` FROM library_book # ; DROP"),
        ("mysql", "SELECT /*!50000 1 FROM library_book */"),
    ],
)
def test_each_databases_strings_and_comments(vendor, sql):
    (statement,) = classify(sql, vendor)
    assert (statement.reads, statement.is_query) == ({BOOK}, True)


@pytest.mark.parametrize(
    ("source", "has_only_models"),
    [
        ("library_book b, public.library_author ORDER BY a, b", True),
        ("library_book JOIN library_author USING (id, b) WHERE a IS DISTINCT FROM b", True),
        ("library_book WHERE EXTRACT(year FROM born) = TRIM(BOTH 'a' FROM title)", True),
        ("(SELECT a, b FROM library_book) AS inner_one, unnest(a), LATERAL json_each(b)", True),
        ("(WITH r(n) AS (SELECT 1), s AS MATERIALIZED (TABLE r) SELECT 1 FROM r, s) x", True),
        ("report", False),
        ('library_book b, "report"', False),
        ("library_book LEFT JOIN stats.report ON f(a, b), library_author", False),
        ("((library_book JOIN report ON true) JOIN library_author ON true)", False),
        ("library_book WHERE id IN (SELECT id FROM report)", False),
        ("library_book UNION TABLE report", False),
        ("search('rain')", False),
    ],
)
def test_a_name_that_is_no_models_table_may_be_any(source, has_only_models):
    (statement,) = classify(f"SELECT a, b FROM {source}", "postgresql")
    assert (ANY not in statement.reads) == has_only_models


@pytest.mark.parametrize(
    ("order", "is_random"), [("RANDOM()", True), ("RAND() ASC", True), ("random", False)]
)
def test_a_random_order(order, is_random):
    (statement,) = classify(f"SELECT 1 FROM library_book ORDER BY {order}", "mysql")
    assert statement.is_random == is_random


PIECES = [
    *[
        "select",
        "with",
        "insert",
        "into",
        "update",
        "set",
        "delete",
        "from",
        "join",
        "as",
        "copy",
        "create",
        "temp",
        "table",
        "for",
    ],
    *[
        "begin",
        "end",
        "rollback",
        "to",
        "returning",
        "using",
        "new.a",
        "library_book",
        "`b`",
        "$$",
        "/*",
        "*/",
        "--",
        "%s",
    ],
    *"()',;=[\\\"",
    '"a"',
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(["sqlite", "postgresql", "mysql"]))
def test_broken_sql_is_left_for_the_database_to_refuse(pieces, vendor):
    sql = " ".join(pieces)
    writes = {write.table for each in classify(sql, vendor) for write in each.writes}
    writes |= {change.table for change in routine_of(split(sql, vendor)).changes}
    assert all(isinstance(table, str) for table in writes)
