"""Open-loop load: each request is sent at its own moment, and timed from that moment."""

import asyncio
import random
import resource
import socket
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from testproject.servers import ROOT

TIMEOUT = 30


class Side:
    """One copy of the site, and what the present row has measured of it."""

    def __init__(self, process, command, env):
        self.process, self.command, self.env = process, command, env
        self.versions = Counter()  # by table, the writes that have been acknowledged
        self.reset()

    def reset(self):
        self.seconds, self.errors, self.peak_mb = [], 0, 0

    async def get(self, path, *, headers="", table=None, timed=True, checked=True, dawdle=0):
        """An error is any answer but a 200, or a page older than the last write to `table`."""
        began, least = time.monotonic(), self.versions[table]
        try:
            status, body = await asyncio.wait_for(self._fetch(path, headers, dawdle), TIMEOUT)
        except (OSError, IndexError):
            status, body = 0, b""
        if timed:
            self.seconds.append(time.monotonic() - began)
        if checked and (status != 200 or int(body.partition(b" ")[0]) < least):
            self.errors += 1
        return status

    async def _fetch(self, path, headers, dawdle):
        port = self.process.port
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            if dawdle:
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_RCVBUF, 65536
                )
                writer.transport.pause_reading()
            writer.write(f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n{headers}\r\n".encode())
            if dawdle:
                await asyncio.sleep(dawdle)
                writer.transport.resume_reading()
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        finally:
            writer.close()
        return int(head.split()[1]), body

    async def save(self, table, timed=False):
        if await self.get(f"/save/{table}/", timed=timed) == 200:
            self.versions[table] += 1

    async def write_by_command(self, table):
        start = asyncio.create_subprocess_exec
        process = await start(*self.command, str(table), env=self.env, cwd=ROOT)
        await process.wait()
        self.versions[table] += 1

    def note_memory(self):
        """On Linux. Elsewhere it stays 0."""
        with suppress(OSError):
            for children in Path(f"/proc/{self.process.pid}/task").glob("*/children"):
                for pid in children.read_text().split():
                    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
                    self.peak_mb = max(self.peak_mb, pages * resource.getpagesize() / 1e6)


class Pair:
    """The site with the middleware and the site without. `slots` requests fit in each at once."""

    def __init__(self, sides, redis, slots):
        self.sides, self.redis, self.slots = sides, redis, slots

    async def both(self, action):
        await asyncio.gather(*map(action, self.sides))

    async def stream(self, rate, seconds, action, *, after=0, evenly=False):
        """Calls `action(side, number)` at random moments, `rate` times a second on average."""
        count, chance = int(rate * seconds), random.Random(1)
        moments = [n / rate if evenly else chance.uniform(0, seconds) for n in range(count)]

        async def at(moment, number):
            await asyncio.sleep(after + moment)
            await self.both(lambda side: action(side, number))

        await asyncio.gather(*map(at, sorted(moments), range(count)))

    async def warm_up(self):
        """Until each worker has loaded its code, and has heard how many others there are."""
        await self.both(lambda side: side.get("/table/1/0/first/"))
        await self.stream(40, 2, lambda side, n: side.get(f"/table/100/0/warm{n}/"))
        await asyncio.sleep(0.5)

    async def measure(self, row):
        async def watch_memory():
            while True:
                for side in self.sides:
                    side.note_memory()
                await asyncio.sleep(0.2)

        for side in self.sides:
            side.reset()
        watching = asyncio.create_task(watch_memory())
        try:
            return await row(self)
        finally:
            watching.cancel()
