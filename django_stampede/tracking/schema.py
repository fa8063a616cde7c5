"""The tables of Django's models. Names are in lower case, without quotes or a schema."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from django.apps import apps
from django.db.models import Func, GeneratedField, Model
from django.db.models.expressions import Col, RawSQL
from django.db.models.sql import Query

# These are no tables, but are stamped and read as tables are.
EVERYTHING = "*"  # written where it is not known what changed; every entry depends on it
ANY_TABLE = "(any table)"  # read where it is not known what was read; every write stamps it
SCHEMA = "(schema)"  # written by DDL, which tells other processes to read the catalog again

SITES = frozenset({"django_site"})
_WORD = re.compile(r"\w+")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.split(r'["`]\.["`]', name)[-1].strip('"`').lower()


def table_of(model: type[Model]) -> str:
    return plain_name(model._meta.db_table)


def tables_of(model: type[Model]) -> set[str]:
    """All that hold its fields: its own table and its parents'."""
    return {table_of(each) for each in (model, *model._meta.all_parents)}


def link_tables_of(model: type[Model]) -> set[str]:
    """Those that Django made for its many-to-many fields."""
    links = (getattr(field.remote_field, "through", None) for field in model._meta.many_to_many)
    return {table_of(link) for link in links if link and link._meta.auto_created}


class Schema:
    """What the models say about the tables."""

    def __init__(self, models: Iterable[type[Model]]) -> None:
        self.models: dict[str, type[Model]] = {}
        for model in sorted(models, key=lambda model: not model._meta.managed):
            if not model._meta.proxy:
                self.models.setdefault(table_of(model), model)
        self.unmanaged = {name for name, model in self.models.items() if not model._meta.managed}
        self._odd_names = [name for name in self.models if not _WORD.fullmatch(name)]

    def named_in(self, sql: str) -> frozenset[str]:
        """The models' tables whose names are anywhere in this text."""
        text = sql.lower()
        words = self.models.keys() & _WORD.findall(text)
        return frozenset(words).union(name for name in self._odd_names if name in text)

    def with_generated(self, table: str, columns: frozenset[str]) -> frozenset[str]:
        """These columns, and those that the database computes from them."""
        model = self.models.get(table)
        fields = model._meta.local_fields if model else []
        generated = [field for field in fields if isinstance(field, GeneratedField)]
        for _ in generated:  # one may be computed from another
            columns |= {
                plain_name(field.column or "") for field in generated if _may_use(field, columns)
            }
        return columns


def _may_use(field: GeneratedField, columns: frozenset[str]) -> bool:
    """Whether its expression has one of these columns, or SQL in which any might be."""
    query = Query(field.model, alias_cols=False)
    unvisited: list[Any] = [field.expression.resolve_expression(query, allow_joins=False)]
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, RawSQL):
            return True
        if isinstance(node, Func) and not columns.isdisjoint(_words_by_hand(node)):
            return True
        if isinstance(node, Col) and plain_name(node.target.column or "") in columns:
            return True
        unvisited += getattr(node, "get_source_expressions", list)()
    return False


def _words_by_hand(function: Func) -> list[str]:
    """Those in its template, which may name a column with no `F()`."""
    template = function.extra.get("template", function.template)
    return _WORD.findall(str(template).lower())


@cache
def current_schema() -> Schema:
    # A model works without its app being installed, and only `all_models` has those.
    by_app = apps.all_models.copy()
    # The admin page's model is unmanaged, but it is no view: it only holds permissions.
    by_app.pop("django_stampede", None)
    return Schema(model for models in by_app.values() for model in models.copy().values())
