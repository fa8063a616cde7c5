"""./dev demo: one slow query, a burst of requests, and each way to cache it."""

import argparse
import json
import signal
import statistics
import sys
from collections import Counter
from http.cookies import SimpleCookie
from itertools import accumulate
from urllib.parse import urlencode

from testproject.lab.burst import BROKEN, request
from testproject.run import ShopError, query_seconds, running_shop
from testproject.settings import CAP

ONE_KEY = [
    ("get, then set", "plain", "expire"),
    ("lock().block(5) and re-check", "lock", "expire"),
    ("remember", "remember", "expire"),
    ("flexible, cold", "flexible", "expire"),
    ("flexible, stale", "flexible", "stale"),
]
COLD_KEYS = 25
COLUMNS = "{:30}{:>8}{:>9}{:>11}{:>12}{:>8}"


class Lab:
    """A client of the lab's routes."""

    def __init__(self, port):
        self._port, self._headers = port, {}
        token = SimpleCookie(self._send("GET", "/lab/").headers["Set-Cookie"])["csrftoken"].value
        self._headers = {
            "Cookie": f"csrftoken={token}",
            "X-CSRFToken": token,
            "Content-Type": "application/x-www-form-urlencoded",
        }

    def post(self, action, **fields):
        return json.loads(self._send("POST", f"/lab/{action}/", urlencode(fields)).text)

    def _send(self, method, path, body=None):
        try:
            answer = request(self._port, path, method, body, self._headers)
        except BROKEN as error:
            raise ShopError(f"{method} {path} got no answer. {error!r}") from error
        if answer.error:
            raise ShopError(f"{method} {path} failed. {answer.error}")
        return answer


def most_at_once(queries):
    steps = sorted([(q["start"], 1) for q in queries] + [(q["end"], -1) for q in queries])
    return max(accumulate(step for _, step in steps), default=0)


def print_heading(title):
    names = "queries", "at once", "median ms", "slowest ms", "errors"
    print(f"\n{title}\n{COLUMNS.format('', *names)}", flush=True)


def print_row(label, result):
    """Returns the number of failed requests. Their times are left out, as failing can be quick."""
    requests, queries = result["requests"], result["queries"]
    errors = Counter(r["error"] for r in requests if r["error"])
    times = [(r["end"] - r["start"]) * 1000 for r in requests if not r["error"]]
    latency = [f"{pick(times):.0f}" if times else "-" for pick in (statistics.median, max)]
    print(COLUMNS.format(label, len(queries), most_at_once(queries), *latency, errors.total()))
    for error, count in errors.most_common():
        print(f"  {count} failed. {error}")
    if result["note"]:
        print(f"  {result['note']}")
    sys.stdout.flush()
    return errors.total()


def compare_strategies(lab, count):
    print_heading(f"One key expires, and {count} requests for it arrive together.")
    failed = 0
    for label, strategy, preparation in ONE_KEY:
        lab.post(preparation)
        failed += print_row(label, lab.post("fire", strategy=strategy, count=count))
    return failed


def compare_caps(lab, count):
    keys = min(COLD_KEYS, count)
    print_heading(f"The cache is cold, and {count} requests for {keys} keys arrive together.")
    failed = 0
    for label, capped in (("remember, no cap", False), (f"remember, a cap of {CAP}", True)):
        result = lab.post("fire", strategy="remember", count=count, keys=keys, capped=capped)
        failed += print_row(label, result)
    return failed


def compare_jitter(shop):
    for jitter in ("0", "60"):
        summary = shop.manage("warm_cache", "products", "--force", f"--jitter={jitter}")
        print(f"\nmanage.py warm_cache products --jitter {jitter}  (500 keys, fresh for 600 s)")
        print(summary[summary.index("Goes stale") :], end="")


def main():
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument(
        "--requests", type=int, default=200, choices=range(1, 201), metavar="1..200"
    )
    parser.add_argument("--query-seconds", type=query_seconds, default=0.05)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with running_shop(args.query_seconds) as shop:
            lab = Lab(shop.port)
            failed = compare_strategies(lab, args.requests) + compare_caps(lab, args.requests)
            compare_jitter(shop)
    except ShopError as error:
        sys.exit(f"The demo stopped: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if failed:
        sys.exit(f"\nFailed requests: {failed}. Each cause is under its row.")


if __name__ == "__main__":
    main()
