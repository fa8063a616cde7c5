"""The pytest fixture. It has no entry point, so pytest loads it only for those who name it."""

from collections.abc import Iterator

import pytest

from django_stampede.isolation import empty_caches


@pytest.fixture  # type: ignore[untyped-decorator]
def empty_cache() -> Iterator[None]:
    """Gives the test an empty cache, without flushing anything."""
    with empty_caches():
        yield
