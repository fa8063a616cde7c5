"""Concurrent HTTP requests to a server on this machine."""

import http.client
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

TIMEOUT = 240


class Answer(NamedTuple):
    start: float
    end: float
    status: int
    headers: dict
    text: str


def request(port, path, method="GET", body=None, headers=None, before=lambda: None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    try:
        before()
        start = time.time()
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        text = response.read().decode()
        return Answer(start, time.time(), response.status, response.headers, text)
    finally:
        connection.close()


def burst(port, path, count):
    ready = threading.Barrier(count, timeout=TIMEOUT)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: request(port, path, before=ready.wait), range(count)))
