"""One caller, warm keys. The client and the server share one core."""

import asyncio
import threading
import time
from functools import partial

import cacheops
import cashews
from django.conf import settings
from django.core.cache import caches
from django.template import engines
from dogpile.cache import make_region

from testproject.benchmarks.browser import visit
from testproject.benchmarks.measure import (
    CALLS,
    ROUNDS,
    Comparison,
    checked,
    compare,
    interleave,
    timed,
)
from testproject.benchmarks.site import BODY, PAIR, application, load, only_hits

SIZES = {"100 B": 100, "10 KB": 10_000, "200 KB": 200_000}


def values(label, size):
    ours, local, theirs = caches["default"], caches["local"], caches["django-redis"]
    region = make_region().configure("dogpile.cache.redis", arguments={"url": settings.URL})
    value, key = b"x" * size, f"value{size}"

    def build():
        return load(value)

    from_cacheops = cacheops.cached(timeout=3600, extra=size)(build)
    theirs.set(key, value, 3600)
    calls = {
        "django-redis get": lambda: theirs.get(key),
        "get": lambda: ours.get(key),
        "remember": lambda: ours.remember(key, 3600, build),
        "flexible": lambda: ours.flexible(f"f{size}", PAIR, build),
        "flexible, two tags": lambda: ours.flexible(f"t{size}", PAIR, build, tags=("a", "b")),
        "flexible, LOCAL": lambda: local.flexible(key, PAIR, build),
        "dogpile.cache": lambda: region.get_or_create(key, build),
        "cacheops": from_cacheops,
    }
    if "vcache" in settings.CACHES:
        vcache = caches["vcache"]
        vcache.set(f"v{size}", value, 3600)
        calls["django-vcache get"] = lambda: vcache.get(f"v{size}")
    targets = {"get": 1.05, "remember": 1, "flexible": 1, "flexible, LOCAL": 0.15}
    with only_hits(calls.values(), value):
        return compare(f"Hit, {label}", calls, targets)


def stale():
    ours, finish = caches["default"], threading.Event()
    ours.put("fresh", b"x" * 100, PAIR)
    ours.put("stale", b"x" * 100, (0, 3600))

    def held():
        return finish.wait(120)

    calls = {name: lambda name=name: ours.flexible(name, PAIR, held) for name in ("fresh", "stale")}
    try:
        return compare("Hit while a refresh runs, 100 B", calls, {"stale": 1.2})
    finally:
        finish.set()


def sets(label, size):
    ours, theirs, value = caches["default"], caches["django-redis"], b"x" * size
    calls = {
        "django-redis set": lambda: theirs.set("s", value),
        "set": lambda: ours.set("s", value),
    }
    return compare(f"Set, {label}", calls, {"set": 1.3})


def deletes():
    keys = []

    def refill():
        keys[:] = [f"d{n}" for n in range(CALLS)]
        caches["default"].set_many(dict.fromkeys(keys, b"x" * 100))

    contenders = {
        name: timed(lambda cache=caches[alias]: cache.delete(keys.pop()), refill)
        for name, alias in (("django-redis delete", "django-redis"), ("delete", "default"))
    }
    return Comparison("Delete", "µs", interleave(contenders, ROUNDS), {"delete": 1.3})


def async_values():
    ours, theirs, value = caches["default"], caches["django-redis"], b"x" * 100
    theirs.set("async", value, 3600)
    other = cashews.Cache()
    other.setup(settings.URL)

    async def aload():
        return value

    calls = {
        "django-redis aget": lambda: theirs.aget("async"),
        "aget": lambda: ours.aget("async"),
        "aflexible": lambda: ours.aflexible("aflexible", PAIR, aload),
        "cashews": other(ttl=3600, key="cashews")(aload),
    }
    if "vcache" in settings.CACHES:
        vcache = caches["vcache"]
        vcache.set("avcache", value, 3600)
        calls["django-vcache aget"] = lambda: vcache.aget("avcache")

    async def microseconds(call):
        began = time.perf_counter()
        for _ in range(CALLS):
            await call()
        return (time.perf_counter() - began) / CALLS * 1e6

    with asyncio.Runner() as runner:
        contenders = {n: lambda c=call: runner.run(microseconds(c)) for n, call in calls.items()}
        samples = interleave(contenders, ROUNDS)
        runner.run(other.close())
    return Comparison("Async hit, 100 B", "µs", samples, {"aflexible": 0.6})


def has_body(response):
    assert response.text == BODY


def pages():
    paths = {
        "cache_page": "/cache_page/",
        "cache_flexible": "/cache_flexible/",
        "cache_flexible, LOCAL": "/local/",
    }
    calls = {name: partial(visit, application, path) for name, path in paths.items()}
    with only_hits(calls.values()):
        samples = interleave({n: checked(call, has_body) for n, call in calls.items()}, ROUNDS)
    title = "Page hit, 10 KB, through the WSGI handler"
    return Comparison(title, "µs", samples, {"cache_flexible": 0.7})


def fragments():
    sources = {
        "{% cache %}": '{% load cache %}{% cache 3600 f pk using="django-redis" %}'
        "{{ body }}{% endcache %}",
        "{% cache_flexible %}": "{% load stampede %}{% cache_flexible 3600 7200 f pk %}"
        "{{ body }}{% endcache_flexible %}",
    }
    context = {"pk": 7, "body": partial(load, BODY)}
    templates = {name: engines["django"].from_string(source) for name, source in sources.items()}
    calls = {name: lambda t=template: t.render(context) for name, template in templates.items()}
    with only_hits(calls.values(), BODY):
        return compare("Fragment hit, 10 KB", calls, {"{% cache_flexible %}": 1})


def run(server):
    yield from (values(label, size) for label, size in SIZES.items())
    yield stale()
    yield from (sets(label, size) for label, size in SIZES.items())
    yield from (section() for section in (deletes, async_values, pages, fragments))
