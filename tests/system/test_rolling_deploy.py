"""The deploy of docs/operations.md, under load, with two releases under gunicorn."""

import json
import random
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from typing import NamedTuple

import pytest

from django_stampede.ops.stats.summary import summarize
from testproject.servers import ROOT, web_server
from tests.support.callers import eventually, results, spawn

pytestmark = pytest.mark.slow
CAP, VISITORS, POPULAR, PRODUCTS = 3, 12, 10, 60
APP = "tests.support.release"


class Reply(NamedTuple):
    release: str
    number: int
    status: int
    is_hit: bool
    words: list


class Balancer:
    """Sends each request to one of the releases that are in service."""

    def __init__(self):
        self.ports, self.in_service, self.replies = {}, [], []
        self.has_stopped = threading.Event()

    def get(self, release, path, number=None):
        with closing(HTTPConnection("127.0.0.1", self.ports[release], timeout=30)) as connection:
            connection.request("GET", path, headers={"Host": "shop.example"})
            response = connection.getresponse()
            is_hit = "; hit" in response.getheader("Cache-Status", "")
            return Reply(release, number, response.status, is_hit, response.read().decode().split())

    def product(self, release, number):
        self.replies.append(reply := self.get(release, f"/product/{number}/", number))
        return reply

    def visit(self, seed):
        choose = random.Random(seed)
        while not self.has_stopped.wait(0.05):
            number = choose.randrange(POPULAR if choose.random() < 0.7 else PRODUCTS)
            self.product(choose.choice(self.in_service), number)

    def serve(self, count):
        goal = len(self.replies) + count
        eventually(lambda: len(self.replies) >= goal, 60)


def test_a_rolling_deploy_mixes_no_pages_and_fails_no_request(configure, settings):
    cache, balancer = configure(STATS=True, MAX_CONCURRENT_REBUILDS=CAP), Balancer()
    env = {"CACHE": json.dumps(settings.CACHES["default"]), "DJANGO_SETTINGS_MODULE": ""}

    def start(release, stack):
        options = "--workers=2", "--threads=8", "--preload"
        server = web_server("gunicorn", f"{APP}:wsgi", *options, env=env | {"RELEASE": release})
        balancer.ports[release] = stack.enter_context(server).port

    with ExitStack() as new, ExitStack() as old:
        start("old", old), start("new", new)
        balancer.in_service = ["old"]
        visitors = [spawn(balancer.visit, seed) for seed in range(VISITORS)]
        try:
            balancer.serve(300)
            eventually(lambda: summarize().by_kind["pages"].total >= 300, 60)
            command = [sys.executable, "-m", APP, "warm_cache", f"--popular={POPULAR}", "--json"]
            output = subprocess.check_output(command, cwd=ROOT, env=env | {"RELEASE": "new"})
            assert json.loads(output)["warmed"] == POPULAR
            assert all(balancer.product("new", number).is_hit for number in range(POPULAR))

            balancer.in_service = ["old", "new"]
            balancer.serve(150)
            for price, editor in enumerate(["old", "new"], start=2):
                balancer.get(editor, f"/set-price/0/{price}/")
                assert {balancer.product(r, 0).words[4] for r in ("old", "new")} == {str(price)}
                balancer.get(editor, f"/set-menu/by-{editor}/")
                assert {balancer.product(r, 1).words[2] for r in ("old", "new")} == {f"by-{editor}"}
                balancer.serve(80)

            balancer.in_service = ["new"]
            balancer.serve(150)  # the old workers drain
            old.close()
            balancer.serve(80)
        finally:
            balancer.has_stopped.set()
        results(visitors)

    for release, number, status, _, words in balancer.replies:
        assert (status, words[:2]) == (200, [f"page-of-{release}", f"menu-of-{release}"])
        assert words[3] == str(number)
    assert max(int(key.partition(":")[2]) for key in cache.keys("at once:*")) <= CAP
    # Each worker sent its last counts as it stopped, and warming added none.
    pages = summarize().by_kind["pages"]
    assert (pages.total, pages.bypass) == (len(balancer.replies), 0)
    assert pages.hit == sum(reply.is_hit for reply in balancer.replies)
