"""The shop, running: a new database, a private Redis and gunicorn."""

import argparse
import os
import resource
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from testproject.lab.burst import TIMEOUT, burst
from testproject.servers import ROOT, RedisServer, find_redis, web_server

# A worker may hold both ends of 200 requests, and their database and Redis connections.
OPEN_FILES = 4096
SLOWEST_QUERY = 5


class ShopError(Exception):
    """The shop did not start, or a command or a request to it failed."""


@dataclass
class Shop:
    """A database and a cache, and the port of the server in front of them."""

    env: dict
    port: int = 0

    def command_line(self, *args):
        """A management command for a shell in the repository, on this database and cache."""
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join(
            [*settings, shlex.join([sys.executable, "-m", "testproject.manage", *args])]
        )

    def manage(self, *args):
        command = [sys.executable, "-m", "testproject.manage", *args]
        env = {**os.environ, **self.env}
        done = subprocess.run(command, env=env, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise ShopError(f"manage.py {' '.join(args)} failed.\n{done.stdout}")
        return done.stdout


def query_seconds(text):
    if not 0 <= (seconds := float(text)) <= SLOWEST_QUERY:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to {SLOWEST_QUERY} seconds")
    return seconds


def allow_open_files():
    """For the servers that we start. A shell allows 256 on macOS, and often 1024 on Linux."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def running_shop(query_seconds=0.3):
    allow_open_files()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        shop, workers = Shop({"SHOP_DATABASE": f"{folder}/shop.sqlite3", "REDIS_URL": ""}), 4
        if find_redis():
            shop.env["REDIS_URL"] = stack.enter_context(RedisServer()).url
        else:
            print("There is no Redis server, so this is LocMemStampedeCache, in one process.")
            workers = 1
        print(shop.manage("stock_shop", f"--seconds={query_seconds}"), end="")
        options = [f"--workers={workers}", "--threads=210", "--timeout=300", "--preload"]
        # Race: a burst's thread connects, and then waits behind 200 queries for its turn to send.
        # By default gunicorn would hang up on it after 7 s.
        options.append(f"--keep-alive={TIMEOUT}")
        server = web_server("gunicorn", "testproject.wsgi", *options, env=shop.env)
        shop.port = stack.enter_context(server).port
        for answer in burst(shop.port, "/lab/state/", 200):  # starts the threads and connections
            if answer.error:
                raise ShopError(f"GET /lab/state/ failed. {answer.error}")
        yield shop
