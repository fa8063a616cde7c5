"""Writers race readers, each in a process of its own, through values in fragments in pages."""

import asyncio
import mmap
import random
import time
import uuid
from contextlib import ExitStack

import pytest
from django.core.cache import cache
from django.core.management import call_command
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import AsyncClient, Client

from django_stampede import cache_flexible
from tests.support import databases, site
from tests.support.databases import Worker
from tests.support.tracker import stamp_after_the_callback
from tests.tracking.library.models import Author, Book, Shelf

# Each has one row, whose number only goes up.
COUNTERS = [(Author, "note"), (Book, "title"), (Shelf, "label")]
DONE = len(COUNTERS)
WRITES = 60
PAGE = """{% load stampede %}
{% cache_flexible 600 600 inner %}{{ in_value }} {{ in_view }}{% endcache_flexible %} {{ in_page }}
"""


def shared_numbers(path):
    """Each number that has been committed, and then whether the race is over."""
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def create_rows():
    call_command("migrate", run_syncdb=True, verbosity=0)
    for model, field in COUNTERS:
        model.objects.create(**{field: "0"})


def write(path, seed):
    committed, rng = shared_numbers(path), random.Random(seed)
    for _ in range(WRITES):
        time.sleep(rng.uniform(0, 0.04))
        index = rng.randrange(len(COUNTERS))
        (model, field), number = COUNTERS[index], committed[index] + 1
        kind = rng.choice(["update", "raw", "transaction", "rollback"])
        if kind == "update":
            model.objects.update(**{field: number})
        elif kind == "raw":
            table = connection.ops.quote_name(model._meta.db_table)
            with connection.cursor() as cursor:
                cursor.execute(f"update {table} set {field} = %s", [str(number)])
        else:
            with transaction.atomic():
                model.objects.update(**{field: number if kind == "transaction" else -1})
                time.sleep(rng.uniform(0, 0.005))
                transaction.set_rollback(kind == "rollback")
        committed[index] = number - (kind == "rollback")
        if committed[DONE]:
            break
    committed[DONE] = 1


def read(path, seed):
    """The first response with an old row, if any, and how many were hits."""
    committed, rng, page, hits = shared_numbers(path), random.Random(seed), site.template(PAGE), 0

    def query(index):
        model, field = COUNTERS[index]
        number = model.objects.values_list(field, flat=True).get()
        time.sleep(rng.uniform(0, 0.008))
        return number

    def view(request):
        context = {
            "in_value": lambda: cache.remember("value", 600, lambda: query(0)),
            "in_view": query(1),
            "in_page": lambda: query(2),
        }
        return HttpResponse(page.render(context, request))

    site.urlpatterns[:] = [site.path("cached/", cache_flexible(600, 600)(view))]
    site.urlpatterns.append(site.path("plain/", view))
    site.clear_url_caches()
    sync, asynchronous = Client(), AsyncClient()
    while not committed[DONE]:
        least, url = committed.tolist()[:DONE], rng.choice(["/cached/", "/cached/", "/plain/"])
        response = sync.get(url) if rng.random() < 0.8 else asyncio.run(asynchronous.get(url))
        hits += "hit" in response.get("Cache-Status", "")
        shown = [int(number) for number in response.content.split()]
        if any(number < bound for number, bound in zip(shown, least, strict=True)):
            committed[DONE] = 1
            return (shown, least), hits
        time.sleep(0.002)
    return None, hits


@pytest.fixture
def race(request, deploy, tmp_path):
    """`race(seed)` gives the old rows that were shown."""
    database, topology = request.param
    config = {**deploy(topology).config, "KEY_PREFIX": uuid.uuid4().hex[:8]}
    config["STAMPEDE"] = {"TRACK": {}}
    (path := tmp_path / "committed").write_bytes(bytes(8 * (DONE + 1)))
    with ExitStack() as stack:
        database = stack.enter_context(getattr(databases, database)())
        writer, *readers = (stack.enter_context(Worker(database, config)) for _ in range(4))
        writer(create_rows)

        def race(seed, prepare=int):
            shared_numbers(path)[DONE] = 0
            for number, reader in enumerate(readers):
                reader(prepare)
                reader.start(read, path, seed * 10 + number)
            writer(write, path, seed)
            old, hits = zip(*(reader.result() for reader in readers), strict=True)
            return list(filter(None, old)), sum(hits)

        yield race


def set_ups():
    yield ("sqlite", "standalone")
    for set_up in [("postgresql", "standalone"), ("mariadb", "standalone"), ("sqlite", "cluster")]:
        yield pytest.param(set_up, marks=pytest.mark.slow)


@pytest.mark.parametrize("race", list(set_ups()), indirect=True, ids="-".join)
def test_no_reader_gets_an_old_row_unless_stamps_are_taken_late(race):
    outcomes = [race(seed) for seed in (1, 2)]
    assert [old for old, _ in outcomes] == [[], []]
    assert sum(hits for _, hits in outcomes) > 0
    assert any(race(seed, stamp_after_the_callback)[0] for seed in range(3, 13))
