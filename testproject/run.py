"""The shop, running: a new database, a private Redis and gunicorn."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from testproject.lab.burst import burst
from testproject.servers import ROOT, RedisServer, find_redis, web_server


@dataclass
class Shop:
    env: dict
    port: int = 0

    def manage(self, *args):
        command = [sys.executable, "-m", "testproject.manage", *args]
        env = {**os.environ, **self.env}
        return subprocess.run(
            command, env=env, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
        ).stdout


@contextmanager
def running_shop(query_seconds=0.3):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        shop, workers = Shop({"SHOP_DATABASE": f"{folder}/shop.sqlite3", "REDIS_URL": ""}), 4
        if find_redis():
            shop.env["REDIS_URL"] = stack.enter_context(RedisServer()).url
        else:
            print("There is no Redis server, so this is LocMemStampedeCache, in one process.")
            workers = 1
        print(shop.manage("stock_shop", f"--seconds={query_seconds}"), end="")
        options = f"--workers={workers}", "--threads=210", "--timeout=300", "--preload"
        server = web_server("gunicorn", "testproject.wsgi", *options, env=shop.env)
        shop.port = stack.enter_context(server).port
        burst(shop.port, "/lab/state/", 200)  # starts the threads and connections
        yield shop
