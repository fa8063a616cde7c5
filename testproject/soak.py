"""./dev soak: load on a PostgreSQL of 20 connections, while Redis and the workers are disturbed.

Workers are killed, and Redis is flushed, paused and restarted. All along, one key is invalidated
without a break, the others now and then, and some async callers hang up.
"""

import argparse
import asyncio
import logging
import os
import random
import statistics
import sys
import time
from collections import Counter as Tally
from collections import deque
from contextlib import suppress

import psutil
import psycopg
import redis

from django_stampede import WaitTimeout
from django_stampede.runtime.primitives import clock
from testproject.servers import RedisServer
from tests.support.callers import results, spawn
from tests.support.postgres import postgres_server
from tests.support.processes import children, context
from tests.support.topologies import config_for

KEYS, WORKERS, THREADS, TASKS = 200, 3, 10, 10
CONNECTIONS, CAP, WAIT, OUTAGE_TTL = 20, 6, 10, 1
HUNG_AFTER = WAIT + 5
FAULTS = "kills", "flushes", "pauses", "restarts"
# How long a process may take to notice that Redis has gone, or is back.
NOTICE, RECOVERY = 0.6, 1.0
# What ON_OUTAGE "memory" costs: another process's invalidation may go unseen for this long.
OUTAGE_LAG = 2 * OUTAGE_TTL + NOTICE + RECOVERY


class World:
    def __init__(self, port):
        self.database = f"host=127.0.0.1 port={port} user=app dbname=postgres"
        # Each row's version at its last invalidation that returned, and OUTAGE_LAG earlier.
        self.invalidated, self.long_ago = context.RawArray("q", KEYS), context.RawArray("q", KEYS)
        self.away_from, self.away_until = context.RawValue("d"), context.RawValue("d")
        self.queries = context.RawArray("q", WORKERS * (THREADS + TASKS) * 4)
        # With Redis, in one process without it, and at any time.
        self.peaks = context.RawArray("q", 3 * WORKERS)
        self.stop = context.RawValue("b")

    def has_been_away(self, since):
        return self.away_until.value + RECOVERY > since

    def slots(self, worker):
        size = len(self.queries) // WORKERS
        return slice(worker * size, (worker + 1) * size)

    def note_peaks(self, worker):
        now, total = clock(), sum(self.queries[:])
        is_away = self.away_from.value + NOTICE < now < self.away_until.value
        own = sum(self.queries[self.slots(worker)]) if is_away else 0
        for n, count in enumerate((0 if self.has_been_away(now) else total, own, total)):
            self.peaks[3 * worker + n] = max(self.peaks[3 * worker + n], count)


class Call:
    """One read, and the checks on what it gives."""

    def __init__(self, worker, chance, tally):
        self.worker, self.world, self.tally = worker, worker.world, tally
        self.row = 0 if chance.random() < 0.05 else chance.randrange(KEYS)
        self.key, self.pause, self.began = f"k{self.row}", chance.uniform(0, 0.05), clock()
        self.at_least = self.world.invalidated[self.row], self.world.long_ago[self.row]

    def load(self):
        slot = self.worker.free_slots.pop()
        self.world.queries[slot] = 1
        self.world.note_peaks(self.worker.number)
        try:
            with psycopg.connect(self.world.database) as connection:
                query = "select id, version, pg_sleep(%s) from rows where id = %s"
                return connection.execute(query, (self.pause, self.row)).fetchone()[:2]
        except psycopg.OperationalError:
            self.tally["refused"] += 1
            raise
        finally:
            self.world.queries[slot] = 0
            self.worker.free_slots.append(slot)

    async def aload(self):
        return await asyncio.to_thread(self.load)

    def check(self, value):
        at_least = self.at_least[self.world.has_been_away(self.began)]
        self.tally["calls"] += 1
        self.tally["old"] += value[0] != self.row or value[1] < at_least
        self.tally["hung"] += clock() - self.began > HUNG_AFTER

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.tally["timed out"] += isinstance(error, WaitTimeout)
        self.tally["hang-ups"] += isinstance(error, TimeoutError)
        return isinstance(error, WaitTimeout | TimeoutError | psycopg.OperationalError)


class Worker:
    def __init__(self, cache, world, number):
        self.cache, self.world, self.number = cache, world, number
        self.free_slots = list(range(len(world.queries))[world.slots(number)])

    def in_thread(self, chance):
        tally = Tally()
        while not self.world.stop.value:
            with Call(self, chance, tally) as call:
                call.check(self.cache.flexible(call.key, (5, 30), call.load, tags=call.key))
            time.sleep(0.02)
        return tally

    async def in_task(self, chance):
        tally = Tally()
        while not self.world.stop.value:
            with Call(self, chance, tally) as call:
                reading = self.cache.aflexible(call.key, (5, 30), call.aload, tags=call.key)
                patience = chance.uniform(0, 0.05) if chance.random() < 0.3 else None
                call.check(await asyncio.wait_for(reading, patience))
            await asyncio.sleep(0.02)
        return tally


def work(cache, world, number, seed):
    logging.disable()
    worker = Worker(cache, world, number)

    async def tasks():
        chances = (random.Random(f"{seed}t{n}") for n in range(TASKS))
        return await asyncio.gather(*map(worker.in_task, chances))

    threads = [spawn(worker.in_thread, random.Random(f"{seed}.{n}")) for n in range(THREADS)]
    return sum([*asyncio.run(tasks()), *results(threads)], Tally())


def write(cache, world, seed):
    logging.disable()
    chance, tally, history = random.Random(seed), Tally(), deque()
    edit = "update rows set version = version + 1 where id = %s returning version"
    with psycopg.connect(world.database, autocommit=True) as connection:
        while not world.stop.value:
            row = chance.choice([0, chance.randrange(KEYS)])
            (version,) = connection.execute(edit, (row,)).fetchone()
            with suppress(redis.RedisError):
                chance.choice([cache.delete, cache.invalidate_tags])(f"k{row}")
                world.invalidated[row] = version
                history.append((clock(), row, version))
                tally["invalidations"] += 1
            while history and history[0][0] < clock() - OUTAGE_LAG:
                _, row, world.long_ago[row] = history.popleft()
            time.sleep(0.02)
    return tally


def sample(process):
    return process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()


def disturb(fault, server, world, chance):
    if fault == "flushes":
        server.client().flushall()
        return
    world.away_from.value = world.away_until.value = float("inf")
    server.pause() if fault == "pauses" else server.kill()
    world.away_from.value = clock()
    time.sleep(chance.uniform(0.5, 2))
    until = clock()
    server.resume() if fault == "pauses" else server.start()
    world.away_until.value = until
    time.sleep(RECOVERY)


def soak(seconds, seed, stampede):
    chance, tally, samples = random.Random(seed), Tally(), []
    limits = f"max_connections={CONNECTIONS}", "superuser_reserved_connections=0", "fsync=off"
    with RedisServer() as server, postgres_server(*limits) as port:
        world = World(port)
        with psycopg.connect(world.database) as connection:
            rows = f"select generate_series(0, {KEYS - 1}) as id, 0 as version"
            connection.execute(f"create table rows as {rows}")
        config = config_for(server.url, SOCKET_TIMEOUT=0.5) | {"STAMPEDE": stampede}
        with children(lambda: config) as start:
            writer = start(write, world, seed)
            # The first is never killed, so it reports on the whole run.
            workers = [start(work, world, n, seed + n) for n in range(WORKERS)]
            witness, deadline = psutil.Process(workers[0].process.pid), clock() + seconds
            faults = []
            while clock() < deadline:
                time.sleep(chance.uniform(1, 2))
                samples.append(sample(witness))
                faults = faults or chance.sample(FAULTS, len(FAULTS))
                tally[fault := faults.pop()] += 1
                if fault == "kills":
                    workers[victim := chance.randrange(1, WORKERS)].kill()
                    slots = world.slots(victim)
                    world.queries[slots] = [0] * len(world.queries[slots])
                    workers[victim] = start(work, world, victim, chance.random())
                else:
                    disturb(fault, server, world, chance)
            world.stop.value = True
            for child in (writer, *workers):
                tally += child.result(HUNG_AFTER)
    return tally, samples, [max(world.peaks[n::3]) for n in range(3)]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-cap", action="store_true", help="See what the cap prevents.")
    args = parser.parse_args(arguments)
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    stampede = {"LEASE": 1, "WAIT": WAIT}
    if not args.no_cap:
        stampede |= {
            "MAX_CONCURRENT_REBUILDS": CAP,
            "ON_OUTAGE": "memory",
            "OUTAGE_TTL": OUTAGE_TTL,
        }
    tally, samples, (peak, own, overall) = soak(max(args.seconds, 15), args.seed, stampede)
    failures = "old", "hung", "timed out", "refused"
    for names in (("calls", "invalidations", "hang-ups", *FAULTS), failures):
        print(", ".join(f"{tally[name]} {name}" for name in names))
    print(
        f"most queries at once: {peak} with Redis, {own} in a process without it, "
        f"{overall} counting the moments between"
    )
    problems = sum(tally[name] for name in failures)
    # Without Redis each process runs its share. A killed worker may be missing from the count.
    share = CAP // (WORKERS - 1)
    problems += peak > CAP or own > share or overall > CAP + share * WORKERS
    third = len(samples) // 3
    for index, (name, slack) in enumerate([("memory, MB", 8), ("threads", 8), ("open files", 24)]):
        middle, last = (
            statistics.median(row[index] for row in part)
            for part in (samples[third : 2 * third], samples[2 * third :])
        )
        print(f"{name}: {middle:.0f} in the middle third, {last:.0f} in the last")
        problems += last > middle + slack
    print("FAILED" if problems else "ok")
    return int(bool(problems))


if __name__ == "__main__":
    from testproject.soak import main  # so that child processes can import what they are sent

    sys.exit(main())
