"""A response is freed when its request ends, with no help from the garbage collector."""

import gc
import logging
import weakref

import pytest
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import RequestFactory

from django_stampede import invalidate_url
from tests.support.callers import eventually
from tests.support.internals import wait_for_refreshes


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("flavour", ["sync"])
@pytest.mark.parametrize("cap", [None, 2])
@pytest.mark.parametrize("kind", ["stored", "refreshed", "private", "failing"])
@pytest.mark.usefixtures("no_collector", "db")
def test_no_reference_cycle_holds_a_response(site, configure, kind, cap, monkeypatch):
    monkeypatch.setattr(logging.getLogger("django.request"), "disabled", True)
    cache = configure(MAX_CONCURRENT_REBUILDS=cap)
    responses = []

    def view(request):
        response = HttpResponse("x" * 100_000, status=502 if kind == "failing" else 200)
        response["Cache-Control"] = "private" if kind == "private" else "public"
        responses.append(weakref.ref(response))
        return response

    def large_objects():
        held = (each for owner in gc.get_objects() for each in gc.get_referents(owner))
        return {id(each) for each in held if type(each) in (str, bytes) and len(each) >= 100_000}

    site.cached(view)
    handler = WSGIHandler()
    # A server's first use of a script is an error, whose traceback is a cycle.
    handler(RequestFactory().get("/page/?first").environ, lambda *args: None).close()
    responses.clear()
    before = large_objects()
    for _ in range(2):
        invalidate_url("/page/", soft=kind == "refreshed")
        for _ in range(2):  # a miss, and then a hit where there can be one
            handler(RequestFactory().get("/page/").environ, lambda *args: None).close()
            wait_for_refreshes(cache)
    assert responses
    # A worker lets go of its job a moment after it has reported it done.
    eventually(lambda: not any(response() for response in responses), seconds=3)
    eventually(lambda: large_objects() <= before, seconds=3)
