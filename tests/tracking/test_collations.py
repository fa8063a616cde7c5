"""A database may take unlike texts for equal, and then a label's mark says nothing."""

import uuid

import pytest
from django.core.cache import cache
from django.db import connection, models

from tests.support import databases
from tests.support.databases import DATABASES, Worker, create_tables, sql
from tests.tracking.library.models import Author


def ignore_case():
    """By hand, so that the model does not tell. MySQL does so by default."""
    if connection.vendor == "mysql":
        return
    if connection.vendor == "postgresql":
        options = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
        sql(f"CREATE COLLATION nocase ({options})")
        for (index,) in sql("SELECT indexname FROM pg_indexes WHERE indexname ~ 'author.*_like'"):
            sql(f"DROP INDEX {index}")
    field = models.CharField(max_length=50, unique=True, db_collation="nocase")
    field.set_attributes_from_name("name")
    field.model = Author
    with connection.schema_editor() as editor:
        editor.alter_field(Author, Author._meta.get_field("name"), field)


def save(name):
    Author(pk=1, name=name).save()


def read():
    return cache.remember("k", 60, lambda: [each.name for each in Author.objects.filter(name="bo")])


@pytest.mark.parametrize("kind", DATABASES)
def test_a_row_is_found_under_another_spelling(kind, deploy):
    config = {**deploy("standalone").config, "KEY_PREFIX": uuid.uuid4().hex[:8]}
    config["STAMPEDE"] = {"TRACK": {}}
    with (
        getattr(databases, kind)() as database,
        Worker(database, config) as writer,
        Worker(database, config) as reader,
    ):
        writer(create_tables)
        reader(save, "Ann")  # so that it has a catalog from before the change
        writer(ignore_case)
        for saver in (writer, reader):
            saver(save, "Ann")
            assert reader(read) == []
            saver(save, "BO")
            assert reader(read) == ["BO"]
