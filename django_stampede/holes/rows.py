"""Rows that holes were given. They are loaded again when first used, one query per model."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from django.db import router
from django.db.models import Model
from django.db.models.base import ModelState
from django.utils.functional import SimpleLazyObject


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


class Rows:
    """The rows of one response."""

    def __init__(self) -> None:
        self.loaded: dict[RowKey, Model | None] = {}
        self._expected: dict[tuple[type[Model], str], set[object]] = defaultdict(set)

    def expect(self, key: RowKey) -> None:
        """Load this row along with the first of its model that is needed."""
        if key not in self.loaded:
            self._expected[key[:2]].add(key.pk)

    def get(self, key: RowKey) -> Model | None:
        """None if it has been deleted."""
        if key not in self.loaded:
            model, database, _ = key
            pks = {key.pk, *self._expected.pop((model, database), ())}
            # Compiling the model's default ordering can take a quarter of the time.
            rows = model._base_manager.using(database).filter(pk__in=pks).order_by()
            found = {row.pk: row for row in rows}
            self.loaded.update({RowKey(model, database, pk): found.get(pk) for pk in pks})
        return self.loaded[key]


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
