"""A page that changes faster than it renders: nobody sits through a render that is of no use."""

import time

import pytest

from django_stampede import invalidate_url
from tests.support.callers import Loader, eventually, results, spawn
from tests.support.internals import wait_for_holder, wait_for_waiters
from tests.support.site import is_hit
from tests.support.topologies import config_for


@pytest.fixture(params=["Redis", "locmem", "an outage"])
def anywhere(request, configure, deploy, start_server, monkeypatch):
    monkeypatch.setattr("django_stampede.core.build.OVERLAP_FOR", 60)
    if request.param == "an outage":
        (server := start_server()).kill()
        return configure(config_for(server.url))
    return configure(deploy("locmem").config) if request.param == "locmem" else configure()


class Changing:
    """A page that shows its version. Each render stops at a gate of its own."""

    def __init__(self, site):
        self.site, self.version, self.renders = site, 0, []
        site.page(self.render)

    def render(self, request):
        self.renders.append(render := Loader(str(self.version), held=True))
        return render()

    def change(self):
        self.version += 1
        invalidate_url("/page/")

    def start_render(self):
        """A visitor comes, and a render must start for that visitor."""
        count = len(self.renders)
        time.sleep(0.005)  # Redis tells who came first in whole milliseconds
        visitor = spawn(self.site.get)
        eventually(lambda: len(self.renders) > count, seconds=10)
        return visitor

    def outdate_one_render(self):
        visitor = self.start_render()
        self.change()
        self.renders.pop().finish()
        visitor.result()


def test_the_next_render_starts_at_once_up_to_four(site, anywhere):
    page = Changing(site)
    page.outdate_one_render()
    visitors = []
    for _ in range(4):
        visitors.append(page.start_render())
        page.change()
    time.sleep(0.005)
    visitors.append(spawn(site.get))
    wait_for_holder(anywhere)
    assert len(page.renders) == 4

    page.renders[3].finish()  # the others are still running
    assert visitors[3].result().content == b"4"
    eventually(lambda: len(page.renders) == 5)
    for render in page.renders:
        render.finish()
    assert [response.content for response in results(visitors)] == [b"1", b"2", b"3", b"4", b"5"]


@pytest.mark.parametrize("anywhere", ["Redis", "locmem"], indirect=True)
def test_only_the_render_with_the_lease_is_stored(site, anywhere):
    page = Changing(site)
    page.outdate_one_render()
    visitors = [page.start_render()]
    page.version = "extra"
    visitors.append(page.start_render())
    for render, visitor in zip(page.renders, visitors, strict=True):
        render.finish()
        visitor.result()
    assert (is_hit(hit := site.get()), hit.content) == (True, b"1")


@pytest.mark.parametrize("anywhere", ["Redis", "locmem"], indirect=True)
def test_an_ordinary_invalidation_still_costs_one_render(site, anywhere):
    page = Changing(site)
    first = page.start_render()
    page.renders.pop().finish()
    first.result()
    page.change()
    visitors = [page.start_render(), spawn(site.get), spawn(site.get)]
    wait_for_waiters(anywhere, 2)
    page.renders[0].finish()
    assert ({each.content for each in results(visitors)}, len(page.renders)) == ({b"1"}, 1)
