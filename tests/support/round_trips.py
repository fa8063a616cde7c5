import asyncio
from contextlib import ExitStack, suppress

from tests.support.callers import running_loop


class Link:
    """A slow network to a test's own server. It counts round trips, and delays each one."""

    def __init__(self, port, delay=0.003):
        self.round_trips = 0
        self._port, self._delay, self._stack = port, delay, ExitStack()

    def __enter__(self):
        loop = self._stack.enter_context(running_loop())
        starting = asyncio.start_server(self._connect, "127.0.0.1", backlog=512)
        server = asyncio.run_coroutine_threadsafe(starting, loop).result(20)
        self._stack.callback(loop.call_soon_threadsafe, server.close)
        self.url = f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}/0"
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    async def _connect(self, from_client, to_client):
        with suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
            was_answered = True

            async def send():
                nonlocal was_answered
                while data := await from_client.read(1 << 20):
                    self.round_trips += was_answered
                    was_answered = False
                    to_server.write(data)
                to_server.close()

            async def answer():
                nonlocal was_answered
                while data := await from_server.read(1 << 20):
                    await asyncio.sleep(self._delay)
                    was_answered = True
                    to_client.write(data)

            await asyncio.gather(send(), answer())
        to_client.close()

    def trips_of(self, call):
        before = self.round_trips
        call()
        return self.round_trips - before
