"""Finding what the instances that holes were given would lose by being loaded again.

That is an annotation, an unsaved change, a filtered prefetch, or whatever else the view has put on
one. After the render, each instance is compared with its row, and the differences are stored. They
are personal only if the render read the visitor, which the watch has then seen.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import getattr_static, isfunction
from typing import Any

from django.core.exceptions import SynchronousOnlyOperation
from django.db import router
from django.db.models import Model
from django.db.models.fields.files import FieldFile
from django.utils.functional import LazyObject, Promise

from django_stampede.holes import arguments
from django_stampede.holes.giving_up import Placeholder
from django_stampede.holes.rows import LazyRow, RowKey, RowLoader
from django_stampede.holes.stored import CannotFill, StoredArgument, StoredRow
from django_stampede.hooks import private
from django_stampede.hooks import rows as instances
from django_stampede.tracking.api import untracked

# Past this many instances, relations and attributes that lead to more are not followed.
MAX_INSTANCES = 2000
# The values of this many instances are kept as their query gave them.
MAX_LOADS_KEPT = 10_000
# A router may pick among replicas at random, so it is asked this often whether it picks one.
_ROUTER_TRIES = 32
_ABSENT: Any = object()


@dataclass
class _Part:
    """One attribute, related instance or prefetch of an instance."""

    table: str  # the field of `StoredRow` that it goes into
    name: str
    value: Any
    stored: StoredArgument = _ABSENT  # stays so if it cannot be stored
    rows: list[int] = field(default_factory=list)  # those in it
    differs: bool = False


@dataclass
class _Instance:
    snapshot: Model  # as it was when the hole got it
    original: Model
    parts: list[_Part] = field(default_factory=list)
    replaced: dict[str, StoredArgument] = field(default_factory=dict)


class RowRecorder:
    """The instances of one render. `add` them while it runs, and `finish` afterwards."""

    def __init__(self) -> None:
        self._instances: list[_Instance] = []
        self._indexes: dict[int, int] = {}  # by the id of the original
        self._as_loaded: dict[int, tuple[Model, dict[str, object]]] = {}  # by its id

    def __bool__(self) -> bool:
        return bool(self._instances)

    @property
    def snapshots(self) -> list[Model]:
        return [each.snapshot for each in self._instances]

    def note_loading(self, loading: Iterable[Model]) -> Iterator[Model]:
        """Pass a query's instances on, and keep the values that each came with."""
        for instance in loading:
            if len(self._as_loaded) < MAX_LOADS_KEPT:
                self._note_loaded(instance)
            yield instance

    def _note_loaded(self, instance: Model) -> None:
        self._as_loaded[id(instance)] = instance, vars(instance).copy()
        for related in instances.related_of(instance):
            if issubclass(type(related), Model) and id(related) not in self._as_loaded:
                self._note_loaded(related)

    def add(self, instance: Model) -> int:
        """Its index among the rows. A tag may change it between two holes, and it then gets two."""
        index = self._indexes.get(id(instance))
        if index is None or not _is_unchanged(instance, self._instances[index].snapshot):
            index = self._indexes[id(instance)] = len(self._instances)
            self._instances.append(_Instance(instances.snapshot_of(instance), instance))
        return index

    def finish(self) -> list[StoredRow | None]:
        """The rows by index, with None for those that no hole can reach. It may make queries."""
        given = len(self._instances)
        for each in self._instances:  # which grows as their parts lead to more
            each.parts = list(self._parts_of(each))
            for part in each.parts:
                self._encode(part)
        with untracked():  # the holes load these rows for themselves
            self._compare_with_rows()
        self._spread_differences()

        rows: dict[int, StoredRow] = {}
        databases: dict[tuple[type[Model], str], str | None] = {}
        waiting = list(range(given))
        while waiting:
            index = waiting.pop()
            if index not in rows:
                each = self._instances[index]
                key = RowKey.of(each.snapshot)
                if key[:2] not in databases:
                    databases[key[:2]] = None if _is_routed(key) else key.database
                rows[index] = _stored_row(each, key, databases[key[:2]])
                waiting += (row for part in each.parts if part.differs for row in part.rows)
        return [rows.get(index) for index in range(max(rows, default=-1) + 1)]

    def _parts_of(self, each: _Instance) -> Iterator[_Part]:
        """Those that may differ from the row's."""
        snapshot = each.snapshot
        _, as_loaded = self._as_loaded.get(id(each.original), (None, {}))
        fields = _fields_of(snapshot)
        for name, value in instances.attributes_of(snapshot).items():
            # Race: the view loads a row, and another request saves it before it is compared here.
            # So a field that still has its loaded value is no unsaved change, whatever the row has.
            # Test: test_a_write_during_the_render_is_no_unsaved_change
            is_as_loaded = as_loaded.get(name, _ABSENT) is value and type(value) not in (dict, list)
            if not (name in fields and is_as_loaded):
                yield _Part("attributes", name, value)
        for name, related in snapshot._state.fields_cache.items():
            if related is not None:
                yield _Part("related", name, related)
        for name, queryset in instances.prefetched_of(snapshot).items():
            part = _Part("prefetched", name, list(queryset))
            part.differs = not _is_whole_relation(snapshot, name, queryset)
            yield part

    def _encode(self, part: _Part) -> None:
        def add_row(instance: Model) -> int:
            if len(self._instances) >= MAX_INSTANCES and id(instance) not in self._indexes:
                raise arguments.Unstorable
            part.rows.append(self.add(instance))
            return part.rows[-1]

        try:
            part.stored = arguments.encode(_with_rows_loaded(part.value), add_row)
        except (arguments.Unstorable, CannotFill, RecursionError):
            part.rows.clear()
            part.differs |= part.table != "attributes"  # an attribute may still be the row's own

    def _compare_with_rows(self) -> None:
        loader = RowLoader()
        to_compare = [
            each for each in self._instances if any(p.table == "attributes" for p in each.parts)
        ]
        for each in to_compare:
            loader.expect(RowKey.of(each.snapshot))
        for each in to_compare:
            try:
                row = loader.get(RowKey.of(each.snapshot))
            except SynchronousOnlyOperation:  # a fragment in an async view
                for part in each.parts:
                    part.differs = True
                    part.stored = _ABSENT
                continue
            if row is not None:  # or else a hit will find it deleted
                _compare(each, row)

    def _spread_differences(self) -> None:
        """A part also differs if it holds an instance that does."""
        while True:
            different = {
                index
                for index, each in enumerate(self._instances)
                if any(part.differs for part in each.parts)
            }
            parts = (part for each in self._instances for part in each.parts if not part.differs)
            found = [part for part in parts if not different.isdisjoint(part.rows)]
            if not found:
                return
            for part in found:
                part.differs = True


def _with_rows_loaded(value: Any) -> object:
    """An instance that a fragment's hit hands on to its page has lazy rows as its parts."""
    if type(value) is list:
        return list(map(_with_rows_loaded, value))
    return private.evaluate_lazy(value) if type(value) is LazyRow else value


def _is_unchanged(instance: Model, snapshot: Model) -> bool:
    before = vars(snapshot)
    now = instances.attributes_of(instance)
    return all(before.get(name, _ABSENT) is value for name, value in now.items())


def _fields_of(instance: Model) -> dict[str, Any]:
    return {each.attname: each for each in instance._meta.concrete_fields}


def _is_whole_relation(instance: Model, name: str, queryset: Any) -> bool:
    """Whether a prefetch has what its relation's manager would load without it."""
    try:
        return str(queryset.query) == str(instances.unprefetched(instance, name).query)
    except Exception:  # as for a queryset that is known to be empty
        return False


def _compare(each: _Instance, row: Model) -> None:
    fields = _fields_of(row)
    attributes = [part for part in each.parts if part.table == "attributes"]
    # Cached properties come first. They may leave the same other memos as they did in the render.
    for part in attributes:
        if part.name not in fields and part.stored is not _ABSENT and _is_memo(row, part.name):
            with suppress(Exception):
                getattr(row, part.name)

    for part in attributes:
        theirs = vars(row).get(part.name, _ABSENT)
        if part.name in fields:
            part.differs = not _is_same_field(part, row, fields[part.name])
            with suppress(arguments.Unstorable):
                if part.differs:
                    each.replaced[part.name] = arguments.encode(theirs, arguments.no_row)
        elif part.stored is not _ABSENT:
            part.differs = not _is_equal(part.value, theirs)
        else:
            # Such an object is the model's own if its `__init__` or a cached property makes one.
            is_models_own = type(part.value) is type(theirs) or _is_memo(row, part.name)
            part.differs = arguments.is_placeholder(part.value) or not is_models_own


def _is_memo(row: Model, name: str) -> bool:
    """Whether the class has a cached property, or the like, of this name."""
    descriptor = getattr_static(type(row), name, None)
    return hasattr(type(descriptor), "__get__") and not isfunction(descriptor)


def _is_same_field(part: _Part, row: Model, model_field: Any) -> bool:
    ours = part.value
    if issubclass(type(ours), LazyObject | Promise | Placeholder):
        return False
    # Reading a file field wraps its name in an object, and other fields do likewise.
    theirs = getattr(row, part.name)
    if isinstance(theirs, FieldFile):
        return (theirs.name or "") == (getattr(ours, "name", ours) or "")
    if _is_equal(ours, theirs) or _is_equal(ours, vars(row)[part.name]):
        return True
    if part.stored is not _ABSENT:
        return False
    try:
        return _is_equal(model_field.get_prep_value(ours), model_field.get_prep_value(theirs))
    except Exception:
        return False


def _is_equal(ours: object, theirs: object) -> bool:
    try:
        return type(ours) is type(theirs) and bool(ours == theirs)
    except Exception:  # as for arrays
        return False


def _is_routed(key: RowKey) -> bool:
    """Whether the routers chose the row's database, rather than the view with `using()`."""
    tries = range(_ROUTER_TRIES if router.routers else 0)
    return any(router.db_for_read(key.model) == key.database for _ in tries)


def _stored_row(each: _Instance, key: RowKey, database: str | None) -> StoredRow:
    tables: dict[str, dict[str, StoredArgument]] = {
        "attributes": {},
        "related": {},
        "prefetched": {},
    }
    unstored = []
    for part in each.parts:
        if part.differs and part.stored is _ABSENT:
            unstored.append(part.name)
        if part.differs:
            tables[part.table][part.name] = None if part.stored is _ABSENT else part.stored
    replaced = dict(each.replaced)
    for model_field in each.snapshot._meta.concrete_fields:
        # A related instance holds only for as long as the row points at it.
        name = model_field.attname
        if model_field.name in tables["related"] and name not in tables["attributes"]:
            with suppress(arguments.Unstorable, KeyError):
                replaced[name] = arguments.encode(vars(each.snapshot)[name], arguments.no_row)
    pk = arguments.encode(key.pk, arguments.no_row)
    label = key.model._meta.label
    return StoredRow(label, database, pk, replaced=replaced, unstored=unstored, **tables)
