"""Quiet columns: those that are often written and seldom shown.

A query for instances loads every column, so a saved draft would change the rows of every menu. A
page or fragment is compared without a quiet column unless its render read that attribute.
"""

from collections.abc import Collection
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db.models import Field

from django_stampede.core.capture import open_captures
from django_stampede.hooks import fields
from django_stampede.hooks.queries import OrmQuery

_WAGTAILS_DRAFT = (
    "draft_title",
    "has_unpublished_changes",
    "latest_revision",
    "latest_revision_created_at",
)


def quiet_fields(labels: Collection[str]) -> frozenset[int]:
    """The `id()`s of the usual ones, and of those among the labels in `IGNORE`."""
    drafts = (f"wagtailcore.Page.{name}" for name in _WAGTAILS_DRAFT)
    found: set[object] = set()
    for label in (f"{settings.AUTH_USER_MODEL}.last_login", *drafts, *labels):
        model, _, name = label.rpartition(".")
        try:
            candidates = apps.get_model(model)._meta.concrete_fields
        except (LookupError, ValueError):
            continue
        found.update(each for each in candidates if each.name == name and not each.primary_key)
    return frozenset(map(id, found))


def quiet_columns(query: OrmQuery, quiet: frozenset[int]) -> tuple[tuple[int, int], ...]:
    """The position and the field's `id()` of each. Their reads are seen from now on."""
    if not query.loads_instances:
        return ()
    return tuple(
        (position, id(field)) for position, field in query.columns_of(quiet) if fields.watch(field)
    )


def note_field_read(field: "Field[Any, Any]") -> None:
    # In all of them: the instance may have been loaded outside an `untracked()` block.
    for capture in open_captures.get():
        capture.database.fields_read.add(id(field))
