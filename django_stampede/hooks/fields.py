"""Seeing each read of a few fields' attributes, on all instances of their models."""

import inspect
from functools import partial
from typing import Any

from django.db.models import Field
from django.db.models.fields.related_descriptors import ForeignKeyDeferredAttribute
from django.db.models.query_utils import DeferredAttribute

from django_stampede.hooks import events


class _Announcing(DeferredAttribute):
    def __get__(self, instance: Any, cls: Any = None) -> Any:
        if instance is not None:
            for listener in events.field_read:
                listener(self.field)
        return super().__get__(instance, cls)

    def __delete__(self, instance: object) -> None:
        try:
            del vars(instance)[self.field.attname]
        except KeyError:
            raise AttributeError(self.field.attname) from None


class _Attribute(_Announcing):
    # Without this method, Python would find the value in the instance and never ask.
    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self.field.attname] = value


class _KeyAttribute(_Announcing, ForeignKeyDeferredAttribute):
    pass


_REPLACEMENTS: dict[type, type] = {
    DeferredAttribute: _Attribute,
    ForeignKeyDeferredAttribute: _KeyAttribute,
}
_undo: list[partial[None]] = []


def watch(field: "Field[Any, Any]") -> bool:
    """False if another package has put something of its own in the attribute's place."""
    descriptor = vars(field.model).get(field.attname)
    replacement = _REPLACEMENTS.get(type(descriptor))
    if replacement and _is_overridden(field.model, field.attname):
        return False
    if replacement:
        setattr(field.model, field.attname, replacement(field))
        _undo.append(partial(setattr, field.model, field.attname, descriptor))
    return bool(replacement) or isinstance(descriptor, _Announcing)


def _is_overridden(model: type, name: str) -> bool:
    """Whether a child or a proxy has its own, through which reads would go unseen."""
    attribute = getattr(model, name)
    children: list[type] = model.__subclasses__()
    return any(
        inspect.getattr_static(child, name) is not attribute or _is_overridden(child, name)
        for child in children
    )


def uninstall() -> None:
    while _undo:
        _undo.pop()()
