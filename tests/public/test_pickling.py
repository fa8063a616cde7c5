"""Django's objects in a cached value store what they seem to."""

import pickle
from functools import partial
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Group, User
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.utils.functional import SimpleLazyObject

from django_stampede import memoize
from tests.support.callers import never
from tests.support.site import Site

pytestmark = pytest.mark.django_db
ZLIB = {"COMPRESSOR": "django_redis.compressors.zlib.ZlibCompressor"}


def buried(value):
    return [*range(50), {"a": [[SimpleNamespace(value=value)]]}]


def dug_up(value):
    return value[-1]["a"][0][0].value


@pytest.fixture(params=[{}, ZLIB], ids=["plain", "compressed"])
def cache(request, configure):
    return configure(options=request.param)


@pytest.mark.parametrize("method", ["remember", "flexible", "put"])
def test_a_users_password_hash_is_not_stored_and_can_still_be_read(cache, method):
    ann = User.objects.create_user("ann", password="secret")
    lazy = SimpleLazyObject(lambda: ann)
    for key, value in {"lazy": lazy, "deep": buried(ann)}.items():
        if method == "put":
            cache.put(key, value, 60)
        else:
            ttl = 60 if method == "remember" else (60, 600)
            assert getattr(cache, method)(key, ttl, lambda value=value: value) is value
    assert "password" in vars(ann)
    for hit in (cache.get("lazy"), dug_up(cache.get("deep"))):
        assert ann.password.encode() not in pickle.dumps(hit)
        assert (hit, hit.username, hit.check_password("secret")) == (ann, "ann", True)


def test_a_user_row_that_is_the_value_can_check_a_session(cache, django_assert_num_queries):
    ann = User.objects.create_user("ann", password="secret")
    cache.remember("user", 60, User.objects.get)
    with django_assert_num_queries(0):
        assert cache.get("user").get_session_auth_hash() == ann.get_session_auth_hash()


def test_a_page_stores_its_own_rows_only(cache, django_assert_num_queries):
    groups = Group.objects.bulk_create(Group(name=f"group-{n}") for n in range(5))
    pages = Paginator(Group.objects.order_by("name"), 2)
    with django_assert_num_queries(2):
        cache.remember("page", 60, lambda: buried((pages, pages.page(2))))
    with django_assert_num_queries(0):
        paginator, page = dug_up(cache.remember("page", 60, never))
        assert (list(page), page.has_next(), paginator.num_pages) == (groups[2:4], True, 3)
    assert page.paginator is paginator
    with django_assert_num_queries(1):
        assert list(paginator.page(3)) == groups[4:]


@pytest.mark.parametrize("was_read", [False, True])
def test_a_raw_queryset_stores_its_rows(cache, was_read, django_assert_num_queries):
    cooks = Group.objects.create(name="cooks")
    rows = Group.objects.raw("SELECT * FROM auth_group WHERE name = %s", ["cooks"])
    if was_read:
        list(rows)
    cache.remember("rows", 60, lambda: buried(rows))
    with django_assert_num_queries(0):
        hit = dug_up(cache.remember("rows", 60, never))
        assert (list(hit), hit[0], hit.columns) == ([cooks], cooks, ["id", "name"])


@pytest.mark.parametrize("attribute", ["user", "_acached_user"])  # as DRF and `auser` keep it
@pytest.mark.parametrize("memoized", [False, True])
def test_the_requests_own_user_loses_its_hash_even_as_the_whole_value(
    cache, settings, attribute, memoized
):
    ann = User.objects.create_user("ann", password="secret")

    def view(request):
        setattr(request, attribute, ann)
        get = (
            memoize(60, key=str)(lambda: ann)
            if memoized
            else partial(cache.remember, "u", 60, lambda: ann)
        )
        hits.extend([get(), get()])
        return HttpResponse()

    hits = []
    site = Site(settings, "decorator", is_async=False)
    site.route(view)
    site.get()
    assert [(hit, "password" in vars(hit)) for hit in hits] == [(ann, True), (ann, False)]
