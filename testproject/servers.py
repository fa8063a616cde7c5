"""Private servers on free loopback ports, for the demo, the lab, the benchmarks and the tests."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import redis

ROOT = Path(__file__).resolve().parent.parent
STARTUP_LIMIT = 30


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_redis():
    chosen = os.environ.get("STAMPEDE_REDIS_SERVER")
    return chosen or shutil.which("redis-server") or shutil.which("valkey-server")


def accepts_connections(port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until_listening(process, port):
    deadline = time.monotonic() + STARTUP_LIMIT
    while process.poll() is None and time.monotonic() < deadline:
        if accepts_connections(port):
            return True
        time.sleep(0.01)
    return False


class RedisServer:
    """A server process. `config` is lines of redis.conf; "{port}" and "{dir}" are filled in."""

    def __init__(self, *config, sentinel=False, binary=None):
        self.config, self.sentinel = config, sentinel
        self.binary = binary or find_redis()
        if self.binary is None:
            raise RuntimeError("Neither redis-server nor valkey-server is on PATH. Use ./dev.")
        self.dir = Path(tempfile.mkdtemp(prefix="stampede-"))
        self.port = self.process = None

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def client(self, **kwargs):
        return redis.Redis("127.0.0.1", self.port, **{"socket_timeout": 10, **kwargs})

    def start(self):
        # Another process may take the port first. A restart must keep its port, though.
        for port in [self.port] if self.port else [free_port() for _ in range(3)]:
            lines = ["bind 127.0.0.1", "port {port}", 'dir "{dir}"', 'save ""', *self.config]
            text = "\n".join(lines).format(port=port, dir=self.dir, spare_port=free_port())
            (self.dir / "server.conf").write_text(text + "\n")
            command = [self.binary, self.dir / "server.conf", *(["--sentinel"] * self.sentinel)]
            with (self.dir / "log").open("w") as log:
                self.process = subprocess.Popen(command, stdout=log, stderr=log)
            if wait_until_listening(self.process, port):
                self.port = port
                return self
            self.kill()
        raise RuntimeError(f"The server did not start:\n{(self.dir / 'log').read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()
        shutil.rmtree(self.dir, ignore_errors=True)


@contextmanager
def web_server(kind, app, *options, env=None, cwd=ROOT):
    """Run `app` under "gunicorn" or "uvicorn". Yields its process, which has a `port`."""
    port = free_port()
    where = {
        "gunicorn": ["--bind", f"127.0.0.1:{port}"],
        "uvicorn": ["--host", "127.0.0.1", "--port", str(port)],
    }[kind]
    process = subprocess.Popen(
        [sys.executable, "-m", kind, app, *where, "--log-level", "warning", *options],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        start_new_session=True,
    )
    process.port = port
    try:
        if not wait_until_listening(process, port):
            raise RuntimeError(f"{kind} did not start.")
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own group, with any worker left over
        process.wait()
