import time

from django_stampede import get_cache
from testproject.shop import queries

KEPT_FOR = 600


class QueryLog:
    """The runs of the slow query that one burst caused, in whichever worker."""

    def __init__(self, burst):
        self._key = f"lab:queries:{burst}"

    def run_query(self):
        cache = get_cache()
        cache.add(self._key, 0, KEPT_FOR)
        number, began = cache.incr(self._key), time.time()
        try:
            return queries.bestsellers()
        finally:
            cache.set(f"{self._key}:{number}", {"start": began, "end": time.time()}, KEPT_FOR)

    def finished(self):
        cache = get_cache()
        keys = [f"{self._key}:{n + 1}" for n in range(cache.get(self._key, 0))]
        return list(cache.get_many(keys).values())
