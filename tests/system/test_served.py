"""The herds under real web servers."""

import socket
import statistics
import time

import pytest

from testproject.lab.burst import burst, request
from tests.support.callers import eventually, results, spawn

RUN = 0.8


@pytest.mark.slow
@pytest.mark.parametrize("removal", ["delete", "invalidate_tags"])
def test_a_key_invalidated_twice_a_second_stalls_nobody(cache, serve, removal):
    with serve("32 sync workers") as running:
        burst(running.port, "/hot/", 64)
        calls = []
        for tick in range(100):
            if tick % 5 == 0:
                getattr(cache, removal)("hot")
                invalidated = time.time()
            calls.append((invalidated, spawn(request, running.port, "/hot/")))
            time.sleep(0.1)
        answers = results(call for _, call in calls)
    waits = [(answer.end - answer.start) / RUN for answer in answers]
    print(f"waits, in runs: median {statistics.median(waits):.2f}, longest {max(waits):.2f}")
    assert {answer.status for answer in answers} == {200}
    assert max(waits) < 3  # two, and a busy machine. A convoy takes twenty.
    assert all(float(a.text) > before - 0.1 for (before, _), a in zip(calls, answers, strict=True))


def hang_up(port, url, when):
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(f"GET {url} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n".encode())
        when()


def test_clients_that_hang_up_cause_one_run(cache, serve):
    with serve("one loop") as running:
        for url in ("/middleware/", "/decorator/", "/async/", "/async-value/"):
            cache.delete("runs")
            cache.set("hold", True)
            hang_up(running.port, url, lambda: eventually(lambda: cache.get("runs")))
            for _ in range(5):
                hang_up(running.port, url, lambda: time.sleep(0.05))
            cache.delete("hold")
            assert request(running.port, url).text == "1"
            last = request(running.port, url)
            assert (last.text, cache.get("runs")) == ("1", 1)
            assert "value" in url or "hit" in last.headers["Cache-Status"]


@pytest.mark.slow
@pytest.mark.parametrize("server", ["32 sync workers", "uvicorn"])
def test_100_requests_for_a_failing_page_are_answered_in_a_few_renders(cache, serve, server):
    with serve(server) as running:
        burst(running.port, "/hot/", 64)
        answers = burst(running.port, "/failing/", 100)
    refused = [answer for answer in answers if answer.status == 503]
    assert {answer.status for answer in answers} == {500, 503}
    assert {answer.headers["Retry-After"] for answer in refused} == {"1"}
    assert cache.get("runs") <= 12
