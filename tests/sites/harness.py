"""Shows each page to a visitor twice, uncached and cached, and compares the two."""

import difflib
import multiprocessing
import os
import re
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from io import BytesIO
from unittest import mock

import django
from django.contrib.messages import INFO
from django.contrib.messages.storage.base import Message
from django.contrib.messages.storage.cookie import CookieStorage
from django.core.files.images import ImageFile
from django.core.management import call_command
from django.db import connection, transaction
from django.http import HttpRequest
from django.test import Client
from PIL import Image

# CSRF tokens, and the minute in which Oscar rendered the page.
_CHANGING = re.compile(r'\b[a-zA-Z0-9]{64}\b|(?<=name="created" content=")[^"]*')
_UNCACHED = "tests.uncached"
_TRANSACTION_CONTROL = "BEGIN", "COMMIT", "SAVEPOINT", "RELEASE", "ROLLBACK"


def is_for_comparison(request):
    """In BYPASS_IF, so that no page or fragment is read or stored."""
    return _UNCACHED in request.META


def picture():
    Image.new("RGB", (40, 30), "green").save(file := BytesIO(), "PNG")
    return ImageFile(file, "picture.png")


def is_hit(response):
    return "; hit" in response["Cache-Status"]


def token_in(response):
    return re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', response.text)[1]


def comparable(response):
    """Its status, the cookies that it sets, and the lines of its body."""
    lines = (line.strip() for line in _CHANGING.sub("", response.text).splitlines())
    return [str(response.status_code), str(sorted(response.cookies)), *filter(None, lines)]


@contextmanager
def counting_queries():
    """Gives a list of this thread's statements."""
    queries = []

    def note(execute, sql, *rest):
        if not sql.startswith(_TRANSACTION_CONTROL):
            queries.append(sql)
        return execute(sql, *rest)

    with connection.execute_wrapper(note):
        yield queries


def _counted(client, url, headers):
    with counting_queries() as queries:
        response = client.get(url, headers=headers)
    return response, len(queries)


@dataclass
class Tally:
    """What one visitor got on a tour of the site."""

    pages: int = 0
    queries: int = 0
    uncached_queries: int = 0
    misses: dict = field(default_factory=dict)  # URL to Cache-Status
    differences: dict = field(default_factory=dict)  # URL to diff

    @property
    def hit_rate(self):
        return 1 - len(self.misses) / self.pages

    @property
    def queries_per_page(self):
        return self.queries / self.pages

    @property
    def query_ratio(self):
        return self.queries / self.uncached_queries

    def __str__(self):
        before, after = self.uncached_queries / self.pages, self.queries_per_page
        return f"{self.hit_rate:.0%} hits of {self.pages}, queries {before:.1f} → {after:.1f}"


class Visitor:
    """A browser. `before_each_page(visitor)` can keep it in a state that a page would end."""

    def __init__(self, user=None, before_each_page=None):
        self.client = Client(enforce_csrf_checks=True)
        self._before_each_page = before_each_page
        if user:
            self.client.force_login(user)

    def forget_cookies(self):
        self.client.cookies.clear()

    def leave_message(self, text="Your <message>"):
        storage = CookieStorage(HttpRequest())
        self.client.cookies[storage.cookie_name] = storage._encode([Message(INFO, text)])

    def uncached(self, url, headers=None):
        """The response and its query count. It leaves no trace in the cookies or the database."""
        twin = Client(**{_UNCACHED: True})
        twin.handler, twin.cookies = self.client.handler, deepcopy(self.client.cookies)
        with transaction.atomic():
            result = _counted(twin, url, headers)
            transaction.set_rollback(True)
        return result

    def tour(self, urls):
        tally, headers = Tally(), {}
        for url in urls:
            if self._before_each_page:
                self._before_each_page(self)
            expected, uncached_queries = self.uncached(url, headers)
            response, queries = _counted(self.client, url, headers)
            tally.pages += 1
            tally.queries += queries
            tally.uncached_queries += uncached_queries
            if not is_hit(response):
                tally.misses[url] = response["Cache-Status"]
            if diff := list(difflib.unified_diff(comparable(expected), comparable(response), n=1)):
                tally.differences[url] = "\n".join(diff)
            headers = {"Referer": f"http://testserver{url}"}
        return tally

    def queries_per_page(self, urls):
        """Of a tour with no comparison, which is much quicker."""
        queries, headers = 0, {}
        for url in urls:
            if self._before_each_page:
                self._before_each_page(self)
            queries += _counted(self.client, url, headers)[1]
            headers = {"Referer": f"http://testserver{url}"}
        return queries / len(urls)


@contextmanager
def other_process(**environment):
    """Gives a function that calls another there. The process has the site's database and Redis."""
    with mock.patch.dict(os.environ, environment):
        pool = multiprocessing.get_context("spawn").Pool(1, django.setup)
    with pool:
        yield lambda function, *args: pool.apply_async(function, args).get(120)


def page_for(url, cookies):
    client = Client()
    client.cookies = cookies
    return comparable(client.get(url))


def opened(urls):
    """Visits the site once, and gives the URLs back.

    Creating the content leaves thread-locals on this thread. The cache finds them in its first
    request here, and trusts no page that `warm_cache` rendered before that without watching them.
    """
    Client().get(urls[0])
    return urls


def warm(urls):
    """A visitor follows the command, which runs no holes and so fills no fragment inside one."""
    call_command("warm_cache", "--base-url=http://testserver", url=urls, concurrency=1, verbosity=0)
    for url in urls:
        assert is_hit(Client().get(url)), url
