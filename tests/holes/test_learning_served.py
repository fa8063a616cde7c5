"""Learned holes under real web servers."""

import json
import re
from http.cookiejar import CookieJar
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

import pytest

from testproject.servers import web_server
from tests.support.callers import results, together

SERVERS = {"gunicorn": ("wsgi", "--workers=2", "--threads=4"), "uvicorn": ("asgi",)}


class Browser:
    def __init__(self, port, member):
        self.name = f"member{member}" if member else "guest"
        self._opener = build_opener(HTTPCookieProcessor(CookieJar()), ProxyHandler({}))
        if member:
            self._open(port, f"in/{member}/")

    def _open(self, port, path="", data=None):
        # The port changes with a restart, and would be a part of the page's key.
        request = Request(f"http://127.0.0.1:{port}/{path}", data, {"Host": "127.0.0.1"})
        with self._opener.open(request, timeout=30) as response:
            return response.read().decode(), response.headers.get("Cache-Status", "")

    def visit(self, port):
        """Whether it was a hit. The greeting must be this visitor's, and the form must work."""
        text, status = self._open(port)
        assert text.startswith(f"Hello {self.name}.")
        token = re.search(r'value="(\w+)"', text)[1]
        self._open(port, data=f"csrfmiddlewaretoken={token}".encode())  # a 403 raises
        return "; hit" in status


@pytest.mark.slow
@pytest.mark.parametrize("kind", SERVERS)
def test_a_cold_burst_and_a_restart(cache, settings, kind):
    app, *options = SERVERS[kind]
    env = {"CACHE": json.dumps(settings.CACHES["default"]), "DJANGO_SETTINGS_MODULE": ""}

    def start():
        return web_server(kind, f"tests.support.greeting_site:{app}", *options, env=env)

    with start() as server:
        browsers = [Browser(server.port, member) for member in (1, 2, None) * 8]
        waiting = browsers.copy()
        results(together(len(browsers), lambda: waiting.pop().visit(server.port)))
        assert all(browser.visit(server.port) for browser in browsers)
    runs = cache.get("runs")
    assert runs <= 4  # a guest's, a member's, and their replays

    with start() as server:
        assert all(browser.visit(server.port) for browser in browsers)
    assert cache.get("runs") == runs
