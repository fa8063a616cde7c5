"""A site for real web servers, whose middleware keeps a tenant and a request id in variables."""

import asyncio
import contextvars
import json
import logging
import os
import threading
import time
import uuid

from asgiref.local import Local
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.template import engines
from django.urls import path

from django_stampede import cache_exempt
from tests import settings as stock

thread_local, asgiref_local = threading.local(), Local()
tenant = contextvars.ContextVar("tenant", default="-")
request_id = contextvars.ContextVar("request id")
logger = logging.Logger("shop")
logger.addFilter(lambda record: request_id.get())
logger.addHandler(logging.NullHandler())


def middleware(get_response):
    def respond(request):
        request_id.set(uuid.uuid4())
        if "X-Tenant" not in request.headers:
            return get_response(request)
        name = thread_local.tenant = asgiref_local.tenant = request.headers["X-Tenant"]
        token = tenant.set(name)
        try:
            return get_response(request)
        finally:
            del thread_local.tenant, asgiref_local.tenant
            tenant.reset(token)

    return respond


def rendered(read):
    """The tenant, and a name for this render."""
    logger.warning("rendering")
    time.sleep(0.02)
    return f"{read()} {uuid.uuid4()}"


def page(read):
    return lambda request: HttpResponse(rendered(read))


def from_thread_local():
    return getattr(thread_local, "tenant", "-")


async def async_page(request):
    return HttpResponse(await asyncio.to_thread(rendered, lambda: tenant.get()))


@cache_exempt
def fragment(request):
    source = "{% load stampede %}{% cache_flexible 60 600 f %}{{ text }}{% endcache_flexible %}"
    context = {"text": lambda: rendered(from_thread_local)}
    return HttpResponse(engines["django"].from_string(source).render(context, request))


urlpatterns = [
    path("unread/", page(lambda: "-")),
    path("thread-local/", page(from_thread_local)),
    path("asgiref/", page(lambda: getattr(asgiref_local, "tenant", "-"))),
    path("async/", async_page),
    path("fragment/", fragment),
]
last = [f"{__name__}.middleware", "django_stampede.middleware.FlexibleCacheMiddleware"]
settings.configure(
    **{name: getattr(stock, name) for name in dir(stock) if name.isupper()}
    | {
        "ROOT_URLCONF": __name__,
        "CACHES": {"default": json.loads(os.environ["CACHE"])},
        "MIDDLEWARE": [*stock.MIDDLEWARE, *last],
    }
)
wsgi, asgi = get_wsgi_application(), get_asgi_application()
