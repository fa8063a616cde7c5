"""A network between a client and a Redis server that are both on loopback."""

import multiprocessing
import select
import socket
import time
from collections import deque
from contextlib import suppress

DELAY = 0.001


class Link:
    """A relay in a process of its own. It adds `delay` to each round trip, and counts them.

    Each reply is held from its own arrival, so a pipeline or a long reply pays once.
    """

    def __init__(self, port, delay=DELAY):
        context = multiprocessing.get_context("spawn")
        self._count = context.RawValue("q")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        relay = _Relay(self._listener, port, delay, self._count)
        self._process = context.Process(target=relay.run, daemon=True)

    @property
    def round_trips(self):
        """Requests so far that followed a reply on their connection, or opened it."""
        return self._count.value

    def __enter__(self):
        self._process.start()
        return self

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.join()
        self._listener.close()


class _Relay:
    """The link's process."""

    def __init__(self, listener, port, delay, count):
        self._listener, self._port, self._delay, self._count = listener, port, delay, count
        self._other_end, self._clients, self._waiting = {}, set(), set()
        self._replies = deque()  # of when it is due, its client and its bytes

    def run(self):
        with suppress(KeyboardInterrupt):
            while True:
                wait = max(0, self._replies[0][0] - time.monotonic()) if self._replies else None
                # Not asyncio: epoll rounds a wait up to whole milliseconds.
                for ready in select.select([self._listener, *self._other_end], [], [], wait)[0]:
                    if ready is self._listener:
                        self._connect()
                    elif ready in self._other_end:
                        self._read(ready)
                while self._replies and self._replies[0][0] <= time.monotonic():
                    _, client, data = self._replies.popleft()
                    self._waiting.discard(client)
                    _send(client, data)

    def _connect(self):
        client, _ = self._listener.accept()
        server = socket.create_connection(("127.0.0.1", self._port))
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._other_end |= {client: server, server: client}
        self._clients.add(client)

    def _read(self, source):
        target, data = self._other_end[source], b""
        with suppress(OSError):
            data = source.recv(65536)
        if not data:
            for end in (source, target):
                del self._other_end[end]
                self._clients.discard(end)
                self._waiting.discard(end)
                end.close()
        elif source in self._clients:
            self._count.value += source not in self._waiting
            self._waiting.add(source)
            _send(target, data)
        else:
            self._replies.append((time.monotonic() + self._delay, target, data))


def _send(target, data):
    with suppress(OSError):  # it has hung up, which its next read shows
        target.sendall(data)
