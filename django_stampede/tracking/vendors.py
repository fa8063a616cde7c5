"""What differs between databases: how to read the catalog, and how to tell a transaction's end.

The catalog is read on the driver's own connection, past Django. So `assertNumQueries`, the debug
toolbar and execute wrappers do not see it.
"""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, ClassVar

from django_stampede.tracking import sql as grammar
from django_stampede.tracking.catalog import OPAQUE, Catalog, ForeignKey, Routine, routine_of
from django_stampede.tracking.schema import ANY_TABLE, current_schema, table_of
from django_stampede.tracking.sql import VERBS, Action

# Runs a query and gives its rows.
Select = Callable[[str], list[Any]]


class Vendor:
    """A database whose catalog we cannot read. `driver` is always the driver's connection."""

    # Whether the catalog is read before a statement runs, or after it.
    reads_catalog_first = True

    def is_in_transaction(self, driver: Any, has_begun: bool, autocommit: bool) -> bool:
        """The other two are what the statements and Django say, for a driver that cannot tell."""
        return has_begun or not autocommit

    def can_select(self, driver: Any) -> bool:
        """Whether the connection could take a query of ours now."""
        return True

    @contextmanager
    def selecting(self, driver: Any) -> Iterator[Select]:
        """For queries that leave the caller's transaction as it was, even if they fail."""
        with closing(driver.cursor()) as cursor:

            def select(query: str) -> list[Any]:
                cursor.execute(query)
                return list(cursor.fetchall()) if cursor.description else []

            yield select

    def fill(self, catalog: Catalog, select: Select) -> None:
        """Since Django 6.1, a model can leave its `on_delete` to the database."""
        for table, model in current_schema().models.items():
            for field in model._meta.local_fields:
                action = getattr(getattr(field.remote_field, "on_delete", None), "operation", None)
                if action and isinstance(field.related_model, type):
                    key = ForeignKey(table, None, action, "NO ACTION")
                    catalog.referrers[table_of(field.related_model)].add(key)


class SQLite(Vendor):
    # A transaction that has read cannot wait for the write lock, so a read of ours before its
    # first write could make that fail. And SQLite has no stored functions to know of beforehand.
    reads_catalog_first = False

    OBJECTS = """
        SELECT type, tbl_name, sql FROM sqlite_master
        UNION ALL SELECT type, tbl_name, sql FROM sqlite_temp_master
    """
    FOREIGN_KEYS = """
        SELECT k."table", t.name, k."to", k.on_delete, k.on_update
        FROM sqlite_master t, pragma_foreign_key_list(t.name) k
        WHERE t.type = 'table' AND t.sql LIKE '%references%'
    """
    COLUMNS = """
        SELECT t.name, c.name, c.hidden FROM sqlite_master t, pragma_table_xinfo(t.name) c
        WHERE t.type = 'table' AND t.sql NOT LIKE 'CREATE VIRTUAL%'
    """
    # Other virtual tables get their rows from who knows where.
    _INDEX = re.compile(r"\bUSING\s+\W?(fts|rtree)", re.IGNORECASE)

    def is_in_transaction(self, driver: Any, has_begun: bool, autocommit: bool) -> bool:
        return bool(driver.in_transaction)

    def fill(self, catalog: Catalog, select: Select) -> None:
        views = {}
        catalog.compares_text_exactly = True
        for kind, name, sql in select(self.OBJECTS):
            name = name.lower()
            if kind == "trigger":
                catalog.triggers[name].add(self._trigger(sql))
            elif kind == "view":
                views[name] = sql
                catalog.views[name] = set()
            elif kind == "table":
                catalog.tables.add(name)
                if "collate" in sql.lower():
                    catalog.compares_text_exactly = False
                if sql.startswith("CREATE VIRTUAL") and not self._INDEX.search(sql):
                    catalog.views[name].add(ANY_TABLE)
        for name, sql in views.items():
            catalog.add_view(name, grammar.split(sql, "sqlite"))
        catalog.add_columns(select(self.COLUMNS))
        _add_foreign_keys(catalog, select(self.FOREIGN_KEYS))

    def _trigger(self, sql: str) -> tuple[Action, Routine]:
        """From `CREATE TRIGGER name AFTER UPDATE ON table BEGIN first; second; END`."""
        statements = grammar.split(sql, "sqlite")
        if not statements or "begin" not in statements[0]:
            return Action.ANY, OPAQUE
        first, *others = statements
        event = next(token for token in first if token in ("insert", "update", "delete"))
        return VERBS[event], routine_of([first[first.index("begin") + 1 :], *others])


def has_unfinished_query(driver: sqlite3.Connection) -> bool:
    """Whether a cursor has rows left to fetch, which keeps the whole connection on its snapshot.

    Python has no way to ask that. But SQLite refuses to replace a function in just that case.
    """
    try:
        for _ in range(2):  # the first may only add it
            driver.create_function("stampede_probe", 0, int)
    except Exception:
        return True
    return False


class PostgreSQL(Vendor):
    # libpq's transaction states.
    IDLE, ACTIVE, IN_TRANSACTION, FAILED = range(4)

    # None of these locks a table, so none waits for a migration.
    TABLES = """
        SELECT DISTINCT relname, relkind::text FROM pg_class WHERE relkind IN ('r', 'p', 'm', 'f')
    """
    HIDDEN_RULES = "SELECT relname FROM pg_class WHERE relrowsecurity"
    # Only in the search path, as there may be a schema for each of many tenants.
    COLUMNS = """
        SELECT c.relname, a.attname, a.attgenerated <> ''
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        WHERE c.relkind = 'r' AND n.nspname = ANY(current_schemas(false))
    """
    # An extension's functions, such as PostGIS', are taken to touch no table.
    _SITES_OWN = """
        p.pronamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)
        AND p.provolatile <> 'i'
        AND NOT EXISTS (
            SELECT FROM pg_depend e
            WHERE e.classid = 'pg_proc'::regclass AND e.objid = p.oid AND e.deptype = 'e'
        )
    """
    _BODY = """
        CASE WHEN l.lanname NOT IN ('sql', 'plpgsql') THEN NULL
        WHEN p.prosrc <> '' THEN p.prosrc
        ELSE substring(pg_get_functiondef(p.oid) FROM 'LANGUAGE sql(.*)') END
    """
    FUNCTIONS = f"""
        SELECT DISTINCT p.proname, p.provolatile = 'v', {_BODY}
        FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang WHERE {_SITES_OWN}
    """
    # The internal ones check foreign keys. A rule is a trigger that we do not follow.
    TRIGGERS = f"""
        SELECT c.relname, t.tgtype::int, p.proname, {_BODY}
        FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
        JOIN pg_proc p ON p.oid = t.tgfoid JOIN pg_language l ON l.oid = p.prolang
        WHERE NOT t.tgisinternal AND t.tgenabled <> 'D'
        UNION SELECT c.relname, 28, '', NULL
        FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class WHERE r.ev_type <> '1'
    """
    # The source is NULL where the view calls a function.
    VIEWS = f"""
        SELECT v.relname, s.relname
        FROM pg_class v JOIN pg_rewrite r ON r.ev_class = v.oid
        JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
        LEFT JOIN pg_class s ON d.refclassid = 'pg_class'::regclass AND s.oid = d.refobjid
        LEFT JOIN pg_proc p ON d.refclassid = 'pg_proc'::regclass AND p.oid = d.refobjid
        WHERE v.relkind = 'v'
        AND v.relnamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)
        AND (s.oid IS NOT NULL OR {_SITES_OWN})
        UNION SELECT parent.relname, child.relname
        FROM pg_inherits i JOIN pg_class parent ON parent.oid = i.inhparent
        JOIN pg_class child ON child.oid = i.inhrelid WHERE parent.relkind IN ('r', 'p')
    """
    FOREIGN_KEYS = """
        SELECT DISTINCT parent.relname, child.relname, a.attname,
            k.confdeltype::text, k.confupdtype::text
        FROM pg_constraint k JOIN pg_class parent ON parent.oid = k.confrelid
        JOIN pg_class child ON child.oid = k.conrelid
        JOIN pg_attribute a ON a.attrelid = k.confrelid AND a.attnum = ANY(k.confkey)
        WHERE k.contype = 'f'
        AND (k.confdeltype NOT IN ('a', 'r') OR k.confupdtype NOT IN ('a', 'r'))
    """
    # Which columns use them is not asked, as that is slow where there are many schemas.
    LOOSE_COMPARISONS = """
        SELECT 1 FROM pg_collation WHERE NOT collisdeterministic
        UNION SELECT 1 FROM pg_type WHERE typname = 'citext'
    """
    _KEY_ACTIONS: ClassVar = {
        "a": "NO ACTION",
        "r": "RESTRICT",
        "c": "CASCADE",
        "n": "SET NULL",
        "d": "SET DEFAULT",
    }
    # By their bits in `tgtype`. The last is TRUNCATE's.
    _EVENTS = ((4, Action.INSERT), (8, Action.DELETE), (16, Action.UPDATE), (32, Action.DELETE))
    # Trigger functions in C that come with PostgreSQL, and touch only the row at hand.
    _KNOWN_TRIGGERS: ClassVar = {
        "tsvector_update_trigger": Routine(),
        "tsvector_update_trigger_column": Routine(),
        "suppress_redundant_updates_trigger": Routine(),
        "moddatetime": Routine(assigns=None),
    }

    def is_in_transaction(self, driver: Any, has_begun: bool, autocommit: bool) -> bool:
        return driver.info.transaction_status in (self.ACTIVE, self.IN_TRANSACTION, self.FAILED)

    def can_select(self, driver: Any) -> bool:
        info = driver.info
        is_ready = info.transaction_status in (self.IDLE, self.IN_TRANSACTION)
        return is_ready and not getattr(info, "pipeline_status", 0)

    @contextmanager
    def selecting(self, driver: Any) -> Iterator[Select]:
        was_idle = driver.info.transaction_status == self.IDLE
        with super().selecting(driver) as select:
            if not was_idle:
                select("SAVEPOINT stampede_catalog")
            try:
                yield select
            finally:
                if was_idle:
                    driver.rollback()  # with autocommit off, our query began a transaction
                else:
                    select("ROLLBACK TO SAVEPOINT stampede_catalog")
                    select("RELEASE SAVEPOINT stampede_catalog")

    def fill(self, catalog: Catalog, select: Select) -> None:
        catalog.is_replica = select("SELECT pg_is_in_recovery()")[0][0]
        catalog.compares_text_exactly = not select(self.LOOSE_COMPARISONS)
        for name, kind in select(self.TABLES):
            catalog.tables.add(name.lower())
            if kind == "f":  # a foreign table
                catalog.views[name.lower()].add(ANY_TABLE)
        catalog.with_hidden_rules.update(name.lower() for (name,) in select(self.HIDDEN_RULES))
        catalog.add_columns(select(self.COLUMNS))
        for view, source in select(self.VIEWS):
            catalog.views[view.lower()].add(source.lower() if source else ANY_TABLE)
        for name, is_volatile, body in select(self.FUNCTIONS):  # only a volatile one can write
            routine = _routine(body, "postgresql") if is_volatile else Routine()
            catalog.functions[name.lower()].add(routine)
        for table, bits, function, body in select(self.TRIGGERS):
            routine = self._KNOWN_TRIGGERS.get(function, OPAQUE)
            if body:
                routine = _routine(body, "postgresql")
            for bit, action in self._EVENTS:
                if bits & bit:
                    catalog.triggers[table.lower()].add((action, routine))
        keys = [
            (*names, self._KEY_ACTIONS[on_delete], self._KEY_ACTIONS[on_update])
            for *names, on_delete, on_update in select(self.FOREIGN_KEYS)
        ]
        _add_foreign_keys(catalog, keys)


class MySQL(Vendor):
    """MariaDB too."""

    TABLES = """
        SELECT table_name FROM information_schema.tables
        WHERE table_schema = DATABASE() AND table_type <> 'VIEW'
    """
    VIEWS = """
        SELECT table_name, view_definition FROM information_schema.views
        WHERE table_schema = DATABASE()
    """
    FUNCTIONS = """
        SELECT routine_name, routine_type, sql_data_access, routine_definition
        FROM information_schema.routines WHERE routine_schema = DATABASE()
    """
    TRIGGERS = """
        SELECT event_object_table, event_manipulation, action_statement
        FROM information_schema.triggers WHERE event_object_schema = DATABASE()
    """
    FOREIGN_KEYS = """
        SELECT referenced_table_name, table_name, constraint_name, delete_rule, update_rule
        FROM information_schema.referential_constraints WHERE constraint_schema = DATABASE()
        AND (delete_rule NOT IN ('RESTRICT', 'NO ACTION')
            OR update_rule NOT IN ('RESTRICT', 'NO ACTION'))
    """
    HIDDEN_RULES = """
        SELECT table_name FROM information_schema.columns
        WHERE table_schema = DATABASE() AND LOWER(extra) LIKE '%on update%'
    """
    COLUMNS = """
        SELECT table_name, column_name, generation_expression <> ''
        FROM information_schema.columns WHERE table_schema = DATABASE()
    """
    KEY_COLUMNS = """
        SELECT constraint_name, referenced_column_name FROM information_schema.key_column_usage
        WHERE table_schema = DATABASE() AND referenced_column_name IS NOT NULL
    """

    def is_in_transaction(self, driver: Any, has_begun: bool, autocommit: bool) -> bool:
        return has_begun or not driver.get_autocommit()  # also after SET autocommit = 0

    def fill(self, catalog: Catalog, select: Select) -> None:
        catalog.is_replica = select("SELECT @@read_only")[0][0] not in (0, "OFF")
        catalog.tables.update(name.lower() for (name,) in select(self.TABLES))
        catalog.with_hidden_rules.update(name.lower() for (name,) in select(self.HIDDEN_RULES))
        catalog.add_columns(select(self.COLUMNS))
        for name, kind, access, body in select(self.FUNCTIONS):
            # The body is hidden from all but its owner. Then go by what the function declares.
            is_taken_to_read = not body and kind == "FUNCTION" and access != "MODIFIES SQL DATA"
            routine = Routine() if is_taken_to_read else _routine(body, "mysql")
            catalog.functions[name.lower()].add(routine)
        views = {name.lower(): definition for name, definition in select(self.VIEWS)}
        catalog.views.update((name, set()) for name in views)
        for name, definition in views.items():
            catalog.add_view(name, grammar.split(definition or "", "mysql"))
        for table, events, body in select(self.TRIGGERS):
            for event in events.lower().split(","):
                catalog.triggers[table.lower()].add((VERBS[event], _routine(body, "mysql")))
        keys = select(self.FOREIGN_KEYS)
        columns: dict[str, list[str]] = {}
        for constraint, column in select(self.KEY_COLUMNS) if keys else ():
            columns.setdefault(constraint, []).append(column)
        rows = [
            (parent, child, column, *rules)
            for parent, child, constraint, *rules in keys
            for column in columns.get(constraint, [""])
        ]
        _add_foreign_keys(catalog, rows)


def _routine(body: str | None, vendor: str) -> Routine:
    return routine_of(grammar.split(body or "", vendor))


def _add_foreign_keys(catalog: Catalog, rows: list[Any]) -> None:
    for parent, child, column, on_delete, on_update in rows:
        key = ForeignKey(child.lower(), column.lower() if column else None, on_delete, on_update)
        catalog.referrers[parent.lower()].add(key)


_VENDORS = {"sqlite": SQLite(), "postgresql": PostgreSQL(), "mysql": MySQL()}


def vendor_named(name: str) -> Vendor:
    return _VENDORS.get(name) or Vendor()
