"""One release of a small shop, for a web server or, with `python -m`, a management command."""

import json
import os
import time

from django.conf import settings
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.template import engines
from django.urls import path
from django_redis import get_redis_connection

from django_stampede import cache_exempt, get_cache, invalidate_url
from tests import settings as stock

RELEASE = os.environ["RELEASE"]
settings.configure(
    **{name: getattr(stock, name) for name in dir(stock) if name.isupper()}
    | {
        "ROOT_URLCONF": __name__,
        "CACHES": {"default": json.loads(os.environ["CACHE"])},
        "MIDDLEWARE": [*stock.MIDDLEWARE, "django_stampede.middleware.FlexibleCacheMiddleware"],
        "STAMPEDE_PAGES": {"RELEASE": RELEASE, "TTL": (600, 3600)},
    }
)
wsgi = get_wsgi_application()
TEMPLATE = engines["django"].from_string(
    f"{{% load stampede %}}page-of-{RELEASE} "
    f"{{% cache_flexible 600 3600 menu tags='menu' %}}menu-of-{RELEASE} {{{{ menu }}}}"
    "{% endcache_flexible %} {{ number }} {{ price }}"
)


def product(request, number):
    """Plain keys stand in for the database, and note how many queries ran at once."""
    cache = get_cache()
    # Past the backend, to which counting is an effect that keeps a page from being stored.
    redis, running = get_redis_connection(), cache.make_key("running")
    cache.set(f"at once:{redis.incr(running)}", True, None)
    rows = {"price": cache.get(f"price:{number}", 1), "menu": lambda: cache.get("menu", "tea")}
    time.sleep(0.05)
    redis.decr(running)
    return HttpResponse(TEMPLATE.render({"number": number, **rows}, request))


@cache_exempt
def set_price(request, number, price):
    get_cache().set(f"price:{number}", price, None)
    invalidate_url(f"/product/{number}/")
    return HttpResponse()


@cache_exempt
def set_menu(request, text):
    get_cache().set("menu", text, None)
    get_cache().invalidate_tags("menu")
    return HttpResponse()


urlpatterns = [
    path("product/<int:number>/", product),
    path("set-price/<int:number>/<int:price>/", set_price),
    path("set-menu/<text>/", set_menu),
]

if __name__ == "__main__":
    execute_from_command_line()
