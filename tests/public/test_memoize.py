import asyncio
import datetime
import inspect
import os
import subprocess
import sys
from decimal import Decimal

import pytest
from asgiref.sync import iscoroutinefunction
from django.contrib.auth.models import Group, User
from hypothesis import given
from hypothesis import strategies as st

from django_stampede import memoize
from django_stampede.keying import spell
from django_stampede.testing import capture_refreshes


@pytest.fixture
def counted(cache):
    calls = []

    @memoize(60, tags=lambda a, b: f"a:{a}")
    def f(a, b=2):
        calls.append(a)
        return len(calls)

    return f


def test_equal_calls_share_a_key_and_others_do_not(counted):
    assert counted(1) == counted(1, b=2) == counted(a=1) == 1
    distinct = [
        "1",
        True,
        1.0,
        Decimal(1),
        [1],
        (1,),
        {1},
        {1: None},
        b"1",
        None,
        User(pk=1),
        Group(pk=1),
        datetime.date(1, 1, 1),
    ]
    assert len({counted(value) for value in distinct} | {1}) == len(distinct) + 1
    assert counted({"x": 1, "y": 2}) == counted({"x": 1, "y": 2})
    assert list(inspect.signature(counted).parameters) == ["a", "b"]


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.text("a,:'[]", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text("a:", max_size=2), inner, max_size=2)
    ),
)


@given(plain_data, plain_data)
def test_different_data_is_never_spelled_alike(a, b):
    assert a == b or spell(a) != spell(b)


def test_keys_are_the_same_under_any_hash_seed():
    code = "from django_stampede.keying import spell; print(spell({'k': set('abcdefgh')}))"
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_invalidate_refresh_uncached_and_tags(counted, cache):
    assert [counted(1), counted(2), counted.uncached(1), counted(1)] == [1, 2, 3, 1]
    counted.invalidate(a=1)
    assert [counted(1), counted.refresh(1), counted(1), counted(2)] == [4, 5, 5, 2]
    cache.invalidate_tags("a:2")
    assert [counted(1), counted(2)] == [5, 6]


def test_what_cannot_be_keyed_asks_for_a_key(counted, rf):
    for value in (User.objects.all(), rf.get("/"), User()):
        with pytest.raises(TypeError, match="key="):
            counted(value)

    @memoize(60, key=lambda request: request.path)
    def describe(request):
        return request.get_full_path()

    assert describe(rf.get("/?a")) == describe(rf.get("/?b")) == "/?a"


def test_methods_are_keyed_by_their_row(cache, monkeypatch):
    def label(self, suffix=""):
        return self.name + suffix

    def count(cls, n):
        return f"{cls.__name__} {next(numbers)}"

    numbers = iter(range(9))
    monkeypatch.setattr(Group, "label", memoize(60)(label), raising=False)
    monkeypatch.setattr(
        Group, "count", memoize(60, key=lambda cls, n: n)(classmethod(count)), raising=False
    )
    assert [Group(pk=pk, name=name).label() for pk, name in [(1, "a"), (2, "b"), ("1", "c")]] == [
        "a",
        "b",
        "a",
    ]
    Group(pk=1).label.invalidate()
    assert Group.label(Group(pk=1, name="c")) == "c"
    assert Group.count(1) == Group().count(1) == "Group 0"
    Group.count.invalidate(1)
    assert Group.count(1) == "Group 1"


def test_coroutines(cache):
    numbers = iter(range(9))

    @memoize((60, 600), key=lambda a: a)
    async def f(a):
        return next(numbers)

    async def main():
        got = list(await asyncio.gather(f(1), f(1)))
        await f.ainvalidate(1)
        got += [await f(1), await f.refresh(1), await f.uncached(1), await f(1)]
        await f.invalidate(1)
        return [*got, await f(1)]

    assert iscoroutinefunction(f)
    assert asyncio.run(main()) == [0, 0, 1, 2, 3, 2, 4]


def test_a_refresh_uses_the_arguments_as_they_were(cache):
    @memoize((0, 600))
    def page(params):
        return params["n"]

    params = {}
    for _ in range(3):
        with capture_refreshes():
            got = [params.update(n=n) or page(params) for n in range(3)]
    assert got == [0, 1, 2]


def test_mistakes_raise_at_import():
    def rows():
        yield

    with pytest.raises(ValueError, match="total"):
        memoize((600, 60))
    with pytest.raises(TypeError, match="needs a ttl"):
        memoize(rows)
    with pytest.raises(TypeError, match="generator"):
        memoize(60)(rows)
    with pytest.raises(TypeError, match="lambda"):
        memoize(60)(lambda: 1)
