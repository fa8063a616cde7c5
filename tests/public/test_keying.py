"""Arguments that are unequal get a key each."""

from collections import Counter, OrderedDict, defaultdict

import pytest
from django.contrib.auth.models import Group
from django.utils.safestring import mark_safe
from rest_framework.exceptions import ErrorDetail

from django_stampede import memoize
from tests.support.callers import Loader
from tests.support.site import template

FRAGMENT = "{% load stampede %}{% cache_flexible 60 600 f value %}{{ load }}{% endcache_flexible %}"


@pytest.fixture(params=["memoize", "fragment"])
def entries_for(request, cache):
    load = Loader("")

    @memoize(60, key=lambda value: value)
    def function(value):
        return load()

    def count(*values):
        for value in values:
            if request.param == "memoize":
                function(value)
            else:
                template(FRAGMENT).render({"value": value, "load": load})
        return load.runs

    return count


def row_from(database):
    return Group.from_db(database, ["id", "name"], [1, "staff"])


class Replicated:
    def db_for_write(self, model, instance, **hints):
        return {"replica": "default"}.get(instance._state.db)


def test_rows_of_two_databases_differ_unless_one_is_a_replica(entries_for, settings):
    settings.DATABASE_ROUTERS = [Replicated()]
    assert entries_for(row_from("default"), row_from("replica"), Group(pk=1)) == 1
    assert entries_for(row_from("archive")) == 2


class Masked(str):
    def __str__(self):
        return "***"


@pytest.mark.parametrize(
    ("first", "second", "entries"),
    [
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), 2),
        (Masked("a"), Masked("b"), 2),
        (ErrorDetail("a", code="x"), ErrorDetail("a", code="y"), 2),
        ({"a": 1, "b": 2}, defaultdict(int, b=2, a=1), 1),
        (Counter("ab"), Counter("ba"), 1),
        ("a", mark_safe("a"), 1),
    ],
)
def test_only_equal_arguments_share_an_entry(entries_for, first, second, entries):
    assert entries_for(first, second) == entries
