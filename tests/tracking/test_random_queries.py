"""Whatever is read and written, in whichever process, the cache gives what the database has."""

import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from unittest import mock

import pytest
from django.core.cache import cache
from django.db import OperationalError

from django_stampede.tracking import marks
from tests.support import databases, random_queries
from tests.support.databases import DATABASES, Worker, create_tables
from tests.tracking.library.models import Author, Book, Shelf


@contextmanager
def two_workers(kind, config):
    config = {**config, "KEY_PREFIX": uuid.uuid4().hex[:8], "STAMPEDE": {"TRACK": {}}}
    with (
        getattr(databases, kind)() as database,
        Worker(database, config) as writer,
        Worker(database, config) as reader,
    ):
        writer(create_tables)
        reader(start, "first")  # on SQLite, it goes by labels only once it has written
        yield writer, reader


@pytest.fixture(scope="module", params=DATABASES)
def pair(request, deploy):
    with two_workers(request.param, deploy("standalone").config) as workers:
        yield workers


def start(seed):
    for model in (Book, Author, Shelf):
        model.objects.all().delete()
    write([f"{seed}.start.{number}" for number in range(30)])


def write(seeds, without=None):
    """`without` tells which marks the ledger is not to hear of."""
    names_to_stamp = marks.names_to_stamp

    def fewer(*args):
        return {name for name in names_to_stamp(*args) if not KINDS[without](name.split("\t")[1])}

    with ExitStack() as stack:
        if without:
            stack.enter_context(
                mock.patch("django_stampede.tracking.tracker.names_to_stamp", fewer)
            )
        for seed in seeds:
            with suppress(OperationalError):  # a deadlock
                random_queries.write(seed)


KINDS = {
    "row": lambda mark: mark[0] == "#",
    "column": lambda mark: mark[0] == "." and "=" not in mark,
    "save": lambda mark: mark == "^",
    "insert": lambda mark: mark == "+",
    "foreign key": lambda mark: "_id=" in mark,
    "label": lambda mark: mark.startswith(".name="),
}


def read(seeds, compare=True):
    """How many reads were plain hits, rechecked, built, or wrong."""
    counts = Counter()
    for seed in seeds:
        query = mock.Mock(side_effect=partial(random_queries.read, seed))
        was_fresh = cache.inspect(seed).state == "fresh"
        cached = cache.remember(seed, 600, lambda q=query: q())
        counts["built" if query.called else "hit" if was_fresh else "rechecked"] += 1
        if compare and cached != random_queries.read(seed):
            counts[f"wrong: {seed}"] += 1
    return counts


def rounds(workers, seed, count, without=None):
    writer, reader = workers
    writer(start, seed)
    queries = [f"{seed}.{number}" for number in range(60)]
    for number in range(count):
        yield reader(read, queries)
        writer(write, [f"{seed}.write.{number}"], without)


def wrong_in(counts):
    return [name for name in counts if name.startswith("wrong")]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 3))]
)
def test_no_read_is_old(pair, seed):
    counts = sum(rounds(pair, seed, 30 if seed else 6), Counter())
    assert wrong_in(counts) == []
    assert counts["hit"] > counts["built"] > 0
    assert counts["rechecked"] > 0


@pytest.mark.slow
def test_nor_after_writes_that_came_during_the_reads(pair):
    writer, reader = pair
    writer(start, "concurrent")
    queries = [f"concurrent.{number}" for number in range(40)]
    for number in range(20):
        writer.start(write, [f"concurrent.{number}.{each}" for each in range(15)])
        reader(read, queries, False)
        writer.result()
        assert wrong_in(reader(read, queries)) == []


@pytest.mark.slow
def test_nor_on_a_cluster(deploy):
    with two_workers("sqlite", deploy("cluster").config) as workers:
        counts = sum(rounds(workers, "cluster", 30), Counter())
    assert wrong_in(counts) == []
    assert counts["rechecked"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_mark_is_needed(pair, kind):
    if kind == "label" and pair[0](databases.vendor_of) == "mysql":
        pytest.skip("MySQL ignores case, so no query goes by labels.")
    counts = (each for seed in range(8) for each in rounds(pair, f"{kind[0]}{seed}", 40, kind))
    assert any(map(wrong_in, counts))
