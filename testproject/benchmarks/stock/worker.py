"""What runs in a contender's process: its settings, its views and its turns."""

import itertools
import time
from collections import Counter
from functools import cache

import django
from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.db import connection
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.shortcuts import render
from django.test import Client
from django.urls import path
from django.views.decorators.cache import never_cache

from testproject.benchmarks.browser import visit

UNCACHED, DJANGO, OURS = "no middleware", "Django's site cache", "django-stampede"
BODY = ('<li class="item"><a href="/books/17/">The title of a book</a>, 9.50</li>\n' * 137)[:10_000]
TURN_SECONDS = 0.04
COOKIES = f"csrftoken={'a' * 32}"
STOCK_MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
STOCK_APPS = [f"django.contrib.{n}" for n in ("auth", "contenttypes", "sessions", "messages")]
STOCK_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
SOURCES = {
    "holes.html": "{% for row in rows %}<li>{{ row }} {{ user.username }}</li>{% endfor %}",
    "list.html": "{% for row in rows %}<li>{{ row.name }}: {{ row.codename }}</li>{% endfor %}",
    "greeting.html": f"{{{{ rows|length }}}} {{{{ user }}}} {{% csrf_token %}} {BODY}",
    **{f"{n}.html": f"{n} {{{{ user.username }}}} {BODY}" for n in range(100)},
}
application = cache(WSGIHandler)
numbers = itertools.count(1)
runs = Counter()


def start(contender, url, folder):
    middleware, installed, backend = STOCK_MIDDLEWARE, STOCK_APPS, "django_redis.cache.RedisCache"
    if contender == DJANGO:
        middleware = [
            "django.middleware.cache.UpdateCacheMiddleware",
            *middleware,
            "django.middleware.cache.FetchFromCacheMiddleware",
        ]
    elif contender != UNCACHED:
        middleware = [*middleware, "django_stampede.middleware.FlexibleCacheMiddleware"]
        installed = [*installed, "django_stampede"]
        backend = "django_stampede.cache.StampedeCache"
    loaders = [("django.template.loaders.locmem.Loader", SOURCES)]
    options = {
        "context_processors": STOCK_PROCESSORS,
        "loaders": [("django.template.loaders.cached.Loader", loaders)],
    }
    database = {"ENGINE": "django.db.backends.sqlite3", "CONN_MAX_AGE": None}
    settings.configure(
        SECRET_KEY="benchmarks",
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        INSTALLED_APPS=installed,
        MIDDLEWARE=middleware,
        TEMPLATES=[
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": options}
        ],
        DATABASES={"default": {**database, "NAME": f"{folder}/{contender}.sqlite3"}},
        CACHES={"default": {"BACKEND": backend, "LOCATION": url, "KEY_PREFIX": contender[:5]}},
    )
    django.setup()
    call_command("migrate", verbosity=0)
    with connection.cursor() as cursor:
        for number in range(100):
            cursor.execute(f"CREATE TABLE t{number} (id integer)")


def page(request, number):
    runs["view"] += 1
    return HttpResponse(BODY)


def form(request):
    runs["view"] += 1
    return HttpResponse(BODY + get_token(request))


def listing(request, number, template="list.html"):
    runs["view"] += 1
    rows = apps.get_model("auth.Permission").objects.order_by("pk")
    return render(request, template, {"rows": rows})


def holes(request):
    runs["view"] += 1
    return render(request, "holes.html", {"rows": list(range(500))})


def grown(request, number):
    runs["view"] += 1
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT COUNT(*) FROM t{number // 10}")
    return render(request, f"{number // 10}.html")


urlpatterns = [
    path("page/<int:number>/", page),
    path("form/", form),
    path("list/<int:number>/", listing),
    path("greeting/", listing, {"number": 0, "template": "greeting.html"}),
    path("never/<int:number>/", never_cache(page)),
    path("holes/", holes),
    path("grown/<int:number>/", grown),
]


@cache
def members_cookies():
    client = Client()
    client.force_login(get_user_model().objects.create(username="member"))
    return f"{COOKIES}; sessionid={client.cookies['sessionid'].value}"


def get(url, as_member=False):
    cookies = members_cookies() if as_member else COOKIES
    return visit(application(), url.format(next(numbers)), cookies=cookies)


def learn(url):
    """A page gets its holes once a member has come."""
    for as_member in (False, True, True, False):
        get(url, as_member)


def grow(pages):
    for number in range(pages):
        learn(f"/grown/{number}/")


def take_turn(url, expects_hits, as_member=False):
    """Microseconds a request."""
    for _ in range(3):  # another process has had the processor's caches
        get(url, as_member)
    before, count, began = runs.total(), 0, time.perf_counter()
    while (took := time.perf_counter() - began) < TURN_SECONDS:
        assert get(url, as_member).status_code == 200
        count += 1
    assert runs.total() - before == (0 if expects_hits else count), f"{url} ran unexpectedly"
    return took / count * 1e6
