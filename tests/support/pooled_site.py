"""A site on Django's connection pool. It prints what a burst of members got, and any errors."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import django
from django.conf import settings
from django.core.signals import got_request_exception
from django.db import connection
from django.http import HttpResponse
from django.test import RequestFactory
from django.urls import path

POOL_SIZE = 4  # the default
whole_pool_taken = threading.Barrier(POOL_SIZE)


def query():
    with connection.cursor() as cursor:
        cursor.execute("select 1")


def tenant_middleware(get_response):
    def middleware(request):
        query()
        if not hasattr(request, "stampede_replay"):
            whole_pool_taken.wait(20)
        return get_response(request)

    return middleware


def page(request):
    query()
    return HttpResponse("page")


urlpatterns = [path("page/", page)]


def burst(port, cache_config):
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "app"}
    pool = {"timeout": 5}
    settings.configure(
        ALLOWED_HOSTS=["*"],
        CACHES={"default": cache_config},
        DATABASES={
            "default": database | {"HOST": "127.0.0.1", "PORT": port, "OPTIONS": {"pool": pool}}
        },
        INSTALLED_APPS=["django_stampede"],
        MIDDLEWARE=[
            f"{__name__}.tenant_middleware",
            "django_stampede.middleware.FlexibleCacheMiddleware",
        ],
        ROOT_URLCONF=__name__,
    )
    django.setup()
    from django.core.handlers.wsgi import WSGIHandler

    application = WSGIHandler()
    errors = []
    got_request_exception.connect(lambda **kwargs: errors.append(repr(sys.exception())), weak=False)

    def visit(number):
        environ = RequestFactory().get("/page/", HTTP_COOKIE=f"sessionid=member{number}").environ
        response = application(environ, lambda *args: None)
        response.close()
        return response.status_code

    with ThreadPoolExecutor(POOL_SIZE) as threads:
        statuses = list(threads.map(visit, range(2 * POOL_SIZE)))
    print(json.dumps([statuses, errors]))
    connection.close_pool()


if __name__ == "__main__":
    burst(*json.loads(sys.argv[1]))
