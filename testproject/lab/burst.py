"""Concurrent HTTP requests to a server on this machine."""

import http.client
import re
import selectors
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

from django.utils.html import strip_tags
from django.utils.text import Truncator

TIMEOUT = 240
NO_ANSWER = 0
BROKEN = OSError, http.client.HTTPException
_UNSEEN = re.compile(r"<(title|style)\b.*?</\1>", re.DOTALL)


class Answer(NamedTuple):
    """A response. With the status NO_ANSWER, its text says why there was none."""

    start: float
    end: float
    status: int
    headers: dict
    text: str

    @property
    def error(self):
        """What went wrong, in a line, or None."""
        if self.status == 200:
            return None
        is_html = "html" in self.headers.get("Content-Type", "")
        text = strip_tags(_UNSEEN.sub("", self.text)) if is_html else self.text
        cause = "No answer" if self.status == NO_ANSWER else f"HTTP {self.status}"
        return Truncator(" ".join([f"{cause}:", *text.split()])).chars(300)


class _Exchange:
    """One request on a connection of its own."""

    def __init__(self, port):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
        self.start, self.answer = time.time(), None

    def send(self, path, method="GET", body=None, headers=None):
        self.start = time.time()
        self.connection.request(method, path, body, headers or {})

    def receive(self):
        response = self.connection.getresponse()
        text = response.read().decode()
        self.answer = Answer(self.start, time.time(), response.status, response.headers, text)

    def fail(self, error):
        cause = f"{type(error).__name__}: {error}"
        self.answer = Answer(self.start, time.time(), NO_ANSWER, {}, cause)

    def attempt(self, step, *args):
        """Take the step, unless an earlier one failed."""
        try:
            if self.answer is None:
                step(*args)
        except BROKEN as error:
            self.fail(error)

    def close(self):
        self.connection.close()


def request(port, path, method="GET", body=None, headers=None):
    with closing(_Exchange(port)) as exchange:
        exchange.send(path, method, body, headers)
        exchange.receive()
        return exchange.answer


def burst(port, path, count):
    return request_together(port, [path] * count)


def request_together(port, paths):
    """An answer for each path, also where its connection broke.

    One thread sends them all. With a thread each, the last would wait seconds for a core that the
    first ones' queries have taken, and the server could hang up on their silent connections.
    """
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        exchanges = [stack.enter_context(closing(_Exchange(port))) for _ in paths]
        for exchange in exchanges:
            exchange.attempt(exchange.connection.connect)
        for exchange, path in zip(exchanges, paths, strict=True):
            exchange.attempt(exchange.send, path)
        for exchange in exchanges:
            if exchange.answer is None:
                selector.register(exchange.connection.sock, selectors.EVENT_READ, exchange)
        deadline = time.monotonic() + TIMEOUT
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for ready, _ in selector.select(left):
                selector.unregister(ready.fileobj)
                ready.data.attempt(ready.data.receive)
                ready.data.close()
        for silent in selector.get_map().values():
            silent.data.fail(TimeoutError(f"nothing came in {TIMEOUT} s"))
        return [exchange.answer for exchange in exchanges]
