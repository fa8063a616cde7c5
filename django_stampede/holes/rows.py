"""The rows that holes were given, on a hit. They are loaded when first used, a model at a time.

`differences.py` has found what an instance had beyond its row, and that is put back here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from django.apps import apps
from django.conf import settings
from django.core.exceptions import SynchronousOnlyOperation
from django.db import router
from django.db.models import Model
from django.db.models.base import ModelState
from django.utils.functional import SimpleLazyObject

from django_stampede.holes import arguments, giving_up
from django_stampede.holes.giving_up import Placeholder
from django_stampede.holes.stored import CannotFill, Holes, StoredRow
from django_stampede.hooks import rows as instances
from django_stampede.tracking.api import note_read

_model_named = lru_cache(maxsize=1024)(apps.get_model)


class RowKey(NamedTuple):
    """Names one row."""

    model: type[Model]
    database: str
    pk: object

    @classmethod
    def of(cls, instance: Model) -> "RowKey":
        model = instance.__class__
        pk = instance.pk
        if not isinstance(pk, tuple):
            pk = model._meta.pk.to_python(pk)
        return cls(model, instance._state.db or router.db_for_read(model), pk)


class RowLoader:
    """Loads the rows of one response as the database has them."""

    def __init__(self) -> None:
        self._loaded: dict[RowKey, Model | None] = {}
        self._expected: dict[tuple[type[Model], str], set[object]] = defaultdict(set)
        self._routes: dict[type[Model], str] = {}

    def key_of(self, row: StoredRow) -> RowKey:
        try:
            model = _model_named(row.label)
        except LookupError:
            raise CannotFill(f"there is no model {row.label}") from None
        database = row.database or self._routes.get(model)
        if database is None:
            database = self._routes[model] = router.db_for_read(model)
        if database not in settings.DATABASES:
            raise CannotFill(f"there is no database {database!r}")
        return RowKey(model, database, arguments.decode(row.pk, arguments.no_row))

    def expect(self, key: RowKey) -> None:
        """Load this row along with the first of its model that is needed."""
        if key not in self._loaded:
            self._expected[key[:2]].add(key.pk)

    def get(self, key: RowKey) -> Model | None:
        """None if it has been deleted."""
        if key not in self._loaded:
            model, database, _ = key
            pks = {key.pk, *self._expected.pop((model, database), ())}
            # Compiling the model's default ordering can take a quarter of the time.
            rows = model._base_manager.using(database).filter(pk__in=pks).order_by()
            found = {row.pk: row for row in rows}
            self._loaded.update({RowKey(model, database, pk): found.get(pk) for pk in pks})
        return self._loaded[key]


class HoleRows:
    """The instances for one entry's holes."""

    def __init__(self, holes: Holes, loader: RowLoader) -> None:
        self._stored = holes.rows
        self._own = holes.own.instances if holes.own else None
        self._loader = loader
        self._lazy: dict[int, LazyRow] = {}
        self._restored: dict[int, Model] = {}
        self.on_load: Callable[[Model], None] | None = None

    def lazy(self, which: int | StoredRow) -> object:
        if self._own is not None and isinstance(which, int):
            return self._own[which]
        if isinstance(which, int) and which in self._lazy:
            return self._lazy[which]
        key = self._loader.key_of(self._row(which))
        self._loader.expect(key)
        row = LazyRow(key, partial(self.loaded, which))
        if isinstance(which, int):
            self._lazy[which] = row
        return row

    def loaded(self, which: int | StoredRow) -> Model:
        instance = self._load(which)
        # It may have been loaded with another, before the fragment that now shows it began.
        note_read(type(instance), instance._state.db)
        if self.on_load:
            self.on_load(instance)
        return instance

    def _load(self, which: int | StoredRow) -> Model:
        if self._own is not None and isinstance(which, int):
            return self._own[which]
        row = self._row(which)
        try:
            instance = self._loader.get(self._loader.key_of(row))
        except SynchronousOnlyOperation:  # a fragment in an async view, which has the row at hand
            giving_up.give_up(CannotFill("no row can be loaded on an event loop"), owner=self)
        if instance is None:
            giving_up.give_up_for_row(f"{row.label} {row.pk}", self)
        if not (isinstance(which, int) and row.differs):
            return instance
        if which not in self._restored:
            self._restored[which] = self._with_differences(instance, row)
        return self._restored[which]

    def _row(self, which: int | StoredRow) -> StoredRow:
        row = self._stored[which] if isinstance(which, int) else which
        assert row is not None
        return row

    def _with_differences(self, loaded: Model, row: StoredRow) -> Model:
        def decoded(values: Any) -> dict[str, Any]:
            try:
                return {name: arguments.decode(value, self.lazy) for name, value in values.items()}
            except CannotFill as error:
                giving_up.give_up(error, owner=self)

        for name, value in decoded(row.replaced).items():
            # The view may have worked its own value out from the one that is now gone.
            if vars(loaded).get(name) != value:
                giving_up.give_up(CannotFill(f"{row.label}.{name} has changed"), owner=self)

        instance = instances.snapshot_of(loaded)  # another argument may be the same row without
        vars(instance).update(decoded(row.attributes))
        instance._state.fields_cache.update(decoded(row.related))
        for name, members in decoded(row.prefetched).items():
            query = Placeholder(giving_up.attribute(row.label, name), self)
            instances.set_prefetched(instance, name, members, query)
        for name in row.unstored:
            placeholder: Any = Placeholder(giving_up.attribute(row.label, name), self)
            is_related = name in row.related
            (instance._state.fields_cache if is_related else vars(instance))[name] = placeholder
        return instance


def unstored_in(rows: Iterable[StoredRow | None]) -> set[str]:
    """What these rows lack on a hit, in the words of `giving_up.py`."""
    return {
        giving_up.attribute(row.label, name)
        for row in rows
        if row
        for name in (*row.unstored, *row.prefetched)
    }


class LazyRow(SimpleLazyObject):  # type: ignore[type-arg]
    """Knows which row it is, so that `product.pk` and a fragment's key need no query."""

    def __init__(self, key: RowKey, load: Callable[[], Model]) -> None:
        super().__init__(load)
        meta = key.model._meta
        state = ModelState()
        state.db = key.database
        state.adding = False
        known = {"_meta": meta, "_state": state, "pk": key.pk, meta.pk.attname: key.pk}
        vars(self).update(known, _model=key.model)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Model]:  # type: ignore[override]
        return vars(self)["_model"]  # type: ignore[no-any-return]

    def __getitem__(self, name: Any) -> Any:
        # A template tries this before it tries an attribute.
        if not hasattr(self.__class__, "__getitem__"):
            raise TypeError(f"{self.__class__.__name__!r} object is not subscriptable")
        return super().__getitem__(name)
