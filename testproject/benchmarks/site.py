from collections import Counter
from contextlib import contextmanager
from functools import partial

from django.core.cache import caches
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.shortcuts import render
from django.urls import path
from django.views.decorators.cache import cache_page

from django_stampede import cache_flexible

BODY = "x" * 10_000
PART = "x" * 500
PAIR = (3600, 7200)
runs = Counter()  # of views and callbacks, which tells hits from misses


@contextmanager
def only_hits(calls, expected=None):
    """Makes each call once to fill the cache, and fails if a view or callback runs after that."""
    for call in calls:
        call()
    before = runs.total()
    yield
    assert expected is None or all(call() == expected for call in calls)
    assert runs.total() == before, "a miss was timed as a hit"


def page(request, number=None):
    runs["view"] += 1
    return HttpResponse(BODY)


def form(request):
    runs["view"] += 1
    with connection.cursor() as cursor:
        cursor.execute("SELECT COUNT(*) FROM django_content_type")
    return HttpResponse(BODY + get_token(request))


def load(value=PART):
    runs["callback"] += 1
    return value


def get_then_set(key):
    theirs = caches["django-redis"]
    if (value := theirs.get(key)) is None:
        theirs.set(key, value := load(), 3600)
    return value


def tagged(key):
    return caches["default"].flexible(key, PAIR, load, tags=("products",))


def twenty(template, value):
    def view(request, number):
        keys = (f"{template}:{number}:{place}" for place in range(20))
        parts = [{"key": key, "value": partial(value, key)} for key in keys]
        return render(request, template, {"parts": parts})

    return view


theirs = cache_page(3600, cache="django-redis")
PAGES = {
    "cache_page": theirs(page),
    "cache_flexible": cache_flexible(*PAIR)(page),
    "local": cache_flexible(*PAIR, cache="local")(page),
    "counted": cache_flexible(*PAIR, cache="counted")(page),
    "form": cache_flexible(*PAIR)(form),
}
urlpatterns = [
    # One route, as each route before a contender's own would add to its time.
    path("<name>/", lambda request, name: PAGES[name](request)),
    path("cache_page/<int:number>/", theirs(page)),
    path("cache_flexible/<int:number>/", cache_flexible(*PAIR, tags=("products",))(page)),
    path("cache/twenty/<int:number>/", twenty("cache.html", get_then_set)),
    path("cache_flexible/twenty/<int:number>/", twenty("cache_flexible.html", tagged)),
]
application = get_wsgi_application()
