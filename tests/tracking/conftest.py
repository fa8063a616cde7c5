import pytest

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
