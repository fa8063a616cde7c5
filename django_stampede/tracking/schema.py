"""The tables of Django's models. Names are in lower case, without quotes or a schema."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache

from django.apps import apps
from django.db.models import Model

# Stands for all tables, where a statement does not say which it changes.
EVERYTHING = "*"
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
    """The registry's tables, and how the database itself carries a write from one to another."""

    def __init__(self, models: Iterable[type[Model]]) -> None:
        self.models: dict[str, type[Model]] = {}
        self._referrers: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for model in sorted(models, key=lambda model: not model._meta.managed):
            if not model._meta.proxy:
                self._add(model)
        self._unmanaged = {name for name, model in self.models.items() if not model._meta.managed}
        self._odd_names = [name for name in self.models if not _WORD.fullmatch(name)]

    def _add(self, model: type[Model]) -> None:
        self.models.setdefault(table := table_of(model), model)
        for field in model._meta.local_fields:
            # Since Django 6.1, on_delete can be left to the database.
            action = getattr(getattr(field.remote_field, "on_delete", None), "operation", None)
            if action and isinstance(field.related_model, type):
                self._referrers[table_of(field.related_model)].add((table, action))

    def named_in(self, sql: str) -> frozenset[str]:
        text = sql.lower()
        words = self.models.keys() & _WORD.findall(text)
        return frozenset(words).union(name for name in self._odd_names if name in text)

    def with_cascades(self, tables: Iterable[str]) -> set[str]:
        """The tables that a delete from these can change."""
        changed, deleted_from = set(tables), set(tables)
        unvisited = list(changed)
        while unvisited:
            for table, action in self._referrers.get(unvisited.pop(), ()):
                changed.add(table)
                if action == "CASCADE" and table not in deleted_from:
                    deleted_from.add(table)
                    unvisited.append(table)
        return changed

    def with_views(self, tables: set[str]) -> set[str]:
        """An unmanaged model may be a view of any table."""
        return tables | self._unmanaged if tables else tables


@cache
def current_schema() -> Schema:
    models = apps.get_models(include_auto_created=True)
    # The admin page's model is unmanaged, but it is no view: it only holds permissions.
    return Schema(model for model in models if model._meta.app_label != "django_stampede")
