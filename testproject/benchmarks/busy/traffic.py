"""The views and writes of one run. It is seeded, so each run makes the same ones."""

import difflib
import random
from importlib import import_module
from itertools import accumulate

from django.core.management import call_command

from django_stampede.testing import capture_refreshes
from testproject.benchmarks.busy.report import ALL, Result
from tests.sites.harness import Visitor, comparable, counting_queries, is_hit

SEED = 1
VIEWS_PER_WRITE = 10
MEMBERS_SHARE = 0.2  # of the views. The rest are first visits.
SAMPLE_EVERY = 4


class Zipf:
    """The nth most popular URL is asked for 1/n as often as the first. The ranks are random."""

    def __init__(self, urls, rng):
        self._urls = rng.sample(urls, len(urls))
        self._weights = list(accumulate(1 / rank for rank in range(1, len(urls) + 1)))
        self._rng = rng

    def pick(self, among=None):
        while True:
            (url,) = self._rng.choices(self._urls, cum_weights=self._weights)
            if among is None or url in among:
                return url


def measure(site_name, url_count, view_count):
    module = import_module(f"testproject.benchmarks.busy.{site_name}")
    call_command("migrate", run_syncdb=True, verbosity=0)
    kinds = module.create_content(url_count)
    rng = random.Random(SEED)
    popular = Zipf(list(kinds), rng)
    people = module.People(rng, popular)
    guest = Visitor()
    _warm(people.members[0], kinds)

    result = Result(module.NAME, len(kinds), module.LEAST_HITS, module.MOST_SQL)
    for number in range(view_count):
        if number % VIEWS_PER_WRITE == 0:
            write = rng.choice(people.writes)
            with capture_refreshes(execute=True):
                write()
            result.writes[write.__name__] += 1

        guest.forget_cookies()
        is_member = rng.random() < MEMBERS_SHARE
        visitor = rng.choice(people.members) if is_member else guest
        url = popular.pick()
        groups = ALL, "By members" if is_member else "By new guests", f"Of {kinds[url]}"
        _view(visitor, url, result, groups, is_sampled=number % SAMPLE_EVERY == 0)
    return result


def _warm(member, urls):
    # With a request on this thread, the cache finds the site's thread-locals before it is filled.
    with capture_refreshes(execute=True):
        member.client.get(next(iter(urls)))
    options = {"url": list(urls), "concurrency": 1, "verbosity": 0}
    call_command("warm_cache", "--base-url=http://testserver", **options)


def _view(visitor, url, result, groups, is_sampled):
    """A sampled view is first made without the cache."""
    if is_sampled:
        expected, uncached_queries = visitor.uncached(url)
    # What the cache would render in the background is run here, so that its queries count.
    with counting_queries() as queries, capture_refreshes(execute=True):
        response = visitor.client.get(url)
    assert response.status_code == 200, url

    is_rechecked = "detail=rechecked" in response["Cache-Status"]
    is_compared = is_sampled and is_hit(response)
    diff = []
    if is_compared:
        diff = list(difflib.unified_diff(comparable(expected), comparable(response), n=1))
    if diff:
        result.differences.append("\n".join([url, *diff]))

    for group in groups:
        counts = result.groups[group]
        counts.views += 1
        counts.plain_hits += is_hit(response) and not is_rechecked
        counts.rechecked_hits += is_rechecked
        counts.queries += len(queries)
        counts.compared_hits += is_compared
        counts.differing_hits += bool(diff)
        if is_sampled:
            counts.sampled += 1
            counts.uncached_queries += uncached_queries
