"""Page hits a second through gunicorn."""

import re
import shutil
import subprocess
from functools import partial

from testproject.benchmarks.measure import Comparison, interleave
from testproject.servers import web_server

PATHS = {
    "cache_page": "cache_page",
    "cache_flexible": "cache_flexible",
    "cache_flexible, LOCAL": "local",
}


def requests_a_second(port, path):
    command = ["wrk", "-t1", "-c8", "-d2s", f"http://127.0.0.1:{port}/{path}/"]
    report = subprocess.check_output(command, text=True, timeout=30)
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])


def run(server):
    if not shutil.which("wrk"):
        print("\nRequests a second were not measured: wrk is not on PATH.")
        return
    with web_server("gunicorn", "testproject.benchmarks.site", "--workers=2") as gunicorn:
        contenders = {n: partial(requests_a_second, gunicorn.port, p) for n, p in PATHS.items()}
        yield Comparison(
            "10 KB page, gunicorn with 2 sync workers", "req/s", interleave(contenders, 5)
        )
