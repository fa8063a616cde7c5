"""The `TRACK` setting: its labels as tables and columns."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error
from django.db.models import Field, Model

from django_stampede import conf
from django_stampede.conf.tracking import tracked_aliases
from django_stampede.core.database import Write
from django_stampede.tracking.catalog import known_views
from django_stampede.tracking.databases import is_replica
from django_stampede.tracking.schema import (
    EVERYTHING,
    current_schema,
    link_tables_of,
    plain_name,
    table_of,
)

# For a replica that `REPLICA_LAG` does not name.
ASSUMED_REPLICA_LAG = 5.0


class _Target(NamedTuple):
    """What a label stands for."""

    tables: set[str]
    column: str | None = None


class TrackPolicy:
    """Which writes count for one cache, and how soon."""

    def __init__(self, given: conf.TrackSettings) -> None:
        self.ignored_labels = given.ignore
        self._ignored: set[str] = set()
        self._ignored_columns: dict[str, set[str]] = defaultdict(set)
        self._lags: dict[str, float] = {}
        self._replica_lags = dict(given.replica_lag)
        # A wrong label is left out, which only outdates more. It must not fail a migration.
        self.problems: list[str] = []
        for target in _always_ignored():
            self._ignore(target)
        for label in given.ignore:
            self._ignore(self._resolve(label, "IGNORE"))
        # Apps first, so that a model's own lag wins.
        for label, lag in sorted(given.max_lag, key=lambda item: item[0].count(".")):
            target = _Target({label}) if label == EVERYTHING else self._resolve(label, "MAX_LAG")
            if target.column:
                self.problems.append(f"MAX_LAG takes apps and models, but {label!r} is a field.")
            self._lags |= dict.fromkeys(target.tables, lag)
        for alias in self._replica_lags.keys() - settings.DATABASES.keys():
            hint = conf.suggest(alias, tuple(settings.DATABASES))
            self.problems.append(f"REPLICA_LAG names {alias!r}, which is not in DATABASES.{hint}")

    def _resolve(self, label: str, key: str) -> _Target:
        try:
            return _target_of(label)
        except LookupError as error:
            self.problems.append(f"{key} names {label!r}, but {error}")
            return _Target(set())

    def _ignore(self, target: _Target) -> None:
        for table in target.tables:
            if target.column:
                self._ignored_columns[table].add(target.column)
            else:
                self._ignored.add(table)

    def tracked(self, tables: Iterable[str]) -> set[str]:
        """Those of the tables that are not ignored as a whole."""
        return set(tables) - self._ignored

    def counts(self, write: Write) -> bool:
        """Whether this write outdates anything."""
        return write.table not in self._ignored and not self.ignores_fields_of(write)

    def ignores_fields_of(self, write: Write) -> bool:
        """Whether it is an UPDATE of ignored fields, and of no others."""
        ignored = self._ignored_columns.get(write.table)
        return bool(ignored and write.columns and write.columns <= ignored)

    def changed_by(self, writes: Iterable[Write]) -> set[str]:
        """The tables to stamp for these writes."""
        written = {write.table for write in writes if self.counts(write)}
        return self.tracked(known_views.with_views(written))

    def changes_any(self, writes: Collection[Write], tables: Collection[str]) -> bool:
        """Whether these writes outdate an entry that read these tables."""
        if not (writes and tables):
            return False
        changed = self.changed_by(writes)
        return EVERYTHING in changed or not changed.isdisjoint(tables)

    def max_lag(self, table: str) -> float:
        return self._lags.get(table, self._lags.get(EVERYTHING, 0.0))

    def replica_lag(self, alias: str) -> float:
        lag = self._replica_lags.get(alias)
        if lag is None:
            return ASSUMED_REPLICA_LAG if is_replica(alias) else 0.0
        return lag


def check_tracking(**kwargs: object) -> list[CheckMessage]:
    """The system check for labels that name nothing."""
    return [
        Error(problem, id="stampede.E009")
        for alias in tracked_aliases()
        for problem in _wrong_labels(alias)
    ]


def _wrong_labels(alias: str) -> Iterator[str]:
    name = f'CACHES["{alias}"]["STAMPEDE"]["TRACK"]'
    try:
        given = conf.load(conf.TrackSettings, settings.CACHES[alias]["STAMPEDE"]["TRACK"], name)
    except (conf.InvalidSettings, KeyError, TypeError):
        return  # E001 has them, or the cache is tracked by default and has no labels
    yield from (f"{name}: {problem}" for problem in TrackPolicy(given).problems)


def labels_to_ignore(write: Write) -> list[str]:
    """What IGNORE would need for this write not to count."""
    model = current_schema().models.get(write.table)
    if model is None:
        return []
    fields = [f for f in model._meta.local_fields if not f.primary_key]
    names = [
        f.name for f in fields if write.columns and plain_name(f.column or "") in write.columns
    ]
    if 0 < len(names) < len(fields):
        return [f"{model._meta.label}.{name}" for name in names]
    return [model._meta.label]


def _always_ignored() -> Iterable[_Target]:
    for label in ("sessions", "admin.LogEntry", f"{settings.AUTH_USER_MODEL}.last_login"):
        try:
            yield _target_of(label)
        except LookupError:
            continue


def _target_of(label: str) -> _Target:
    app_label, _, rest = label.partition(".")
    model_name, _, field_name = rest.partition(".")
    app = apps.app_configs.get(app_label)
    if app is None:
        hint = conf.suggest(app_label, tuple(apps.app_configs))
        raise LookupError(f"no installed app has the label {app_label!r}.{hint}")
    models = {model.__name__: model for model in app.get_models(include_auto_created=True)}
    if "." not in label:
        return _Target({table_of(model) for model in models.values() if not model._meta.proxy})
    model = next((m for name, m in models.items() if name.lower() == model_name.lower()), None)
    if model is None:
        hint = conf.suggest(model_name, tuple(models))
        raise LookupError(f"{app_label} has no model {model_name!r}.{hint}")
    if "." not in rest:
        return _Target({table_of(model), *link_tables_of(model)})
    return _field_target(model, field_name)


def _field_target(model: type[Model], name: str) -> _Target:
    fields: dict[str, Field[object, object]] = {
        field.name: field for field in (*model._meta.concrete_fields, *model._meta.many_to_many)
    }
    field = fields.get(name)
    if field is None:
        hint = conf.suggest(name, tuple(fields))
        raise LookupError(f"{model._meta.label} has no field {name!r}.{hint}")
    link = getattr(field.remote_field, "through", None)
    if link:
        return _Target({table_of(link)})
    return _Target({table_of(field.model)}, plain_name(field.column or ""))
