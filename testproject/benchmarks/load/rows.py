"""The loads. Each one's docstring is its row's title, and it may return a note.

A path names the milliseconds that its view sleeps. Where one load disturbs another, only the
requests that it disturbs are timed, but the errors of both count.
"""

import asyncio
from asyncio import gather

SECONDS = 3.5
# For the workers to notice that Redis is back.
SETTLING = 0.5
ROWS = {}
# These rows run under a cap, and the others with the default settings.
CAP = 8
CAPPED = "polls", "members", "crawler", "self_calls", "down"


def row(function):
    ROWS[function.__name__] = function
    return function


def get(path, **options):
    return lambda side, number: side.get(path.format(number), **options)


def quick_misses(pair, name):
    return pair.stream(15, SECONDS - 1, get(f"/quick/50/{name}{{}}/"), after=1)


def hits(pair, seconds=SECONDS):
    return pair.stream(15, seconds, get("/quick/50/popular/"))


def saves(pair, rate, table, seconds=SECONDS):
    return pair.stream(rate, seconds, lambda side, _: side.save(table), evenly=True)


def popular_pages(name):
    return lambda side, number: side.get(f"/quick/100/{name}{number * 7 % 40}/")


@row
async def deploy(pair):
    """A new release: no page is stored"""
    await pair.stream(30, SECONDS - 1, popular_pages("deploy"))


@row
async def polls(pair):
    """50 ms misses, beside long polls"""
    polling = get("/poll/1000/{}/", timed=False)
    await gather(
        pair.stream(pair.slots * 0.6, SECONDS, polling, evenly=True), quick_misses(pair, "polls")
    )


@row
async def members(pair):
    """50 ms misses, beside slow pages for members"""
    member = get("/members/500/{}/", timed=False, headers="Cookie: sessionid=member\r\n")
    await gather(
        pair.stream(pair.slots * 1.2, SECONDS, member, evenly=True), quick_misses(pair, "members")
    )


@row
async def crawler(pair):
    """50 ms misses, beside a crawler of 1 s pages"""
    crawling = get("/slow/1000/{}/", timed=False)
    await gather(
        pair.stream(pair.slots * 0.55, SECONDS, crawling, evenly=True), quick_misses(pair, "crawl")
    )


@row
async def self_calls(pair):
    """a view calls its own site, up to 10 at once"""
    count = min(10, pair.slots // 2)
    await pair.stream(count * 1000, 0.001, get("/calls-itself/{}/"))


@row
async def changing(pair):
    """A 200 ms page, written 10 times a second"""
    reading = pair.stream(20, SECONDS, get("/table/200/1/page/", table=1))
    await gather(saves(pair, 10, 1), reading)


@row
async def changing_slowly(pair):
    """Hits, beside a 1 s page written twice a second"""
    slow = get("/table/1000/2/page/", table=2, timed=False)
    await gather(saves(pair, 2, 2), pair.stream(5, SECONDS, slow, evenly=True), hits(pair))


@row
async def failing_slowly(pair):
    """Hits, beside a page that gives 502 after 2 s"""
    failing = get("/failing/2000/", timed=False, checked=False)
    await gather(pair.stream(2, 7, failing, evenly=True), hits(pair, 7))


@row
async def failing(pair):
    """A page that gives 502 after 100 ms"""
    await pair.stream(20, SECONDS - 1, get("/failing/100/"))


@row
async def junk(pair):
    """500 junk queries and headers, for 50 KB pages"""

    def request(side, number):
        if number % 2:
            return side.get(f"/sized/50/50/junk/?{number}")
        return side.get("/accept/50/", headers=f"Accept: junk/{number}\r\n")

    with pair.redis.client() as client:
        before = client.info("memory")["used_memory"]
        await pair.stream(500 / 8, 8, request, evenly=True)
        grown = client.info("memory")["used_memory"] - before
    return f"The junk, on two views, took {grown / 1e6:.1f} MB of Redis."


@row
async def slow_clients(pair):
    """A 1 MB page, beside clients that read it slowly"""
    slowly = get("/sized/100/1000/read/", timed=False, dawdle=1)
    await gather(
        pair.stream(3, SECONDS - 1, slowly), pair.stream(10, SECONDS, get("/sized/100/1000/read/"))
    )


@row
async def many(pair):
    """Each URL is new, on 300 tables that are written"""

    def request(side, number):
        table = 10 + number % 290
        return side.get(f"/table/100/{table}/{number}/", table=table)

    writing = pair.stream(10, SECONDS, lambda side, number: side.save(10 + number * 7 % 290))
    await gather(writing, pair.stream(30, SECONDS, request))


@row
async def large(pair):
    """Misses of 1.9 MB pages"""
    await pair.stream(10, SECONDS, get("/sized/200/1900/{}/"), evenly=True)


@row
async def flush(pair):
    """Redis is flushed"""

    async def flush_soon():
        await asyncio.sleep(1)
        with pair.redis.client() as client:
            client.flushall(asynchronous=True)

    await gather(flush_soon(), pair.stream(30, SECONDS, popular_pages("deploy")))


@row
async def down(pair):
    """100 ms pages and saves, with Redis down"""
    pair.redis.kill()
    await gather(saves(pair, 2, 3), pair.stream(30, SECONDS, popular_pages("down")))
    pair.redis.start()


async def read_back(pair, table):
    await pair.stream(20, 1, get(f"/table/100/{table}/page/", table=table))


@row
async def snapshot(pair):
    """After a write that a restart of Redis has lost"""
    await pair.stream(20, 0.5, get("/table/100/4/page/", timed=False))
    with pair.redis.client() as client:
        client.save()
    await pair.both(lambda side: side.write_by_command(4))
    pair.redis.kill()
    pair.redis.start()
    await asyncio.sleep(SETTLING)
    await read_back(pair, 4)


@row
async def paused(pair):
    """After a write that a paused Redis never heard of"""
    visit = get("/table/100/5/page/", timed=False)
    await pair.stream(20, 0.5, visit)
    pair.redis.pause()
    await gather(pair.both(lambda side: side.write_by_command(5)), pair.stream(4, 1, visit))
    pair.redis.resume()
    await asyncio.sleep(SETTLING)
    await read_back(pair, 5)
