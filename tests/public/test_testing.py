"""The helpers, used as their users would: in a TestCase, with no Redis."""

import pytest
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.test import TestCase, override_settings
from django.urls import path
from freezegun import freeze_time

from django_stampede import cache_flexible, get_cache
from django_stampede.testing import assert_cache_status, capture_refreshes, make_stale, stampede


@cache_flexible(60, 600)
def users(request):
    return HttpResponse(str(User.objects.count()))


urlpatterns = [path("users/", users)]


def count():
    return get_cache().flexible("count", (60, 600), User.objects.count)


@override_settings(ROOT_URLCONF=__name__)
class HelperTests(TestCase):
    def setUp(self):
        get_cache().clear()
        User.objects.create(username="alice")

    def test_a_captured_refresh_sees_uncommitted_rows(self):
        count()
        User.objects.create(username="bob")
        make_stale("count")
        with capture_refreshes() as refreshes:
            assert count() == count() == 1
        assert ([refresh.key for refresh in refreshes], count()) == (["count"], 2)

    def test_a_refresh_that_is_not_executed_can_be_run_later(self):
        get_cache().put("count", 0, (0, 60))
        with capture_refreshes(execute=False) as refreshes:
            count()
        assert get_cache().get("count") == 0
        refreshes[0]()
        assert count() == 1

    async def test_in_an_async_test(self):
        cache = get_cache()
        await cache.aput("count", 0, (0, 60))
        async with capture_refreshes():
            assert await cache.aflexible("count", (60, 600), User.objects.acount) == 0
        assert await cache.aget("count") == 1

    def test_a_page_under_freezegun(self):
        with freeze_time("2030-01-01") as clock:
            assert_cache_status(self.client.get("/users/"), "miss")
            assert_cache_status(self.client.get("/users/"), "hit")
            User.objects.create(username="bob")
            clock.tick(61)
            with capture_refreshes():
                assert_cache_status(self.client.get("/users/"), "stale")
            assert self.client.get("/users/").content == b"2"
            make_stale("/users/")
            with capture_refreshes(), pytest.raises(AssertionError, match="hit; ttl=-1"):
                assert_cache_status(self.client.get("/users/"), "hit")
            clock.tick(601)
            assert_cache_status(self.client.get("/users/"), "stored")
        assert_cache_status(self.client.post("/users/"), "bypass", "method")

    def test_a_stampede_makes_one_query(self):
        async def acount():
            return await get_cache().aremember("async", 60, User.objects.acount)

        with self.assertNumQueries(2):
            assert stampede(count, callers=20) == stampede(acount, 20) == [1] * 20
        with pytest.raises(ZeroDivisionError):
            stampede(lambda: 1 / 0, 2)

    def test_make_stale_says_when_there_is_nothing(self):
        with pytest.raises(AssertionError, match="not in the cache"):
            make_stale("count")
