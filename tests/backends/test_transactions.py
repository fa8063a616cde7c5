"""What a transaction means for the cache, with or without TRACK."""

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_stampede import untracked
from tests.support.callers import Loader, never, spawn
from tests.support.params import EVERY_STORE
from tests.support.site import template
from tests.support.tracking import name, rename, title
from tests.tracking.library.models import Author, Book


@pytest.fixture
def ann(transactional_db):
    Book.objects.create(title="Rain", author=Author.objects.create(name="Ann"))


DELETES = {
    "delete": lambda cache: cache.delete("k"),
    "delete_many": lambda cache: cache.delete_many(["other", "k"]),
    "adelete": lambda cache: async_to_sync(cache.adelete)("k"),
}
BUILDS = [
    lambda cache: cache.remember("k", 60, lambda: "old rows"),
    lambda cache: cache.get_or_set("k", lambda: "old rows"),
    lambda cache: cache.flexible("k", (60, 600), lambda: "old rows"),
]
PLAIN_WRITES = [
    lambda cache: cache.add("k", "mine"),
    lambda cache: cache.get_or_set("k", "mine"),
    lambda cache: cache.remember("k", 60, lambda: "old rows") and cache.set("k", "mine"),
]


@pytest.mark.usefixtures("db")
class TestDelete:
    @pytest.fixture(params=EVERY_STORE)
    def deployment(self, request, deploy):
        return deploy(request.param)

    @pytest.fixture
    def committing(self, django_capture_on_commit_callbacks):
        return lambda: django_capture_on_commit_callbacks(execute=True)

    @pytest.mark.parametrize("delete", DELETES)
    def test_what_was_built_before_the_commit_goes(self, cache, committing, delete):
        for build in BUILDS:
            with committing():
                DELETES[delete](cache)
                spawn(build, cache).result()
                assert cache.get("k") == "old rows"
            assert cache.get("k") is None

    def test_so_does_a_build_that_is_under_way(self, cache, committing):
        with committing():
            cache.delete("k")
            building = spawn(cache.remember, "k", 60, load := Loader("old rows", held=True))
            load.wait_until_running()
        load.finish()
        assert (building.result(), cache.get("k")) == ("old rows", None)

    def test_a_plain_value_or_a_lock_stays(self, cache, committing):
        for write in PLAIN_WRITES:
            with committing():
                cache.delete("k")
                spawn(write, cache).result()
            assert cache.get("k") == "mine"
        with committing():
            cache.delete("k")
            assert cache.lock("k", 60).acquire(blocking=False)
        assert cache.lock("k").locked()


def in_untracked_block():
    with untracked():
        return name()


FRAGMENT = "{% load stampede %}{% cache_flexible 60 600 f %}{{ name }}{% endcache_flexible %}"
READS = {
    "remember": lambda cache: cache.remember("k", 60, name),
    "aremember": lambda cache: async_to_sync(cache.aremember)("k", 60, name),
    "get_or_set": lambda cache: cache.get_or_set("k", name),
    "track=False": lambda cache: cache.remember("k", 60, name, track=False),
    "untracked()": lambda cache: cache.remember("k", 60, in_untracked_block),
    "nested": lambda cache: cache.remember(
        "outer", 60, lambda: cache.remember("k", 60, name, track=False)
    ),
    "fragment": lambda cache: template(FRAGMENT).render({"name": name}),
}


@pytest.mark.parametrize("setting", [{}, {"TRACK": {"IGNORE": ["library"]}}])
@pytest.mark.parametrize("read", READS)
def test_nothing_is_stored_from_uncommitted_rows(ann, configure, setting, read):
    cache = configure(**setting)
    with transaction.atomic():
        rename()
        assert READS[read](cache) == "Bo"
        transaction.set_rollback(True)
    assert READS[read](cache) == "Ann"


def test_nor_from_a_row_that_the_callback_made(ann, cache):
    with transaction.atomic():
        cache.remember("k", 60, lambda: Author.objects.create(name="Cy").pk)
    assert cache.get("k") is None


def test_other_tables_and_the_callbacks_own_commits_are_stored(ann, cache):
    def rename_and_read():
        with transaction.atomic():
            rename("Cy")
            return name()

    with transaction.atomic():
        rename()
        cache.remember("title", 60, title)
    cache.remember("name", 60, rename_and_read)
    assert cache.get_many(["title", "name"]) == {"title": "Rain", "name": "Cy"}


def test_a_test_case_still_sees_caching_work(db, cache):
    with transaction.atomic():
        Author.objects.create(name="Ann")
        cache.remember("k", 60, name)
    assert cache.remember("k", 60, never) == "Ann"
