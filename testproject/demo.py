"""./dev demo: one slow query, a burst of requests, and each way to cache it."""

import argparse
import json
import signal
import statistics
from http.cookies import SimpleCookie

from testproject.lab.burst import request
from testproject.run import running_shop

ROUNDS = [
    ("get, then set", "plain", "expire"),
    ("lock().block(5) and re-check", "lock", "expire"),
    ("remember", "remember", "expire"),
    ("flexible, cold", "flexible", "expire"),
    ("flexible, stale", "flexible", "stale"),
]


def compare_strategies(shop, count):
    token = SimpleCookie(request(shop.port, "/lab/").headers["Set-Cookie"])["csrftoken"].value
    headers = {
        "Cookie": f"csrftoken={token}",
        "X-CSRFToken": token,
        "Content-Type": "application/x-www-form-urlencoded",
    }

    def post(action, body=""):
        return json.loads(request(shop.port, f"/lab/{action}/", "POST", body, headers).text)

    print(
        f"\n{count} concurrent requests each. The first row takes a while: that is the problem.\n"
    )
    print(f"{'':30}{'queries':>8}{'median ms':>11}{'slowest ms':>12}{'errors':>8}", flush=True)
    for label, strategy, preparation in ROUNDS:
        post(preparation)
        result = post("fire", f"strategy={strategy}&count={count}")
        times = [(r["end"] - r["start"]) * 1000 for r in result["requests"]]
        errors = sum(r["outcome"] == "failed" for r in result["requests"])
        latency = f"{statistics.median(times):>11.0f}{max(times):>12.0f}"
        print(f"{label:30}{len(result['queries']):>8}{latency}{errors:>8}", flush=True)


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
    parser.add_argument("--query-seconds", type=float, default=0.3)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with running_shop(args.query_seconds) as shop:
        compare_strategies(shop, args.requests)
        compare_jitter(shop)


if __name__ == "__main__":
    main()
