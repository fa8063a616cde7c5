"""`invalidate_all()` of a memoized function."""

import hashlib

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_stampede import memoize
from tests.support.callers import Loader, spawn


def memoized(load, name="price", **options):
    def function(pk):
        return load()

    function.__qualname__ = name
    return memoize(60, key=lambda pk: pk, **options)(function)


@pytest.mark.parametrize("name", ["standalone", "locmem"])
def test_it_drops_one_functions_results(configure, deploy, name, flavour):
    configure(deploy(name).config)
    load = Loader("old")
    price, others = memoized(load, "price[a]", version=3), memoized(load, "pricea", version=3)
    assert {price(1), price(2), others(1)} == {"old"}
    load.value = "new"
    price.invalidate_all() if flavour == "sync" else async_to_sync(price.ainvalidate_all)()
    assert [price(1), price(2), others(1)] == ["new", "new", "old"]


def test_a_run_that_is_under_way_is_not_kept(cache):
    load = Loader("old", held=True)
    price = memoized(load)
    running = spawn(price, 1)
    load.wait_until_running()
    price.invalidate_all()
    load.finish()
    running.result(20)
    load.value = "new"
    assert price(1) == "new"


def test_it_is_repeated_on_commit(cache, transactional_db):
    load = Loader("old")
    price = memoized(load)
    with transaction.atomic():
        price.invalidate_all()
        price(1)
    load.value = "new"
    assert price(1) == "new"


def hashed(key, prefix, version):
    return hashlib.sha256(f"{prefix}{key}".encode()).hexdigest()


def test_a_key_function_that_hides_the_name_is_an_error(configure):
    configure(params={"KEY_FUNCTION": hashed})
    with pytest.raises(TypeError, match="KEY_FUNCTION"):
        memoized(Loader("")).invalidate_all()
