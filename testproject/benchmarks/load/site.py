"""The site under load. With `python -m`, it is a command that makes its tables or writes to one."""

import http.client
import json
import logging
import os
import sys
import time

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import HttpResponse
from django.urls import path
from django.views.decorators.cache import never_cache

from django_stampede import cache_exempt, get_cache

GIVEN = json.loads(os.environ["LOAD_SITE"])
TABLES = 300
CACHE = {
    "BACKEND": "django_stampede.cache.StampedeCache",
    "LOCATION": GIVEN["redis"],
    "OPTIONS": {"SOCKET_TIMEOUT": 0.5},
    "STAMPEDE": {"MAX_CONCURRENT_REBUILDS": GIVEN["cap"]},
}
DATABASE = {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": GIVEN["db"],
    "OPTIONS": {"init_command": "PRAGMA synchronous=OFF"},
    "CONN_MAX_AGE": None if "gunicorn" in sys.modules else 0,
}
OURS = GIVEN["cached"]
settings.configure(
    SECRET_KEY="benchmarks",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["django.contrib.contenttypes", *["django_stampede"] * OURS],
    DATABASES={"default": DATABASE},
    CACHES={
        "default": CACHE if OURS else {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}
    },
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        *["django_stampede.middleware.FlexibleCacheMiddleware"] * OURS,
    ],
    LOGGING_CONFIG=None,
)
logging.disable()
wsgi, asgi = get_wsgi_application(), get_asgi_application()


def make_model(number):
    meta = type("Meta", (), {"app_label": "contenttypes"})
    fields = {"__module__": __name__, "Meta": meta, "version": models.IntegerField()}
    return type(f"Table{number}", (models.Model,), fields)


MODELS = [make_model(number) for number in range(TABLES)]


def page(request, ms, kb=5, table=None, **names):
    """It starts with the version that it has read, by which an old page is known."""
    version = 0 if table is None else MODELS[table].objects.get().version
    time.sleep(ms / 1000)
    return HttpResponse(f"{version} {'x' * 1000 * kb}")


def write(table):
    MODELS[table].objects.update(version=models.F("version") + 1)


@cache_exempt
def save(request, table):
    write(table)
    if OURS:
        get_cache().invalidate_tags("catalog")
    return HttpResponse("0")


def for_members(request, ms, name):
    request.session.items()
    return page(request, ms)


def by_accept(request, ms):
    response = page(request, ms, kb=50)
    response["Vary"] = "Accept"
    return response


def calls_itself(request, name):
    time.sleep(0.1)
    own = http.client.HTTPConnection(request.get_host(), timeout=25)
    try:
        own.request("GET", f"/quick/100/{name}/")
        answer = own.getresponse()
        return HttpResponse(answer.read(), status=answer.status)
    finally:
        own.close()


def failing(request, ms):
    time.sleep(ms / 1000)
    return HttpResponse(status=502)


urlpatterns = [
    path("save/<int:table>/", save),
    path("quick/<int:ms>/<name>/", page),
    path("slow/<int:ms>/<name>/", page),
    path("sized/<int:ms>/<int:kb>/<name>/", page),
    path("table/<int:ms>/<int:table>/<name>/", page),
    path("poll/<int:ms>/<name>/", never_cache(page)),
    path("members/<int:ms>/<name>/", for_members),
    path("accept/<int:ms>/", by_accept),
    path("calls-itself/<name>/", calls_itself),
    path("failing/<int:ms>/", failing),
]


def create():
    with connection.schema_editor() as editor:
        for model in MODELS:
            editor.create_model(model)
            model.objects.create(version=0)
    connection.cursor().execute("PRAGMA journal_mode=WAL")


if __name__ == "__main__":
    create() if sys.argv[1] == "create" else write(int(sys.argv[1]))
