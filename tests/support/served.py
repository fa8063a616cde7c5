"""A small site to run under real web servers. It counts what it does in the cache."""

import asyncio
import json
import os
import time

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from django_redis import get_redis_connection

from django_stampede import cache_exempt, cache_flexible, get_cache
from tests import settings as stock

settings.configure(
    **{name: getattr(stock, name) for name in dir(stock) if name.isupper()}
    | {
        "ROOT_URLCONF": __name__,
        "CACHES": {"default": json.loads(os.environ["CACHE"])},
        "MIDDLEWARE": [*stock.MIDDLEWARE, "django_stampede.middleware.FlexibleCacheMiddleware"],
    }
)
wsgi, asgi = get_wsgi_application(), get_asgi_application()
get_cache().remember("used before the fork", 60, int)
redis = get_redis_connection()


def count_run():
    """Past the backend, to which counting is an effect that keeps a page from being stored."""
    return redis.incr(get_cache().make_key("runs"))


def build():
    """Takes 800 ms, and then for as long as the key "hold" exists."""
    deadline = time.monotonic() + 60
    number = count_run()
    time.sleep(0.8)
    while redis.exists(get_cache().make_key("hold")) and time.monotonic() < deadline:
        time.sleep(0.02)
    return number


def page(request):
    return HttpResponse(build())


async def async_page(request):
    return HttpResponse(await asyncio.to_thread(build))


@cache_exempt
def value(request):
    return HttpResponse(get_cache().flexible("k", (60, 600), build))


@cache_exempt
def hot(request):
    """Takes 800 ms on a miss, and says when its query started."""

    def query():
        began = time.time()
        time.sleep(0.8)
        return began

    return HttpResponse(get_cache().remember("hot", 60, query, tags="hot"))


async def async_value(request):
    return HttpResponse(await get_cache().aflexible("k", (60, 600), build))


def failing(request):
    count_run()
    time.sleep(0.3)
    return HttpResponse(status=500)


urlpatterns = [
    path("failing/", failing),
    path("hot/", hot),
    path("async-value/", cache_exempt(async_value)),
    path("middleware/", page),
    path("decorator/", cache_flexible(60, 600)(page)),
    path("async/", cache_flexible(60, 600)(async_page)),
    path("value/", value),
]
