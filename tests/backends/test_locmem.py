"""What django-redis adds to Django's API, in memory and on Redis."""

from datetime import UTC, datetime, timedelta

import pytest
from django.core.cache import cache as proxy
from django.core.cache.backends.base import DEFAULT_TIMEOUT


def soon(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


CHANGES = [
    lambda cache, key: cache.expire_at(key, soon(500)),
    lambda cache, key: cache.expire_at(key, soon(500).astimezone().replace(tzinfo=None)),
    lambda cache, key: cache.expire_at(key, int(soon(500).timestamp())),
    lambda cache, key: cache.expire_at(key, soon(-5)),
    lambda cache, key: cache.expire_at(key, soon(500), version=2),
    lambda cache, key: cache.pexpire_at(key, soon(500)),
    lambda cache, key: cache.pexpire_at(key, int(soon(500).timestamp() * 1000)),
    lambda cache, key: cache.pexpire_at(key, 0),
    lambda cache, key: cache.expire(key, timedelta(milliseconds=900)),
    lambda cache, key: cache.expire(key, DEFAULT_TIMEOUT),
    lambda cache, key: cache.expire(key, -1),
    lambda cache, key: cache.pexpire(key, 500_000),
    lambda cache, key: cache.persist(key),
]


def test_an_expiry_changes_in_memory_as_on_redis(configure, deploy):
    def outcomes(cache):
        for change in CHANGES:
            cache.set_many({"plain": 1}, 100)
            cache.set("endless", 1, None)
            for key in ("tagged", "outdated"):
                cache.put(key, 1, 100, tags=key)
            cache.invalidate_tags("outdated")
            for key in ("plain", "endless", "tagged", "outdated", "missing"):
                yield change(cache, key), cache.get(key), (ttl := cache.ttl(key)) and round(ttl, -2)

    on_redis = list(outcomes(configure()))
    assert list(outcomes(configure(deploy("locmem").config))) == on_redis
    with pytest.raises(TypeError, match="when must be a number or a datetime"):
        proxy.expire_at("plain", "tomorrow")
