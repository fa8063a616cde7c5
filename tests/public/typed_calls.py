"""Calls as a user writes them. Each ignore marks a mistake that a type checker must catch."""

from datetime import timedelta
from typing import Literal, assert_type

from django.http import HttpRequest, HttpResponse

from django_stampede import EntryInfo, cache_flexible, get_cache, memoize


def count() -> int:
    return 1


async def acount() -> int:
    return 1


async def aload(keys: list[str]) -> dict[str, int]:
    return load(keys)


def load(keys: list[str]) -> dict[str, int]:
    return dict.fromkeys(keys, 1)


@memoize((60, 600), tags="t")
def top(shop: str, limit: int = 10) -> list[str]:
    return [shop] * limit


@memoize(60)
async def atop(shop: str) -> list[str]:
    return [shop]


class Shop:
    @memoize(60, key=lambda self, year: year)
    def sales(self, year: int) -> float:
        return 1.0


@cache_flexible(60, timedelta(hours=1), tags=lambda request, pk: f"product:{pk}")
def view(request: HttpRequest, pk: int) -> HttpResponse:
    return HttpResponse()


async def calls() -> None:
    cache = get_cache()
    assert_type(cache.remember("k", 60, count, jitter="10%"), int)
    assert_type(cache.flexible("k", (60, None), count, refresh="inline"), int)
    assert_type(cache.remember_many(["k"], 60, load), dict[str, int])
    assert_type(cache.inspect("k"), EntryInfo)
    assert_type(cache.lock("k").block(5, count), int)
    assert_type(cache.lock("k").get(count), int | Literal[False])
    assert_type(await cache.aremember("k", 60, count), int)
    assert_type(await cache.aflexible("k", (60, 600), acount), int)
    assert_type(await cache.arefresh("k", 60, acount), int)
    assert_type(await cache.aremember_many(["k"], 60, load), dict[str, int])
    assert_type(await cache.aremember_many(["k"], 60, aload), dict[str, int])
    assert_type(await cache.aremember("k", 60, lambda: acount()), int)
    assert_type(await cache.alock("k").block(5, acount), int)
    assert_type(top("a"), list[str])
    assert_type(top.refresh("a", limit=1), list[str])
    assert_type(await atop("a"), list[str])
    assert_type(Shop().sales(2026), float)
    assert_type(view(HttpRequest(), 1), HttpResponse)

    cache.flexible("k", 60, count)  # type: ignore[arg-type]
    cache.remember("k", 60, count())  # type: ignore[arg-type]
    cache.flexible("k", (60, 600), count, refresh="later")  # type: ignore[arg-type]
    top.invalidate(1)  # type: ignore[arg-type]
    Shop().sales("2026")  # type: ignore[arg-type]
