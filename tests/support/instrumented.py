"""Serves a sync and an async view under a monitoring tool, and prints what the tool saw."""

import asyncio
import json
import re
import sys
import uuid

import django
from django.conf import settings
from django.core.cache import cache
from django.http import HttpResponse
from django.test import AsyncClient, Client
from django.urls import path

PAGE = "<html><body></body></html>"


def sync_view(request):
    cache.set("a", 1)
    assert (cache.get_many(["a"]), cache.get_or_set("b", lambda: 2)) == ({"a": 1}, 2)
    assert cache.remember("<key>", 60, lambda: 3) == cache.remember("<key>", 60, list)
    return HttpResponse(PAGE)


async def async_view(request):
    await cache.aset("a", 1)
    await cache.aset_many({"a": 1})
    assert (await cache.aget_many(["a"]), await cache.aincr("a")) == ({"a": 1}, 2)
    assert await cache.aget_or_set("b", lambda: 2) == await cache.aget("b")
    assert await cache.aremember("<key>", 60, list) == 3
    return HttpResponse(PAGE)


urlpatterns = [path("sync/", sync_view), path("async/", async_view)]


def visit(view):
    if view == "sync":
        return Client().get("/sync/")
    return asyncio.run(AsyncClient().get("/async/"))


def toolbar():
    from debug_toolbar.toolbar import debug_toolbar_urls

    urlpatterns.extend(debug_toolbar_urls())

    def watch(view):
        request_id = re.search(r'data-(?:request|store)-id="(\w+)"', visit(view).content.decode())[
            1
        ]
        query = {"request_id": request_id, "store_id": request_id, "panel_id": "StampedePanel"}
        return Client().get("/__debug__/render_panel/", query).json()["content"]

    return watch


def sentry():
    import sentry_sdk
    from sentry_sdk.integrations.django import DjangoIntegration
    from sentry_sdk.transport import Transport

    class Nowhere(Transport):
        def capture_envelope(self, envelope):
            pass

    crumbs = []
    sentry_sdk.init(
        transport=Nowhere,
        traces_sample_rate=1,
        integrations=[DjangoIntegration(cache_spans=True)],
        before_breadcrumb=lambda crumb, hint: crumbs.append(
            crumb.get("data", {}).get("redis.command")
        ),
    )

    def watch(view):
        crumbs.clear()
        with sentry_sdk.start_span(name=view):
            visit(view)
        return list(crumbs)

    return watch


def tracing():
    from opentelemetry.instrumentation.redis import RedisInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    RedisInstrumentor().instrument(tracer_provider=provider)

    def watch(view):
        spans.clear()
        visit(view)
        return [span.name for span in spans.get_finished_spans()]

    return watch


if __name__ == "__main__":
    tool, url = sys.argv[1:]
    backend = "django_stampede.cache.StampedeCache"
    settings.configure(
        DEBUG=True,
        SECRET_KEY="tests",
        ALLOWED_HOSTS=["testserver"],
        INTERNAL_IPS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        STATIC_URL="/static/",
        INSTALLED_APPS=["django.contrib.staticfiles", "django_stampede", "debug_toolbar"],
        MIDDLEWARE=["debug_toolbar.middleware.DebugToolbarMiddleware"] * (tool == "toolbar"),
        TEMPLATES=[
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
        ],
        DEBUG_TOOLBAR_PANELS=[
            "debug_toolbar.panels.cache.CachePanel",
            "django_stampede.contrib.toolbar.StampedePanel",
        ],
        CACHES={"default": {"BACKEND": backend, "LOCATION": url, "KEY_PREFIX": uuid.uuid4().hex}},
    )
    django.setup()
    watch = globals()[tool]()
    print(json.dumps({view: watch(view) for view in ("sync", "async")}))
