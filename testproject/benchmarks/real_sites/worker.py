"""What runs in a contender's process."""

import gc
import os
import time
from functools import cache
from importlib import import_module

import django
from django.contrib.auth import get_user_model
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.db import connection
from django.test import Client

from django_stampede import invalidate_url
from testproject.benchmarks.browser import visit
from tests.sites.harness import comparable

TURN_SECONDS = 0.05
MEMBERS = {"wagtail_site": "reader", "oscar_shop": "customer"}
application = cache(WSGIHandler)


def start(environment):
    os.environ.update(
        environment, DJANGO_SETTINGS_MODULE="testproject.benchmarks.real_sites.settings"
    )
    django.setup()
    connection.settings_dict["CONN_MAX_AGE"] = None  # or each request would open the file again


def create_content():
    call_command("migrate", run_syncdb=True, verbosity=0)
    urls = import_module(f"tests.sites.{os.environ['BENCH_SITE']}.content").create()
    connection.close()  # so that the file can be copied
    return urls


@cache
def cookies_of(username):
    if username is None:
        return ""
    (client := Client()).force_login(get_user_model().objects.get(username=username))
    return f"sessionid={client.cookies['sessionid'].value}"


def get(url, username):
    return visit(application(), url, "testserver", cookies_of(username))


def words(response):
    return " ".join(comparable(response)).split()


def is_hit(response):
    return "; hit" in response.get("Cache-Status", "") or response.get("X-Wagtail-Cache") == "hit"


def warm(urls, username):
    """Gives each page's words. It can take a render for thumbnails, and another for fragments."""
    for _ in range(3):
        # Guests are timed on pages that a member has had, and that therefore have their holes.
        tour(urls, MEMBERS[os.environ["BENCH_SITE"]])
        pages = {url: words(get(url, username)) for url in urls}
    gc.collect()
    return pages


def count_queries(urls, username):
    statements = []

    def note(execute, sql, *rest):
        statements.append(sql)
        return execute(sql, *rest)

    with connection.execute_wrapper(note):
        for url in urls:
            get(url, username)
    return sum(not sql.startswith(("BEGIN", "SAVEPOINT", "RELEASE")) for sql in statements)


def tour(pages, username):
    """Gets each page once."""
    for url in pages:
        get(url, username)


def take_turn(pages, username, expects_hits):
    """Milliseconds a page, over whole tours of `pages`, which are the uncached site's words."""
    get(next(iter(pages)), username)  # another process has had the processor's caches
    responses, began = [], time.perf_counter()
    while (took := time.perf_counter() - began) < TURN_SECONDS:
        responses += ((url, get(url, username)) for url in pages)
    for url, response in responses:
        assert is_hit(response) == expects_hits, (url, response.headers)
        assert words(response) == pages[url], f"{url} differs from the uncached page"
    return took / len(responses) * 1000


def take_turn_of_misses(pages, is_cached):
    """The same for one tour, of pages that have just been purged."""
    took = 0
    for url in pages:
        if is_cached:
            invalidate_url(url)
        began = time.perf_counter()
        response = get(url, None)
        took += time.perf_counter() - began
        assert not is_hit(response) and words(response) == pages[url], url
    return took / len(pages) * 1000
