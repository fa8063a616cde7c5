import uuid

import pytest

from tests.support import databases
from tests.support.databases import DATABASES, Worker, create_tables
from tests.tracking.library.models import Author, Book


@pytest.fixture
def configure(configure):
    return lambda TRACK=None, **kwargs: configure(TRACK=TRACK or {}, **kwargs)


@pytest.fixture
def ann(cache, transactional_db):
    """An author with one book, in a database that really commits."""
    author = Author.objects.create(name="Ann")
    Book.objects.create(title="Rain", author=author)
    return author


@pytest.fixture(scope="package", params=DATABASES)
def workers(request, deploy):
    """Two processes, a writer and a reader, that share a cache and each kind of database."""
    config = {**deploy("standalone").config, "KEY_PREFIX": uuid.uuid4().hex[:8]}
    config["STAMPEDE"] = {"TRACK": {"IGNORE": ["library.Author.visits"]}}
    with (
        getattr(databases, request.param)() as database,
        Worker(database, config) as writer,
        Worker(database, config) as reader,
    ):
        writer(create_tables)
        yield writer, reader
