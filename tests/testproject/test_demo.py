"""./dev demo, and what it says when something fails."""

import os
import re
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from testproject import demo
from testproject.lab.burst import burst
from testproject.run import ShopError, running_shop
from testproject.servers import ROOT
from tests.support.shop import sales_table_missing


@pytest.mark.slow
@pytest.mark.parametrize(("has_server", "count"), [(True, 200), (False, 8)])
def test_the_demo(has_server, count):
    def allow_as_few_files_as_macos():
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    env = {**os.environ, **({} if has_server else {"PATH": "", "STAMPEDE_REDIS_SERVER": ""})}
    command = [
        sys.executable,
        "-m",
        "testproject.demo",
        f"--requests={count}",
        "--query-seconds=0.02",
    ]
    output = subprocess.check_output(
        command, env=env, cwd=ROOT, text=True, preexec_fn=allow_as_few_files_as_macos
    )
    rows = re.findall(r"^.{30} *(\d+) +(\d+) +\d+ +\d+ +0$", output, re.MULTILINE)
    _, *protected, uncapped, capped = [tuple(map(int, row)) for row in rows]
    assert protected == [(1, 1)] * 4
    assert uncapped[0] == capped[0] == min(count, demo.COLD_KEYS)
    assert capped[1] <= demo.CAP
    assert ("LocMemStampedeCache" in output) is not has_server
    assert output.count("Goes stale or expires in") == 2


@pytest.mark.slow
def test_a_server_error_fails_the_demo_with_its_traceback(monkeypatch, capfd):
    @contextmanager
    def broken_shop(seconds):
        with running_shop(seconds) as shop, sales_table_missing(shop):
            yield shop

    monkeypatch.setattr(demo, "running_shop", broken_shop)
    monkeypatch.setattr(demo, "compare_jitter", lambda shop: None)
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    monkeypatch.setattr(sys, "argv", ["demo", "--requests=1", "--query-seconds=0.001"])
    with pytest.raises(SystemExit, match="Failed requests: 7"):
        demo.main()
    output, log = capfd.readouterr()
    assert output.count("1 failed. HTTP 500: OperationalError: no such table: shop_sale") == 7
    assert "Traceback" in log and "in bestsellers" in log


def answer_with(listener, replies):
    for reply in replies:
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(reply)


ERROR_PAGE = (
    b"HTTP/1.0 500 Error\r\nContent-Type: text/html\r\n\r\n"
    b"<title>Oops</title><style>p {}</style><main><h1>Server\nerror</h1></main>"
)


def test_a_connection_that_is_hung_up_on_fails_one_request_and_not_its_burst():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(answer_with, listener, [b"", ERROR_PAGE, b"HTTP/1.0 200 OK\r\n\r\nhit"])
        hung_up, failed, served = burst(listener.getsockname()[1], "/", 3)
    assert hung_up.error.startswith("No answer: RemoteDisconnected")
    assert failed.error == "HTTP 500: Server error"
    assert (served.error, served.text) == (None, "hit")


def test_an_error_page_stops_the_demo_with_its_text():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(answer_with, listener, [ERROR_PAGE])
        with pytest.raises(ShopError, match=r"GET /lab/ failed\. HTTP 500: Server error"):
            demo.Lab(listener.getsockname()[1])
