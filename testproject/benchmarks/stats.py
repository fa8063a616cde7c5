"""What STATS costs a hit."""

from functools import partial

from django.conf import settings
from django.core.cache import caches
from django.test import override_settings

from django_stampede.ops.stats.summary import summarize
from testproject.benchmarks.browser import visit
from testproject.benchmarks.measure import Comparison, interleave, timed
from testproject.benchmarks.site import BODY, PAIR, application, load, only_hits

VALUE = b"x" * 100


def compare(title, without, counted, expected):
    calls = {"without STATS": without, "with STATS": counted}
    with only_hits(calls.values(), expected):
        # Many short rounds, as the difference is smaller than the machine's noise.
        samples = interleave({name: timed(call, calls=20) for name, call in calls.items()}, 401)
    return Comparison(title, "µs", samples, {"with STATS": 1.03})


def value_hit(alias):
    return partial(caches[alias].flexible, "stats", PAIR, partial(load, VALUE))


def page_hit(path):
    return lambda: visit(application, path).text


def run(server):
    counting = {**settings.OURS, "KEY_PREFIX": "counted", "STAMPEDE": {"STATS": True}}
    plain = {**settings.OURS, "KEY_PREFIX": "ignored"}
    with override_settings(CACHES={"default": plain, "counted": counting}):
        yield compare("Counted hit, 100 B", value_hit("default"), value_hit("counted"), VALUE)
        pages = page_hit("/cache_flexible/"), page_hit("/counted/")
        yield compare("Counted page hit, 10 KB", *pages, BODY)
        counted = summarize("counted").by_kind
        assert counted["values"].hit and counted["pages"].hit
